"""The state of a run, from its directory alone: `covey.get_status`. This module must not import JAX."""

import contextlib
import datetime
import itertools
import json
import math
import os
import posixpath
import tomllib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from covey.core.credentials import redact_text
from covey.core.errors import InputError, format_count
from covey.core.job_paths import resolve_run_path
from covey.core.schema import storage_keys, to_record
from covey.core.storage import Directory
from covey.runs.bottleneck import Bottleneck, find_bottleneck
from covey.runs.directory_lock import LOCK_FILE, LockState, inspect_lock
from covey.runs.file_names import CONFIG_FILE, METRICS_FILE, SEED_DIRECTORY_PREFIX, SUMMARY_FILE
from covey.runs.progress_bar import format_number
from covey.runs.status import RECENT_ROW_COUNT, RunStatus

if TYPE_CHECKING:
    from covey.runs.run_directory import StoredResult

_MAX_READ_BYTES = 2**20  # from the end of metrics.jsonl, which grows without bound
_MAX_SEARCH_DEPTH = 3  # levels of subdirectories that are searched for runs
_MIN_REPORTED_IDLE_SECONDS = 30.0
_RUN_FILES = (LOCK_FILE, METRICS_FILE, SUMMARY_FILE)
_SIZE_SETTINGS = ("steps", "num_envs", "chunks", "rollout_steps")
_FINAL_STATES = (RunStatus.DONE, RunStatus.STOPPED, RunStatus.INTERRUPTED, RunStatus.FAILED)


@storage_keys(
    "path",
    "state",
    "task",
    "total_steps",
    "env_steps",
    "step_unit",
    "seconds",
    "mean_return",
    "steps_per_second",
    "idle_seconds",
    "worker_restarts",
    "learner_restarts",
    "bottleneck",
    is_alive="alive",
    worker_count="workers",
    is_exact="exact",
)
@dataclass(frozen=True, kw_only=True)
class StatusReport:
    """The state of one run. `str` formats it as `covey status` does. A value that is not recorded is None.

    Attributes:
        path: The run's directory or URL.
        state: `running`, `suspended`, `killed`, `pending` for a seed that has not started, or the summary's
            `done`, `stopped`, `interrupted` or `failed`.
        is_alive: Whether a process is working on the run.
        task: The algorithm and the env or dataset.
        total_steps: The setting `steps`.
        env_steps: The steps so far.
        step_unit: `steps`, or `updates` for an offline algorithm.
        seconds: The run's duration so far.
        mean_return: The latest mean return, or a search's best return.
        steps_per_second: The speed, over recent rows of metrics unless the run has a summary.
        idle_seconds: The time since a live run's last row of metrics, if the next is 30 s overdue.
        worker_count: The number of workers with which the run was last launched.
        worker_restarts: The number of workers that were replaced.
        learner_restarts: The number of times that the learner hosts restarted.
        is_exact: Whether the result equals that of a run with no faults.
        bottleneck: The stage that limits the speed, with the setting to change.
    """

    path: str
    state: str
    is_alive: bool = False
    task: str
    total_steps: int | None
    env_steps: int = 0
    step_unit: str = "steps"
    seconds: float | None = None
    mean_return: float | None = None
    steps_per_second: float | None = None
    idle_seconds: float | None = None
    worker_count: int | None = None
    worker_restarts: int | None = None
    learner_restarts: int | None = None
    is_exact: bool | None = None
    bottleneck: Bottleneck | None = None

    def __str__(self) -> str:
        lines = {"state": self._format_state(), "progress": self._format_progress()}
        if self.steps_per_second:
            lines["speed"] = self._format_speed(self.steps_per_second)
        if self.worker_restarts is not None:
            lines["restarts"] = (
                f"{self.worker_restarts} of workers, {self.learner_restarts or 0} of the learner"
            )
        if self.is_exact is False:
            lines["exact"] = "no"
        if self.bottleneck:
            shares = ", ".join(f"{stage} {share:.0%}" for stage, share in self.bottleneck.shares.items())
            lines["busy"] = shares
            lines["bottleneck"] = f"{self.bottleneck.stage}. {self.bottleneck.advice}"
        body = [f"  {label:<10}  {text}" for label, text in lines.items()]
        return "\n".join([f"{self.path}: {self.task}", *body])

    def to_json(self) -> str:
        """Return the report as one line of JSON."""
        bottleneck = to_record(self.bottleneck) if self.bottleneck else None
        return json.dumps(to_record(self) | {"bottleneck": bottleneck})

    def _format_state(self) -> str:
        if self.state == "killed":
            return "killed: it has no heartbeat, and wrote no summary"
        if self.idle_seconds:
            return f"{self.state}, with no progress for {_format_duration(self.idle_seconds)}"
        return f"{self.state}, before its first round" if self.is_alive and not self.env_steps else self.state

    def _format_progress(self) -> str:
        text = f"{self.env_steps:,} {self.step_unit}"
        if self.total_steps:
            text += f" of {self.total_steps:,} ({min(self.env_steps / self.total_steps, 1):.0%})"
        if self.seconds is not None:
            text += f" in {_format_duration(self.seconds)}"
        return text if self.mean_return is None else f"{text}, return {format_number(self.mean_return)}"

    def _format_speed(self, steps_per_second: float) -> str:
        text = f"{steps_per_second:,.{0 if steps_per_second >= 10 else 2}f} {self.step_unit}/s"
        if self.worker_count:
            text += f" on {format_count(self.worker_count, 'worker')}"
        if self.is_alive and self.total_steps:
            text += f", {_format_duration(max(self.total_steps - self.env_steps, 0) / steps_per_second)} left"
        return text


