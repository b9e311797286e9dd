"""Groups of runs that differ only in their seed, and the settings that distinguish the groups."""

import colorsys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from covey.config.paths import is_file_reference
from covey.config.settings import get_tagged_settings
from covey.core.setting_types import Tag
from covey.reporting.run_loader import RunRecord

# Okabe and Ito's palette, which color-blind readers can distinguish.
_PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444")
_HUE_STEP = 0.618  # the golden ratio's fraction, which spreads any number of hues evenly
_MAX_SETTINGS_IN_LABEL = 3
_MAX_CURVE_POINTS = 300
_FINGERPRINT_SUFFIX_LENGTH = 8
# These operational settings change the curves, although they do not change what is learned.
_COMPARED_OPERATIONAL_SETTINGS = ("target_return", "eval_env_kwargs")
# A pseudo-setting that distinguishes groups whose recorded settings are equal.
_DIRECTORY_KEY = "directory"


@dataclass
class RunGroup:
    """Runs with equal settings and distinct seeds."""

    settings: dict[str, str]  # formatted values. The entries of a table are named `setting.key`
    color: str
    runs: list[RunRecord] = field(default_factory=list)
    label: str = ""

    @property
    def env_name(self) -> str:
        return self.settings["env"]

    @property
    def phase_seconds(self) -> dict[str, float]:
        """The mean of the runs' `phase_seconds`."""
        return {
            phase: float(np.mean([run.phase_seconds[phase] for run in self.runs]))
            for phase in self.runs[0].phase_seconds
        }

    def compute_mean_total(self, metric: str) -> float:
        """Sum `metric` over each run's rows, and return the mean over runs."""
        return float(np.mean([run.compute_total(metric) for run in self.runs]))

    def interpolate_curves(self, x_metric: str, y_metric: str) -> tuple[np.ndarray, np.ndarray] | None:
        """Interpolate the runs' curves onto one grid, which starts where every run has a value.

        A run that ends early keeps its last value.

        Returns:
            The [points] grid and the [runs, points] values, or None if no run has a finite `y_metric`.
        """
        curves = []
        for run in self.runs:
            if x_metric not in run.columns or y_metric not in run.columns:
                continue
            is_finite = np.isfinite(run.columns[x_metric]) & np.isfinite(run.columns[y_metric])
            if is_finite.any():
                curves.append((run.columns[x_metric][is_finite], run.columns[y_metric][is_finite]))
        if not curves:
            return None
        grid = np.unique(np.concatenate([x for x, _ in curves]))
        grid = grid[grid >= max(x[0] for x, _ in curves)]
        if len(grid) > _MAX_CURVE_POINTS:
            grid = np.linspace(grid[0], grid[-1], _MAX_CURVE_POINTS)
        return grid, np.array([np.interp(grid, x, y) for x, y in curves])


def group_runs(runs: list[RunRecord]) -> list[RunGroup]:
    """Group the runs that differ only in their seed, and give each group a color and a label."""
    groups: list[RunGroup] = []
    for run in runs:
        settings = _format_settings(run)
        matching_groups = [group for group in groups if _are_settings_equal(group.settings, settings)]
        seed = run.config.get("seed")
        for group in matching_groups:
            if all(member.config.get("seed") != seed for member in group.runs):
                group.runs.append(run)
                break
        else:
            # Two runs with the same settings and seed differ in something that their files do not record.
            if matching_groups:
                settings[_DIRECTORY_KEY] = run.path
            groups.append(RunGroup(settings, _get_color(len(groups)), [run]))
    for group in groups:
        group.label = _format_label(group, groups)
    return groups


def find_differing_settings(groups: list[RunGroup]) -> list[str]:
    """Return the names of the settings that do not have the same value in all `groups`."""
    names = dict.fromkeys(name for group in groups for name in group.settings)
    return [name for name in names if len({group.settings.get(name) for group in groups}) > 1]


def _are_settings_equal(first: dict[str, str], second: dict[str, str]) -> bool:
    names = (first.keys() | second.keys()) - {_DIRECTORY_KEY}
    return all(first.get(name) == second.get(name) for name in names)


def _format_label(group: RunGroup, groups: list[RunGroup]) -> str:
    """Name the algorithm, and the settings that differ among the groups with this algorithm and env."""
    algorithm = group.settings["algorithm"]
    comparable_groups = [
        other
        for other in groups
        if other.env_name == group.env_name and other.settings["algorithm"] == algorithm
    ]
    names = [name for name in find_differing_settings(comparable_groups) if name in group.settings]
    assignments = []
    for name in names:
        # A code fingerprint adds nothing if the setting that names the code differs too.
        is_redundant = name.startswith("code.") and name.removeprefix("code.") in names
        if not is_redundant:
            assignments.append(f"{name}={group.settings[name]}")
    if len(assignments) > _MAX_SETTINGS_IN_LABEL:
        assignments = [*assignments[:_MAX_SETTINGS_IN_LABEL], "…"]
    return ", ".join([algorithm, *assignments])


def _format_settings(run: RunRecord) -> dict[str, str]:
    """Return the settings by which runs are compared, including the code's fingerprints, as flat text."""
    fingerprints = {
        role: str(fingerprint)[-_FINGERPRINT_SUFFIX_LENGTH:]
        for role, fingerprint in dict(run.summary.get("code", {})).items()
    }
    config = {"env": run.summary.get("env", "a Python object"), **run.config, "code": fingerprints}
    ignored_names = {"seed", *get_tagged_settings(Tag.OPERATIONAL)}.difference(_COMPARED_OPERATIONAL_SETTINGS)
    settings: dict[str, str] = {}
    for name, value in config.items():
        if name in ignored_names:
            continue
        if isinstance(value, dict):
            settings |= {f"{name}.{key}": str(entry) for key, entry in value.items()}
        elif is_file_reference(value):
            settings[name] = Path(value).name  # without the directory, which differs between Ray jobs
        else:
            settings[name] = str(value)
    return settings


def _get_color(group_index: int) -> str:
    if group_index < len(_PALETTE):
        return _PALETTE[group_index]
    channels = colorsys.hls_to_rgb(group_index * _HUE_STEP % 1, 0.42, 0.6)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()
