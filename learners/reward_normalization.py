"""Reward normalization, which makes learning independent of the units of an env's rewards.

Rewards are divided by a power of two, so the division is exact and rewards of ±1 are unchanged. That scale is
estimated from a histogram of the rewards' binary exponents, which neither overflows nor underflows.
"""

import math
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp

from covey.core.pytree import Array
from covey.core.schema import storage_keys
from covey.core.setting_types import StoredDefault
from covey.envs.base.transition import Transition
from covey.learners.parallel import all_reduce_sum, compute_row_weights

_EXPONENT_COUNT = 256  # the biased exponents of float32. Zero has the exponent 0
_MANTISSA_BITS = 23
_WEIGHT_RESOLUTION = 64  # importance weights are counted as integers, whose sum has no rounding
_HISTORY_SIZE = 2.0**17  # the maximum number of earlier rewards that the histogram represents

# The largest rewards are outliers if they are rarer than these fractions of the nonzero rewards. The scale
# rises for rewards that pass the first threshold, and falls again only when they are below the second.
_OUTLIER_FRACTIONS = (1 / 256, 1 / 1024)
_MAX_OUTLIER_EXPONENT = 9  # in the estimate, an outlier counts as at most 2**9 times the other rewards
EXTREME_REWARD_EXPONENT = 15  # and one above 2**15 times them is left out

# The histogram restarts if all rewards stay below this fraction of their former size for this many steps of
# each env, which is longer than most episodes.
_SMALL_REWARD_FRACTION = 1 / 32
_MAX_SMALL_REWARD_STEPS = 1024

_MAX_REWARD = 2.0**40  # after normalization, so that squared returns fit in float32
_MAX_CORRECTION = 8.0  # a larger factor would mostly amplify a critic's approximation error
_MAX_RELATIVE_PRIORITY = 16.0

# Rewards have an offset if they all lie within the first fraction of their mean, but not within the second,
# which covers the rounding error of constant rewards.
_MAX_RELATIVE_SPREAD = 1 / 8
_MIN_RELATIVE_SPREAD = 2.0**-19


@dataclass(frozen=True)
class RewardSettings:
    """The settings of an algorithm that learns from rewards."""

    normalize_rewards: Annotated[bool, StoredDefault(False)] = True
    """Reward normalization: learn in units estimated from the rewards, so that their scale is irrelevant."""


@storage_keys("scale", "offset")
class RewardUnits(NamedTuple):
    """The map from a normalized value V to the env's units, scale × V + offset."""

    scale: jax.Array  # [] a power of two, or 0 until a reward is nonzero
    offset: jax.Array  # []

    @property
    def divisor(self) -> jax.Array:
        """The scale, or 1 while all rewards have been zero."""
        return jnp.where(self.scale > 0, self.scale, 1)


@storage_keys("units", "exponent_counts", "small_reward_steps")
class RewardScaling(NamedTuple):
    """The state of a `RewardNormalizer`."""

    units: RewardUnits
    exponent_counts: jax.Array  # [256] recent nonzero rewards per env step, by rounded binary exponent
    small_reward_steps: jax.Array  # [] consecutive time steps whose rewards were all far below the scale


class NormalizedBatch(NamedTuple):
    """The result of `RewardNormalizer.normalize`."""

    batch: Transition  # with normalized rewards
    scaling: RewardScaling | None
    correction: jax.Array | None  # [] the factor that converts earlier normalized values to the new scale


