"""What a sample of observations reveals about their offsets, units and kinds."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from covey.envs.base.rescaling import Rescaling, get_wide_dtype
from covey.envs.base.spaces import SpaceLayout, SpaceLeaf, find_pixel_axes, is_image

MIN_PHOTO_SIDE = 36  # pixels; the smallest input of the Nature CNN

_MAX_CODE = 31
_MAX_CODE_GAP = 4  # between the two closest values of a grid that also has large codes
_FLOAT64_JITTER = 2.0**-48  # relative; 16 to 32 units in the last place
_FLOAT32_JITTER = 2.0**-21


class Tolerance(NamedTuple):
    """The features that need no rescaling."""

    max_offset: float  # the magnitude of a feature, in multiples of its range
    max_exponent: int  # of its range, in base 2


FLOAT32_TOLERANCE = Tolerance(2**14, 60)  # leaves float32 with about 1,000 steps over a sample's range
PRIVATE_TOLERANCE = Tolerance(2**9, 13)  # private statistics start at 0 ± 1, and move by bounded steps


class FeatureRanges(NamedTuple):
    """The range of each feature of a Box leaf in a sample."""

    low: np.ndarray  # [*shape] in 64 bits
    high: np.ndarray  # [*shape]
    is_float32: np.ndarray  # [*shape] whether float32 holds every sampled value exactly

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> FeatureRanges:
        """Summarize [N, *shape] values. Non-finite ones are left for validation to report."""
        rows = np.nan_to_num(rows.astype(get_wide_dtype(rows.dtype)), posinf=0, neginf=0)
        with np.errstate(over="ignore"):
            is_float32 = rows.astype(np.float32) == rows
        return cls(np.asarray(rows.min(0)), np.asarray(rows.max(0)), np.asarray(is_float32.all(0)))

    @property
    def magnitude(self) -> np.ndarray:
        """[*shape] The largest absolute value."""
        return np.maximum(np.abs(self.low.astype(float)), np.abs(self.high.astype(float)))

    @property
    def radius(self) -> np.ndarray:
        """[*shape] Half of the range, or 0 for a feature that only jitters by rounding."""
        if self.low.dtype.kind != "f":
            return np.subtract(self.high.astype(np.uint64), self.low.astype(np.uint64)) / 2
        radius = self.high / 2 - self.low / 2
        jitter = self.magnitude * np.where(self.is_float32, _FLOAT32_JITTER, _FLOAT64_JITTER)
        return np.where(radius > jitter / 2, radius, 0)

    def is_resolved_by(self, rescaling: Rescaling | None) -> np.ndarray:
        """Return whether float32 holds each feature's magnitude and range after any `rescaling`, [*shape]."""
        with np.errstate(over="ignore"):
            bounds = np.stack([self.low, self.high])
            stored_bounds = bounds.astype(float) if rescaling is None else rescaling.encode(bounds)
            radius = self.radius / (1 if rescaling is None else rescaling.scale)
        magnitude = np.abs(stored_bounds).max(0)
        is_precise = (radius > 2.0**-110) & (radius > magnitude * 2.0**-20)
        return (magnitude < 2.0**120) & (is_precise | (self.radius == 0))


class ObservationSummary(NamedTuple):
    """The summary of a sample of observations. Leaves are identified by name."""

    ranges: Mapping[str, FeatureRanges] = {}  # of each Box that is not declared as an image
    code_grids: tuple[str, ...] = ()  # the leaves that are declared as images, but hold integer codes


def summarize_observations(layout: SpaceLayout, samples: Sequence[np.ndarray]) -> ObservationSummary:
    """Summarize the [N, ...] `samples` of each leaf, which must be at full precision."""
    ranges = {}
    code_grids = []
    for leaf, rows in zip(layout.leaves, samples):
        if not (isinstance(leaf.space, spaces.Box) and rows.size):
            continue
        if not is_image(leaf.space):
            ranges[leaf.name] = FeatureRanges.from_rows(rows.astype(get_wide_dtype(leaf.space.dtype)))
        elif _holds_codes(leaf, rows):
            code_grids.append(leaf.name)
    return ObservationSummary(ranges, tuple(code_grids))


def is_conclusive(layout: SpaceLayout, summary: ObservationSummary) -> bool:
    """Return whether a short sample suffices, because it shows that no leaf needs special treatment."""
    if summary.code_grids:
        return False
    for leaf in layout.leaves:
        if (ranges := summary.ranges.get(leaf.name)) is None:
            continue
        is_unit_unknown = leaf.space.dtype == np.float64 and not ranges.radius.any()
        if is_unit_unknown or choose_rescaling(leaf.space, ranges) is not None:
            return False
    return True


def choose_rescaling(
    space: Any, ranges: FeatureRanges, tolerance: Tolerance = FLOAT32_TOLERANCE
) -> Rescaling | None:
    """Return the rescaling that brings each feature of a Box within `tolerance`, or None if all are.

    An origin is close to a sampled value and a scale is a power of two, so a rescaling that later turns out
    to be unnecessary costs no precision.
    """
    is_integer = ranges.low.dtype.kind != "f"
    magnitude = ranges.magnitude
    radius = np.maximum(ranges.radius, 0.5) if is_integer else ranges.radius
    is_constant = radius == 0
    is_narrow = not is_integer and space.dtype != np.float64
    is_rounded = ~ranges.is_float32 if is_narrow and tolerance is FLOAT32_TOLERANCE else True

    has_offset = ~is_constant & is_rounded & (magnitude / tolerance.max_offset / 2 > radius)
    exponent = np.frexp(np.where(is_constant, magnitude, radius))[1]
    has_extreme_unit = np.abs(exponent) > tolerance.max_exponent
    may_have_offset = is_constant & (not is_narrow)  # the feature may vary later
    needs_origin = may_have_offset & (magnitude > 0)
    if not (has_offset | has_extreme_unit | needs_origin).any():
        return None

    origin = np.where(has_offset, ranges.low, 0)
    if not is_integer:
        # This origin leaves 46 bits of a constant, so that the cast to float32 still removes its jitter.
        origin = np.where(may_have_offset, ranges.low * (1 - 2.0**-22), origin)
    # A feature that was always 0 gets the unit of the others if that is small. Erring in this direction
    # ends in an overflow, which is reported, and never in a silent underflow.
    exponent = np.where(has_extreme_unit, exponent, 0)
    exponent = np.where(magnitude > 0, exponent, min(int(exponent[magnitude > 0].max()), 0))
    scale = np.asarray(np.ldexp(1.0, exponent.clip(-1000, 1000)))
    needs_float64 = is_narrow and (has_offset & ~ranges.is_float32).any()
    return Rescaling(origin, scale, np.dtype(np.float64 if needs_float64 else space.dtype))


def is_small_grid(leaf: SpaceLeaf) -> bool:
    """Return whether the height or the width of an image leaf is too small for a photo."""
    return min(leaf.shape[axis] for axis in find_pixel_axes(leaf.shape)) < MIN_PHOTO_SIDE


def _holds_codes(leaf: SpaceLeaf, rows: np.ndarray) -> bool:
    """Return whether the values of [N, ...] bytes differ by so little that dividing by 255 would hide it."""
    is_small = is_small_grid(leaf)
    highest = rows.max()
    if highest <= _MAX_CODE:
        return is_small or highest > 0  # a large image that is all 0 is more likely a black screen
    if not is_small:
        return False
    distinct_values = np.unique(rows)
    has_few_values = 1 < len(distinct_values) <= _MAX_CODE + 1
    return has_few_values and np.diff(distinct_values).min() <= _MAX_CODE_GAP
