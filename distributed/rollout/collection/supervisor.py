"""Waits for the workers' replies, replaces workers that fail, and recovers their chunks."""

from collections.abc import Sequence

from covey.core.errors import RunError
from covey.distributed.rollout.collection.scheduler import (
    RolloutRequest,
    RolloutScheduler,
    gather_restore_failures,
    report_migrations,
)
from covey.distributed.workers.fault_stats import FaultStats
from covey.distributed.workers.load_balancer import ChunkAssignments, LoadBalancer, plan_assignments
from covey.distributed.workers.pool import PendingCall
from covey.distributed.workers.retry_policy import RETRYABLE_ERRORS, replace_failed_worker
from covey.envs.state.snapshot import RestoreFailure


class WorkerSupervisor:
    """The retry loop around a scheduler's requests.

    Attributes:
        failed_chunks: The chunks whose error ended the run, if any did.
    """

    def __init__(
        self, scheduler: RolloutScheduler, load_balancer: LoadBalancer, fault_stats: FaultStats
    ) -> None:
        self.failed_chunks: Sequence[int] = ()
        self._scheduler = scheduler
        self._pool = scheduler.pool
        self._retry_policy = scheduler.retry_policy
        self._load_balancer = load_balancer
        self._fault_stats = fault_stats
        self._preparation_calls: list[PendingCall] = []  # that open and recover chunks

    def open_initial_chunks(self) -> None:
        """Begin to open the chunks on the workers to which the new pool assigns them."""
        assignments = self._pool.chunk_assignments
        self._pool.chunk_assignments = {}
        self._open_chunks(assignments)

    def wait_for_request(self, request: RolloutRequest) -> dict[int, RestoreFailure]:
        """Wait until every chunk has replied to the oldest outstanding request, retrying where it failed.

        Returns:
            The inexact recoveries since the previous request, by chunk index.
        """
        self.wait_for_workers(request)
        restore_failures = gather_restore_failures(self._preparation_calls)
        self._preparation_calls = []
        self._scheduler.retire_request(request)
        return restore_failures

    def wait_for_workers(self, request: RolloutRequest) -> None:
        """Wait for the chunks to open and for the calls of `request`, and replace each worker that fails."""
        # Chunks are reassigned only after a full pass, so that workers which die together restart together.
        while lost_chunks := self._wait_for_calls([*self._preparation_calls, *request.calls]):
            self._reassign_chunks(lost_chunks)

    def _wait_for_calls(self, calls: list[PendingCall]) -> ChunkAssignments:
        """Wait for `calls`, replace each worker that fails, and return the chunks that those held."""
        lost_chunks: ChunkAssignments = {}
        for call in calls:
            if call.worker_index in lost_chunks:
                continue
            try:
                call.result()
            except RETRYABLE_ERRORS as error:
                lost_chunks[call.worker_index] = self._replace_worker(call.worker_index, error)
        return lost_chunks

    def _replace_worker(self, worker_index: int, error: RunError) -> list[int]:
        """Replace a worker and return its chunks, or raise if the retry policy ends the run."""
        try:
            chunk_indices = replace_failed_worker(
                self._pool, worker_index, error, self._retry_policy, self._fault_stats, self._scheduler.lock
            )
        except RETRYABLE_ERRORS:
            if error.chunk is None:
                self.failed_chunks = self._pool.chunk_assignments.get(worker_index, [])
            else:
                self.failed_chunks = [error.chunk - self._scheduler.runner.first_chunk]
            raise
        self._load_balancer.remove_worker(worker_index)
        self._scheduler.discard_calls(worker_index)
        self._preparation_calls = [
            call for call in self._preparation_calls if call.worker_index != worker_index
        ]
        return chunk_indices

    def _reassign_chunks(self, lost_chunks: ChunkAssignments) -> None:
        """Give chunks to their worker's replacement, or to other workers if the cluster cannot start it."""
        ready_workers = self._pool.wait_for_ready_workers(self._retry_policy.startup_timeout)
        slowdown_factors = self._load_balancer.get_slowdown_factors(ready_workers)
        assignments: ChunkAssignments = {}
        orphaned_chunks = []
        for worker_index, chunk_indices in lost_chunks.items():
            if worker_index not in slowdown_factors:
                orphaned_chunks += chunk_indices
            elif chunk_indices:
                assignments[worker_index] = chunk_indices

        migrations = plan_assignments(
            orphaned_chunks, self._pool.chunk_assignments | assignments, slowdown_factors
        )
        if migrations:
            reason = "since the cluster lacks the resources to replace their worker"
            report_migrations(migrations, reason, self._fault_stats)
        for worker_index, chunk_indices in migrations.items():
            assignments[worker_index] = sorted(assignments.get(worker_index, []) + chunk_indices)
        self._open_chunks(assignments)

    def _open_chunks(self, assignments: ChunkAssignments) -> None:
        with self._scheduler.lock:
            self._preparation_calls += self._scheduler.prepare_chunks(assignments)
            self._scheduler.assign_and_resubmit(assignments)
