"""Learner inference below the level of training, against worker inference with a policy in integers."""

import contextlib
import dataclasses
import functools
import itertools
import socket
import threading
import time

import jax
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from covey.core import serialization
from covey.core.errors import EnvError, RunError
from covey.distributed import Pool
from covey.distributed.inference import collector as collector_module
from covey.distributed.inference import session
from covey.distributed.inference.device_policy import DevicePolicy, DeviceRollout
from covey.distributed.inference.step_format import make_step_format
from covey.distributed.rollout.crash_replay import load_recovery_log, replay_failed_chunks
from covey.distributed.rollout.recovery_log import (
    RecordedActions,
    RecoveryLog,
    RecoveryPlan,
    SnapshotSchedule,
    recover_chunks,
)
from covey.distributed.workers.load_balancer import LoadBalancer
from covey.distributed.workers.retry_policy import RetryPolicy
from covey.envs.state.snapshot import RestoreMethod
from fault_envs import BarrierEnv, FaultyEnv
from inference_driver import (
    CHUNK_COUNT,
    ROLLOUT_STEPS,
    WEIGHT_SHAPES,
    ThreadBackend,
    collect_rollouts,
    collect_worker_inference_rollouts,
    flatten_rollouts,
    kill_worker,
    make_collector,
    make_runner,
    schedule_fault,
    set_step_hook,
    start_collector,
)
from toy_envs import InfoEnv, MixedObservationEnv, make_counter_vector_env
from toy_tasks import VariableAgentsEnv, make_taxi_env

ROUND_COUNT = 4


class NestedActionEnv(InfoEnv):
    action_space = spaces.Dict(gear=spaces.Discrete(3, start=-1), steering=spaces.Box(2, 5, (3,)))

    def compute_reward(self, action):
        return float(action["gear"] * action["steering"].sum())


@pytest.fixture(autouse=True)
def snapshots_only_after_first_rollout(monkeypatch):
    """Make the length of a replay independent of timing."""

    def is_snapshot_due(schedule):
        is_due = not hasattr(schedule, "has_been_due")
        schedule.has_been_due = True
        return is_due

    monkeypatch.setattr(SnapshotSchedule, "is_snapshot_due", is_snapshot_due)


@pytest.fixture
def separate_nodes(monkeypatch):
    """Put the learner and each worker of an external cluster on a different node."""

    def get_current_node():
        return session.Node(str(threading.get_ident()), "127.0.0.1")

    monkeypatch.setattr(session, "get_current_node", get_current_node)
    monkeypatch.setattr(collector_module, "get_current_node", get_current_node)


@pytest.fixture
def expected_rollouts():
    """Computed before a test schedules its faults."""
    return collect_worker_inference_rollouts(ROUND_COUNT)


def collect_with_backend(backend, runner=None, **retry_options):
    collector = make_collector(runner or make_runner(), **retry_options)
    with start_collector(collector, backend):
        return collect_rollouts(collector, ROUND_COUNT), collector


# Equivalence


@pytest.mark.parametrize(
    "runner_options",
    [
        {"group_count": 1},
        {"env": MixedObservationEnv, "group_count": 4},
        {"env": NestedActionEnv, "info_keys": ("t", "won")},
        {"env": "Taxi-v4", "max_episode_steps": 7},
        {"env": VariableAgentsEnv},
        {"env": functools.partial(make_counter_vector_env, AutoresetMode.NEXT_STEP)},
    ],
    ids=["one-group", "channel-stack", "nested-action-and-info", "mask", "multi-agent", "vector"],
)
def test_rollouts_of_each_env_kind_match_worker_inference(runner_options):
    rollouts, _ = collect_with_backend(ThreadBackend(2), make_runner(**runner_options))
    expected = collect_worker_inference_rollouts(ROUND_COUNT, **runner_options)
    np.testing.assert_equal(flatten_rollouts(rollouts), expected)


@pytest.mark.parametrize("worker_count", [0, 1, 3, 4])
def test_rollouts_through_shared_memory_do_not_depend_on_worker_count(worker_count, expected_rollouts):
    rollouts, _ = collect_with_backend(ThreadBackend(worker_count) if worker_count else None)
    np.testing.assert_equal(flatten_rollouts(rollouts), expected_rollouts)


@pytest.mark.parametrize("worker_count", [1, 3])
def test_rollouts_across_nodes_do_not_depend_on_worker_count(worker_count, expected_rollouts, separate_nodes):
    rollouts, _ = collect_with_backend(ThreadBackend(worker_count, is_external_cluster=True))
    np.testing.assert_equal(flatten_rollouts(rollouts), expected_rollouts)


