"""The assignment of chunks to workers. It affects the duration of a round, but never its result."""

import heapq
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

type ChunkAssignments = dict[int, list[int]]  # chunk indices by worker index

# A measurement window lasts at least this many seconds and this many rounds.
_WINDOW_SECONDS = 5.0
_WINDOW_ROUNDS = 5
# A worker is slow if it exceeds the median time per chunk by this factor in every round of a window.
_SLOWDOWN_THRESHOLD = 1.5
# A worker that has lost all its chunks is tried again when its last measurement is this old.
_MEASUREMENT_EXPIRY_SECONDS = 300.0
_MIN_GAIN = 0.1  # the fraction of a round's duration that a migration must save
_MAX_MIGRATION_TIME_FRACTION = 0.05  # of the run's duration
_BACKOFF_FACTOR = 4  # after a failed migration


class _Slowdown(NamedTuple):
    factor: float  # time per chunk, relative to the median worker
    measured_at: float


class LoadBalancer:
    """Measures the workers' speeds, and plans chunk migrations away from slow workers.

    Args:
        clock: Returns monotonic time in seconds.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self._seconds_per_chunk: dict[int, list[float]] = defaultdict(list)  # by worker, one item per round
        self._slowdowns: dict[int, _Slowdown] = {}  # by worker
        self._window_round_count = 0
        self._next_rebalance_time = 0.0
        self._backoff_seconds = _WINDOW_SECONDS

    @property
    def is_rebalance_due(self) -> bool:
        """Whether the measurement window is complete."""
        return self._window_round_count >= _WINDOW_ROUNDS and self.clock() >= self._next_rebalance_time

    def record_round(self, seconds_by_worker: Mapping[int, float], assignments: ChunkAssignments) -> None:
        """Record the time that each worker spent on a round."""
        if not self._window_round_count:
            # The window opens with its first measurement, or startup and compilation would use it up.
            self._next_rebalance_time = max(self._next_rebalance_time, self.clock() + _WINDOW_SECONDS)
        self._window_round_count += 1
        for worker_index, chunk_indices in assignments.items():
            self._seconds_per_chunk[worker_index].append(seconds_by_worker[worker_index] / len(chunk_indices))

    def remove_worker(self, worker_index: int) -> None:
        """Discard the measurements of a worker that has been replaced, and restart the window."""
        self._seconds_per_chunk.pop(worker_index, None)
        self._slowdowns.pop(worker_index, None)
        self._window_round_count = 0

    def plan_rebalance(
        self, assignments: ChunkAssignments, worker_indices: Iterable[int]
    ) -> ChunkAssignments:
        """Close the measurement window, and plan migrations.

        Args:
            assignments: The current assignments.
            worker_indices: The ready workers, including those without chunks.

        Returns:
            The chunks that each worker should take over. It is empty if no migration is worthwhile.
        """
        now = self.clock()
        median_seconds = statistics.median_low(map(statistics.median, self._seconds_per_chunk.values()))
        self._slowdowns = {
            worker_index: slowdown
            for worker_index, slowdown in self._slowdowns.items()
            if now - slowdown.measured_at < _MEASUREMENT_EXPIRY_SECONDS
        }
        for worker_index, samples in self._seconds_per_chunk.items():
            is_slow = min(samples) > _SLOWDOWN_THRESHOLD * median_seconds
            self._slowdowns[worker_index] = _Slowdown(min(samples) / median_seconds if is_slow else 1.0, now)
        self._seconds_per_chunk.clear()
        self._window_round_count = 0
        return plan_migrations(assignments, self.get_slowdown_factors([*worker_indices, *assignments]))

    def get_slowdown_factors(self, worker_indices: Iterable[int]) -> dict[int, float]:
        """Return each worker's time per chunk relative to the median. It is 1 unless the worker is slow."""
        return {
            worker_index: self._slowdowns[worker_index].factor if worker_index in self._slowdowns else 1.0
            for worker_index in worker_indices
        }

    def record_migration(self, seconds: float, succeeded: bool) -> None:
        """Delay the next rebalance in proportion to a migration's duration, and back off after failures."""
        self._backoff_seconds = _WINDOW_SECONDS if succeeded else _BACKOFF_FACTOR * self._backoff_seconds
        delay_seconds = max(self._backoff_seconds, seconds / _MAX_MIGRATION_TIME_FRACTION)
        self._next_rebalance_time = self.clock() + delay_seconds


def plan_assignments(
    chunk_indices: Iterable[int], assignments: ChunkAssignments, slowdown_factors: Mapping[int, float]
) -> ChunkAssignments:
    """Assign each chunk to the worker that would finish it first. Ties go to the least loaded worker.

    Args:
        chunk_indices: The chunks to assign.
        assignments: The chunks that the workers already hold.
        slowdown_factors: The relative time per chunk of each worker that can take chunks.

    Returns:
        The new chunks of each worker that receives any.
    """
    new_assignments: ChunkAssignments = {}

    def get_cost(worker_index: int) -> tuple[float, int]:
        held_count = len(assignments.get(worker_index, ()))
        new_count = len(new_assignments.get(worker_index, ()))
        return (held_count + new_count + 1) * slowdown_factors[worker_index], held_count

    candidates = sorted((get_cost(index), position, index) for position, index in enumerate(slowdown_factors))
    for chunk_index in chunk_indices:
        _, position, best_worker = candidates[0]
        new_assignments.setdefault(best_worker, []).append(chunk_index)
        heapq.heapreplace(candidates, (get_cost(best_worker), position, best_worker))
    return new_assignments


def plan_migrations(assignments: ChunkAssignments, slowdown_factors: Mapping[int, float]) -> ChunkAssignments:
    """Return the fewest migrations that minimize a round's duration, or none if the gain would be small."""

    def estimate_round_time(candidate: ChunkAssignments) -> float:
        return max(len(chunks) * slowdown_factors[worker_index] for worker_index, chunks in candidate.items())

    chunk_count = sum(map(len, assignments.values()))
    optimal_time = estimate_round_time(plan_assignments(range(chunk_count), {}, slowdown_factors))
    if optimal_time > (1 - _MIN_GAIN) * estimate_round_time(assignments):
        return {}

    kept_assignments: ChunkAssignments = {}
    migrating_chunks = []
    for worker_index, chunk_indices in assignments.items():
        capacity = int(optimal_time / slowdown_factors[worker_index] + 1e-9)  # tolerates rounding error
        kept_assignments[worker_index] = chunk_indices[:capacity]
        migrating_chunks += chunk_indices[capacity:]
    return plan_assignments(migrating_chunks, kept_assignments, slowdown_factors)
