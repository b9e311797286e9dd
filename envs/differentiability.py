"""Checking, without compiling, whether an env's rewards are differentiable with respect to its actions."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from covey.core.errors import InputError
from covey.core.pytree import PyTree, tree_index
from covey.envs.base.action_transform import ActionTransform
from covey.envs.factory import EnvFactory
from covey.envs.instantiation import make_standalone_env
from covey.envs.jax_envs.base import AutoReset, EpisodeState, JaxEnv


def check_differentiable(env_factory: EnvFactory, is_jax: bool) -> None:
    """Raise an `InputError` unless gradients flow from the env's rewards to its actions."""
    problem = (
        _find_gradient_problem(make_standalone_env(env_factory)) if is_jax else "it is not written in JAX"
    )
    if problem:
        raise InputError(f"{env_factory.label} is not differentiable: {problem}. Try ppo or sac.")


def _find_gradient_problem(env: JaxEnv) -> str | None:
    """Return the reason why the env provides no usable gradient, or None if it provides one."""
    auto_reset = AutoReset(env, 1)
    action_transform = ActionTransform(env.action_space)
    key = jax.random.key(0)
    zero_action = action_transform.make_zero_action()

    @jax.jit
    def step_episode(episode: EpisodeState, action: PyTree) -> tuple[EpisodeState, jax.Array]:
        step = auto_reset.step_one(episode, action_transform(action), key)
        return EpisodeState(step.state, step.obs, episode.step_count + 1), step.reward

    def compute_rewards(action: PyTree) -> tuple[jax.Array, jax.Array]:
        """Return the immediate reward of `action`, and the rewards of later steps."""
        episode, immediate_reward = step_episode(auto_reset.reset_one(key), action)
        # JAX propagates dependencies through a scan to a fixed point, so two steps cover any delay.
        _, later_rewards = jax.lax.scan(
            lambda episode, _: step_episode(episode, zero_action), episode, length=2
        )
        return immediate_reward, later_rewards

    try:
        has_immediate_gradient, has_later_gradient = _find_nonzero_tangents(compute_rewards, zero_action)
    except ValueError as error:
        first_sentence = str(error).partition(". ")[0]
        return f"JAX cannot differentiate its step. {first_sentence}"
    if not has_later_gradient and _depends_on_argument(
        lambda action: compute_rewards(action)[1], zero_action
    ):
        return "an action affects later rewards, but only through discontinuous operations or a stop_gradient"
    if not (has_immediate_gradient or has_later_gradient):
        return "its reward does not change smoothly with the action"
    return None


def _find_nonzero_tangents(
    function: Callable[[PyTree], tuple[jax.Array, jax.Array]], argument: PyTree
) -> list[bool]:
    """Return, for each of the function's two outputs, whether its tangent is not a symbolic zero.

    It raises any exception that a backward pass would raise.
    """
    has_tangent = [False, False]

    @jax.custom_jvp
    def sum_outputs(*outputs: jax.Array) -> jax.Array:
        return sum((output.sum() for output in outputs), jnp.float32(0))

    def record_tangents(
        outputs: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
    ) -> tuple[jax.Array, jax.Array]:
        has_tangent[:] = [not isinstance(tangent, SymbolicZero) for tangent in tangents]
        tangent_sums = [tangent.sum() for tangent in itertools.compress(tangents, has_tangent)]
        return sum_outputs(*outputs), sum(tangent_sums, jnp.float32(0))

    sum_outputs.defjvp(record_tangents, symbolic_zeros=True)
    jax.eval_shape(jax.grad(lambda argument: sum_outputs(*function(argument))), argument)
    return has_tangent


def _depends_on_argument(function: Callable[[PyTree], jax.Array], argument: PyTree) -> bool:
    """Return whether the output depends on the argument, in which case `vmap` rejects `out_axes=None`."""
    try:
        jax.eval_shape(jax.vmap(function, out_axes=None), tree_index(argument, None))
    except ValueError:
        return True
    return False
