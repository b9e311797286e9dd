"""Running means and variances that stay accurate over long runs, using only float32."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from covey.core.errors import InputError
from covey.core.pytree import (
    Array,
    PyTree,
    check_prefixes_exist,
    flatten_with_paths,
    has_path_prefix,
)
from covey.core.schema import storage_keys
from covey.learners.parallel import all_reduce_sum

_EPSILON = 1e-8  # added to a variance
_ROUNDING_ERROR = 2.0**-22  # relative; two to four units in the last place of a float32
_EXPONENT_STEP = 40
_MAX_EXPONENT_STEPS = 3
_FACTORS = [
    2.0 ** (-_EXPONENT_STEP * steps) for steps in range(-_MAX_EXPONENT_STEPS, _MAX_EXPONENT_STEPS + 1)
]


@storage_keys("high", "low")
class CompensatedSum(NamedTuple):
    """The number `high + low`, with 48 bits of precision. A single float32 cannot count beyond 2**24."""

    high: jax.Array
    low: jax.Array  # the rounding error of `high`

    def add(self, term: jax.Array) -> CompensatedSum:
        """Return the sum of this number and `term`."""
        rounded, error = _two_sum(self.high, term)
        return _two_sum(rounded, error + self.low)


def _two_sum(a: jax.Array, b: jax.Array) -> CompensatedSum:
    """Return the rounded sum and its exact rounding error, by Knuth's TwoSum algorithm."""
    rounded = a + b
    b_rounded = rounded - a
    return CompensatedSum(rounded, (a - (rounded - b_rounded)) + (b - b_rounded))


@storage_keys("weight", "mean", "variance")
class RunningMeanVariance(NamedTuple):
    """The elementwise mean and variance of all rows so far. Before the first row they are 0 and 1."""

    weight: CompensatedSum  # [] the total weight of the rows, which is their count if they are unweighted
    mean: CompensatedSum  # [...]
    variance: CompensatedSum  # [...]

    @classmethod
    def create(cls, shape: tuple[int, ...] = ()) -> RunningMeanVariance:
        """Return the statistics of no rows, for rows of the given shape."""
        zero = jnp.zeros((), jnp.float32)
        zeros = jnp.zeros(shape, jnp.float32)
        return cls(CompensatedSum(zero, zero), CompensatedSum(zeros, zeros), CompensatedSum(zeros + 1, zeros))

    @property
    def std(self) -> jax.Array:
        """The standard deviation, which is never zero."""
        return jnp.sqrt(self.variance.high + _EPSILON)

    def normalize(self, values: Array, name: str = "the value") -> jax.Array:
        """Return the z-scores of `values`, [*batch, ...]. `name` identifies them in an error message."""
        _check_shape(values, self.mean.high.shape, name)
        return (values - self.mean.high - self.mean.low) / self.std

    def denormalize(self, values: jax.Array) -> jax.Array:
        """Invert `normalize`."""
        return values * self.std + self.mean.high

    def update(
        self, values: Array, weights: Array | None = None, name: str = "the value"
    ) -> RunningMeanVariance:
        """Add the rows of all devices.

        Args:
            values: This device's rows, [*batch, ...].
            weights: A weight or a validity flag for each row, [*batch]. By default each weight is 1.
            name: Identifies `values` in an error message.

        Returns:
            The updated statistics.

        Raises:
            InputError: The shape of `values` does not match the statistics or the weights.
        """
        batch_shape = _check_shape(values, self.mean.high.shape, name, weights)
        rows = values.reshape(math.prod(batch_shape), self.mean.high.size).astype(jnp.float32)
        row_weights = jnp.ones(len(rows)) if weights is None else weights.ravel().astype(jnp.float32)
        total_weight = all_reduce_sum(row_weights.sum())

        def compute_mean(columns: Array) -> jax.Array:
            weighted_sum = all_reduce_sum((row_weights[:, None] * columns).sum(0))
            return weighted_sum / jnp.where(total_weight > 0, total_weight, 1)

        # Residuals from an approximate mean lose no precision, even for values far from zero.
        approximate_mean = compute_mean(rows)
        mean_correction = compute_mean(rows - approximate_mean)
        variance = compute_mean((rows - approximate_mean - mean_correction) ** 2)
        flat_stats = RunningMeanVariance(
            weight=CompensatedSum(total_weight, jnp.zeros_like(total_weight)),
            mean=_two_sum(approximate_mean, mean_correction),
            variance=CompensatedSum(variance, jnp.zeros_like(variance)),
        )
        batch_stats = jax.tree.map(
            lambda new, old: jnp.reshape(new, old.shape).astype(old.dtype), flat_stats, self
        )
        is_batch_empty = total_weight == 0
        merged = optax.tree.where(self.weight.high == 0, batch_stats, self._merge(batch_stats))
        return optax.tree.where(is_batch_empty, self, merged)

    def _merge(self, other: RunningMeanVariance) -> RunningMeanVariance:
        """Combine two sets of statistics by the pairwise update of Chan, Golub and LeVeque."""
        weight = self.weight.add(other.weight.high)
        fraction = other.weight.high / weight.high
        mean_delta = (other.mean.high - self.mean.high) + (other.mean.low - self.mean.low)
        variance_delta = other.variance.high - self.variance.high + (1 - fraction) * mean_delta**2
        mean = self.mean.add(fraction * mean_delta)
        variance = self.variance.add(fraction * variance_delta)
        return RunningMeanVariance(weight, mean, variance)


