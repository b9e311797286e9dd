"""The directory in which a run keeps its config, metrics, summary and checkpoints."""

import contextlib
import itertools
import json
import logging
import os
import re
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, Self, runtime_checkable

import msgspec
import tomli_w

from covey.config.settings import get_tagged_settings
from covey.config.stored_arguments import ARGUMENT_TYPES_KEY, encode_arguments, iterate_argument_types
from covey.config.stored_config import StoredConfig, record_own_settings
from covey.config.toml_files import CONFIG_FIRST_LINE, CONFIG_LAST_LINE, check_config_complete, parse_toml
from covey.config.user_code import flatten_code_entries
from covey.core.credentials import redact_value
from covey.core.errors import InputError
from covey.core.import_guard import exclude_from_imports, find_enclosing_run_directory
from covey.core.job_paths import check_durable_path, resolve_output_path, resolve_run_path
from covey.core.setting_types import Tag
from covey.core.storage import PARTIAL_SUFFIX, Directory, StorageError
from covey.distributed.workers.fault_stats import FaultStats
from covey.runs.directory_lock import LOCK_FILE, PROBE_FILE, DirectoryLock
from covey.runs.file_names import CONFIG_FILE, METRICS_FILE, SUMMARY_FILE, TRAJECTORY_FILE
from covey.runs.file_names import SEED_DIRECTORY_PREFIX as SEED_DIRECTORY_PREFIX
from covey.runs.status import RECENT_ROW_COUNT, RunStatus
from covey.runs.tensorboard_writer import EVENT_FILE_PREFIX, encode_file_header, encode_metrics_rows

CRASH_FILE = "crash.safetensors"
BEST_POLICY_FILE = "checkpoints/best.safetensors"

_OMITTED_ENV_COMMENT = "# The env, or a function that goes with it, was a Python object. Pass it again."

logger = logging.getLogger("covey")


