"""Return and advantage estimators. Arrays have shape [T, B], for T steps of B envs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from covey.core.errors import InputError
from covey.core.pytree import Array, PyTree
from covey.envs.base.transition import Transition


def compute_discounts(batch: Transition, discount: float) -> jax.Array:
    """Return the factor of each row's next value: gamma^duration, or 0 on termination.

    A truncated episode still bootstraps, because the task itself would have continued.
    """
    row_discounts = discount if batch.duration is None else discount**batch.duration
    return jnp.where(batch.terminated, 0.0, row_discounts)


def compute_next_values(
    batch: Transition, values: Array, value_function: Callable[..., jax.Array], *next_inputs: PyTree
) -> jax.Array:
    """Compute the value of each next observation with few calls of an expensive value function.

    Most next observations are the following step's observations, or are terminal and have no value. Only the
    last step, and steps at which some env is truncated, need a call.

    Args:
        batch: A rollout.
        values: The values of `batch.obs`.
        value_function: Maps one step of `next_inputs` to [B] values.
        *next_inputs: The arguments of `value_function` for each next observation, [T, B, ...].

    Returns:
        The next values. Those of terminated rows are arbitrary.
    """

    def compute_step_values(step: tuple[jax.Array, PyTree, jax.Array]) -> jax.Array:
        needs_call, inputs, shifted_values = step
        return jax.lax.cond(needs_call, lambda: value_function(*inputs), lambda: shifted_values)

    needs_call = jnp.any(batch.truncated, axis=1).at[-1].set(True)
    return jax.lax.map(compute_step_values, (needs_call, next_inputs, jnp.roll(values, -1, axis=0)))


def compute_truncated_ratio(log_prob: Array, behavior_log_prob: Array) -> jax.Array:
    """Return the importance ratio min(1, π / μ), which is both V-trace's rho and its c."""
    return jnp.exp(jnp.minimum(log_prob - behavior_log_prob, 0))


def gae(
    batch: Transition,
    values: Array,
    next_values: Array,
    discount: float,
    lambda_: float,
    ratios: Array | None = None,
) -> jax.Array:
    """Compute generalized advantage estimates (Schulman et al. 2016, eq. 16).

    A_t = delta_t + gamma lambda A_{t+1}, where delta_t = r_t + gamma V(s_{t+1}) − V(s_t). The recursion stops
    at the end of each episode. Only termination, not truncation, drops V(s_{t+1}).

    Args:
        batch: A rollout, [T, B, ...].
        values: The values of `batch.obs`, [T, B].
        next_values: The values of `batch.next_obs`, [T, B].
        discount: The discount factor gamma.
        lambda_: GAE's λ: 0 gives one-step TD errors, and 1 gives Monte Carlo advantages.
        ratios: Truncated importance ratios, [T, B], which multiply each A_{t+1}. With them,
            `values + ratios * advantages` is the V-trace target (Espeholt et al. 2018, eq. 1).

    Returns:
        The advantages, [T, B].

    Raises:
        InputError: The rewards, the episode flags and the values differ in shape.
    """
    shapes = {jnp.shape(array) for array in (batch.reward, batch.done, values, next_values)}
    if len(shapes) > 1:
        raise InputError(
            "gae needs the batch's rewards and flags, values and next_values to have one shape, but they "
            f"have the shapes {sorted(shapes)}"
        )
    discounts = compute_discounts(batch, discount)
    td_errors = batch.reward + discounts * next_values - values
    trace_decays = jnp.where(batch.done, 0.0, discounts * lambda_)
    if ratios is not None:
        trace_decays *= jnp.roll(ratios, -1, axis=0)  # the wrapped-around last row multiplies a zero

    def accumulate(next_advantage: jax.Array, step: tuple[Any, Any]) -> tuple[jax.Array, jax.Array]:
        td_error, trace_decay = step
        advantage = td_error + trace_decay * next_advantage
        return advantage, advantage

    _, advantages = jax.lax.scan(
        accumulate, jnp.zeros_like(td_errors[0]), (td_errors, trace_decays), reverse=True
    )
    return advantages
