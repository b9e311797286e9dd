"""Checks that the values of a parsed leaf belong to its space."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from covey.envs.base.spaces import get_discrete_range, is_image
from covey.envs.datasets.columns import check_rows


def cast_checked(values: np.ndarray, space: Space, dtype: Any, name: str) -> np.ndarray:
    """Cast [N, ...] `values` to `dtype`, after checking that they are valid in `space`.

    The bounds of a Box that is not an image are not checked, because many correct envs exceed them.

    Raises:
        ColumnError: A value is not finite, is fractional in an integer space, or is outside a discrete space.
    """
    if values.dtype == dtype and (dtype is bool or is_image(space)):
        return values
    if isinstance(space, spaces.Box) and not is_image(space):
        if space.low.dtype.kind != "f":
            with np.errstate(invalid="ignore"):
                check_rows(values % 1 == 0, name, "but its space has an integer dtype", values)
                integers = values.astype(space.dtype, copy=False)
            check_rows(integers == values, name, f"outside the range of {space.low.dtype}", values)
        rescaling = getattr(space, "rescaling", None)
        with np.errstate(over="ignore"):
            stored_values = values if rescaling is None else rescaling.encode(values)
            cast_values = stored_values.astype(dtype, copy=False)
        check_rows(np.isfinite(cast_values), name, "but must be a finite float32", values)
        return cast_values
    cardinality, start = (256, 0) if is_image(space) else get_discrete_range(space)
    is_valid = (values >= start) & (values < start + cardinality)
    if values.dtype.kind == "f":
        is_valid &= values == values.round()
    if not is_valid.all():  # formatting a space takes longer than checking a batch
        problem = "but must be true or false" if dtype is bool else f"outside {space}"
        check_rows(is_valid, name, problem, values)
    return values.astype(dtype)


def check_bounds(values: np.ndarray, space: spaces.Box, name: str) -> None:
    """Raise a `ColumnError` if a value is outside the bounds of `space`.

    The comparison is in float32, so that a bound of 0.1 admits a logged 0.1.
    """
    rounded = values.astype(np.float32)
    is_valid = (rounded >= space.low.astype(np.float32)) & (rounded <= space.high.astype(np.float32))
    if not is_valid.all():
        check_rows(is_valid, name, f"outside {space}", values)
