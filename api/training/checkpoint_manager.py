"""When a run writes a checkpoint, what the checkpoint holds, and how a run is restored from one."""

import ctypes
import dataclasses
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from covey.config.privacy_accountant import is_private
from covey.config.user_code import get_fingerprints
from covey.core.credentials import redact_text
from covey.core.errors import InputError
from covey.core.pytree import PyTree, flatten_with_paths, unflatten_from_paths
from covey.core.schema import from_record, storage_keys, to_record
from covey.core.serialization import dumps
from covey.core.storage import StorageError
from covey.distributed.checkpoint_store import BufferDelta, CheckpointStore, SegmentLoader
from covey.distributed.interfaces import TrainingLoop
from covey.distributed.workers.fault_stats import FaultStats
from covey.experiments.experiment import Experiment
from covey.inference.policy import Policy
from covey.runs.metrics_logger import MetricsLogger
from covey.runs.policy_file import POLICY_FILE
from covey.runs.run_directory import BEST_POLICY_FILE, CRASH_FILE, RunDirectory
from covey.training.callbacks import CallbackRunner, CallbackState
from covey.training.private_timings import ROUNDS_PER_SECOND, clear_logger_timings
from covey.training.resume_conditions import (
    describe_changes,
    get_driver_conditions,
    get_resume_conditions,
    redact_conditions,
)
from covey.training.resume_settings import (
    check_settings_unchanged,
    get_fixed_settings,
    infer_format_1_settings,
)

# A checkpoint copies the replay buffer's unsaved rows, so it is written early once they reach this size.
_MAX_UNSAVED_BYTES = 2**30


@storage_keys(
    "loop",
    "conditions",
    fixed_settings="settings",
    best_return_and_weights="best",
    metrics_logger="recorder",
    metrics_row_count="rows",
    fault_stats="mishaps",
    callback_state="reviews",
    code_fingerprints="code",
)
@dataclass(frozen=True, kw_only=True)
class CheckpointState:
    """The top level of a checkpoint's state file. A field with a default may be absent from the file."""

    loop: dict[str, Any]  # from `TrainingLoop.snapshot`
    metrics_logger: dict[str, Any]  # from `MetricsLogger.snapshot`
    metrics_row_count: int
    best_return_and_weights: tuple[float | None, dict[str, Any]] | None  # the weights are by path
    fault_stats: dict[str, Any] = field(default_factory=dict)  # a `FaultStats` record
    conditions: dict[str, Any]  # a `ResumeConditions` record
    callback_state: dict[str, Any] = field(default_factory=dict)  # a `CallbackState` record
    code_fingerprints: dict[str, str] = field(default_factory=dict)  # of user code, by role
    fixed_settings: dict[str, Any] | None = None  # absent from format 1