def test_concurrent_envs_of_all_groups_step_at_once(monkeypatch):
    options = {"env": BarrierEnv, "party_count": 2 * CHUNK_COUNT}
    monkeypatch.setattr(BarrierEnv, "has_passed_barrier", False)
    rollouts, _ = collect_with_backend(
        None, dataclasses.replace(make_runner(**options), concurrent_envs=True)
    )
    assert BarrierEnv.has_passed_barrier
    np.testing.assert_equal(
        flatten_rollouts(rollouts), collect_worker_inference_rollouts(ROUND_COUNT, **options)
    )


def test_only_newest_frames_travel_and_observations_stay_on_device():
    rollouts, _ = collect_with_backend(ThreadBackend(2))
    transitions = rollouts[0].transitions
    assert isinstance(transitions.obs, jax.Array)
    assert isinstance(transitions.next_obs, jax.Array)
    assert rollouts[0].transfer_bytes["weight_bytes"] == 0
    assert rollouts[0].transfer_bytes["rollout_bytes"] < 0.75 * transitions.obs.nbytes


def test_policy_step_updates_the_stored_rollout_in_place():
    runner = dataclasses.replace(make_runner(), rollout_steps=256, process_cache={})
    shapes = runner.get_rollout_shapes(WEIGHT_SHAPES, 256, CHUNK_COUNT * runner.chunk_size)
    step_format = make_step_format(shapes, runner.env_properties.frame_stack, runner.chunk_size, 2)
    sizes = DevicePolicy(runner, step_format, WEIGHT_SHAPES, shapes).act.memory_analysis()
    assert sizes.alias_size_in_bytes >= shapes.obs.size
    assert sizes.temp_size_in_bytes < shapes.obs.size / 4


# Faults


# Env 5 is in chunk 2, which is in group 0, and env 7 is in group 1. Rollouts have 6 steps.
@pytest.mark.parametrize(
    ("env_index", "call_numbers"), [(5, [1]), (7, [6]), (5, [13]), (7, [16]), (7, [18]), (5, [15, 18, 26])]
)
def test_worker_death_at_any_step_leaves_rollouts_unchanged(
    env_index, call_numbers, expected_rollouts, monkeypatch
):
    schedule_fault(monkeypatch, env_index, kill_worker, call_numbers)
    surviving_steps = []
    set_step_hook(monkeypatch, 0, lambda: surviving_steps.append(None))
    rollouts, collector = collect_with_backend(ThreadBackend(2))
    np.testing.assert_equal(flatten_rollouts(rollouts), expected_rollouts)
    assert collector.fault_stats.worker_restarts == len(call_numbers)
    assert collector.fault_stats.inexact_because == []
    assert len(surviving_steps) == ROUND_COUNT * ROLLOUT_STEPS


def test_lost_node_in_mid_rollout_moves_its_chunks_to_waiting_workers(
    expected_rollouts, separate_nodes, monkeypatch
):
    backend = ThreadBackend(3, is_external_cluster=True)

    def remove_node():
        backend.nodes.remove(2)
        kill_worker()

    schedule_fault(monkeypatch, 7, remove_node, [16])
    rollouts, collector = collect_with_backend(backend)
    np.testing.assert_equal(flatten_rollouts(rollouts), expected_rollouts)
    assert collector.fault_stats.chunks_moved >= 1


def test_broken_connection_is_reopened_without_restarting_workers(expected_rollouts, monkeypatch):
    collector = make_collector(make_runner())
    schedule_fault(monkeypatch, 0, lambda: collector._session.abort(), [9])
    with start_collector(collector, ThreadBackend(2)):
        rollouts = collect_rollouts(collector, ROUND_COUNT)
    np.testing.assert_equal(flatten_rollouts(rollouts), expected_rollouts)
    assert collector.fault_stats.worker_restarts == 0


def test_unreachable_learner_ends_run_with_its_address(separate_nodes, monkeypatch):
    def refuse_connection(*_):
        raise ConnectionRefusedError("refused")

    monkeypatch.setattr(socket, "create_connection", refuse_connection)
    with pytest.raises(RunError, match=r"cannot connect to 127.0.0.1:\d+: refused .*max_restarts is 1"):
        collect_with_backend(ThreadBackend(2, is_external_cluster=True), max_restarts=1)


def test_death_with_unrestorable_env_resets_only_the_lost_chunks(expected_rollouts, monkeypatch):
    runner = make_runner()
    env_properties = runner.env_properties._replace(restore_method=RestoreMethod.RESET)
    runner = dataclasses.replace(runner, env_properties=env_properties, process_cache={})
    schedule_fault(monkeypatch, 7, kill_worker, [16])
    rollouts, collector = collect_with_backend(ThreadBackend(2), runner)
    assert rollouts[2].reset_mask.tolist() == [False] * 4 + [True] * 4
    assert collector.fault_stats.inexact_because
    for arrays, expected in zip(flatten_rollouts(rollouts), expected_rollouts):
        np.testing.assert_equal(arrays["next_obs"][:, :4], expected["next_obs"][:, :4])
    first_stacks = np.asarray(rollouts[2].transitions.obs)[0, 4:]
    np.testing.assert_equal(first_stacks[:, 0], first_stacks[:, -1])