class RewardNormalizer:
    """Divides rewards by the root mean square of the recent nonzero ones, and removes a dominant offset.

    Neither step changes which policy is optimal. The offset is removed by potential-based shaping (Ng et al.
    1999) with a constant potential, so a termination still forfeits it.

    Args:
        discount: The discount factor with which the algorithm bootstraps. With 1, no offset is removed.
        enabled: Whether to normalize. If not, the scaling is None and batches pass unchanged.
        magnitude: The root mean square of the normalized rewards, as a power of two.
        tolerance: The factor by which it may differ from `magnitude` before the scale changes. The scale
            starts at 1, so rewards within that range are unchanged.
    """

    def __init__(
        self, discount: float = 1.0, enabled: bool = True, magnitude: float = 1.0, tolerance: float = 1.0
    ) -> None:
        self._discount = discount
        self._enabled = enabled
        self._magnitude = magnitude
        self._tolerance = tolerance

    def init(self) -> RewardScaling | None:
        """Return the initial scaling, to keep in the learner state."""
        if not self._enabled:
            return None
        units = RewardUnits(scale=jnp.float32(0), offset=jnp.float32(0))
        return RewardScaling(units, jnp.zeros(_EXPONENT_COUNT, jnp.float32), jnp.int32(0))

    def normalize(self, scaling: RewardScaling | None, batch: Transition) -> NormalizedBatch:
        """Add the rewards of all devices to the histogram, and normalize them.

        Args:
            scaling: The result of `init`, or the scaling from the previous call.
            batch: This device's shard of a batch, with rewards in the env's units.

        Returns:
            The normalized batch, the new scaling, and the factor by which to multiply any values that were
            learned before this call. Without normalization, the last two are None.
        """
        if scaling is None:
            return NormalizedBatch(batch, None, None)
        old_scale, offset = scaling.units
        has_scale = old_scale > 0
        reward = batch.reward
        if self._discount < 1:
            offset_fractions = self._compute_offset_fractions(batch)
            offset = jnp.where(has_scale, offset, _estimate_offset(batch, offset_fractions))
            reward = reward - offset * offset_fractions

        batch_counts = _count_exponents(batch._replace(reward=reward))
        small_reward_steps = self._count_small_reward_steps(scaling, batch_counts, len(reward))
        old_counts = jnp.where(small_reward_steps < _MAX_SMALL_REWARD_STEPS, scaling.exponent_counts, 0)
        decay = _HISTORY_SIZE / jnp.maximum(old_counts.sum(), _HISTORY_SIZE)
        counts = decay * old_counts + batch_counts
        scale = jnp.where(counts.any(), self._select_scale(counts, scaling.units), old_scale)

        units = RewardUnits(scale, offset)
        reward = (reward / units.divisor).clip(-_MAX_REWARD, _MAX_REWARD)
        correction = old_scale / units.divisor
        correction = jnp.where(has_scale & (correction <= _MAX_CORRECTION), correction, 1)
        scaling = RewardScaling(units, counts, small_reward_steps)
        return NormalizedBatch(batch._replace(reward=reward), scaling, correction)

    def compute_priorities(self, td_errors: jax.Array) -> jax.Array:
        """Return replay priorities from absolute TD errors, limited so that no outlier fills the batches."""
        if not self._enabled:
            return td_errors
        return jnp.minimum(td_errors, _MAX_RELATIVE_PRIORITY * self._magnitude * self._tolerance)

    def _compute_offset_fractions(self, batch: Transition) -> jax.Array:
        """Return the fraction of a constant value that each row's reward holds: 1 − its discount."""
        log_discount = math.log(self._discount) if self._discount else -math.inf
        duration = 1 if batch.duration is None else batch.duration
        return jnp.where(batch.terminated, 1, -jnp.expm1(log_discount * duration))

    def _count_small_reward_steps(
        self, scaling: RewardScaling, batch_counts: jax.Array, step_count: int
    ) -> jax.Array:
        """Advance `small_reward_steps` by a batch. One whose rewards are all zero does not count."""
        threshold = _SMALL_REWARD_FRACTION * self._magnitude / self._tolerance * scaling.units.scale
        is_large = _to_power_of_two(jnp.arange(_EXPONENT_COUNT)) >= threshold
        small_reward_steps = scaling.small_reward_steps + step_count * batch_counts.any()
        return jnp.where((is_large * batch_counts).any(), 0, small_reward_steps)

    def _select_scale(self, counts: jax.Array, units: RewardUnits) -> jax.Array:
        lower_bound, upper_bound = (_estimate_magnitude(counts, fraction) for fraction in _OUTLIER_FRACTIONS)
        new_scale = jnp.clip(units.scale, lower_bound / self._magnitude, upper_bound / self._magnitude)
        ratio = new_scale / units.divisor
        is_tolerated = (ratio >= 1 / self._tolerance) & (ratio <= self._tolerance)
        return jnp.where(is_tolerated, units.divisor, new_scale)


