"""Chunk migration on a cluster whose workers slow down, and whose nodes come and go, on the fake backend."""

import dataclasses

import pytest

from collector_driver import CollectorDriver, make_cluster_runner
from covey.distributed.workers.worker import Worker
from covey.envs.state.snapshot import RestoreMethod
from fake_backend import FakeBackend
from fault_envs import LongMemoryStragglerEnv
from toy_envs import WallClockEnv

INITIAL_ASSIGNMENTS = {0: [0, 1], 1: [2, 3]}
WINDOW_ROUNDS = 5  # the load balancer measures this many rounds before it decides


@pytest.fixture
def backend():
    return FakeBackend(node_count=2, is_external_cluster=True)


@pytest.mark.parametrize("lag", [0, 1])
def test_rebalancer_slow_worker_loses_its_chunks_without_restart(backend, caplog, lag):
    driver = CollectorDriver(backend, lag=lag)
    backend.set_slowdown(0, 9)
    driver.collect_rollouts(WINDOW_ROUNDS + 4)
    assert caplog.messages == ["Moving 2 chunks to worker 1, to shorten the rounds."]
    assert driver.pool.chunk_assignments == {1: [0, 1, 2, 3]}
    assert backend.get_open_chunks() == {1: [0, 1, 2, 3]}
    assert driver.fault_stats.chunks_moved == 2
    assert driver.fault_stats.worker_restarts == 0
    driver.assert_matches_uninterrupted_rollouts()


def test_rebalancer_briefly_slow_worker_keeps_its_chunks(backend):
    driver = CollectorDriver(backend)
    backend.set_slowdown(0, 9)
    driver.collect_rollouts(WINDOW_ROUNDS - 1)
    backend.set_slowdown(0, 1)
    driver.collect_rollouts(WINDOW_ROUNDS + 2)
    assert driver.fault_stats.chunks_moved == 0


@pytest.mark.parametrize("lag", [0, 2])
def test_rebalancer_lost_node_and_new_node_keep_rollouts_exact(backend, caplog, lag):
    driver = CollectorDriver(backend, lag=lag)
    driver.collect_rollouts(3)
    backend.remove_node(0)
    driver.collect_rollouts(2)
    assert driver.pool.chunk_assignments == {1: [0, 1, 2, 3]}

    backend.add_node(0)
    driver.collect_rollouts(WINDOW_ROUNDS + 3)
    assert backend.get_open_chunks() == {0: [2, 3], 1: [0, 1]}
    assert caplog.messages == [
        "Restarting worker 0: worker 0 died",
        "Moving 2 chunks to worker 1, since the cluster lacks the resources to replace their worker.",
        "Moving 2 chunks to worker 0, to shorten the rounds.",
    ]
    assert driver.fault_stats.chunks_moved == 4
    assert driver.fault_stats.worker_restarts == 1
    driver.assert_matches_uninterrupted_rollouts()


def test_rebalancer_new_nodes_take_chunks_from_every_worker(backend):
    driver = CollectorDriver(backend, lag=1)
    backend.add_node(2)
    backend.add_node(3)
    driver.collect_rollouts(WINDOW_ROUNDS + 3)
    assert backend.get_open_chunks() == {0: [0], 1: [2], 2: [1], 3: [3]}
    driver.assert_matches_uninterrupted_rollouts()


def test_rebalancer_migration_that_loses_hidden_state_is_aborted(backend, caplog):
    runner = make_cluster_runner(LongMemoryStragglerEnv)
    # As if the probe had ended before the hidden state first changed.
    env_properties = runner.env_properties._replace(restore_method=RestoreMethod.STATE)
    driver = CollectorDriver(backend, dataclasses.replace(runner, env_properties=env_properties))
    backend.set_slowdown(0, 9)
    driver.collect_rollouts(44)  # the hidden state affects only the last few
    assert "The chunks stay on their workers, since a trial migration failed" in caplog.text
    assert "could not restore LongMemoryStragglerEnv.observation_numbers" in caplog.text
    assert backend.get_open_chunks() == INITIAL_ASSIGNMENTS
    assert driver.fault_stats.chunks_moved == 0
    driver.assert_matches_uninterrupted_rollouts()


def test_rebalancer_target_death_aborts_migration_and_replaces_target():
    backend = FakeBackend(node_count=1, is_external_cluster=True)
    driver = CollectorDriver(backend, lag=1)
    backend.add_node(1)
    backend.schedule_fault(backend.kill_worker, 1, Worker.run_task)
    driver.collect_rollouts(WINDOW_ROUNDS + 2)
    assert backend.replaced_workers == [1]
    assert backend.get_open_chunks() == {0: [0, 1, 2, 3]}
    assert driver.fault_stats.chunks_moved == 0
    driver.assert_matches_uninterrupted_rollouts()


def test_rebalancer_unrestorable_env_is_never_migrated(backend, caplog):
    driver = CollectorDriver(backend, make_cluster_runner(WallClockEnv))
    backend.set_slowdown(0, 9)
    driver.collect_rollouts(WINDOW_ROUNDS + 2)
    assert driver.pool.chunk_assignments == INITIAL_ASSIGNMENTS
    assert caplog.messages == []


def test_rebalancer_on_private_cluster_is_disabled():
    backend = FakeBackend(node_count=2, is_external_cluster=False)
    driver = CollectorDriver(backend)
    backend.set_slowdown(0, 9)
    driver.collect_rollouts(WINDOW_ROUNDS + 2)
    assert driver.pool.chunk_assignments == INITIAL_ASSIGNMENTS
