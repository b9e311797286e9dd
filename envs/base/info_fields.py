"""Reading fields from an env's `info`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from covey.core.errors import InputError


def get_info_field(info: Any, path: str) -> Any:
    """Return a field of `info`, or None if it is absent. A path such as `episode/r` indexes nested dicts."""
    if not isinstance(info, Mapping):
        return None
    key, separator, remaining_path = path.partition("/")
    if separator and path not in info:
        return get_info_field(info.get(key), remaining_path)
    return info.get(path)


def get_info_scalar(info: Any, path: str) -> Any:
    """Return a numeric field of `info`, or NaN if it is absent.

    Raises:
        InputError: The field is not a single number.
    """
    value = get_info_field(info, path)
    if value is None:
        return math.nan
    if hasattr(value, "dtype") and value.dtype.kind in "biuf" and value.size == 1:
        return value.reshape(())
    if isinstance(value, int | float):
        return value
    raise InputError(f"info[{path!r}] is {value!r:.60}, but log_info needs a single number")


def get_sub_env_info(vector_info: Any, index: int) -> dict[str, Any]:
    """Return the info of one sub-env of a vector env, in whose info `_key` flags the envs that have `key`."""
    if isinstance(vector_info, list):
        return vector_info[index]
    info = {}
    for key, values in (vector_info or {}).items():
        mask_key = f"_{key}"
        # Without a mask, every sub-env has the key. Clipping makes a scalar mask apply to all sub-envs.
        if mask_key in vector_info and not np.take(vector_info[mask_key], index, mode="clip"):
            continue
        if isinstance(values, dict):
            info[key] = get_sub_env_info(values, index)
        elif (isinstance(values, list) or getattr(values, "shape", None)) and index < len(values):
            info[key] = values[index]
    return info
