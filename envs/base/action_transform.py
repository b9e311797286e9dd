"""The mapping from a policy's actions to an env's, for training and inference, in NumPy and JAX.

A policy numbers discrete categories from zero, and treats every continuous dimension as spanning [-1, 1].
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space, spaces

from covey.core.pytree import Array, PyTree
from covey.envs.base.spaces import SpaceLayout, get_discrete_range

_UNBOUNDED_THRESHOLD = 1e15  # many envs write "unbounded" as the largest number of their dtype

type _LeafTransform = Callable[[Array], Array]


class ActionTransform:
    """The mapping from a policy's actions into the action space `space`."""

    def __init__(self, space: Space) -> None:
        self.layout = SpaceLayout(space, "action")
        self._leaf_transforms = [_make_leaf_transform(leaf.space) for leaf in self.layout.leaves]

    def __call__(self, action: PyTree) -> PyTree:
        """Return the env's representation of a policy's `action`, which may have leading batch axes."""
        return self.layout.unflatten(self.transform_leaves(self.layout.flatten(action)))

    def transform_leaves(self, leaves: Sequence[Array]) -> list[Any]:
        """Transform a list that starts with the leaves of an action. Any further items are ignored."""
        return [transform(leaf) for transform, leaf in zip(self._leaf_transforms, leaves)]

    def invert_leaves(self, leaves: list[np.ndarray]) -> list[np.ndarray]:
        """Convert the leaves of an action from the env's representation to a policy's."""
        return [_invert_leaf(leaf.space, values) for leaf, values in zip(self.layout.leaves, leaves)]

    def sample_leaves(self, rng: np.random.Generator, shape: tuple[int, ...]) -> list[np.ndarray]:
        """Sample the [*shape, ...] leaves of uniformly random actions, in a policy's representation."""
        samples = []
        for leaf in self.layout.leaves:
            if isinstance(leaf.space, spaces.Box):
                samples.append(quantize_action(rng.uniform(-1, 1, shape + leaf.shape)))
            else:
                cardinality = get_discrete_range(leaf.space).cardinality
                samples.append(rng.integers(cardinality, size=shape + leaf.shape, dtype=np.int32))
        return samples

    def make_zero_action(self) -> PyTree:
        """Return one action of JAX zeros, in a policy's representation."""
        return self.layout.unflatten([jnp.asarray(leaf) for leaf in self.layout.make_zeros()])


def quantize_action(action: np.ndarray) -> np.ndarray:
    """Round a continuous action to a multiple of 1/256.

    Such an action is short as text, and has the same effect on most envs as a float32 and as a float64.
    """
    return ((action * 256).round() / 256).astype(np.float32)


def is_bounded(space: Space) -> bool:
    """Return whether `space` is a Box with finite bounds, so that [-1, 1] maps onto all of it."""
    if not isinstance(space, spaces.Box):
        return False
    return bool(np.abs([space.low, space.high]).max() < _UNBOUNDED_THRESHOLD)


def _make_leaf_transform(space: Space) -> _LeafTransform:
    if isinstance(space, spaces.Box):
        return _make_box_transform(space)
    start = get_discrete_range(space).start
    return lambda index: _cast_to_space_dtype(index + start, space)


def _make_box_transform(space: spaces.Box) -> _LeafTransform:
    is_integer = not np.issubdtype(space.dtype, np.floating)
    compute_dtype = np.float32 if space.dtype == np.float32 else np.float64
    low: np.ndarray = space.low.astype(compute_dtype)
    high: np.ndarray = space.high.astype(compute_dtype)
    center, radius = (array.astype(compute_dtype) for array in _compute_center_and_radius(space))
    needs_rescaling = (center != 0).any() or (radius != 1).any()

    def transform_leaf(action: Array) -> Array:
        if needs_rescaling:
            action = action * radius + center
        action = action.clip(low, high)
        if is_integer:
            action = action.round()
        return _cast_to_space_dtype(action, space)

    return transform_leaf


def _invert_leaf(space: Space, values: np.ndarray) -> np.ndarray:
    if not isinstance(space, spaces.Box):
        return (values - get_discrete_range(space).start).astype(np.int32)
    center, radius = _compute_center_and_radius(space)
    return ((values - center) / np.where(radius > 0, radius, 1)).astype(np.float32)


def _compute_center_and_radius(space: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """Return the center and the half-width of the interval onto which [-1, 1] maps."""
    low = space.low.astype(np.float64)
    high = space.high.astype(np.float64)
    has_low = np.abs(low) < _UNBOUNDED_THRESHOLD
    has_high = np.abs(high) < _UNBOUNDED_THRESHOLD
    # A dimension with one bound gets an interval of width 2 at that bound. One with none keeps [-1, 1].
    interval_low = np.where(has_low, low, np.where(has_high, high - 2, -1))
    interval_high = np.where(has_high, high, interval_low + 2)
    return (interval_low + interval_high) / 2, (interval_high - interval_low) / 2


def _cast_to_space_dtype(values: Array, space: Space) -> Array:
    if isinstance(values, np.ndarray | np.generic):
        return values.astype(space.dtype)
    return values.astype(jax.dtypes.canonicalize_dtype(space.dtype))  # JAX's 64-bit types are off by default