class CheckpointManager:
    """Takes a snapshot of a run between rounds, and writes it in a thread while the run continues.

    Attributes:
        fault_stats: The faults that the loop does not count: learner restarts and inexact resumes.
        best_return: The highest score so far, whose weights are written to best.safetensors.
        has_saved: Whether this manager has committed a checkpoint.
    """

    def __init__(
        self,
        experiment: Experiment,
        loop: TrainingLoop,
        metrics_logger: MetricsLogger,
        callback_runner: CallbackRunner,
        directory: RunDirectory,
    ) -> None:
        self._driver_conditions = get_driver_conditions(experiment)
        self.fault_stats = FaultStats(conditions=self._driver_conditions)
        self.best_return: float | None = None
        self.has_saved = False

        self._experiment = experiment
        self._settings = experiment.run_settings
        self._is_private = is_private(experiment.algorithm.settings)
        self._fixed_settings = get_fixed_settings(experiment)
        self._conditions_record = to_record(get_resume_conditions(experiment, loop.hardware))
        self._loop = loop
        self._metrics_logger = metrics_logger
        self._callback_runner = callback_runner
        self._directory = directory
        self._store = CheckpointStore(directory)
        self._executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="checkpoint")
        self._last_write: Future[None] = self._executor.submit(lambda: None)
        self._last_checkpoint_time = time.monotonic()
        self._saved_progress = self._get_progress()
        self._best_weights: PyTree = None

    def update_best_weights(
        self, score: float | None, get_weights: Callable[[], PyTree] | None = None
    ) -> None:
        """Keep the weights, by default the loop's current ones, if `score` is at least the best so far."""
        if score is None or (self.best_return is not None and score < self.best_return):
            return
        weights = self._loop.weights if get_weights is None else get_weights()
        if weights is not None:
            self.best_return = score
            self._best_weights = weights

    # Writing

    @property
    def is_checkpoint_due(self) -> bool:
        settings = self._settings
        if self._is_private:
            saved_round_count, _ = self._saved_progress
            return self._loop.round_count - saved_round_count >= settings.checkpoint_every * ROUNDS_PER_SECOND
        if settings.checkpoint_every and not self._last_write.done():
            return False
        if settings.checkpoint_memory and self._loop.unsaved_bytes > _MAX_UNSAVED_BYTES:
            return True
        return time.monotonic() - self._last_checkpoint_time >= settings.checkpoint_every

    def start_write(self) -> None:
        """Take a snapshot and start writing it, unless the run has not advanced since the last one.

        Every finished round must already be in a row of metrics.
        """
        self.wait_for_write()
        if self._get_progress() == self._saved_progress:
            return
        get_first_unsaved_id = self._store.get_first_unsaved_id if self._settings.checkpoint_memory else None
        loop_record, buffer_deltas = self._loop.snapshot(get_first_unsaved_id)
        best_return_and_weights = None
        if self._best_weights is not None:
            best_return_and_weights = (self.best_return, flatten_with_paths(self._best_weights))
        logger_record = self._metrics_logger.snapshot()
        self._forget_output_files()
        state = CheckpointState(
            loop=loop_record,
            metrics_logger=clear_logger_timings(logger_record) if self._is_private else logger_record,
            metrics_row_count=len(self._directory.metrics_rows),
            best_return_and_weights=best_return_and_weights,
            fault_stats=to_record(self.fault_stats),
            conditions=self._conditions_record,
            callback_state=to_record(self._callback_runner.state),
            code_fingerprints=get_fingerprints(self._experiment.user_code),
            fixed_settings=self._fixed_settings,
        )
        self._last_write = self._executor.submit(
            self._write_checkpoint, state, buffer_deltas, self._get_weights_by_file()
        )
        self._executor.submit(_trim_heap)
        self._last_checkpoint_time = time.monotonic()
        self._saved_progress = self._get_progress()

    def wait_for_write(self) -> None:
        """Block until the last write has finished, and raise its error if it failed."""
        self._last_write.result()

    def raise_write_error(self) -> None:
        """Raise the error of the last write if it has failed, without blocking."""
        if self._last_write.done():
            self._last_write.result()

    def write_policies(self) -> None:
        """Write the latest and the best policy files now."""
        self._write_policy_files(self._get_weights_by_file())

    def save_crash_report(self, error: BaseException) -> bool:
        """Write what `covey debug` needs, if particular chunks caused `error`. Return whether they did."""
        if not isinstance(error, Exception):  # an interrupt may arrive while a rollout is being validated
            return False
        report = self._loop.get_crash_report()
        if report is None:
            return False
        self._directory.write(CRASH_FILE, dumps(to_record(report._replace(error=redact_text(str(error))))))
        return True

    def _forget_output_files(self) -> None:
        """Stop comparing a file in `env_kwargs` that changes during the run, such as the env's own log."""
        output_keys = [
            key for key, file in self._experiment.env_fingerprint.files.items() if file.is_modified
        ]
        conditions = self.fault_stats.conditions
        self.fault_stats.conditions = {key: conditions[key] for key in conditions if key not in output_keys}

    def _get_progress(self) -> tuple[int, CallbackState]:
        """Return a value that changes whenever the run has something new to save."""
        return self._loop.round_count, dataclasses.replace(self._callback_runner.state)

    def _get_weights_by_file(self) -> dict[str, PyTree]:
        latest_weights = self._loop.weights
        best_weights = latest_weights if self._best_weights is None else self._best_weights
        return {POLICY_FILE: latest_weights, BEST_POLICY_FILE: best_weights}

    def _write_checkpoint(
        self, state: CheckpointState, buffer_deltas: list[BufferDelta], weights_by_file: dict[str, PyTree]
    ) -> None:
        try:
            self._directory.flush_metrics()
            self._store.save(to_record(state), buffer_deltas)
            self.has_saved = True
            self._write_policy_files(weights_by_file)
        except StorageError as error:
            raise StorageError(f"{error}. Earlier checkpoints are intact.") from None

    def _write_policy_files(self, weights_by_file: dict[str, PyTree]) -> None:
        for name, weights in weights_by_file.items():
            self._directory.write(name, Policy.from_experiment(self._experiment, weights).to_bytes())

    # Restoring

    def restore(self) -> bool:
        """Restore the run from its newest valid checkpoint. Return False if it never wrote one.

        Raises:
            InputError: The run's checkpoints are all corrupt or have been removed, a fixed setting has
                changed, or user code has changed and `changed_code` is not set.
        """
        if self._store.load(self._restore_state):
            return True
        if self._directory.is_file(POLICY_FILE) or self._directory.read_finished_summary():
            raise InputError(f"{self._directory} holds results, but no checkpoint to resume from")
        return False

    def _restore_state(self, record: dict[str, Any], load_segments: SegmentLoader) -> bool:
        """Restore every component from one checkpoint. Return whether the replay buffer was restored."""
        state = from_record(CheckpointState, record)
        settings = self._settings
        stored_settings = state.fixed_settings
        if stored_settings is None:
            stored_settings = infer_format_1_settings(state.loop, self._experiment, self._directory)
        check_settings_unchanged(stored_settings, self._experiment, self._directory)
        changed_roles = " and the ".join(self._find_changed_roles(state.code_fingerprints))
        if changed_roles and not settings.changed_code:
            raise InputError(
                f"the code of the {changed_roles}, or the version of Python, has changed since "
                f"{self._directory} was checkpointed. To resume anyway, set changed_code."
            )

        is_buffer_restored = self._loop.restore(
            state.loop, load_segments if settings.checkpoint_memory else None
        )
        self._metrics_logger.restore(state.metrics_logger)
        self._directory.truncate_metrics(state.metrics_row_count)
        self._callback_runner.state = from_record(CallbackState, state.callback_state)
        self._saved_progress = self._get_progress()
        self.fault_stats = from_record(FaultStats, state.fault_stats)
        # A reason in format 1 may quote env_kwargs.
        self.fault_stats.inexact_because = list(map(redact_text, self.fault_stats.inexact_because))
        if state.best_return_and_weights is not None:
            self.best_return, weights_by_path = state.best_return_and_weights
            self._best_weights = unflatten_from_paths(self._loop.weights, weights_by_path)

        if changed_roles:
            self.fault_stats.record_inexact_reason(f"the code of the {changed_roles} changed")
        if not is_buffer_restored:
            self.fault_stats.record_inexact_reason("it was resumed without its replay buffer")
        if self._loop.env_steps < settings.steps:
            self._record_changed_conditions(state)
        else:  # no round runs under the current conditions, so an extension is compared with the stored ones
            self._conditions_record = redact_conditions(state.conditions)
        return is_buffer_restored

    def _record_changed_conditions(self, state: CheckpointState) -> None:
        conditions = get_resume_conditions(self._experiment, self._loop.hardware)
        for change in describe_changes(
            state.conditions, conditions, is_format_1=state.fixed_settings is None
        ):
            self.fault_stats.record_inexact_reason(change)
        changed_conditions = self._driver_conditions.items() - self.fault_stats.conditions.items()
        changed_keys = {key for key, _ in changed_conditions} & self.fault_stats.conditions.keys()
        self.fault_stats.record_conditions(self._driver_conditions)
        for key in changed_keys:  # or the workers would report the same change again
            self._loop.fault_stats.conditions.pop(key, None)

    def _find_changed_roles(self, stored_fingerprints: dict[str, str]) -> list[str]:
        """Return the roles whose user code was changed, added or removed since the checkpoint."""
        fingerprints = get_fingerprints(self._experiment.user_code)
        all_roles = stored_fingerprints | fingerprints
        return [role for role in all_roles if stored_fingerprints.get(role) != fingerprints.get(role)]


def _trim_heap() -> None:
    """Release freed memory. A checkpoint's copies fragment glibc's heap, which would keep growing."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
