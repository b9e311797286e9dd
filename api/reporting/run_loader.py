"""Loading of run directories, whether their runs have finished, were killed or are still running."""

import functools
import json
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from covey.config.toml_files import check_config_complete, parse_toml
from covey.core.credentials import redact_text
from covey.core.errors import InputError, format_count
from covey.core.storage import Directory
from covey.runs.run_directory import CONFIG_FILE, METRICS_FILE, SUMMARY_FILE, holds_search, redact_config

_MAX_SEARCH_DEPTH = 3  # levels of subdirectories that are searched for runs

logger = logging.getLogger("covey")


@dataclass(frozen=True)
class RunRecord:
    """The config, metrics and summary of one training run."""

    path: str  # or URL
    config: dict[str, Any]
    metrics_rows: list[dict[str, Any]]
    summary: dict[str, Any]  # empty until the run ends
    problems: list[str]  # a message for each file that is cut off or corrupt

    @functools.cached_property
    def columns(self) -> dict[str, np.ndarray]:
        """The [rows] values of each metric, with NaN where a row has no number for it."""
        metrics = dict.fromkeys(metric for row in self.metrics_rows for metric in row)
        return {
            metric: np.array([_to_float_or_nan(row.get(metric)) for row in self.metrics_rows])
            for metric in metrics
        }

    @property
    def phase_seconds(self) -> dict[str, float]:
        """The learner's wall time in each phase. The phases add up to the run's duration."""
        waiting = self.compute_total("waiting_seconds")
        learning = self.compute_total("learning_seconds")
        first_row = self.metrics_rows[0] if self.metrics_rows else {}
        startup = (
            first_row.get("seconds", 0)
            - first_row.get("waiting_seconds", 0)
            - first_row.get("learning_seconds", 0)
        )
        total = self.get_last_value("seconds") or 0
        other = max(total - startup - waiting - learning, 0)
        return {"startup": startup, "waiting": waiting, "learning": learning, "other": other}

    def get_last_value(self, metric: str) -> float | None:
        """Return the last finite value of `metric`, or None if it has none."""
        values = self.columns.get(metric, np.empty(0))
        finite_values = values[np.isfinite(values)]
        return finite_values[-1] if finite_values.size else None

    def compute_total(self, metric: str) -> float:
        """Return the sum of `metric` over the rows that have it."""
        return float(np.nansum(self.columns.get(metric, 0)))


def load_runs(paths: Sequence[str | os.PathLike[str]]) -> list[RunRecord]:
    """Load each training run that is at or below one of `paths`, once.

    Raises:
        InputError: `paths` is empty, or one of them has no run.
    """
    if not paths:
        raise InputError("report needs at least one run directory")
    runs_by_path: dict[str, RunRecord] = {}
    for path in paths:
        directories = list(_find_run_directories(Directory(path), _MAX_SEARCH_DEPTH))
        if not directories:
            raise InputError(f"there is no training run in {path} or in its subdirectories")
        for directory in directories:
            runs_by_path[directory.get_path()] = _load_run(directory)
    return list(runs_by_path.values())


def _find_run_directories(directory: Directory, max_depth: int) -> Iterator[Directory]:
    names = [] if directory.is_file() else directory.list_names()
    if METRICS_FILE in names:
        if CONFIG_FILE in names and not holds_search(directory):
            yield directory
    elif max_depth > 0:
        for name in sorted(names, key=lambda name: (len(name), name)):  # seed-2 before seed-10
            yield from _find_run_directories(Directory(f"{directory}/{name}"), max_depth - 1)


def _load_run(directory: Directory) -> RunRecord:
    """Load what is readable of a run's files, without the credentials that format 1 stored."""
    problems: list[str] = []
    run = RunRecord(
        path=redact_text(str(directory)),
        config=redact_config(_read_config(directory, problems)),
        metrics_rows=_read_metrics_rows(directory, problems),
        summary=_read_summary(directory, problems),
        problems=problems,
    )
    for problem in problems:
        logger.warning("The report has only a part of %s: %s", run.path, problem)
    return run


def _read_config(directory: Directory, problems: list[str]) -> dict[str, Any]:
    content = directory.read(CONFIG_FILE) or b""
    config = {}
    try:
        config = parse_toml(content, CONFIG_FILE, Path(directory.get_path()))
        check_config_complete(content, CONFIG_FILE)
    except InputError as error:
        problems.append(str(error))
    return {"algorithm": "unknown algorithm"} | config


def _read_summary(directory: Directory, problems: list[str]) -> dict[str, Any]:
    content = directory.read(SUMMARY_FILE)
    try:
        summary = {} if content is None else dict(json.loads(content))
    except (ValueError, TypeError) as error:
        problems.append(f"{SUMMARY_FILE} is cut off or corrupt ({error}). covey resume writes it again.")
        return {}
    if isinstance(reasons := summary.get("inexact_because"), list):
        summary["inexact_because"] = [redact_text(str(reason)) for reason in reasons]
    return summary


def _read_metrics_rows(directory: Directory, problems: list[str]) -> list[dict[str, Any]]:
    lines = (directory.read(METRICS_FILE) or b"").split(b"\n")
    rows = []
    invalid_line_numbers = []
    for line_number, line in enumerate(lines, 1):
        try:
            rows.append(_parse_metrics_row(line))
        except ValueError, LookupError, TypeError:
            # A running job may have written only part of the last line.
            if line.strip() and line_number < len(lines):
                invalid_line_numbers.append(line_number)
    if invalid_line_numbers:
        problems.append(
            f"{METRICS_FILE} has {format_count(len(invalid_line_numbers), 'invalid row')}, starting at line "
            f"{invalid_line_numbers[0]}. A row is a JSON object with a number for env_steps."
        )
    return rows


def _parse_metrics_row(line: bytes) -> dict[str, Any]:
    row = json.loads(line)
    row["env_steps"] = float(row["env_steps"])
    if "seconds" in row:  # a private run has no timings
        row["seconds"] = float(row["seconds"])
    return row


def _to_float_or_nan(value: Any) -> float:
    return float(value) if isinstance(value, int | float) else np.nan