def get_status(run: StoredResult | str | os.PathLike[str]) -> StatusReport | list[StatusReport]:
    """Tell whether a run is alive, how far and fast it has got, and what limits its speed.

    This only reads the run's directory. It needs no cluster, and imports neither JAX nor the run's code.

    Args:
        run: A `Run`, or the path or URL of a run directory or of a directory of runs.

    Returns:
        The run's report, or a list of them for a run with `seeds` or a directory of runs.

    Raises:
        InputError: There is no run at that path.
    """
    directory = Directory(resolve_run_path(run if isinstance(run, str | os.PathLike) else run.path))
    reports = list(_iterate_reports(directory, _MAX_SEARCH_DEPTH))
    if not reports:
        raise InputError(f"there is no run in {directory} or in its subdirectories")
    return reports[0] if reports[0].path == redact_text(str(directory)) else reports


def _iterate_reports(directory: Directory, max_depth: int) -> Iterator[StatusReport]:
    names = directory.list_names()
    # A project may have an experiment file of the same name.
    has_config = CONFIG_FILE in names and (
        len(names) == 1 or any(name in _RUN_FILES or name.startswith(SEED_DIRECTORY_PREFIX) for name in names)
    )
    config = _read_config(directory) if has_config else {}
    if isinstance(seeds := config.get("seeds"), list) and seeds:
        for seed in seeds:
            seed_directory = Directory(f"{directory}/{SEED_DIRECTORY_PREFIX}{seed}")
            yield _make_report(seed_directory, _read_config(seed_directory) or config)
    elif LOCK_FILE in names or (has_config and ("steps" in config or METRICS_FILE in names)):
        yield _make_report(directory, config)
    elif max_depth > 0:
        for name in sorted(names, key=lambda name: (len(name), name)):  # seed-2 before seed-10
            yield from _iterate_reports(Directory(f"{directory}/{name}"), max_depth - 1)


def _make_report(directory: Directory, config: dict[str, Any]) -> StatusReport:
    lock = inspect_lock(directory)  # first, since a run writes its summary before it releases the lock
    summary = _parse_object(directory.read(SUMMARY_FILE) or b"")
    state = _get_state(directory, lock, summary)
    is_alive = lock is not None and lock.is_alive
    progress = (lock.holder.progress if lock and state not in _FINAL_STATES else None) or {}
    rows = _read_recent_rows(directory, progress)
    totals = _sum_rows(rows)
    latest = (rows[-1] if rows else {}) | _select_numbers(summary) | _select_numbers(progress)

    speed = totals["env_steps"] / totals["seconds"] if totals["seconds"] else None
    is_offline = "data" in config and not any(
        row.get("stepping_seconds") or row.get("episodes") for row in rows
    )
    worker_count = _to_int(latest.get("workers"))
    source = config.get("data") if is_offline else config.get("env", summary.get("env"))
    task = config.get("algorithm", "search" if "walkers" in config else "a run")
    returns = (latest.get(name) for name in ("mean_return", "eval_return", "best_return"))
    return StatusReport(
        path=redact_text(str(directory)),
        state=state,
        is_alive=is_alive,
        task=redact_text(f"{task} on {source}" if source else str(task)),
        total_steps=config.get("steps"),
        env_steps=int(latest.get("env_steps", 0)),
        step_unit="updates" if is_offline else "steps",
        seconds=latest.get("seconds"),
        mean_return=next((value for value in returns if value is not None), None),
        steps_per_second=latest.get("steps_per_second") if summary or speed is None else speed,
        idle_seconds=_get_idle_seconds(lock, config),
        worker_count=worker_count,
        worker_restarts=_to_int(latest.get("worker_restarts")),
        learner_restarts=_to_int(latest.get("learner_restarts")),
        is_exact=(summary | progress).get("exact"),
        bottleneck=find_bottleneck(totals, config, worker_count, _count_seeds(directory)),
    )


