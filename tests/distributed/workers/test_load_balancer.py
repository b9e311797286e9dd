import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from covey.distributed.workers.load_balancer import LoadBalancer, plan_assignments, plan_migrations


def compute_round_time(worker_by_chunk, slowdown_factors):
    return max(np.bincount(worker_by_chunk, minlength=3) * slowdown_factors)


def test_plan_assignments_picks_worker_that_would_finish_first():
    assert plan_assignments([4, 5, 6], {0: [0, 1], 1: [2]}, {0: 1, 1: 1, 2: 4}) == {1: [4, 5], 0: [6]}


def test_plan_migrations_is_within_ten_percent_of_exhaustive_search():
    rng = np.random.default_rng(0)
    for _ in range(200):
        slowdown_factors = rng.choice([1, 1, 2, 5], 3)
        worker_by_chunk = rng.integers(3, size=rng.integers(1, 7))
        assignments = {
            worker_index: np.flatnonzero(worker_by_chunk == worker_index).tolist()
            for worker_index in set(worker_by_chunk)
        }
        migrations = plan_migrations(assignments, dict(enumerate(slowdown_factors)))
        for worker_index, chunk_indices in migrations.items():
            assert (worker_by_chunk[chunk_indices] != worker_index).all()
            worker_by_chunk[chunk_indices] = worker_index

        candidates = itertools.product(range(3), repeat=len(worker_by_chunk))
        optimal_time = min(compute_round_time(candidate, slowdown_factors) for candidate in candidates)
        assert 0.9 * compute_round_time(worker_by_chunk, slowdown_factors) <= optimal_time


@pytest.mark.parametrize(
    ("round_seconds", "expected_migrations"), [([9, 9, 9, 9, 9], {0: [2, 3]}), ([9, 9, 1, 9, 9], {})]
)
def test_plan_rebalance_moves_chunks_only_if_worker_is_slow_in_every_round(
    round_seconds, expected_migrations
):
    balancer = LoadBalancer()
    assignments = {0: [0, 1], 1: [2, 3]}
    for seconds in round_seconds:
        balancer.record_round({0: 1, 1: seconds}, assignments)
    assert balancer.plan_rebalance(assignments, [0, 1]) == expected_migrations


def test_measurement_window_excludes_wait_for_first_round_of_each_worker():
    clock = SimpleNamespace(seconds=0)
    balancer = LoadBalancer(clock=lambda: clock.seconds)

    def is_due_after(seconds):
        clock.seconds += seconds
        for _ in range(5):
            balancer.record_round({0: 1, 1: 1}, {0: [0], 1: [1]})
        return balancer.is_rebalance_due

    assert [is_due_after(seconds) for seconds in (60, 4, 1)] == [False, False, True]
    balancer.remove_worker(1)
    assert [is_due_after(seconds) for seconds in (60, 4, 1)] == [False, False, True]
