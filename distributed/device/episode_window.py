"""Episode statistics on a device, in float64, so that they equal those of `EpisodeTracker`.

Users' code must keep JAX's default of 32 bits. So only the functions here enable 64-bit types, and outside
them each float64 is a pair of uint32 values.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from covey.core.pytree import Array
from covey.distributed.rollout.episode_stats import EPISODE_WINDOW, CompletedEpisodes
from covey.envs.base.transition import Transition

type PackedFloat64 = Array  # [..., 2] uint32

# The device sums the window in another order than the host, which decides whether a run has ended.
_TARGET_TOLERANCE = 1e-12


class EpisodeWindow(NamedTuple):
    """The current and the most recent episodes, and the totals of one dispatch."""

    running_totals: PackedFloat64  # [2, B] the return and the length of each env's current episode
    recent_episodes: PackedFloat64  # [3, window] fields of `CompletedEpisodes`, oldest first, after any NaN
    episode_count: Array  # [] that ended in this dispatch
    best_returns: PackedFloat64  # [window] the full window with the highest mean in this dispatch, or -inf
    info_totals: dict[str, PackedFloat64]  # [2] each, as from `compute_info_totals`


def pack_floats(values: np.ndarray | float) -> PackedFloat64:
    return np.array(values, np.float64)[..., None].view(np.uint32)


def unpack_floats(packed: PackedFloat64) -> np.ndarray:
    return np.array(packed, order="C").view(np.float64)[..., 0]


def create_window(
    running_totals: np.ndarray, recent_returns: Sequence[float], info_names: list[str]
) -> EpisodeWindow:
    """Return the window at the start of a dispatch, given the returns of the last episodes."""
    recent_episodes = np.full((3, EPISODE_WINDOW), np.nan)
    recent_episodes[1, EPISODE_WINDOW - len(recent_returns) :] = recent_returns
    return EpisodeWindow(
        running_totals=pack_floats(running_totals),
        recent_episodes=pack_floats(recent_episodes),
        episode_count=np.array(0, np.int32),
        best_returns=pack_floats(np.full(EPISODE_WINDOW, -np.inf)),
        info_totals={name: pack_floats(np.zeros(2)) for name in info_names},
    )


def get_new_episodes(window: EpisodeWindow) -> CompletedEpisodes:
    """Return the episodes in the window that ended in this dispatch."""
    start = max(EPISODE_WINDOW - int(window.episode_count), 0)
    env_indices, returns, lengths = unpack_floats(window.recent_episodes)[:, start:]
    return CompletedEpisodes(env_indices.astype(int), returns, lengths.astype(int))


def add_rollout(
    window: EpisodeWindow, rollout: Transition, target_return: PackedFloat64
) -> tuple[EpisodeWindow, jax.Array, jax.Array]:
    """Accumulate a [T, B] rollout.

    Returns:
        The new window, whether its mean return is the best of the dispatch, and whether that mean may have
        reached `target_return`. Both are false until the window is full, and the second if the target is NaN.
    """
    done = rollout.done
    with jax.enable_x64(True):
        episode_totals, running_totals = _accumulate(_to_float64(window.running_totals), rollout.reward, done)
        recent_episodes, ended_count = _append_episodes(
            _to_float64(window.recent_episodes), episode_totals, done
        )
        returns = recent_episodes[1]
        best_returns = _to_float64(window.best_returns)
        total, best_total = jnp.stack([returns, best_returns]).sum(-1)
        is_best = total >= best_total
        target_total = _to_float64(target_return) * EPISODE_WINDOW
        is_at_target = total + _TARGET_TOLERANCE * jnp.abs(total) >= target_total

        info_totals = {}
        for name, values in dict(rollout.info).items():
            for prefix, mask in (("info", ~jnp.isnan(values)), ("final_info", done & ~jnp.isnan(values))):
                increments = jnp.stack([jnp.where(mask, values, 0), mask]).astype(jnp.float64).sum((1, 2))
                key = f"{prefix}/{name}"
                info_totals[key] = _to_packed(_to_float64(window.info_totals[key]) + increments)
        next_window = EpisodeWindow(
            running_totals=_to_packed(running_totals),
            recent_episodes=_to_packed(recent_episodes),
            episode_count=window.episode_count + ended_count,
            best_returns=_to_packed(jnp.where(is_best, returns, best_returns)),
            info_totals=info_totals,
        )
    return next_window, is_best, is_at_target


def _accumulate(running_totals: jax.Array, reward: Array, done: Array) -> tuple[jax.Array, jax.Array]:
    """Return the [2, T, B] return and length of the episode at each step, and the next running totals."""
    increments = jnp.stack([reward, jnp.ones_like(reward)]).astype(jnp.float64)
    totals = running_totals[:, None] + increments
    if len(done) > 1:
        cumulative = running_totals[:, None] + increments.cumsum(1)
        # An episode's totals exclude everything up to the end of the same env's previous episode.
        steps = jnp.arange(len(done), dtype=jnp.int32)[:, None]
        previous_ends = jax.lax.cummax(jnp.where(jnp.roll(done, 1, axis=0), steps - 1, -1))
        at_previous_ends = jnp.take_along_axis(cumulative, previous_ends[None], axis=1, mode="clip")
        totals = cumulative - jnp.where(previous_ends >= 0, at_previous_ends, 0)
    return totals, jnp.where(done[-1], 0, totals[:, -1])


def _append_episodes(
    recent_episodes: jax.Array, totals: jax.Array, done: Array
) -> tuple[jax.Array, jax.Array]:
    """Shift the episodes that end at `done` into the window, by step and then by env, and count them."""
    is_end = done.ravel()
    steps = jnp.arange(is_end.size, dtype=jnp.int32)
    ranks = is_end.cumsum(dtype=jnp.int32)
    ended_count = ranks[-1]
    destinations = EPISODE_WINDOW - 1 - (ended_count - ranks)
    destinations = jnp.where(is_end & (destinations >= 0), destinations, EPISODE_WINDOW + steps)
    end_steps = (
        jnp.zeros(EPISODE_WINDOW, jnp.int32)
        .at[destinations]
        .set(steps, mode="drop", unique_indices=True, wrap_negative_indices=False)
    )
    env_indices = (end_steps % done.shape[1]).astype(jnp.float64)
    new_episodes = jnp.concatenate([env_indices[None], totals.reshape(2, -1).take(end_steps, 1, mode="clip")])
    sources = jnp.arange(EPISODE_WINDOW, dtype=jnp.int32) + ended_count
    kept_episodes = recent_episodes.take(sources, 1, mode="clip")
    return jnp.where(sources < EPISODE_WINDOW, kept_episodes, new_episodes), ended_count


def _to_float64(packed: PackedFloat64) -> jax.Array:
    return jax.lax.bitcast_convert_type(packed, jnp.float64)


def _to_packed(values: jax.Array) -> PackedFloat64:
    return jax.lax.bitcast_convert_type(values, jnp.uint32)
