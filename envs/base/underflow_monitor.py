"""Detecting a float64 feature whose values are too small for the float32 in which they are stored.

The probe chooses each feature's scale, but cannot know the unit of one that it only saw as 0.
"""

from typing import Any

import numpy as np

from covey.core.errors import InputError
from covey.envs.base.spaces import SpaceLayout, SpaceLeaf

SAMPLE_PERIOD = 17  # env steps; a prime, so that it rarely divides the length of an episode

_MIN_MAGNITUDE = 2.0**-120  # float32 underflows at 2**-126
_MAX_CHANGE_COUNT = 16


class UnderflowMonitor:
    """Watches samples of one leaf for a feature that keeps changing, but is never large enough to store.

    A value that only decays toward 0, such as a velocity under friction, does not count as changing.
    """

    def __init__(self, leaf: SpaceLeaf) -> None:
        self._leaf = leaf
        self._previous_values = np.zeros(leaf.shape)
        self._max_magnitudes = np.zeros(leaf.shape)
        self._change_counts = np.zeros(leaf.shape, int)

    def check_observation(self, obs: Any) -> None:
        """Add a sample: an env's observation, or the first of a batch of them.

        Raises:
            InputError: A feature underflows.
        """
        leaf = self._leaf
        rows = np.array(leaf.extract(obs), np.float64).reshape(-1, *leaf.shape)
        values = leaf.encode(rows[0])
        magnitudes = np.abs(values)
        self._max_magnitudes = np.maximum(self._max_magnitudes, magnitudes)
        has_new_sign = np.sign(values) * np.sign(self._previous_values) < 0
        self._change_counts += has_new_sign | (magnitudes > np.abs(self._previous_values))
        self._previous_values = values

        is_lost = (self._max_magnitudes < _MIN_MAGNITUDE) & (self._change_counts >= _MAX_CHANGE_COUNT)
        if is_lost.any():
            index = int(np.argmax(is_lost))
            unit = np.ravel(self._max_magnitudes * (leaf.rescaling.scale if leaf.rescaling else 1))[index]
            raise InputError(
                f"element {index} of {leaf.name} varies within ±{unit:.0e}, which underflows the float32 in "
                f"which it is stored. Give it the scale {unit:.0e} in obs_rescaling for {leaf.name}, or "
                "declare the Box as float32 if such values mean 0."
            )


def make_underflow_monitors(layout: SpaceLayout) -> list[UnderflowMonitor]:
    """Return a monitor for each nonempty float64 leaf that is stored as float32."""
    return [
        UnderflowMonitor(leaf)
        for leaf in layout.leaves
        if leaf.raw_dtype == np.float64 and leaf.dtype == np.float32 and all(leaf.shape)
    ]
