"""The simulator for a JAX env, which runs a sequence of epochs as one compiled scan."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space

from covey.core.compilation import jit
from covey.core.errors import EnvError, InputError
from covey.core.pytree import PyTree, to_host, tree_where, unwrap_prng_keys, wrap_prng_keys
from covey.distributed.swarm.epoch import Edges, EpochSamples, SwarmEpochRunner, Walkers
from covey.envs.base.action_transform import ActionTransform
from covey.envs.base.rescaling import keep_precision
from covey.envs.base.seeding import wrap_key_data
from covey.envs.factory import EnvFactory
from covey.envs.instantiation import make_standalone_env
from covey.envs.jax_envs.base import AutoReset, EpisodeState


class JaxSimulator:
    """A `Simulator` for a JAX env.

    The reset receives `key = jax.random.key(seed)`, and step t receives `jax.random.fold_in(key, t)`. A
    walker's `state` is the tuple of that key's data and the env's state, and is stored by position.
    """

    def __init__(
        self, env_factory: EnvFactory, epoch_runner: SwarmEpochRunner, stored_space: Space | None = None
    ) -> None:
        env = make_standalone_env(env_factory)
        if stored_space is None:
            stored_space = keep_precision(env.observation_space)
        self._auto_reset = AutoReset(env, 1, observation_space=stored_space)
        self._env_label = env_factory.label
        self._action_transform = ActionTransform(self._auto_reset.env.action_space)
        self._state_shapes = jax.eval_shape(self._auto_reset.reset_one, jax.random.key(0)).state
        self._compiled_reset = jit(self._reset, optimize=False)
        self._compiled_move = jit(self._move)
        run_epoch = functools.partial(epoch_runner.run_epoch, self._move)
        self._compiled_run_epochs = jit(functools.partial(jax.lax.scan, run_epoch))

    def reset(self, seed: int) -> Walkers:
        key_data = jax.random.key_data(jax.random.key(seed, impl="threefry2x32"))
        return to_host(self._compiled_reset(key_data))

    def move(self, walkers: Walkers, action_leaves: list[np.ndarray], repeat: np.ndarray) -> Walkers:
        moved = to_host(self._compiled_move(walkers, action_leaves, repeat))
        self._check_finite(moved.episode_return, moved.step_count)
        return moved

    def run_epochs(self, walkers: Walkers, samples: EpochSamples) -> tuple[Walkers, Edges]:
        try:
            moved, edges = to_host(self._compiled_run_epochs(walkers, samples))
        except jax.errors.JAXTypeError as error:
            raise InputError(
                "for a JAX env, distance and allowed are compiled, so write them with jax.numpy"
            ) from error
        self._check_finite(edges.episode_return, edges.step_count)
        return moved, edges

    def close(self) -> None:
        pass

    def _reset(self, key_data: jax.Array) -> Walkers:
        episode = self._auto_reset.reset_one(wrap_key_data(key_data))
        state = (key_data, unwrap_prng_keys(episode.state))
        episode_return = jnp.zeros((), float)
        terminated = truncated = False
        alive = True
        walker = Walkers._make(
            (state, episode.obs, episode_return, episode.step_count, terminated, truncated, alive)
        )
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], walker)

    def _move(self, walkers: Walkers, action_leaves: list[np.ndarray], repeat: np.ndarray) -> Walkers:
        env_action = self._action_transform(self._action_transform.layout.unflatten(action_leaves))

        def step_active_walkers(t: jax.Array, walkers: Walkers) -> Walkers:
            is_active = walkers.alive & (t < repeat)
            return tree_where(is_active, jax.vmap(self._step)(walkers, env_action), walkers)

        return jax.lax.fori_loop(0, repeat.max(), step_active_walkers, walkers)

    def _step(self, walker: Walkers, env_action: PyTree) -> Walkers:
        """Step one walker, which has no batch axis."""
        key_data, env_state = walker.state
        step_count = jnp.asarray(walker.step_count)
        episode = EpisodeState(wrap_prng_keys(self._state_shapes, env_state), walker.obs, step_count)
        key = jax.random.fold_in(wrap_key_data(key_data), step_count)
        step = self._auto_reset.step_one(episode, env_action, key)
        # A non-finite observation makes the return NaN, because only the returns reach the host.
        is_obs_finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(step.obs)]).all()
        episode_return = jnp.where(is_obs_finite, walker.episode_return + step.reward, jnp.nan)
        state = (key_data, unwrap_prng_keys(step.state))
        alive = ~(step.terminated | step.truncated)
        return Walkers._make(
            (state, step.obs, episode_return, step_count + 1, step.terminated, step.truncated, alive)
        )

    def _check_finite(self, episode_return: np.ndarray, step_count: np.ndarray) -> None:
        failing_steps = step_count[~np.isfinite(episode_return)]
        if failing_steps.size:
            raise EnvError(
                f"a reward or an observation is NaN or infinite in {self._env_label}, at or before step "
                f"{failing_steps.min():,} of the search"
            )
