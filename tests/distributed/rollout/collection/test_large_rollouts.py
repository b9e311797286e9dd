"""Rollouts that are large enough to be validated by their workers, and to be unpacked into reused memory."""

import jax
import numpy as np
import pytest
from gymnasium import spaces

from counting_algorithm import make_counting_runner
from covey.core.errors import EnvError
from covey.core.pytree import tree_equal
from covey.distributed.compression.rollout_packing import pack_rollout, unpack_rollout
from covey.distributed.rollout.collection.rollout_collector import RolloutCollector
from covey.distributed.workers.pool import Pool
from covey.distributed.workers.retry_policy import RetryPolicy
from covey.envs import FrameStack, Transition
from in_process_workers import PicklingBackend
from toy_envs import CounterEnv

CHUNK_COUNT = 4


class WideEnv(CounterEnv):
    """Observes its total steps and its index. Envs 1 and 3 end with NaN at steps 9 and 6 if `has_nan`."""

    observation_space = spaces.Box(-np.inf, np.inf, (10_000,))

    def __init__(self, has_nan=False, env_index=0):
        super().__init__(env_index=env_index)
        self.nan_step = {1: 9, 3: 6}.get(env_index) if has_nan else None

    def get_observation(self):
        is_nan = self.t == self.max_steps and self.total_steps == self.nan_step
        return np.full(10_000, np.nan if is_nan else self.total_steps + self.env_index / 8, np.float32)


def iterate_rollouts(worker_count, **env_kwargs):
    runner = make_counting_runner(WideEnv, rollout_steps=10, **env_kwargs)
    collector = RolloutCollector(runner, CHUNK_COUNT, RetryPolicy())
    backend = PicklingBackend(worker_count) if worker_count else None
    with Pool(None, chunks=CHUNK_COUNT, workers=worker_count, backend=backend) as pool:
        collector.start(pool)
        for _ in range(6):
            _, payload = collector.plan_rollout(np.float32(0))
            rollout = collector.receive_rollout(collector.submit_rollout(payload, is_last=False))
            collector.commit_rollout(rollout)
            yield rollout.transitions


def test_rollouts_in_reused_memory_match_those_in_process_while_an_old_one_is_held():
    expected_rollouts = [jax.tree.map(np.array, rollout) for rollout in iterate_rollouts(0)]
    rollouts = iterate_rollouts(2)
    first_obs = next(rollouts).obs[1:]
    for rollout, expected in zip(rollouts, expected_rollouts[1:], strict=True):
        assert tree_equal(rollout, expected)
    assert tree_equal(first_obs, expected_rollouts[0].obs[1:])


@pytest.mark.parametrize("worker_count", [0, 4])
def test_invalid_large_rollout_names_the_first_fault_of_all_workers(worker_count):
    with pytest.raises(EnvError, match=r"NaN.*env 3\b"):
        next(iterate_rollouts(worker_count, has_nan=True))


@pytest.mark.parametrize("step_count", [1, 2, 40])
def test_unpack_rollout_rebuilds_stacks_after_frequent_and_consecutive_resets(step_count):
    rng = np.random.default_rng(step_count)
    done = rng.random((step_count, 5)) < 0.3
    obs = rng.integers(256, size=(step_count + 1, 5, 2, 4), dtype=np.uint8)
    final_obs = rng.integers(256, size=obs[1:].shape, dtype=np.uint8)
    for t, is_done in enumerate(done):
        obs[t + 1, ~is_done, :, :-1] = obs[t, ~is_done, :, 1:]
    next_obs = np.where(done[..., None, None], final_obs, obs[1:])
    rollout = Transition(obs[:-1], (), np.zeros(done.shape), done, done, next_obs)

    assert tree_equal(unpack_rollout(pack_rollout(rollout, FrameStack(4, -1), codecs={})), rollout)