class RunDirectory(Directory):
    """A run's directory, locked so that only this process writes to it.

    The constructor acquires the lock, and leaving the `with` block releases it.

    Args:
        path: A local path or a URL.
        must_be_empty: Whether to refuse a directory that has files, as a new run does.

    Attributes:
        metrics_rows: The rows of metrics.jsonl.

    Raises:
        InputError: The directory is not empty, not writable, not durable, or locked by a live run.
    """

    def __init__(self, path: str | os.PathLike[str], must_be_empty: bool) -> None:
        super().__init__(path)
        self.metrics_rows: list[dict[str, Any]] = []
        self._is_new = must_be_empty
        self._event_file: str | None = None
        self._event_start_time = 0.0  # the wall time at which the rows' `seconds` is 0
        if self.is_local:
            check_durable_path(Path(self.get_path()))
        try:
            if must_be_empty:
                self._check_empty()
            self._lock = DirectoryLock(Directory(path))
        except StorageError as error:
            raise InputError(f"cannot create a run directory at {self}: {error}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    @property
    def public_path(self) -> Path | str:
        """The location that results report: an absolute `Path`, or a string for a URL."""
        return Path(self.get_path()) if self.is_local else self.location

    def write(self, name: str, content: bytes, durable: bool = True) -> None:
        """Write a file atomically, after verifying that this process still holds the lock."""
        self._lock.detect_takeover()
        self._check_lock_held()
        super().write(name, content, durable)

    def write_json(self, name: str, record: dict[str, Any]) -> None:
        """Write `record` as indented JSON."""
        self.write(name, msgspec.json.format(msgspec.json.encode(record)) + b"\n")

    def publish_progress(self, worker_count: int, *fault_stats: FaultStats) -> None:
        """Put in the lock's heartbeats what `covey status` would otherwise find only in the summary."""
        self._lock.progress = {
            "time": time.time(),
            "workers": worker_count,
            "worker_restarts": sum(stats.worker_restarts for stats in fault_stats),
            "learner_restarts": sum(stats.learner_restarts for stats in fault_stats),
            "exact": not any(stats.inexact_because for stats in fault_stats),
            "rows": None if self.is_local else self.metrics_rows[-RECENT_ROW_COUNT:],
        }

    # Config and summary

    def write_config(self, config: dict[str, Any]) -> None:
        """Write config.toml. For a new run, also note that this user chose the code that it names."""
        content = format_config(config).encode()
        self.write(CONFIG_FILE, content)
        if self._is_new:
            stored_config: Any = flatten_code_entries(_parse_config(content, self))
            roles = [name for name, value in stored_config.items() if isinstance(value, str) and ":" in value]
            roles += [name for name in get_tagged_settings(Tag.ENV_KWARGS) if stored_config.get(name)]
            record_own_settings(stored_config, roles)

    def write_summary(self, summary: dict[str, Any]) -> None:
        self.write_json(SUMMARY_FILE, summary)

    def read_finished_summary(self) -> dict[str, Any] | None:
        """Return the summary if its status is `done` or `stopped`, and otherwise None."""
        with contextlib.suppress(ValueError, LookupError):
            summary = json.loads(self.read(SUMMARY_FILE) or b"")
            if summary["status"] in (RunStatus.DONE, RunStatus.STOPPED):
                return summary
        return None

    # Metrics

    def truncate_metrics(self, row_count: int) -> None:
        """Load the first `row_count` rows of metrics.jsonl, and drop the rest, which the run will repeat."""
        complete_lines = (self.read(METRICS_FILE) or b"").split(b"\n")[:-1]
        lines = complete_lines[:row_count]
        if len(lines) < row_count:
            missing_count = row_count - len(lines)
            logger.warning("%s is missing %d of its rows, and will have a gap.", METRICS_FILE, missing_count)
        try:
            self.metrics_rows = [json.loads(line) for line in lines]
        except ValueError as error:
            raise InputError(f"{METRICS_FILE} in {self} is corrupt ({error}). Repair or remove it.") from None
        self._write_metrics_file()

    def update_last_metrics_row(self, values: dict[str, Any]) -> None:
        """Merge `values` into the last row, if there is one, and rewrite metrics.jsonl."""
        if self.metrics_rows:
            self.metrics_rows[-1] = self.metrics_rows[-1] | values
        self._write_metrics_file()

    def append_metrics_row(self, row: dict[str, Any]) -> None:
        """Add a row. An object store cannot append, so it receives the row at the next `flush_metrics`."""
        self._check_lock_held()
        self.metrics_rows.append(row)
        if self.is_local:
            self.append(METRICS_FILE, _encode_json_lines([row]))
            if self._event_file:
                self.append(self._event_file, encode_metrics_rows([row], self._event_start_time))

    def flush_metrics(self) -> None:
        """Make all rows durable."""
        if self.is_local:
            self.sync(METRICS_FILE)
        else:
            self._write_metrics_file()
            self._write_event_file()

    def start_event_file(self, elapsed_seconds: float) -> None:
        """Replace any TensorBoard event files by one that holds the current rows and receives later ones.

        The file has a new name, because a running TensorBoard does not reread a file that is rewritten.
        """
        stale_files = [name for name in self.list_names() if name.startswith(EVENT_FILE_PREFIX)]
        now = time.time()
        self._event_file = f"{EVENT_FILE_PREFIX}{now:.6f}.covey"
        self._event_start_time = now - elapsed_seconds
        self._write_event_file()
        for name in stale_files:
            self.remove(name)

    # The checkpoint thread calls these two while the main thread appends rows, so they encode a copy.

    def _write_metrics_file(self) -> None:
        self.write(METRICS_FILE, _encode_json_lines(self.metrics_rows.copy()))

    def _write_event_file(self) -> None:
        if self._event_file:
            header = encode_file_header(self._event_start_time)
            events = encode_metrics_rows(self.metrics_rows.copy(), self._event_start_time)
            self.write(self._event_file, header + events, durable=False)

    # Checks

    def _check_lock_held(self) -> None:
        if self._lock.is_lost:
            raise StorageError(
                f"another run has taken over {self}, because this one stopped renewing {LOCK_FILE}"
            )

    def _check_empty(self) -> None:
        """Raise unless the directory holds only the lock's files or a partial config.toml."""
        names = {
            name.removesuffix(PARTIAL_SUFFIX)
            for name in self.list_names()
            if name != CONFIG_FILE + PARTIAL_SUFFIX
        }
        if names - {LOCK_FILE, PROBE_FILE} or self.is_file():
            message = f"{self} already exists, and a run never overwrites files. Set `out` to another path."
            if CONFIG_FILE in names and not holds_search(self):
                message += " To continue the run in it, use covey resume."
            raise InputError(message)


@runtime_checkable
class StoredResult(Protocol):
    """A result that was written to a run directory, such as a `Run` or a `Plan`."""

    @property
    def path(self) -> Path | str: ...


def get_run_path(run: StoredResult | str | os.PathLike[str]) -> str | os.PathLike[str]:
    """Return where a run is stored, given its result object, or the path or URL by which a user names it."""
    return resolve_run_path(run.path if isinstance(run, StoredResult) else run)


def create_run_directory(name: str) -> Path | str:
    """Create a new, empty directory `runs/NAME-DATE-TIME`, with a suffix if another run may have it."""
    slug = re.sub(r"[^A-Za-z0-9_]+", "-", name).strip("-")
    stem = f"{slug}-{time.strftime('%Y%m%d-%H%M%S')}"
    parent = Directory(resolve_output_path("runs")).location
    if isinstance(parent, str):  # an object store has no directory that could be created exclusively
        return f"{parent}/{stem}-{secrets.token_hex(3)}"
    check_durable_path(parent.resolve())
    for attempt in itertools.count(1):
        path = parent / (stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            path.mkdir(parents=True)
            break
        except FileExistsError:
            continue
        except OSError as error:
            raise InputError(f"cannot create a run directory at {error.filename}: {error.strerror}") from None
    return path


def read_config(path: str | os.PathLike[str]) -> StoredConfig | None:
    """Parse the config.toml in the directory at `path`, or return None if there is none.

    The directory is removed from the import path, so that no module in it can replace another.

    Raises:
        InputError: The file is cut off, or is not valid TOML.
    """
    directory = Directory(path)
    content = directory.read(CONFIG_FILE)
    if content is None:
        return None
    check_config_complete(content, f"{directory}/{CONFIG_FILE}")
    config = _parse_config(content, directory)
    if directory.is_local:
        exclude_from_imports(find_enclosing_run_directory(config.directory) or config.directory)
    return config


def holds_search(directory: Directory) -> bool:
    """Return whether `covey plan` wrote the directory. A search that was killed may have no trajectory."""
    if directory.is_file(TRAJECTORY_FILE):
        return True
    try:
        config = _parse_config(directory.read(CONFIG_FILE) or b"", directory)
    except InputError:
        return False
    return "walkers" in config and "algorithm" not in config


def format_config(config: dict[str, Any]) -> str:
    """Format a config as TOML, with placeholders for credentials and for env arguments that are objects."""
    config = {name: value for name, value in redact_config(config).items() if value is not None}
    argument_types: dict[str, str] = {}
    for name in get_tagged_settings(Tag.ENV_KWARGS):
        if name in config:
            argument_types.update(iterate_argument_types(config[name], name))
            config[name] = encode_arguments(config[name])
    if argument_types:
        config[ARGUMENT_TYPES_KEY] = argument_types
    lines = [CONFIG_FIRST_LINE]
    if not isinstance(config.get("env"), str) and "observation_space" not in config:
        config.pop("env", None)
        lines.append(_OMITTED_ENV_COMMENT)
    return "\n".join([*lines, tomli_w.dumps(config), CONFIG_LAST_LINE, ""])


def redact_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a config without the credentials in its env arguments and input URLs."""
    names = get_tagged_settings(Tag.ENV_KWARGS | Tag.INPUT_PATH)
    return {name: redact_value(value) if name in names else value for name, value in config.items()}


def _parse_config(content: bytes, directory: Directory) -> StoredConfig:
    path = Path(directory.get_path())
    values = parse_toml(content, f"{directory}/{CONFIG_FILE}", path, is_stored=True)
    return StoredConfig(values, path, str(path if directory.is_local else directory))


def _encode_json_lines(rows: list[dict[str, Any]]) -> bytes:
    return msgspec.json.Encoder().encode_lines(rows)
