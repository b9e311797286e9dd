"""Driving a `RolloutCollector` on a `FakeBackend`, and comparing its rollouts with those made in process."""

import dataclasses
import functools
from collections import deque

import jax
import numpy as np

from counting_algorithm import CountingAlgorithm, make_counting_runner
from covey.core.pytree import flatten_with_paths
from covey.distributed import Pool
from covey.distributed.rollout.collection.rollout_collector import RolloutCollector
from covey.distributed.rollout.python_env_runner import probe_restore_method_tracked
from covey.distributed.workers.load_balancer import LoadBalancer
from covey.distributed.workers.retry_policy import RetryPolicy
from toy_envs import RandomObservationEnv

CHUNK_COUNT = 4


class ActionSumEnv(RandomObservationEnv):
    """Observes a random number plus the sum of its episode's actions. Its episodes span rollouts."""

    def __init__(self, env_index=0):
        super().__init__(max_steps=29 + env_index, env_index=env_index)

    def get_observation(self):
        if self.t == 0:
            self.action_sum = 0
        return super().get_observation() + np.float32(self.action_sum)

    def compute_reward(self, action):
        self.action_sum += int(action)
        return float(action)


class WeightDependentPolicy(CountingAlgorithm):
    """Inverts its random actions if its weights are odd, so that a replay needs the right weights."""

    def act(self, weights, obs, noise, carry):
        decision = super().act(weights, obs, noise, carry)
        action = jax.tree.map(lambda leaf: (leaf + weights.astype(leaf.dtype)) % 2, decision.action)
        return decision._replace(action=action)


@functools.cache
def make_cluster_runner(env, **env_kwargs):
    """Return a runner with a probed restore method, as on a cluster. Tests share its compiled code."""
    runner = make_counting_runner(env, chunk_size=2, rollout_steps=24, **env_kwargs)
    env_properties = runner.env_properties
    if not env_properties.is_jax:
        chunk_spec = env_properties.make_probe_chunk_spec()
        restore_method = probe_restore_method_tracked(runner.env_factory, env_properties, chunk_spec)
        env_properties = env_properties._replace(restore_method=restore_method)
    policy = WeightDependentPolicy(env_properties.action_space)
    return dataclasses.replace(runner, env_properties=env_properties, policy=policy)


class CollectorDriver:
    """Takes the learner's part for a collector of `CHUNK_COUNT` chunks. Rollout r acts with the weights r.

    Args:
        backend: A `FakeBackend`, or None to step the envs in process.
        runner: The default steps `ActionSumEnv`.
        lag: The number of rollouts that are in flight beyond the one that is being received.
        **retry_options: Arguments of `RetryPolicy`.
    """

    def __init__(self, backend, runner=None, lag=0, **retry_options):
        self.runner = runner or make_cluster_runner(ActionSumEnv)
        self.lag = lag
        self.rollouts = []
        self._requests = deque()
        load_balancer = None if backend is None else LoadBalancer(clock=backend.get_time)
        self.collector = RolloutCollector(
            self.runner, CHUNK_COUNT, RetryPolicy(**retry_options), load_balancer
        )
        self.fault_stats = self.collector.fault_stats
        worker_count = 0 if backend is None else CHUNK_COUNT
        self.pool = Pool(None, chunks=CHUNK_COUNT, workers=worker_count, backend=backend)
        self.collector.start(self.pool)

    def collect_rollouts(self, round_count):
        collector = self.collector
        for _ in range(round_count):
            while len(self._requests) <= self.lag:
                _, payload = collector.plan_rollout(np.float32(collector.submitted_count))
                self._requests.append(collector.submit_rollout(payload, is_last=False))
            rollout = collector.receive_rollout(self._requests.popleft())
            collector.commit_rollout(rollout)
            self.rollouts.append(rollout)

    def assert_matches_uninterrupted_rollouts(self):
        """Assert that the rollouts so far are exact, and equal those of a collector with no workers."""
        reference = CollectorDriver(None, self.runner)
        reference.collect_rollouts(len(self.rollouts))
        assert self.fault_stats.inexact_because == []
        for rollout, expected in zip(self.rollouts, reference.rollouts, strict=True):
            assert rollout.reset_mask is None
            np.testing.assert_equal(_flatten_transitions(rollout), _flatten_transitions(expected))


def _flatten_transitions(rollout):
    return flatten_with_paths(jax.device_get(rollout.transitions))
