"""Storing Box observations as float32 when their offset or unit exceeds the precision or range of float32.

Such a leaf is stored as `(value - origin) / scale`, computed in 64 bits. Its space carries that map, so every
`SpaceLayout` of the space applies it. Normalization is invariant to the map.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from covey.core.errors import InputError
from covey.core.pytree import Array


@dataclass(frozen=True, eq=False)
class Rescaling:
    """The map `(value - origin) / scale`, from the values of a Box to the stored ones."""

    origin: np.ndarray  # [*shape] float64, or 64-bit integers for an integer Box
    scale: np.ndarray  # [*shape] float64
    raw_dtype: np.dtype  # of the env's values, which may be wider than the space declares

    @classmethod
    def from_setting(cls, entry: Any, space: spaces.Box, name: str) -> Rescaling:
        """Parse the entry of `obs_rescaling` for the leaf `name`.

        Raises:
            InputError: `entry` is not a table of a valid `origin`, `scale` and `dtype`.
        """
        try:
            if unknown_keys := entry.keys() - {"origin", "scale", "dtype"}:
                raise ValueError(f"it has the key {min(unknown_keys)!r}")
            raw_dtype = np.dtype(np.float64 if entry.get("dtype") == "float64" else space.dtype)
            origin = np.full(space.shape, np.array(entry.get("origin", 0), get_wide_dtype(raw_dtype)))
            scale = np.full(space.shape, entry.get("scale", 1), np.float64)
            if not (np.isfinite(origin) & np.isfinite(scale) & (scale > 0)).all():
                raise ValueError("a number is out of range")
        except (AttributeError, OverflowError, TypeError, ValueError) as error:
            raise InputError(
                f"obs_rescaling for {name} is {entry!r:.80}, but must have a finite origin and a positive "
                f"scale, each one number or an array of shape {space.shape}: {error}"
            ) from None
        return cls(origin, scale, raw_dtype)

    def to_setting(self) -> dict[str, Any]:
        """Invert `from_setting`."""
        return {"origin": self.origin.tolist(), "scale": self.scale.tolist(), "dtype": self.raw_dtype.name}

    def restrict(self, is_selected: np.ndarray) -> Rescaling:
        """Return the map that changes only the features for which `is_selected`, [*shape], is true."""
        origin = np.where(is_selected, self.origin, 0)
        return Rescaling(origin, np.where(is_selected, self.scale, 1), self.raw_dtype)

    def encode(self, values: Array) -> Array:
        """Map [*batch, *shape] NumPy or JAX values, in the widest available floating-point dtype."""
        # JAX caches the float32 form of an array, and would reuse it in the 64-bit trace of an export.
        scale = self.scale.copy()
        if values.dtype.kind == "f" or self.origin.dtype.kind == "f":
            return (values.astype(float) - self.origin.astype(float)) / scale
        # Each half of an integer's bits converts to a float exactly, and their differences cannot overflow.
        low_bits = 2 ** (4 * values.dtype.itemsize) - 1
        high, low = _split_bits(values, low_bits)
        origin_high, origin_low = _split_bits(self.origin, low_bits)
        return ((high - origin_high) + (low - origin_low)) / scale

    def decode(self, stored: np.ndarray) -> np.ndarray:
        """Invert `encode` for NumPy values, up to the rounding of `stored`."""
        offset = stored * self.scale
        if self.origin.dtype.kind == "f":
            return (self.origin + offset).astype(self.raw_dtype)
        limits = np.iinfo(self.raw_dtype)
        # Unsigned arithmetic wraps around, which gives the distance to each limit for every dtype.
        origin = self.origin.astype(np.uint64)
        room_above = np.uint64(limits.max) - origin
        room_below = origin - np.array(limits.min).astype(np.uint64)
        distance = cast_saturating(np.abs(offset), np.dtype(np.uint64))
        above = origin + np.minimum(distance, room_above)
        below = origin - np.minimum(distance, room_below)
        return np.where(offset < 0, below, above).astype(self.raw_dtype)

    def decode_traced(self, stored: Array) -> Array:
        """Invert `encode` under `jax.enable_x64`: to float64, or to 64-bit integers if that would round."""
        origin = self.origin.copy()  # as in `encode`
        offset = stored.astype(np.float64) * self.scale.copy()
        if origin.dtype.kind == "f" or np.abs(origin.astype(float)).max(initial=0) < 2**52:
            return offset + origin.astype(float)
        return offset.round().astype(np.int64).astype(origin.dtype) + origin


class StoredBox(spaces.Box):
    """A Box that declares how its values are stored. It equals the Box that it was made from.

    Attributes:
        rescaling: The map to the stored float32 values, or None to store the values at full precision.
    """

    rescaling: Rescaling | None

    @classmethod
    def from_box(cls, box: spaces.Box, rescaling: Rescaling | None) -> StoredBox:
        """Return a copy of `box` with this `rescaling`."""
        stored_box = cls.__new__(cls)
        vars(stored_box).update(vars(box), rescaling=rescaling)
        return stored_box


def apply_rescalings(space: Space, entries: Mapping[str, Any]) -> Space:
    """Return an observation space whose leaves are stored as the setting `obs_rescaling` specifies.

    Raises:
        InputError: An entry is invalid, or names no Box of the space.
    """
    box_names = []

    def convert_box(name: str, box: spaces.Box) -> spaces.Box:
        box_names.append(name)
        if name in entries:
            return StoredBox.from_box(box, Rescaling.from_setting(entries[name], box, name))
        return spaces.Box(box.low, box.high, dtype=box.dtype.type) if isinstance(box, StoredBox) else box

    stored_space = _map_boxes(convert_box, space, "observation")
    if unknown_names := entries.keys() - set(box_names):
        raise InputError(
            f"obs_rescaling names {min(unknown_names)!r}, but the Box observations are: "
            f"{', '.join(box_names) or 'none'}. Correct or remove that entry."
        )
    return stored_space


def apply_rescaling_setting(space: Space, settings: Any) -> Space:
    """Call `apply_rescalings` with an algorithm's settings, which may lack `obs_rescaling`."""
    return apply_rescalings(space, getattr(settings, "obs_rescaling", {}))