def denormalize_values(values: jax.Array, scaling: RewardScaling | None) -> jax.Array:
    """Convert discounted returns of normalized rewards, such as V or Q, to the env's units."""
    if scaling is None:
        return values
    return scaling.units.scale * values + scaling.units.offset


def _estimate_offset(batch: Transition, offset_fractions: jax.Array) -> jax.Array:
    """Return the value of the mean reward forever, if the rewards differ little from it, and otherwise 0.

    Where episodes terminate, a constant reward is part of the task, and so is not an offset.
    """
    values = batch.reward / offset_fractions
    row_weights = compute_row_weights(batch.valid, values.shape)
    mean = all_reduce_sum((row_weights * values).sum())
    mean += all_reduce_sum((row_weights * (values - mean)).sum())  # corrects the rounding of a long sum
    deviations = jnp.abs(values - mean)
    is_distant = batch.terminated | (deviations > _MAX_RELATIVE_SPREAD * jnp.abs(mean))
    is_distinct = deviations > _MIN_RELATIVE_SPREAD * jnp.abs(mean)
    distant_count, distinct_count = all_reduce_sum(
        ((is_distant & batch.valid_mask).sum(), (is_distinct & batch.valid_mask).sum())
    )
    return jnp.where((distant_count == 0) & (distinct_count > 0), mean, 0)


def _count_exponents(batch: Transition) -> jax.Array:
    """Return the histogram of the nonzero rewards per env step on all devices, by rounded exponent."""
    reward = batch.reward if batch.duration is None else batch.reward / jnp.maximum(batch.duration, 1)
    magnitudes = jnp.abs(reward).astype(jnp.float32) * math.sqrt(2)  # so that truncation rounds to nearest
    exponents = jax.lax.bitcast_convert_type(magnitudes, jnp.int32) >> _MANTISSA_BITS
    weights: Array = jnp.where(batch.valid_mask & (exponents > 0), _WEIGHT_RESOLUTION, 0)
    if batch.weight is not None:
        weights = jnp.ceil(weights * batch.weight)
    counts = jnp.bincount(exponents.ravel(), weights.ravel().astype(jnp.uint32), length=_EXPONENT_COUNT)
    return all_reduce_sum(counts.astype(jnp.float32)) / _WEIGHT_RESOLUTION


def _estimate_magnitude(counts: jax.Array, outlier_fraction: float) -> jax.Array:
    """Return the power of two nearest to a histogram's root mean square, with its outliers winsorized."""
    cumulative_counts = counts.cumsum()
    total_count = cumulative_counts[-1]
    quantile_exponent = jnp.argmax(cumulative_counts >= (1 - outlier_fraction) * total_count)
    relative_exponents = jnp.arange(_EXPONENT_COUNT) - quantile_exponent
    counts = jnp.where(relative_exponents > EXTREME_REWARD_EXPONENT, 0, counts)
    relative_exponents = jnp.minimum(relative_exponents, _MAX_OUTLIER_EXPONENT)
    mean_square = (counts * 4.0**relative_exponents).sum() / jnp.where(total_count > 0, total_count, 1)
    return _to_power_of_two(quantile_exponent + jnp.round(jnp.log2(mean_square) / 2))


def _to_power_of_two(exponent: jax.Array) -> jax.Array:
    """Return the finite, nonzero float32 that is nearest to having this biased exponent."""
    finite_exponent = exponent.clip(1, _EXPONENT_COUNT - 2).astype(jnp.int32)
    return jax.lax.bitcast_convert_type(finite_exponent << _MANTISSA_BITS, jnp.float32)
