"""Sampling an env's observations at full precision, to summarize their offsets, units and kinds."""

import contextlib
from collections.abc import Callable

import jax
import numpy as np
from gymnasium import spaces

from covey.core.compilation import jit
from covey.core.errors import EnvError
from covey.envs.base.observation_summary import (
    FLOAT32_TOLERANCE,
    ObservationSummary,
    is_conclusive,
    summarize_observations,
)
from covey.envs.base.spaces import SpaceLayout, SpaceLeaf, is_image
from covey.envs.jax_envs.base import JaxEnv
from covey.envs.vector.env_batch import EnvBatch
from covey.envs.vector.env_calls import wrap_env_errors
from covey.envs.vector.rollout_buffer import RolloutBuffer

_EXTRA_STEPS = 64
_JAX_RESET_COUNT = 32


def probe_observations(
    batch: EnvBatch, buffers: list[RolloutBuffer], collect_rollout: Callable[[int], RolloutBuffer]
) -> ObservationSummary:
    """Summarize the observations of Python envs.

    Args:
        batch: The envs, which store their observations at full precision.
        buffers: The rollouts that they have produced.
        collect_rollout: Takes a number of further steps. It is called only if `buffers` are inconclusive.
    """
    summary = _summarize_rollouts(batch, buffers)
    if not is_conclusive(batch.observation_layout, summary):
        with contextlib.suppress(EnvError):  # if the failure recurs, the run reports it
            summary = _summarize_rollouts(batch, [*buffers, collect_rollout(_EXTRA_STEPS)])
    return summary


def probe_jax_observations(env: JaxEnv) -> ObservationSummary:
    """Summarize the initial observations of a JAX env, unless its space shows that no leaf needs it."""
    layout = SpaceLayout(env.observation_space, "observation", full_precision=True)
    if not any(map(_needs_jax_sample, layout.leaves)):
        return ObservationSummary()

    def sample_observation(key: jax.Array) -> list[jax.Array]:
        _, obs = env.reset(key)
        return [jax.numpy.asarray(values) for values in layout.flatten(obs)]

    with wrap_env_errors(type(env).__name__, "in reset"):
        keys = jax.random.split(jax.random.key(0), _JAX_RESET_COUNT)
        obs = layout.unflatten(jax.device_get(jit(jax.vmap(sample_observation), optimize=False)(keys)))
    samples = [leaf.extract_checked(obs, (_JAX_RESET_COUNT,)) for leaf in layout.leaves]
    return summarize_observations(layout, samples)


def _summarize_rollouts(batch: EnvBatch, buffers: list[RolloutBuffer]) -> ObservationSummary:
    """Summarize the observations of the rollouts and the current ones, except those of inactive columns."""
    samples = []
    for index, current_values in enumerate(batch.obs):
        past_values = [buffer.obs[index][:-1][buffer.valid] for buffer in buffers]
        samples.append(np.concatenate([*past_values, current_values[~batch.is_inactive]]))
    return summarize_observations(batch.observation_layout, samples)


def _needs_jax_sample(leaf: SpaceLeaf) -> bool:
    """Return whether a leaf may hold codes, or values that float32 cannot resolve."""
    space = leaf.space
    if not isinstance(space, spaces.Box):
        return False
    if leaf.raw_dtype.kind == "f":
        return jax.dtypes.canonicalize_dtype(space.dtype) == np.float64
    largest_bound = np.abs([space.low, space.high], dtype=float).max(initial=0)
    return is_image(space) or largest_bound > FLOAT32_TOLERANCE.max_offset
