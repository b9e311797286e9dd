"""Submits rollout requests to the workers that hold the chunks, and resubmits them after a reassignment."""

import functools
import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from covey.core.errors import format_count
from covey.core.pytree import PyTree, tree_nbytes
from covey.distributed.rollout.env_runner import EnvRunner
from covey.distributed.rollout.recovery_log import RecoveryLog, recover_chunks
from covey.distributed.workers.fault_stats import FaultStats
from covey.distributed.workers.load_balancer import ChunkAssignments
from covey.distributed.workers.pool import PendingCall, Pool, SharedArgument
from covey.distributed.workers.retry_policy import RetryPolicy
from covey.distributed.workers.worker import Task
from covey.envs.state.snapshot import RestoreFailure

logger = logging.getLogger("covey")


@dataclass
class RolloutRequest:
    """A submitted rollout. A worker that has taken over chunks since then has a further call for those."""

    index: int
    task: Task
    payload: SharedArgument
    payload_bytes: int  # sent for each call; 0 without workers
    submit_time: float = field(default_factory=time.perf_counter)
    calls: list[PendingCall] = field(default_factory=list)


class RequestTimings(NamedTuple):
    """The time that a completed request took."""

    seconds_by_worker: dict[int, float]
    stepping_seconds: float  # of the slowest worker
    transfer_seconds: float  # the remainder of the request's time


class RolloutScheduler:
    """The dispatcher that keeps every outstanding request submitted for every assigned chunk.

    Attributes:
        lock: Guards the outstanding requests and the pool's chunk assignments.
        submitted_count: The index of the next request.
    """

    def __init__(
        self, pool: Pool, runner: EnvRunner, recovery_log: RecoveryLog, retry_policy: RetryPolicy
    ) -> None:
        self.pool = pool
        self.runner = runner
        self.retry_policy = retry_policy
        self.lock = threading.Lock()
        self.submitted_count = recovery_log.received_count
        self._recovery_log = recovery_log
        self._outstanding_requests: dict[int, RolloutRequest] = {}  # by index, in increasing order
        self._initial_chunks_per_worker = max(map(len, pool.chunk_assignments.values()))
        self._last_startup_index = self.submitted_count  # up to this rollout, the startup timeout applies
        self._last_reply_time = 0.0

    # Requests

    def submit_request(self, task: Task, payload: PyTree) -> RolloutRequest:
        """Submit `task` for every chunk, with `payload` as its argument."""
        with self.lock:
            shared_payload = self.pool.put_shared(payload)
            payload_bytes = tree_nbytes(payload) if self.pool.worker_count else 0
            request = RolloutRequest(self.submitted_count, task, shared_payload, payload_bytes)
            self._outstanding_requests[request.index] = request
            self.submitted_count += 1
            self._submit_calls(request, self.pool.chunk_assignments)
        return request

    def retire_request(self, request: RolloutRequest) -> None:
        """Stop resubmitting a request for which every chunk has replied."""
        with self.lock:
            del self._outstanding_requests[request.index]

    def record_timings(self, request: RolloutRequest) -> RequestTimings:
        """Time a retired request up to now, and report its success to the retry policy."""
        seconds_by_worker = defaultdict[int, float](float)
        for call in request.calls:
            seconds_by_worker[call.worker_index] += call.result().seconds
        stepping_seconds = max(seconds_by_worker.values())
        start_time = max(request.submit_time, self._last_reply_time)
        self._last_reply_time = time.perf_counter()
        self.retry_policy.record_success(stepping_seconds)
        transfer_seconds = max(self._last_reply_time - start_time - stepping_seconds, 0)
        return RequestTimings(seconds_by_worker, stepping_seconds, transfer_seconds)

    def discard_calls(self, worker_index: int) -> None:
        """Remove a failed worker's calls from the outstanding requests."""
        with self.lock:
            for request in self._outstanding_requests.values():
                request.calls = [call for call in request.calls if call.worker_index != worker_index]

    # Chunks. Once requests may be submitted, the caller must hold `lock`.

    def prepare_chunks(self, assignments: ChunkAssignments) -> list[PendingCall]:
        """Begin to open chunks, and to bring them to their state after the last received rollout.

        Returns:
            The calls, whose outcome `gather_restore_failures` reads.
        """
        is_restoring = self._recovery_log.received_count > 0
        open_chunk = functools.partial(self.runner.open_chunk, restoring=is_restoring)
        timeout = self.retry_policy.get_timeout(is_startup=True)
        calls = []
        for worker_index, chunk_indices in assignments.items():
            calls.append(self.pool.open_chunks(worker_index, chunk_indices, open_chunk, timeout))
            if is_restoring:
                plans = {
                    index: self._recovery_log.make_recovery_plan(index, self.runner.chunk_size)
                    for index in chunk_indices
                }
                calls += self.pool.submit(
                    recover_chunks, plans, assignments={worker_index: chunk_indices}, timeout=timeout
                )
        return calls

    def assign_and_resubmit(self, assignments: ChunkAssignments) -> None:
        """Assign prepared chunks to their workers, and submit the outstanding requests for them."""
        for worker_index, chunk_indices in assignments.items():
            self.pool.assign_chunks(worker_index, chunk_indices)
        # A worker must compile for its new number of chunks, and has not been timed with it.
        self._last_startup_index = self.submitted_count
        for request in self._outstanding_requests.values():
            self._submit_calls(request, assignments)

    def _submit_calls(self, request: RolloutRequest, assignments: ChunkAssignments) -> None:
        is_startup = self._recovery_log.received_count <= self._last_startup_index
        for worker_index, chunk_indices in assignments.items():
            load_factor = math.ceil(len(chunk_indices) / self._initial_chunks_per_worker)
            timeout = self.retry_policy.get_timeout(is_startup, load_factor)
            request.calls += self.pool.submit(
                request.task, request.payload, assignments={worker_index: chunk_indices}, timeout=timeout
            )


def gather_restore_failures(calls: Iterable[PendingCall]) -> dict[int, RestoreFailure]:
    """Wait for the calls of `prepare_chunks`, and return the inexact recoveries by chunk index."""
    failures = {}
    for call in calls:
        for chunk_index, failure in call.result().results.items():
            if failure is not None:
                failures[chunk_index] = failure
    return failures


def report_migrations(migrations: ChunkAssignments, reason: str, fault_stats: FaultStats) -> None:
    """Count and log chunks that move to the workers in `migrations`."""
    chunk_count = sum(map(len, migrations.values()))
    fault_stats.chunks_moved += chunk_count
    noun = "workers" if len(migrations) > 1 else "worker"
    worker_list = ", ".join(map(str, sorted(migrations)))
    logger.warning("Moving %s to %s %s, %s.", format_count(chunk_count, "chunk"), noun, worker_list, reason)
