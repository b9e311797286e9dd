"""Keeping learned values correct when the reward scale changes, and stable when a reward is an outlier."""

import jax
import jax.numpy as jnp

from covey.core.pytree import PyTree
from covey.learners.algorithm import Metrics
from covey.learners.reward_normalization import RewardScaling, denormalize_values
from covey.learners.running_statistics import RunningMeanVariance

# The keys that lead to the output layer, in the parameters of a `Critic`, of DQN and of a `NetworkWithHead`.
_OUTPUT_KEYS = ("network", "top")

# In normalized units.
_MAX_TD_ERROR = 1024.0
_MAX_RETURN_STD = 128.0


def scale_output_layer(params: PyTree, factor: jax.Array) -> PyTree:
    """Multiply a network's outputs by `factor`, as PopArt does (van Hasselt et al. 2016)."""
    if isinstance(params, list):
        return [*params[:-1], jax.tree.map(lambda leaf: factor * leaf, params[-1])]
    key = next(key for key in _OUTPUT_KEYS if key in params)
    return params | {key: scale_output_layer(params[key], factor)}


def scale_statistics(statistics: RunningMeanVariance, factor: jax.Array) -> RunningMeanVariance:
    """Return the statistics of the same values multiplied by `factor`.

    A falling scale enlarges them only up to a limit. They cover the whole run, so the large rewards of the
    past would otherwise push a critic's targets below its precision.
    """
    factor = jnp.minimum(factor, jnp.maximum(_MAX_RETURN_STD / statistics.std, 1))
    return statistics._replace(
        mean=jax.tree.map(lambda leaf: factor * leaf, statistics.mean),
        variance=jax.tree.map(lambda leaf: factor**2 * leaf, statistics.variance),
    )


def denormalize_mean_q(
    metrics: Metrics, scaling: RewardScaling | None, q_unit: jax.Array | float = 1.0
) -> Metrics:
    """Convert `mean_q` to the env's units. It is in multiples of `q_unit` normalized rewards."""
    if "mean_q" not in metrics:  # a subclass's loss may omit it
        return metrics
    return metrics | {"mean_q": denormalize_values(q_unit * metrics["mean_q"], scaling)}


def compute_squared_errors(td_errors: jax.Array, is_normalized: bool) -> jax.Array:
    """Return `td_errors` squared. With normalized rewards, an outlier's loss is linear, as in Huber's.

    `optax.huber_loss` would round the gradient of a small error to the precision of its large threshold.
    """
    if not is_normalized:
        return td_errors**2
    clipped_errors = jax.lax.stop_gradient(jnp.clip(td_errors, -_MAX_TD_ERROR, _MAX_TD_ERROR))
    return clipped_errors * (2 * td_errors - clipped_errors)
