"""A fake algorithm that only counts, so that a test can observe what the training loop did."""

import contextlib
import functools

import jax
import jax.numpy as jnp

from covey.core.pytree import to_host
from covey.distributed import Pool
from covey.distributed.coordinator import Coordinator
from covey.distributed.rollout import rollout_tasks
from covey.distributed.source_factory import make_batch_source
from covey.distributed.workers.pool import gather_results
from covey.distributed.workers.retry_policy import RetryPolicy
from covey.envs import EnvFactory
from covey.envs.probing import probe_env
from covey.learners import ActionDistribution, Algorithm, Decision, Newest, Replay, parallel


class CountingAlgorithm(Algorithm):
    """Acts at random. Its weights are the number of completed rounds, and its carry is the episode's step."""

    reads = None  # replaces the property, so that each instance can set it

    def __init__(self, action_space, reads=None):
        self.distribution = ActionDistribution(action_space)
        self.reads = reads or Newest(updates=1)

    def init(self, key):
        return {"round_count": jnp.float32(0)}

    def weights(self, state):
        return state["round_count"]

    def initial_carry(self, envs):
        return jnp.zeros_like(envs)

    def noise(self, key, shape):
        return self.distribution.noise(key, shape)

    def act(self, weights, obs, noise, carry):
        outputs = jnp.zeros((len(carry), self.distribution.size))
        action = self.distribution.sample(outputs, self.distribution.init(0.0), noise)
        versions = jnp.full(len(carry), weights)
        if isinstance(self.reads, Replay):  # the replay buffer drops extras, so the action holds the version
            action = versions.astype(int)
        return Decision(action, {"version": versions, "episode_step": carry}, carry + 1)

    def update(self, state, batch, key, progress):
        versions = batch.extras["version"] if batch.extras else batch.action
        obs = jax.tree.leaves(batch.obs)[-1]
        next_obs = jax.tree.leaves(batch.next_obs)[-1]
        metrics = {
            "oldest_version": versions.min(),
            "newest_version": versions.max(),
            "progress": progress,
            "next_obs_error": jnp.abs(next_obs - obs - 1).max(),  # 0 for an env that counts its steps
            "row_count": parallel.all_reduce_sum(jnp.float32(versions.size)),
        }
        return {"round_count": state["round_count"] + 1}, metrics


def make_counting_runner(env, chunk_size=1, rollout_steps=8, seed=0, reads=None, **env_kwargs):
    env_factory = EnvFactory(env, env_kwargs)
    env_properties = probe_env(env_factory)
    algorithm = CountingAlgorithm(env_properties.action_space, reads)
    return rollout_tasks.make_env_runner(
        env_factory, env_properties, algorithm, chunk_size=chunk_size, rollout_steps=rollout_steps, seed=seed
    )


def make_coordinator(runner, learner, schedule):
    source = make_batch_source(
        learner, schedule, seed=runner.seed, make_env_runner=lambda: runner, retry_policy=RetryPolicy()
    )
    return Coordinator(source, learner, schedule)


@contextlib.contextmanager
def open_env_pool(env, chunks=1, workers=0, restoring=False, **runner_options):
    open_chunk = functools.partial(
        make_counting_runner(env, **runner_options).open_chunk, restoring=restoring
    )
    with Pool(open_chunk, chunks=chunks, workers=workers) as pool:
        yield pool


def collect_next_rollout(pool, weights=0.0):
    """Collect one rollout from the pool's chunks, without validating it."""
    task = functools.partial(rollout_tasks.collect_rollouts, pool.worker_count > 0)
    results = gather_results(pool.submit(task, dict.fromkeys(range(pool.chunk_count), jnp.float32(weights))))
    return to_host(rollout_tasks.concatenate_rollouts(results.values_by_chunk, results.worker_indices))


def collect_rollout(env, **pool_options):
    with open_env_pool(env, **pool_options) as pool:
        return collect_next_rollout(pool)
