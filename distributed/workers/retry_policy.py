"""The timeouts of worker calls, which worker failures are retried, and the replacement of a failed worker."""

import contextlib
import logging
import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from covey.core.errors import (
    EnvError,
    RunError,
    WorkerLostError,
)
from covey.distributed.workers.error_origin import SourceLine, find_error_origin
from covey.distributed.workers.fault_stats import FaultStats
from covey.distributed.workers.pool import Pool
from covey.distributed.workers.watchdog import Timeout

RETRYABLE_ERRORS = (WorkerLostError, EnvError)

# Without `rollout_timeout`, the timeout is this multiple of the slowest rollout so far, or the minimum.
_TIMEOUT_FACTOR = 10
_MIN_TIMEOUT_SECONDS = 60.0

logger = logging.getLogger("covey")


class _ErrorSite(NamedTuple):
    """What identifies an env's error. Its message does not, since it may contain a time or an address."""

    source_line: SourceLine | None  # None for a timeout, which interrupts an arbitrary line
    chunk_indices: tuple[int, ...]
    step: int | None


@dataclass
class RetryPolicy:
    """The timeouts and retry limits of a run, and the failure counts to which the limits apply."""

    max_restarts: int = 5
    rollout_timeout: float | None = None  # seconds; None derives it from the slowest rollout so far
    startup_timeout: float = 900.0  # seconds
    _slowest_seconds: float = 0.0
    # By chunk index and not by worker, because chunks can migrate.
    _consecutive_failures: Counter[int] = field(default_factory=Counter)
    _failures_by_source_line: Counter[SourceLine | None] = field(default_factory=Counter)
    # The errors since the last success. A repeated one means a deterministic error.
    _recent_error_sites: set[_ErrorSite] = field(default_factory=set)

    def get_timeout(self, is_startup: bool, load_factor: int = 1) -> Timeout:
        """Return the timeout for one call to a worker.

        Args:
            is_startup: Whether the call may have to create envs or compile.
            load_factor: The worker's number of chunks, as a multiple of that at the start of the run.
        """
        adaptive_seconds = _TIMEOUT_FACTOR * self._slowest_seconds
        if is_startup:
            rollout_seconds = self.rollout_timeout or adaptive_seconds
            return Timeout(max(self.startup_timeout, load_factor * rollout_seconds), "startup_timeout")
        if self.rollout_timeout:
            return Timeout(load_factor * self.rollout_timeout, "rollout_timeout")
        return Timeout(max(_MIN_TIMEOUT_SECONDS, adaptive_seconds), "rollout_timeout")

    def record_success(self, seconds: float) -> None:
        """Record that all workers have delivered a rollout, the slowest of them in `seconds`."""
        self._slowest_seconds = max(self._slowest_seconds, seconds)
        self._consecutive_failures.clear()
        self._recent_error_sites.clear()

    def record_failure_or_raise(self, chunk_indices: list[int], error: RunError) -> None:
        """Record a worker's failure. Raise if it must not be retried.

        Deaths and timeouts count until the next success. An env's exception also counts towards the source
        line that raised it for the rest of the run, because restarts would otherwise hide a bug.

        Args:
            chunk_indices: The chunks that the worker held.
            error: The error of the call that failed.

        Raises:
            RunError: The run should end. The exception has the type and the cause of `error`.
        """
        self._consecutive_failures.update(chunk_indices)
        if not isinstance(error, WorkerLostError):
            self._record_env_error_or_raise(chunk_indices, error)
        failure_count = max(self._consecutive_failures.values(), default=0)
        if failure_count > self.max_restarts:
            raise type(error)(
                f"{error} (consecutive failure {failure_count}; max_restarts is {self.max_restarts})"
            ) from error.__cause__

    def _record_env_error_or_raise(self, chunk_indices: list[int], error: RunError) -> None:
        origin = find_error_origin(error)
        # Without an origin, one of Covey's own checks has failed, and a retry would fail it again.
        if origin is None or origin.is_debugger_quit:
            raise error
        site = _ErrorSite(
            source_line=None if origin.is_timeout else origin.source_line,
            chunk_indices=tuple(chunk_indices) if error.chunk is None else (error.chunk,),
            step=error.step,
        )
        if site in self._recent_error_sites:
            raise error
        self._recent_error_sites.add(site)
        if not origin.is_timeout:
            self._failures_by_source_line[origin.source_line] += 1
        if self._failures_by_source_line[origin.source_line] > self.max_restarts:
            raise error


def replace_failed_worker(
    pool: Pool,
    worker_index: int,
    error: RunError,
    retry_policy: RetryPolicy,
    fault_stats: FaultStats,
    lock: threading.Lock | None = None,
) -> list[int]:
    """Replace a worker whose call has failed, if the retry policy allows it.

    Args:
        pool: The worker's pool.
        worker_index: The worker to replace.
        error: The call's error, which is one of `RETRYABLE_ERRORS`.
        retry_policy: Decides whether to retry.
        fault_stats: Counts the restart.
        lock: Held while the pool changes, if another thread submits to it.

    Returns:
        The indices of the chunks that the worker held. The caller reopens them and resubmits their work.

    Raises:
        RunError: The failure is not retried. That is always so if the pool runs in the current process.
    """
    if not pool.worker_count:
        raise error
    chunk_indices = pool.chunk_assignments.get(worker_index, [])
    retry_policy.record_failure_or_raise(chunk_indices, error)
    fault_stats.worker_restarts += 1
    logger.warning("Restarting worker %d: %s", worker_index, error)
    with contextlib.nullcontext() if lock is None else lock:
        pool.replace_worker(worker_index)
    return chunk_indices