def test_restored_recovery_log_continues_the_carry_and_replays_without_inference(
    expected_rollouts, monkeypatch
):
    first_collector = make_collector(make_runner())
    with start_collector(first_collector):
        collect_rollouts(first_collector, ROUND_COUNT - 1)
    record = serialization.loads(serialization.dumps(first_collector.recovery_log.snapshot()))
    collector = make_collector(make_runner())
    collector.recovery_log = RecoveryLog.from_snapshot(record, WEIGHT_SHAPES)
    assert list(map(type, collector.recovery_log.rollout_inputs.values())) == [RecordedActions] * 2

    groups = []
    select_actions = DeviceRollout.select_actions

    def record_group(rollout, group):
        groups.append(group)
        select_actions(rollout, group)

    monkeypatch.setattr(DeviceRollout, "select_actions", record_group)
    with start_collector(collector, ThreadBackend(2)):
        rollouts = collect_rollouts(collector, 1)
    np.testing.assert_equal(flatten_rollouts(rollouts), expected_rollouts[-1:])
    assert collector.fault_stats.inexact_because == []
    assert groups == [0, 1] * ROLLOUT_STEPS


def test_replay_that_diverges_stops_before_an_illegal_action_and_is_inexact():
    runner = make_runner(make_taxi_env)
    with contextlib.closing(runner.open_chunk(0, restoring=True)) as chunk:
        legal = runner.action_mask.get_legal_actions(runner.observation_layout.unflatten(chunk.env_batch.obs))
        illegal_actions = np.tile(legal.argmin(axis=1), (ROLLOUT_STEPS, 1))
        verification_arrays = [np.zeros((ROLLOUT_STEPS, runner.chunk_size))]
        plan = RecoveryPlan(None, [RecordedActions([[illegal_actions]])], verification_arrays, 1)
        (failure,) = recover_chunks([chunk], [plan])
    assert "did not reproduce" in failure.reason


@pytest.mark.parametrize(
    ("fault", "worker_count", "message"),
    [
        ("raise", 0, r"env 2 \(chunk 1\) raised ZeroDivisionError at its step 21"),
        ("raise", 2, r"env 2 \(chunk 1\) raised ZeroDivisionError at its step 21"),
        ("infinite_obs", 2, r"observation is inf.* in env 2 \(chunk 1\) at its step 21"),
        ("nan_reward", 2, r"reward is NaN in env 2 \(chunk 1\) at its step 21"),
    ],
)
def test_env_fault_names_its_step_and_crash_report_reproduces_it(fault, worker_count, message, monkeypatch):
    runner = make_runner(FaultyEnv, fault=fault)
    monkeypatch.setattr(SnapshotSchedule, "is_snapshot_due", lambda _: False)
    collector = make_collector(runner)
    backend = ThreadBackend(worker_count) if worker_count else None
    with start_collector(collector, backend), pytest.raises(EnvError, match=message):
        collect_rollouts(collector, ROUND_COUNT)

    report = collector.get_crash_report()
    recovery_log = load_recovery_log(report, runner, WEIGHT_SHAPES)
    with Pool(None, chunks=CHUNK_COUNT) as pool, pytest.raises(EnvError, match=message):
        replay_failed_chunks(pool, runner, report, recovery_log, RetryPolicy())


# Rebalancing


def test_new_worker_takes_over_chunks_without_changing_rollouts(separate_nodes):
    backend = ThreadBackend(1, is_external_cluster=True)
    collector = make_collector(make_runner(), LoadBalancer(clock=itertools.count(step=10).__next__))
    with start_collector(collector, backend) as pool:
        backend.nodes.add(1)
        rollouts = collect_rollouts(collector, 8)
        assert list(map(len, pool.chunk_assignments.values())) == [2, 2]
    np.testing.assert_equal(flatten_rollouts(rollouts), collect_worker_inference_rollouts(8))


def test_load_balancer_sees_a_slow_worker_although_all_wait_for_it(separate_nodes, monkeypatch):
    load_balancer = LoadBalancer()
    measurements = []
    monkeypatch.setattr(load_balancer, "record_round", lambda seconds, _: measurements.append(seconds))
    collector = make_collector(make_runner(), load_balancer)
    set_step_hook(monkeypatch, 7, functools.partial(time.sleep, 0.05))
    with start_collector(collector, ThreadBackend(2, is_external_cluster=True)):
        collect_rollouts(collector, ROUND_COUNT)
    fast_seconds, slow_seconds = (min(seconds[index] for seconds in measurements) for index in (0, 1))
    assert fast_seconds < slow_seconds / 2
