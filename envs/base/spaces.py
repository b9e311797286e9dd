"""Gymnasium spaces as pytrees of arrays."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from gymnasium import Space, spaces

from covey.core.errors import InputError
from covey.core.pytree import PyTree, flatten_with_paths
from covey.envs.base import casting
from covey.envs.base.rescaling import Rescaling, StoredBox, cast_saturating, keep_precision
from covey.envs.base.space_io import space_to_json

_LEAF_SPACE_TYPES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class DiscreteRange(NamedTuple):
    """The values that each entry of a discrete space can take: `start` to `start + cardinality - 1`."""

    cardinality: np.ndarray  # [*space.shape]
    start: np.ndarray  # [*space.shape]


class SpaceLeaf(NamedTuple):
    """One Box, Discrete, MultiDiscrete or MultiBinary space inside a possibly nested space."""

    name: str  # the role and the path, as in "observation/arm/0"
    keys: tuple[str | int, ...]  # the subscripts that lead from a value of the whole space to this leaf
    space: Any
    shape: tuple[int, ...]
    dtype: np.dtype  # in which Covey stores the leaf

    @property
    def rescaling(self) -> Rescaling | None:
        """The map to the stored values, if a cast to `dtype` would lose their precision."""
        return getattr(self.space, "rescaling", None)

    @property
    def raw_dtype(self) -> np.dtype:
        """The dtype of the env's values."""
        return self.rescaling.raw_dtype if self.rescaling else self.space.dtype

    def get_path(self, depth: int = 0) -> str:
        """Return the leaf's path without its role and its first `depth` keys."""
        parts = self.name.split("/")
        return "/".join(parts[depth + 1 :])

    def get_name_for_role(self, role: str) -> str:
        """Return the leaf's name under another role, such as a column of a dataset."""
        _, separator, path = self.name.partition("/")
        return role + separator + path

    def extract(self, value: Any) -> Any:
        """Return this leaf of `value`. The lookup is by key, so the order of a dict does not matter."""
        try:
            for key in self.keys:
                value = value[key]
        except LookupError, TypeError:
            raise InputError(f"{self.name} is missing, although the space declares it") from None
        return value

    def extract_checked(self, value: Any, batch_shape: tuple[int, ...] = ()) -> Any:
        """Return this leaf of an env's `value`, ready for an assignment to an array of `dtype`.

        Raises:
            InputError: The leaf is missing, its shape is not `batch_shape + self.shape`, or it has a value
                that its space's dtype cannot hold.
        """
        value = self.extract(value)
        is_category = type(self.space) is spaces.Discrete and isinstance(value, int | np.integer)
        if is_category and not batch_shape and int(value) in casting.INT32_RANGE:
            return value
        shape = self.get_value_shape(value)
        if shape != batch_shape + self.shape:
            raise InputError(
                f"{self.name} has shape {shape}, but its space requires {batch_shape + self.shape}"
            )
        if isinstance(value, jax.core.Tracer):  # it has no values to inspect
            is_number = isinstance(self.space, spaces.Box) and not is_image(self.space)
            if value.dtype.kind == "f" and not is_number:
                raise InputError(f"{self.name} has non-integer values, but its space is {self.space}")
            return self.encode(value)
        if not (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
            value = casting.to_numeric_array(value, self.name)
        integer_dtype = self.space.dtype if isinstance(self.space, spaces.Box) else self.dtype
        if integer_dtype.kind != "f" and value.dtype != integer_dtype:
            value = casting.cast_to_integers(value, integer_dtype, self.name, self.space)
        return self.encode(value)

    def encode(self, values: Any) -> Any:
        """Apply any `rescaling` to an env's [*batch, *shape] values. The caller casts them to `dtype`."""
        rescaling = self.rescaling
        return values if rescaling is None else rescaling.encode(values)

    def decode(self, stored: np.ndarray) -> np.ndarray:
        """Convert stored [*batch, *shape] values to the env's units and dtype."""
        if self.rescaling:
            return self.rescaling.decode(stored)
        return cast_saturating(stored, self.raw_dtype)

    def get_value_shape(self, leaf_value: Any) -> tuple[int, ...]:
        """Return the shape of a value that `extract` returned."""
        try:
            return leaf_value.shape if hasattr(leaf_value, "shape") else np.shape(leaf_value)
        except ValueError:
            raise InputError(f"{self.name} is not an array. Is it the (obs, info) pair from reset?") from None

    def get_placeholder_value(self) -> int | np.ndarray:
        """Return a value that passes validation, and broadcasts to `shape`."""
        return 0 if isinstance(self.space, spaces.Box) else get_discrete_range(self.space).start

    def make_placeholder(self, row_count: int) -> np.ndarray:
        """Return a [row_count, *shape] array of values that pass validation."""
        return np.full((row_count, *self.shape), self.get_placeholder_value(), self.dtype)


class SpaceLayout:
    """The leaves of a space in a fixed order, with conversions between a list of them and the pytree.

    Args:
        space: A Box, Discrete, MultiDiscrete or MultiBinary space, or nested Dict and Tuple spaces of them.
        role: The first component of each leaf's name, such as "observation" or "action".
        full_precision: Whether to store Box leaves without rounding, instead of as float32.

    Raises:
        InputError: The space is empty or unsupported.
    """

    def __init__(self, space: Space, role: str, full_precision: bool = False) -> None:
        self.space = space
        space_tree = _build_space_tree(keep_precision(space) if full_precision else space, role)
        keyed_spaces, self._structure = jax.tree.flatten_with_path(space_tree)
        names = flatten_with_paths({role: space_tree})
        self.leaves = [
            SpaceLeaf(
                name=name,
                keys=tuple(entry.key if hasattr(entry, "key") else entry.idx for entry in key_path),
                space=leaf_space,
                shape=leaf_space.shape,
                dtype=_get_storage_dtype(leaf_space),
            )
            for name, (key_path, leaf_space) in zip(names, keyed_spaces)
        ]
        if not self.leaves:
            raise InputError(f"the {role} space is empty")

    @property
    def row_bytes(self) -> int:
        """The size of one stored value of the space."""
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in self.leaves)

    def flatten(self, tree: PyTree) -> list[Any]:
        """Return the leaves of a value of the space."""
        return [leaf.extract(tree) for leaf in self.leaves]

    def unflatten(self, leaves: Sequence[Any]) -> PyTree:
        """Invert `flatten`."""
        return jax.tree.unflatten(self._structure, leaves)

    def iterate_rows(self, leaves: list[np.ndarray]) -> Iterator[PyTree]:
        """Yield each row of [B, ...] leaves in the form of `space.sample()`, as a writable copy."""
        # Only Discrete samples are NumPy scalars. Any other space without axes has 0-d arrays.
        leaf_iterators = [
            iter(values.copy())
            if leaf.shape or type(leaf.space) is spaces.Discrete
            else map(np.array, values)
            for leaf, values in zip(self.leaves, leaves)
        ]
        if self.leaves[0].keys:
            return map(self.unflatten, zip(*leaf_iterators))
        return leaf_iterators[0]

    def make_zeros(self, *batch_shape: int) -> list[np.ndarray]:
        """Return a [*batch_shape, ...] array of zeros for each leaf."""
        return [np.zeros(batch_shape + leaf.shape, leaf.dtype) for leaf in self.leaves]


