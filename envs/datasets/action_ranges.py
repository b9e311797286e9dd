"""Noticing that a log's actions may be normalized, as those in Stable-Baselines3's replay buffers are."""

from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from covey.core.errors import InputError
from covey.envs.base.action_transform import is_bounded

_MIN_ROW_COUNT = 100  # fewer rows may stay within ±1 by chance
_MIN_NORMALIZED_PEAK = 0.9  # smaller actions are no evidence of a limit at ±1


class _LeafRange(NamedTuple):
    space: spaces.Box
    row_count: int
    peak: float  # the largest absolute value


class ActionRanges:
    """The range of each Box of actions that is read in the env's units, over one pass through a dataset."""

    def __init__(self) -> None:
        self._ranges_by_name: dict[str, _LeafRange] = {}

    def add_rows(self, values: np.ndarray, space: spaces.Box, name: str) -> None:
        """Record the [N, *space.shape] logged values of the leaf `name`."""
        _, row_count, peak = self._ranges_by_name.get(name, _LeafRange(space, 0, 0.0))
        peak = float(np.abs(values).max(initial=peak))
        self._ranges_by_name[name] = _LeafRange(space, row_count + len(values), peak)

    def check_env_units(self, path: str) -> None:
        """Raise an `InputError` if actions fill ±1 and never leave it, although their bounds are wider."""
        if any(leaf_range.peak > 1 for leaf_range in self._ranges_by_name.values()):
            return
        for name, (space, row_count, peak) in self._ranges_by_name.items():
            if space.dtype.kind != "f" or not is_bounded(space):
                continue
            has_wider_bounds = (space.low < -1).any() or (space.high > 1).any()
            if has_wider_bounds and row_count >= _MIN_ROW_COUNT and peak >= _MIN_NORMALIZED_PEAK:
                raise InputError(
                    f"{path}: all {row_count:,} values of {name} are within ±1, but its space is {space}. "
                    "Set data_actions to normalized if ±1 stands for the bounds, and otherwise to env"
                )
