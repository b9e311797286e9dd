"""Observation statistics that are estimated by small steps on bounded residuals, which can be made private.

A private sum of raw observations would need their range, which is itself a fact about the data. These steps
adapt to any range, because the standard deviation changes multiplicatively.
"""

import jax
import jax.numpy as jnp

from covey.core.pytree import PyTree, flatten_with_paths
from covey.learners.running_statistics import CompensatedSum, Statistics

_MAX_Z_SCORE = 2
_EXPECTED_ABS_Z_SCORE = 0.78  # E|z| for a standard normal z that is clipped to ±2


def get_residual_shapes(statistics: Statistics) -> dict[str, jax.ShapeDtypeStruct]:
    """Return the shapes of the result of `compute_residuals`."""
    return {
        path: jax.ShapeDtypeStruct((2, *stats.mean.high.shape), jnp.float32)
        for path, stats in statistics.items()
    }


def compute_residuals(statistics: Statistics, obs: PyTree) -> dict[str, jax.Array]:
    """Measure how far the statistics are from those of a sample.

    Args:
        statistics: The current estimates.
        obs: N observations, [N, ...].

    Returns:
        For each leaf with statistics, a [2, ...] array in z-score units: the amount by which its mean is too
        low, and the amount by which its standard deviation is too small.
    """
    leaves = flatten_with_paths(obs)
    z_scores = {
        path: stats.normalize(leaves[path]).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)
        for path, stats in statistics.items()
    }
    return {
        path: jnp.stack([z_score.mean(0), jnp.abs(z_score).mean(0) - _EXPECTED_ABS_Z_SCORE])
        for path, z_score in z_scores.items()
    }


def apply_residuals(
    statistics: Statistics, residuals: dict[str, jax.Array], progress: jax.Array
) -> Statistics:
    """Move the statistics one step along the noisy mean of `compute_residuals`.

    The step size decays early in the run, so that the networks can converge on stationary inputs.
    """
    step_size = 0.3 * (1 - progress) ** 6
    updated = {}
    for path, stats in statistics.items():
        mean_residual, std_residual = residuals[path].clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)
        variance = (stats.variance.high * jnp.exp(2 * step_size * std_residual)).clip(1e-8, 1e30)
        mean = stats.mean.add(step_size * mean_residual * stats.std)
        weight = stats.weight.add(jnp.float32(1))
        updated[path] = stats._replace(
            weight=weight, mean=mean, variance=CompensatedSum(variance, stats.variance.low)
        )
    return updated
