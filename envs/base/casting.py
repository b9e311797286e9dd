"""Checks that a cast from an env's or a user's values changes them by no more than rounding."""

import functools
import numbers
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from covey.core.errors import InputError

INT32_RANGE = range(-(2**31), 2**31)


def to_numeric_array(value: Any, name: str) -> np.ndarray:
    """Convert `value` to an array of booleans, integers or floats.

    Raises:
        InputError: An entry is not a real number. NumPy would convert None to NaN, and parse a string.
    """
    array = np.asarray(value)
    if array.dtype.kind in "biuf":
        return array
    if np.can_cast(array.dtype, np.float32):  # such as bfloat16
        return array.astype(np.float32)
    entries = np.asarray(value, object).ravel().tolist()
    for entry in entries:
        is_real = not np.iscomplexobj(entry) and isinstance(entry, numbers.Number | np.bool_)
        if not is_real:
            raise InputError(f"{name} is {entry!r:.40}, but must be a real number")
    array = np.array(entries).reshape(array.shape)
    return array.astype(np.float64) if array.dtype.hasobject else array


def cast_to_integers(values: np.ndarray, dtype: np.dtype, name: str, space: Space) -> np.ndarray:
    """Cast numeric `values` of `space` to an integer or boolean `dtype`.

    Raises:
        InputError: A value is not an integer, or is outside the range of `dtype`.
    """
    if _is_safe_cast(values.dtype, dtype):
        return values.astype(dtype, copy=False)
    if values.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            cast_values = values.astype(dtype)
    else:
        cast_values = values.astype(dtype)
    is_changed = cast_values != values
    if not np.count_nonzero(is_changed):
        return cast_values

    value = values[is_changed][0].item()
    if isinstance(value, float) and not value.is_integer():
        raise InputError(f"{name} has non-integer values, such as {value}, but its space is {space}")
    if isinstance(space, spaces.Box):
        raise InputError(f"{name} is {value}, outside the range of {dtype}, the dtype of its space {space}")
    raise InputError(f"{name} is {value}, outside {space}")


def get_unchecked_dtypes(space: Space) -> tuple[np.dtype, ...]:
    """Return common dtypes whose every value is valid for the dtype of a Box, the most likely one first."""
    dtype = np.dtype(space.dtype)
    return (dtype, np.dtype(np.float64), np.dtype(np.float32)) if dtype.kind == "f" else (dtype,)


def cast_to_storage(value: Any, dtype: np.dtype, name: str) -> np.ndarray:
    """Cast the result of `SpaceLeaf.extract_checked` to the leaf's `dtype`.

    Raises:
        InputError: A finite value overflows.
    """
    values = np.asarray(value)
    if values.dtype != np.float64:
        return values.astype(dtype, copy=False)
    with np.errstate(over="ignore"):
        stored = values.astype(dtype)
    if np.isinf(stored).any() and (overflowed := values[np.isinf(stored) & np.isfinite(values)]).size:
        raise InputError(f"{name} is {overflowed[0]}, beyond the range of the {dtype} in which it is stored")
    return stored


def check_discrete_space(space: spaces.Discrete | spaces.MultiDiscrete, name: str) -> None:
    """Raise an `InputError` unless the size and every value of `space` fit int32, in which it is stored."""
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    for size, start in zip(np.ravel(sizes).tolist(), np.ravel(space.start).tolist()):
        if abs(start) >= 2**30:
            raise InputError(
                f"{name} has an unsupported space: its start is {start}, but must be within ±2**30"
            )
        if size not in INT32_RANGE or start + size not in INT32_RANGE:
            raise InputError(
                f"{name} has an unsupported space, {space}: n and start + n must be below 2**31, but n is "
                f"{size}. Split it into a MultiDiscrete space, or use an integer Box for a quantity."
            )


@functools.cache
def _is_safe_cast(source: np.dtype, target: np.dtype) -> bool:
    return np.can_cast(source, target)