def keep_precision(space: Space) -> Space:
    """Return an observation space whose leaves are stored without rounding, for use outside of networks."""
    return _map_boxes(lambda _, box: StoredBox.from_box(box, None), space, "observation")


def get_wide_dtype(dtype: np.dtype) -> np.dtype:
    """Return the 64-bit dtype that holds every value of `dtype`."""
    if dtype.kind == "f":
        return np.dtype(np.float64)
    return np.dtype(np.uint64 if dtype == np.uint64 else np.int64)


def cast_saturating(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Cast to `dtype`. A float that was rounded beyond the range of an integer dtype does not wrap around."""
    if values.dtype.kind != "f" or dtype.kind not in "iu":
        return values.astype(dtype)
    limits = np.iinfo(dtype)
    highest = np.nextafter(float(limits.max + 1), 0)
    return values.astype(np.float64).round().clip(limits.min, highest).astype(dtype)


def _split_bits(values: Array, low_bits: int) -> tuple[Array, Array]:
    """Return the floats whose sum is the integers `values`: the bits outside of `low_bits`, and the rest."""
    low = values & low_bits
    return (values ^ low).astype(float), low.astype(float)


def _map_boxes(convert: Callable[[str, spaces.Box], spaces.Box], space: Space, name: str) -> Space:
    """Return a copy of a nested space, with `convert` applied to each Box and its name."""
    if isinstance(space, spaces.Box):
        return convert(name, space)
    if isinstance(space, spaces.Dict):
        space = copy.copy(space)
        space.spaces = {key: _map_boxes(convert, child, f"{name}/{key}") for key, child in space.items()}
    elif isinstance(space, spaces.Tuple):
        space = copy.copy(space)
        space.spaces = tuple(
            _map_boxes(convert, child, f"{name}/{index}") for index, child in enumerate(space)
        )
    return space
