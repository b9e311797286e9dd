"""Distances between the observations of walkers. They accept both NumPy and JAX arrays."""

import functools
from typing import Any

import jax

from covey.core.pytree import Array, PyTree

_MAX_EXPONENT_GAP = 10  # in base 2, between the features of a leaf that count as having one unit
_JITTER_EPSILONS = 4


def euclidean_distance(first: PyTree, second: PyTree) -> Array:
    """Compute the [N] distances between the rows of two batches.

    Each leaf's squared distance is divided by its mean over the batch, so that no leaf dominates.
    """
    return _compute_distance(first, second, is_balanced=False)


def balanced_distance(first: PyTree, second: PyTree) -> Array:
    """Compute `euclidean_distance`, with each feature of a much smaller unit scaled up to the largest."""
    return _compute_distance(first, second, is_balanced=True)


def _compute_distance(first: PyTree, second: PyTree, is_balanced: bool) -> Array:
    xp = jax.tree.leaves(first)[0].__array_namespace__()
    terms = []
    for leaves in zip(jax.tree.leaves(first), jax.tree.leaves(second)):
        first_rows, second_rows = (leaf.reshape(len(leaf), -1) for leaf in leaves)
        if first_rows.dtype.itemsize == 1:  # bytes share one unit, and their squares are within range
            difference = first_rows.astype(float) - second_rows.astype(float)
        else:
            difference = _compute_scaled_difference(xp, first_rows, second_rows, is_balanced)
        squared_distance = (difference * difference).sum(-1)
        mean = xp.where(xp.isfinite(squared_distance), squared_distance, 0).mean()
        terms.append(squared_distance / xp.where(mean > 0, mean, 1))
    return xp.sqrt(functools.reduce(xp.add, terms))


def _compute_scaled_difference(xp: Any, first: Any, second: Any, is_balanced: bool) -> Array:
    """Return the absolute [N, features] differences, scaled by powers of two to at most 1."""
    is_integer = first.dtype.kind in "iu"
    if is_integer:  # a cast before the subtraction would round large values
        difference = xp.maximum(first, second) - xp.minimum(first, second)
        difference = difference.astype(f"uint{8 * first.dtype.itemsize}").astype(float)
    else:
        difference = xp.abs(first.astype(float) - second.astype(float))
    spread = xp.where(xp.isfinite(difference), difference, 0).max(0, initial=0)
    exponent = xp.frexp(spread.max(initial=0))[1]
    if is_balanced:
        jitter = 0 if is_integer else _JITTER_EPSILONS * xp.finfo(first.dtype).eps * xp.abs(first).max(0)
        feature_exponents = xp.frexp(spread)[1]
        has_smaller_unit = (spread > jitter) & (feature_exponents < exponent - _MAX_EXPONENT_GAP)
        exponent = xp.where(has_smaller_unit, feature_exponents, exponent)
    return xp.ldexp(difference, -exponent)