def get_discrete_range(space: Any) -> DiscreteRange:
    """Return the range of each entry of a Discrete, MultiDiscrete or MultiBinary space."""
    match space:
        case spaces.Discrete():
            return DiscreteRange(np.asarray(space.n, np.int32), np.asarray(space.start, np.int32))
        case spaces.MultiDiscrete():
            return DiscreteRange(space.nvec.astype(np.int32), space.start.astype(np.int32))
        case _:
            return DiscreteRange(np.full(space.shape, 2, np.int32), np.zeros(space.shape, np.int32))


def is_image(space: Space) -> bool:
    """Return whether `space` is a uint8 Box of two or more axes whose upper bound is 255.

    The bound tells an image from a game board of small integers.
    """
    if not (isinstance(space, spaces.Box) and space.dtype == np.uint8):
        return False
    return bool((space.high == 255).all()) and len(space.shape) >= 2


def find_pixel_axes(shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the negative indices of an image's height and width axes.

    They are two adjacent axes of equal size, or else the adjacent pair with the largest area.
    """

    def score_axis_pair(axis: int) -> tuple[bool, int]:
        is_square = shape[axis] == shape[axis + 1] > 4  # 4 × 4 may be frames × channels
        return is_square, shape[axis] * shape[axis + 1]

    height_axis = max(reversed(range(-len(shape), -1)), key=score_axis_pair)
    return height_axis, height_axis + 1


def are_spaces_compatible(first: tuple[Space, Space], second: tuple[Space, Space]) -> bool:
    """Return whether a policy for one (observation, action) pair of spaces can act in the other.

    The bounds of an observation Box are ignored, because Covey does not enforce them.
    """
    return _summarize_spaces(*first) == _summarize_spaces(*second)


def _summarize_spaces(observation_space: Space, action_space: Space) -> tuple[Any, ...]:
    """Return the properties of a pair of spaces on which a policy depends."""
    leaf_summaries = []
    for leaf in SpaceLayout(observation_space, "observation").leaves:
        is_continuous = isinstance(leaf.space, spaces.Box)
        discrete_range = None if is_continuous else np.ravel(get_discrete_range(leaf.space)).tolist()
        leaf_summaries.append((leaf.keys, leaf.shape, is_image(leaf.space), discrete_range))
    return leaf_summaries, space_to_json(action_space)


def _build_space_tree(space: Space, name: str) -> PyTree:
    """Convert nested Dict and Tuple spaces to dicts and tuples, and check that every leaf is supported."""
    if isinstance(space, spaces.Dict):
        if not all(isinstance(key, str) for key in space):
            raise InputError(f"the keys of {name} must be strings, not {list(space)}")
        return {key: _build_space_tree(child, f"{name}/{key}") for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_build_space_tree(child, f"{name}/{index}") for index, child in enumerate(space))
    if not isinstance(space, _LEAF_SPACE_TYPES):
        raise InputError(
            f"{name} has an unsupported space, {type(space).__name__}. Wrap the env so that it uses "
            "Box, Discrete, MultiDiscrete or MultiBinary spaces, which may be nested in Dict and Tuple."
        )
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        casting.check_discrete_space(space, name)
    return space


def _get_storage_dtype(space: Space) -> np.dtype:
    if not isinstance(space, spaces.Box):
        return np.dtype(np.int32)
    if is_image(space):
        return np.dtype(np.uint8)
    if isinstance(space, StoredBox) and space.rescaling is None and space.dtype.itemsize > 2:
        return np.dtype(np.float64 if space.dtype.kind == "f" else space.dtype)
    return np.dtype(np.float32)
