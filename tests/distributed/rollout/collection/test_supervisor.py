"""Recovery from worker failures, on the fake backend."""

from pathlib import Path

import pytest

from collector_driver import CollectorDriver, make_cluster_runner
from covey import EnvError
from covey.core.errors import WorkerLostError
from covey.distributed.workers import pool
from covey.distributed.workers.worker import Worker
from fake_backend import FakeBackend
from fault_envs import FaultyEnv, FileTriggeredEnv
from toy_envs import JaxCounterEnv, WallClockEnv


@pytest.fixture
def backend():
    return FakeBackend(node_count=2)


@pytest.mark.parametrize(("lag", "completed_round_count"), [(0, 0), (0, 3), (1, 1), (3, 0), (3, 4)])
def test_supervisor_worker_death_keeps_rollouts_exact(backend, lag, completed_round_count):
    driver = CollectorDriver(backend, lag=lag)
    driver.collect_rollouts(completed_round_count)
    backend.kill_worker(1)
    driver.collect_rollouts(5)
    assert backend.replaced_workers == [1]
    assert driver.fault_stats.worker_restarts == 1
    assert driver.fault_stats.chunks_moved == 0
    driver.assert_matches_uninterrupted_rollouts()


def test_supervisor_death_after_replying_ahead_keeps_rollouts_exact(backend):
    driver = CollectorDriver(backend, lag=2)
    driver.collect_rollouts(2)
    backend.run_queued_calls()
    backend.kill_worker(0)
    driver.collect_rollouts(2)
    assert backend.replaced_workers == []
    driver.collect_rollouts(3)
    assert backend.replaced_workers == [0]
    driver.assert_matches_uninterrupted_rollouts()


@pytest.mark.slow
def test_supervisor_worker_death_keeps_jax_rollouts_exact(backend):
    driver = CollectorDriver(backend, make_cluster_runner(JaxCounterEnv), lag=1)
    driver.collect_rollouts(3)
    backend.kill_worker(1)
    driver.collect_rollouts(3)
    assert backend.replaced_workers == [1]
    driver.assert_matches_uninterrupted_rollouts()


def test_supervisor_hung_worker_is_replaced(backend, caplog):
    driver = CollectorDriver(backend, rollout_timeout=100)
    driver.collect_rollouts(2)
    backend.hang_worker(0)
    driver.collect_rollouts(2)
    assert caplog.messages == [
        "Restarting worker 0: worker 0 timed out: no response within 100 s. "
        "If the code is slow and not hung, increase rollout_timeout"
    ]
    driver.assert_matches_uninterrupted_rollouts()


def test_supervisor_simultaneous_deaths_restart_together_and_count_once(backend):
    driver = CollectorDriver(backend, lag=1, max_restarts=1)
    driver.collect_rollouts(3)
    backend.kill_worker(0)
    backend.kill_worker(1)
    replaced_before_reopening = []
    backend.schedule_fault(
        lambda _: replaced_before_reopening.extend(backend.replaced_workers), 0, Worker.open_chunks
    )
    driver.collect_rollouts(3)
    assert replaced_before_reopening == [0, 1]
    assert driver.fault_stats.worker_restarts == 2
    driver.assert_matches_uninterrupted_rollouts()


@pytest.mark.parametrize(
    "method", [Worker.open_chunks, Worker.run_task, Worker.broadcast_task], ids=["open", "replay", "rollout"]
)
def test_supervisor_death_during_recovery_keeps_rollouts_exact(backend, method):
    driver = CollectorDriver(backend, lag=2)
    driver.collect_rollouts(3)
    backend.kill_worker(1)
    backend.schedule_fault(backend.kill_worker, 1, method)
    driver.collect_rollouts(4)
    assert backend.replaced_workers == [1, 1]
    driver.assert_matches_uninterrupted_rollouts()


