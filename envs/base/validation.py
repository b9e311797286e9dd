"""Finding the env and the step that produced a non-finite or out-of-range value."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from gymnasium import spaces

from covey.core.errors import EnvError
from covey.envs.base.byte_overflow import get_overflowed_byte
from covey.envs.base.spaces import SpaceLayout, get_discrete_range

type LocationFormatter = Callable[[int, int], str]  # describes a time index and an env index in a message

_OVERFLOW_HINT = (
    ". If the value was finite, it overflowed float32: give its magnitude as a scale in obs_rescaling"
)


def has_finite_norm(leaves: Sequence[np.ndarray]) -> bool:
    """Test for finite values, cheaply enough for every step. Values whose squares overflow also fail."""
    return all(math.isfinite(np.vdot(leaf, leaf)) for leaf in leaves if leaf.dtype.kind == "f")


def validate_observations(
    layout: SpaceLayout, leaves: Sequence[np.ndarray], format_location: LocationFormatter
) -> None:
    """Check that [T, B, ...] observation leaves are finite, and that discrete ones are in range.

    The bounds of a Box are not enforced, because many working envs exceed them.

    Raises:
        EnvError: A value is invalid. The message names the first such value and its location.
    """
    for leaf, values in zip(layout.leaves, leaves):
        if not isinstance(leaf.space, spaces.Box):
            cardinality, start = get_discrete_range(leaf.space)
            is_in_range = (values >= start) & (values < start + cardinality)
            _check_all_valid(is_in_range, values, leaf.name, format_location, f", outside {leaf.space},")
        elif values.dtype.kind == "f":
            may_overflow = values.dtype != np.float64 and leaf.raw_dtype == np.float64
            hint = _OVERFLOW_HINT if may_overflow else ""
            _check_all_valid(np.isfinite(values), values, leaf.name, format_location, infinity_hint=hint)


def check_finite(values: np.ndarray, name: str, format_location: LocationFormatter) -> None:
    """Raise an `EnvError` that locates the first non-finite entry of the [T, B, ...] `values`, if any."""
    _check_all_valid(np.isfinite(values), values, name, format_location)


def _check_all_valid(
    is_valid: np.ndarray,
    values: np.ndarray,
    name: str,
    format_location: LocationFormatter,
    detail: str = "",
    infinity_hint: str = "",
) -> None:
    if is_valid.all():
        return
    index = tuple(np.argwhere(~is_valid)[0].tolist())
    location = format_location(index[0], index[1])
    if (byte := get_overflowed_byte(values[index])) is not None:
        raise EnvError(f"an image observation is {byte}, outside the range of uint8, in {location}")
    value = "NaN" if np.isnan(values[index]) else values[index]
    hint = infinity_hint if np.isinf(values[index]) else ""
    raise EnvError(f"{name} is {value}{detail} in {location}{hint}")