@storage_keys("weight", "mean", "variance", "factor")
class ScaledMeanVariance(NamedTuple):
    """Running statistics whose z-scores do not depend on the unit of the rows, over all of float32's range.

    `mean` and `variance` are those of the rows times `factor`, which keeps their squares within range. It is
    a power of two, so it causes no rounding, and it is 1 for magnitudes from 2**-20 to 2**20.
    """

    weight: CompensatedSum  # []
    mean: CompensatedSum  # [...]
    variance: CompensatedSum  # [...]
    factor: jax.Array  # [...]

    @classmethod
    def create(cls, shape: tuple[int, ...] = ()) -> ScaledMeanVariance:
        """Return the statistics of no rows, for rows of the given shape."""
        return cls(*RunningMeanVariance.create(shape), jnp.ones(shape, jnp.float32))

    @property
    def std(self) -> jax.Array:
        """The standard deviation of the scaled rows. It is positive, and above their rounding errors."""
        variance = self.variance.high
        epsilon = jnp.minimum(_EPSILON * jnp.square(self.factor), variance / 100)
        variance = variance + jnp.maximum(epsilon, self._rounding_variance)
        return jnp.sqrt(jnp.where(variance > 0, variance, _EPSILON))

    @property
    def constant_input(self) -> jax.Array:
        """[] The value to add to each z-score: 0 unless every feature is constant, and then of norm 1.

        A constant has a z-score of 0, and an input of all zeros gives a network's weights no gradient.
        """
        variance = self.variance.high
        constancy = jnp.where(variance > 0, 1 - variance / self._rounding_variance, 1).clip(min=0)
        return constancy.min(initial=1) / math.sqrt(max(variance.size, 1))

    @property
    def _rounding_variance(self) -> jax.Array:
        return jnp.square(_ROUNDING_ERROR * self.mean.high)

    def normalize(self, values: Array, name: str = "the value") -> jax.Array:
        """Return the z-scores of `values`, [*batch, ...]. `name` identifies them in an error message."""
        _check_shape(values, self.factor.shape, name)
        return (values * self.factor - self.mean.high - self.mean.low) / self.std

    def update(
        self, values: Array, weights: Array | None = None, name: str = "the value"
    ) -> ScaledMeanVariance:
        """Add the rows of all devices, as `RunningMeanVariance.update` does."""
        batch_shape = _check_shape(values, self.factor.shape, name, weights)
        values = values.astype(jnp.float32)
        if weights is not None:  # a placeholder row must not determine the unit
            values = jnp.where(weights.reshape(batch_shape + (1,) * self.factor.ndim) > 0, values, 0)
        magnitude = jnp.abs(values).max(tuple(range(len(batch_shape))), initial=0)
        magnitude = all_reduce_sum(magnitude.clip(max=2.0**100))  # the sum is near enough to the maximum
        exponent_steps = jnp.round(jnp.frexp(magnitude)[1] / _EXPONENT_STEP).astype(jnp.int32)
        batch_factor = jnp.asarray(_FACTORS, jnp.float32)[_MAX_EXPONENT_STEPS + exponent_steps]

        is_unit_unknown = (self.weight.high == 0) | ((self.mean.high == 0) & (self.variance.high == 0))
        factor = jnp.where(is_unit_unknown, batch_factor, jnp.minimum(batch_factor, self.factor))
        factor = jnp.where(magnitude > 0, factor, self.factor)
        ratio = jnp.where(is_unit_unknown, 1, factor / self.factor)
        stats = RunningMeanVariance(
            self.weight,
            mean=jax.tree.map(lambda part: part * ratio, self.mean),
            variance=jax.tree.map(lambda part: part * ratio * ratio, self.variance),
        )
        return ScaledMeanVariance(*stats.update(values * factor, weights, name), factor)