def test_supervisor_deaths_between_successes_never_reach_max_restarts(backend):
    driver = CollectorDriver(backend, max_restarts=1)
    for _ in range(4):
        backend.kill_worker(0)
        driver.collect_rollouts(1)
    assert driver.fault_stats.worker_restarts == 4
    driver.assert_matches_uninterrupted_rollouts()


@pytest.mark.parametrize("max_restarts", [0, 2])
def test_supervisor_consecutive_deaths_over_max_restarts_raise(backend, max_restarts):
    driver = CollectorDriver(backend, max_restarts=max_restarts)
    driver.collect_rollouts(2)
    for _ in range(max_restarts + 1):
        backend.schedule_fault(backend.kill_worker, 1, Worker.broadcast_task)
    message = rf"worker 1 died \(consecutive failure {max_restarts + 1}; max_restarts is {max_restarts}\)"
    with pytest.raises(WorkerLostError, match=message):
        driver.collect_rollouts(1)
    assert driver.fault_stats.worker_restarts == max_restarts
    assert driver.collector.get_crash_report().chunk_indices == [2, 3]


def test_supervisor_transient_env_error_is_retried_up_to_max_restarts(backend):
    driver = CollectorDriver(backend, make_cluster_runner(FileTriggeredEnv), max_restarts=2)
    for _ in range(2):
        Path("raise").touch()
        driver.collect_rollouts(2)
    assert backend.replaced_workers == [0, 0]
    driver.assert_matches_uninterrupted_rollouts()
    Path("raise").touch()
    with pytest.raises(EnvError, match="the simulator disconnected"):
        driver.collect_rollouts(1)


def test_supervisor_deterministic_env_error_raises_after_one_retry(backend):
    driver = CollectorDriver(backend, make_cluster_runner(FaultyEnv, fault="raise"))
    with pytest.raises(EnvError, match="injected fault"):
        driver.collect_rollouts(1)
    assert driver.fault_stats.worker_restarts == 1
    assert driver.collector.get_crash_report().chunk_indices == [1]


def test_supervisor_without_workers_does_not_retry():
    driver = CollectorDriver(None, make_cluster_runner(FileTriggeredEnv))
    Path("raise").touch()
    with pytest.raises(EnvError, match="the simulator disconnected"):
        driver.collect_rollouts(1)
    assert driver.fault_stats.worker_restarts == 0


def test_supervisor_unrestorable_env_resets_only_the_lost_chunks(backend):
    driver = CollectorDriver(backend, make_cluster_runner(WallClockEnv))
    driver.collect_rollouts(2)
    backend.kill_worker(1)
    driver.collect_rollouts(2)
    assert driver.rollouts[2].reset_mask.tolist() == [False] * 4 + [True] * 4
    assert driver.rollouts[3].reset_mask is None
    (reason,) = driver.fault_stats.inexact_because
    assert "cannot be restored" in reason


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "lag"), [("ppo", 1), ("dqn", 2)])
def test_train_with_worker_failures_matches_uninterrupted_run(train, monkeypatch, algorithm, lag):
    settings = {"steps": 1024, "chunks": 4, "lag": lag}
    expected = train("CartPole-v1", algorithm, **settings)
    backend = FakeBackend(node_count=2)
    backend.schedule_fault(backend.kill_worker, 0, Worker.broadcast_task, skip_count=3)
    backend.schedule_fault(backend.hang_worker, 1, Worker.broadcast_task, skip_count=6)
    backend.schedule_fault(backend.remove_node, 0, Worker.broadcast_task, skip_count=6)
    monkeypatch.setattr(pool, "_make_backend", lambda *_: backend)
    summary = train("CartPole-v1", algorithm, workers=2, **settings).summary
    assert summary["worker_restarts"] == 3
    assert summary["chunks_moved"] == 2
    assert summary["exact"]
    assert summary["params_sha256"] == expected.summary["params_sha256"]
    assert backend.is_closed
