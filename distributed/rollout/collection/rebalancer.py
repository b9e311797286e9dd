"""Migrates chunks from slow or overloaded workers to others, on a cluster whose nodes come and go."""

import logging
from collections.abc import Mapping

from covey.distributed.rollout.collection.scheduler import (
    RolloutScheduler,
    gather_restore_failures,
    report_migrations,
)
from covey.distributed.workers.fault_stats import FaultStats
from covey.distributed.workers.load_balancer import ChunkAssignments, LoadBalancer
from covey.distributed.workers.retry_policy import RETRYABLE_ERRORS

logger = logging.getLogger("covey")


class ChunkRebalancer:
    """The executor of a `LoadBalancer`'s migrations.

    A chunk is closed only after its copy has been verified as exact, so a migration never changes the result.
    """

    def __init__(
        self, scheduler: RolloutScheduler, load_balancer: LoadBalancer, fault_stats: FaultStats
    ) -> None:
        self._scheduler = scheduler
        self._pool = scheduler.pool
        self._load_balancer = load_balancer
        self._fault_stats = fault_stats

    def record_round(self, seconds_by_worker: Mapping[int, float]) -> None:
        """Report the time that each worker took for a rollout."""
        self._load_balancer.record_round(seconds_by_worker, self._pool.chunk_assignments)

    def rebalance_if_due(self) -> None:
        """Migrate chunks, if the load balancer has measured enough rounds and finds it worthwhile."""
        balancer = self._load_balancer
        if not balancer.is_rebalance_due:
            return
        start_time = balancer.clock()
        migrations = balancer.plan_rebalance(
            self._pool.chunk_assignments, self._pool.wait_for_ready_workers(0)
        )
        if not migrations:
            return
        source_assignments = self._find_source_assignments(migrations)
        with self._scheduler.lock:
            failure_reason = self._copy_chunks(source_assignments, migrations)
            if failure_reason is None:
                self._commit_migrations(source_assignments, migrations)
            else:
                self._abort_migrations(migrations, failure_reason)
        balancer.record_migration(balancer.clock() - start_time, succeeded=failure_reason is None)

    def _find_source_assignments(self, migrations: ChunkAssignments) -> ChunkAssignments:
        """Return the migrating chunks by the worker that holds them now."""
        migrating_chunks = {index for chunk_indices in migrations.values() for index in chunk_indices}
        source_assignments = {}
        for worker_index, chunk_indices in self._pool.chunk_assignments.items():
            leaving_chunks = [index for index in chunk_indices if index in migrating_chunks]
            if leaving_chunks:
                source_assignments[worker_index] = leaving_chunks
        return source_assignments

    def _copy_chunks(self, source_assignments: ChunkAssignments, migrations: ChunkAssignments) -> str | None:
        """Recover the chunks on their new workers. Return the reason if any copy failed or is inexact."""
        timeout = self._scheduler.retry_policy.get_timeout(is_startup=True)
        try:
            for (
                worker_index
            ) in source_assignments:  # otherwise both copies of an env could use its simulator at once
                self._pool.wait_until_idle(worker_index, timeout)
            failures = gather_restore_failures(self._scheduler.prepare_chunks(migrations))
        except RETRYABLE_ERRORS as error:
            return str(error)
        return next((failure.reason for failure in failures.values()), None)

    def _commit_migrations(self, source_assignments: ChunkAssignments, migrations: ChunkAssignments) -> None:
        for worker_index, chunk_indices in source_assignments.items():
            self._pool.close_chunks(worker_index, chunk_indices)
        self._scheduler.assign_and_resubmit(migrations)
        report_migrations(migrations, "to shorten the rounds", self._fault_stats)

    def _abort_migrations(self, migrations: ChunkAssignments, reason: str) -> None:
        for worker_index, chunk_indices in migrations.items():
            self._pool.close_chunks(worker_index, chunk_indices)
        logger.warning("The chunks stay on their workers, since a trial migration failed: %s.", reason)
        # A worker without chunks gets no calls, so nothing else would detect that it has died.
        for worker_index in migrations.keys() - self._pool.chunk_assignments.keys():
            self._pool.replace_worker(worker_index)