def _check_shape(
    values: Array, row_shape: tuple[int, ...], name: str, weights: Array | None = None
) -> tuple[int, ...]:
    """Check that `values` is a batch of rows of `row_shape`, and return its batch shape."""
    batch_shape = values.shape[: max(values.ndim - len(row_shape), 0)] if weights is None else weights.shape
    expected_shape = batch_shape + row_shape
    if values.shape != expected_shape:
        raise InputError(f"{name} has shape {values.shape}, but its statistics expect {expected_shape}")
    return batch_shape


LeafStatistics = RunningMeanVariance | ScaledMeanVariance

Statistics = dict[str, LeafStatistics]
"""The statistics of a pytree's leaves, by path. Leaves without an entry are not normalized."""


def init_statistics(
    example: PyTree,
    paths: tuple[str, ...] | None = None,
    statistics_class: type[LeafStatistics] = RunningMeanVariance,
) -> Statistics:
    """Create empty statistics for a pytree.

    Args:
        example: One row, which provides the shapes.
        paths: The leaves or subtrees to keep statistics of. The default is all leaves.
        statistics_class: The class of each leaf's statistics.

    Returns:
        The statistics of each selected leaf.

    Raises:
        InputError: One of `paths` is not in `example`.
    """
    leaves = flatten_with_paths(example)
    if paths is not None:
        check_prefixes_exist(paths, leaves)
        leaves = {path: leaf for path, leaf in leaves.items() if has_path_prefix(path, paths)}
    return {path: statistics_class.create(leaf.shape) for path, leaf in leaves.items()}


def update_statistics(statistics: Statistics, batch: PyTree, weights: Array | None = None) -> Statistics:
    """Add the rows of each leaf of `batch` that has statistics.

    Raises:
        InputError: `batch` lacks such a leaf, or has one of the wrong shape.
    """
    leaves = flatten_with_paths(batch)
    if missing_paths := statistics.keys() - leaves.keys():
        raise InputError(f"the batch lacks the leaves {sorted(missing_paths)}, which its statistics expect")
    return {path: stats.update(leaves[path], weights, repr(path)) for path, stats in statistics.items()}


def normalize_tree(statistics: Statistics, batch: PyTree, limit: float = 10.0) -> PyTree:
    """Replace each leaf of `batch` that has statistics by its z-scores, clipped to ±`limit`."""
    leaves = []
    for path, leaf in flatten_with_paths(batch).items():
        if (stats := statistics.get(path)) is not None:
            leaf = stats.normalize(leaf, repr(path))
            if isinstance(stats, ScaledMeanVariance):
                leaf += stats.constant_input
            leaf = leaf.clip(-limit, limit)
        leaves.append(leaf)
    return jax.tree.unflatten(jax.tree.structure(batch), leaves)
