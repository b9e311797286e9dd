"""The calls that are submitted to the workers, and their timeouts, on the fake backend."""

import pytest

from collector_driver import CollectorDriver
from covey.distributed.workers.watchdog import Timeout
from covey.distributed.workers.worker import Worker
from fake_backend import FakeBackend

STARTUP_TIMEOUT = Timeout(900, "startup_timeout")


@pytest.mark.parametrize(("worker_count", "lag"), [(1, 0), (2, 1), (3, 3), (4, 0)])
def test_scheduler_any_worker_count_and_lag_gives_same_rollouts(worker_count, lag):
    backend = FakeBackend(worker_count)
    driver = CollectorDriver(backend, lag=lag)
    driver.collect_rollouts(4)
    rollout_calls = [call for call in backend.calls if call.method is Worker.broadcast_task]
    assert [call.worker_index for call in rollout_calls] == list(range(worker_count)) * (4 + lag)
    driver.assert_matches_uninterrupted_rollouts()


def test_scheduler_after_death_resubmits_outstanding_requests_for_lost_chunks_only():
    backend = FakeBackend(node_count=2)
    driver = CollectorDriver(backend, lag=2)
    driver.collect_rollouts(1)
    backend.kill_worker(1)
    driver.collect_rollouts(1)
    weights_by_worker = {0: [], 1: []}
    for call in backend.calls:
        if call.method is Worker.broadcast_task:
            *_, weights = call.args
            weights_by_worker[call.worker_index].append(weights)
    assert weights_by_worker == {0: [0, 1, 2, 3], 1: [0, 1, 2, 3, 1, 2, 3]}


def test_scheduler_after_node_loss_uses_startup_timeout_and_then_scales_rollout_timeout():
    backend = FakeBackend(node_count=2)
    driver = CollectorDriver(backend, rollout_timeout=100)
    driver.collect_rollouts(2)
    backend.remove_node(1)
    driver.collect_rollouts(3)
    assert backend.get_timeouts(0, Worker.broadcast_task) == [
        STARTUP_TIMEOUT,
        Timeout(100, "rollout_timeout"),
        Timeout(100, "rollout_timeout"),
        STARTUP_TIMEOUT,  # the same rollout, for the chunks that worker 0 takes over
        STARTUP_TIMEOUT,  # the first rollout with four chunks
        Timeout(200, "rollout_timeout"),
    ]


def test_scheduler_stepping_time_and_default_timeout_follow_slowest_worker():
    backend = FakeBackend(node_count=2)
    driver = CollectorDriver(backend)
    backend.set_slowdown(1, 20)
    driver.collect_rollouts(2)
    assert driver.rollouts[0].stepping_seconds == 40
    assert backend.get_timeouts(0, Worker.broadcast_task)[-1] == Timeout(400, "rollout_timeout")