def _get_state(directory: Directory, lock: LockState | None, summary: dict[str, Any]) -> str:
    if lock and lock.is_alive:
        return "suspended" if lock.is_suspended else "running"
    if summary.get("status") in _FINAL_STATES:
        return summary["status"]
    return "killed" if directory.list_names() else "pending"


def _get_idle_seconds(lock: LockState | None, config: dict[str, Any]) -> float | None:
    """Return the time from a live run's last row to its heartbeat, if the next row is overdue."""
    if lock is None or not lock.is_alive:
        return None
    heartbeat_time = lock.holder.heartbeat_time
    idle_seconds = heartbeat_time - _select_numbers(lock.holder.progress or {}).get("time", heartbeat_time)
    row_interval = _select_numbers(config).get("log_every", 0)
    return idle_seconds if idle_seconds > row_interval + _MIN_REPORTED_IDLE_SECONDS else None


def _count_seeds(directory: Directory) -> int:
    """Return the number of seeds of the experiment that the run in `directory` belongs to."""
    parent, name = posixpath.split(directory.get_path() if directory.is_local else str(directory))
    seeds = _read_config(Directory(parent)).get("seeds") if name.startswith(SEED_DIRECTORY_PREFIX) else None
    return len(seeds) if isinstance(seeds, list) else 1


def _read_config(directory: Directory) -> dict[str, Any]:
    """Return the settings as stored, or none if they are unreadable. Invalid sizes are left out."""
    try:
        config = tomllib.loads((directory.read(CONFIG_FILE) or b"").decode("utf-8-sig"))
    except ValueError, RecursionError:
        return {}
    return {
        name: value
        for name, value in config.items()
        if name not in _SIZE_SETTINGS or (isinstance(value, int) and value > 0)
    }


def _read_recent_rows(directory: Directory, progress: dict[str, Any]) -> list[dict[str, float]]:
    """Return the numbers in the last rows of metrics. On an object store, the heartbeat's are newer."""
    rows = progress.get("rows")
    if not isinstance(rows, list):
        lines = directory.read_tail(METRICS_FILE, _MAX_READ_BYTES).splitlines()
        rows = list(map(_parse_object, lines[-RECENT_ROW_COUNT:]))
    numeric_rows = [_select_numbers(row) for row in rows if isinstance(row, dict)]
    return [row for row in numeric_rows if "env_steps" in row]


def _sum_rows(rows: list[dict[str, float]]) -> Counter[str]:
    """Sum the steps, durations and sizes of the intervals between `rows`.

    The first row only starts an interval. The slowest interval is left out, since it may hold a restart or
    a compilation.
    """
    intervals = []
    for previous, row in itertools.pairwise(rows):
        interval = {name: row.get(name, 0) - previous.get(name, 0) for name in ("env_steps", "seconds")}
        if min(interval.values()) > 0:
            costs = {name: value for name, value in row.items() if name.endswith(("_seconds", "_bytes"))}
            intervals.append(interval | costs)
    intervals.sort(key=lambda interval: interval["seconds"] / interval["env_steps"])
    totals = Counter[str]()
    for interval in intervals[:-1] or intervals:
        totals.update(interval)
    return totals


def _parse_object(content: bytes) -> dict[str, Any]:
    """Return a JSON object, or an empty one if it is cut off or corrupt."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(content), dict):
            return record
    return {}


def _select_numbers(record: dict[str, Any]) -> dict[str, float]:
    return {
        name: value
        for name, value in record.items()
        if isinstance(value, int | float) and math.isfinite(value)
    }


def _to_int(value: float | None) -> int | None:
    return None if value is None else int(value)


def _format_duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(min(seconds, 1e12))))
