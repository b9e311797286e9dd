"""Taking snapshots of chunks of envs, and restoring them."""

import functools

import gymnasium
import pytest

import stateful_envs
import toy_envs
from counting_algorithm import collect_next_rollout, make_counting_runner, open_env_pool
from covey import Pool
from covey.core import serialization
from covey.core.pytree import tree_equal
from covey.envs.restore_probe import probe_restore
from covey.envs.state.snapshot import RestoreMethod
from covey.envs.vector.chunk_spec import ChunkSpec

open_restorable_pool = functools.partial(open_env_pool, restoring=True)


def make_time_limited_curriculum_env():
    return gymnasium.wrappers.TimeLimit(toy_envs.RestorableCurriculumEnv(max_steps=99), 7)


@pytest.mark.parametrize(
    ("env", "restore_method"),
    [
        pytest.param("CartPole-v1", RestoreMethod.STATE, marks=pytest.mark.slow),
        pytest.param("Pendulum-v1", RestoreMethod.STATE, marks=pytest.mark.slow),
        pytest.param(toy_envs.NestedCopyEnv, RestoreMethod.STATE, marks=pytest.mark.slow),
        (toy_envs.GlobalRngResetEnv, RestoreMethod.STATE),
        (toy_envs.CurriculumEnv, RestoreMethod.STATE),
        (toy_envs.LegacyRngEnv, RestoreMethod.STATE),
        (stateful_envs.SimulatorEnv, RestoreMethod.REPLAY),
        (make_time_limited_curriculum_env, RestoreMethod.STATE),
        pytest.param("jax/CartPole", None, marks=pytest.mark.slow),
    ],
)
def test_restored_chunk_continues_exactly(env, restore_method):
    runner = make_counting_runner(env, chunk_size=2, rollout_steps=25)
    if restore_method is not None:
        verdict = probe_restore(runner.env_factory, runner.env_properties, ChunkSpec(0, size=2, seed=0))
        assert verdict.method == restore_method
    open_chunk = functools.partial(runner.open_chunk, restoring=True)
    with Pool(open_chunk, chunks=2) as pool:
        collect_next_rollout(pool)
        snapshots = pool.snapshot()
        expected_rollouts = [collect_next_rollout(pool), collect_next_rollout(pool)]
    snapshots = serialization.loads(serialization.dumps(snapshots))
    with Pool(open_chunk, chunks=2) as pool:
        assert pool.restore(snapshots) == [None, None]
        assert tree_equal(collect_next_rollout(pool), expected_rollouts[0])
        assert pool.restore(pool.snapshot()) == [None, None]  # a restored chunk's snapshot is complete too
        assert tree_equal(collect_next_rollout(pool), expected_rollouts[1])


def test_snapshot_does_not_change_next_rollout():
    def collect_second_rollout(take_snapshot):
        with open_restorable_pool(toy_envs.GlobalRngEnv, chunk_size=2, first_random_step=12) as pool:
            collect_next_rollout(pool)
            if take_snapshot:
                pool.snapshot()
            return collect_next_rollout(pool)

    assert tree_equal(collect_second_rollout(take_snapshot=True), collect_second_rollout(take_snapshot=False))


def test_unrestorable_env_reports_failure_and_restarts_with_initial_carry():
    with open_restorable_pool(toy_envs.WallClockEnv, chunk_size=2, rollout_steps=4) as pool:
        collect_next_rollout(pool)
        (failure,) = pool.restore(pool.snapshot())
        assert "cannot be restored" in failure.reason
        (call,) = pool.submit(lambda chunks, _: [chunks[0].reset_episodes(4)], {0: None})
        call.result()
        assert collect_next_rollout(pool).extras["episode_step"][:, 0].tolist() == [0, 1, 2, 0]


@pytest.mark.slow
def test_action_log_of_endless_episode_is_bounded():
    with open_restorable_pool(stateful_envs.SimulatorEnv, end_probability=0, rollout_steps=6100) as pool:
        collect_next_rollout(pool)
        collect_next_rollout(pool)
        (snapshot,) = pool.snapshot()
        assert len(snapshot["envs"]["replay"]["rewards"]) == 12_000
        (failure,) = pool.restore([snapshot])
        assert "too long to replay" in failure.reason
