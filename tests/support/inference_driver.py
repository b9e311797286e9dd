"""Driving an `InferenceCollector` whose workers are threads, with envs that inject faults at exact steps."""

import contextlib
import dataclasses
import functools
import sys
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from counting_algorithm import CountingAlgorithm
from covey.core.errors import WorkerLostError
from covey.core.pytree import flatten_with_paths, to_host
from covey.distributed import Pool
from covey.distributed.inference.collector import InferenceCollector
from covey.distributed.inference.env_stepping import LearnerInferenceRunner
from covey.distributed.rollout.collection.rollout_collector import RolloutCollector
from covey.distributed.rollout.python_env_runner import PythonEnvRunner, probe_restore_method_tracked
from covey.distributed.workers.retry_policy import RetryPolicy
from covey.distributed.workers.worker import Worker
from covey.envs import EnvFactory
from covey.envs.probing import probe_env
from toy_envs import MovingDotEnv

CHUNK_COUNT = 4
ROLLOUT_STEPS = 6
WEIGHT_SHAPES = jax.ShapeDtypeStruct((), np.float32)


class WorkerDeath(BaseException):
    """Ends a `ThreadBackend` worker's call as if its process had died, but leaves its sockets open."""


class ThreadBackend:
    """A `WorkerBackend` with one thread for each worker. Unlike `FakeBackend`, it runs calls concurrently.

    Attributes:
        nodes: The workers that can be started. A test may change it.
    """

    def __init__(self, worker_count, is_external_cluster=False):
        self.is_external_cluster = is_external_cluster
        self.nodes = set(range(worker_count))
        self._workers = {}

    def call(self, worker_index, method, timeout, *args):
        if worker_index not in self._workers:
            self._workers[worker_index] = (Worker(), ThreadPoolExecutor(1))
        worker, executor = self._workers[worker_index]

        def run_method():
            try:
                return method(worker, timeout, *args)
            except WorkerDeath:
                raise WorkerLostError(f"worker {worker_index} died") from None

        return executor.submit(run_method).result

    def put_shared(self, arrays):
        return arrays

    def replace_worker(self, worker_index):
        worker, executor = self._workers.pop(worker_index)
        executor.shutdown()
        worker.close()

    def wait_for_ready_workers(self, busy_workers, timeout_seconds):
        return sorted(self.nodes)

    def close(self):
        for worker_index in list(self._workers):
            self.replace_worker(worker_index)


class HookedDotEnv(MovingDotEnv):
    """Calls the hook from `set_step_hook` at each step. Its reward and its images depend on the actions."""

    def __init__(self, env_index=0):
        super().__init__(image_size=16, max_steps=7 + env_index)
        self.env_index = env_index

    def get_observation(self):
        if self.t == 0:
            self.action_sum = 0
        return super().get_observation() // 2 + np.uint8(self.action_sum)

    def compute_reward(self, action):
        if hook := getattr(sys, f"step_hook_{self.env_index}", None):
            hook()
        self.action_sum += int(action)
        return float(action)


def make_hooked_env(env_index=0):
    return gymnasium.wrappers.FrameStackObservation(HookedDotEnv(env_index), 3)


def set_step_hook(monkeypatch, env_index, hook):
    """Keep `hook` in a library's module. In the env's class or module, snapshots would restore its state."""
    monkeypatch.setattr(sys, f"step_hook_{env_index}", hook, raising=False)


def schedule_fault(monkeypatch, env_index, fault, call_numbers):
    """Call `fault` in these steps of an env, counted from 1 over all its copies, including replays."""
    call_count = 0

    def count_step():
        nonlocal call_count
        call_count += 1
        if call_count in call_numbers:
            fault()

    set_step_hook(monkeypatch, env_index, count_step)


def kill_worker():
    raise WorkerDeath


class ChecksumPolicy(CountingAlgorithm):
    """Samples with noise that depends on its weights, its carry and every entry of the observation.

    It computes in integers, so its actions are the same in a batch of any size.
    """

    def act(self, weights, obs, noise, carry):
        checksum = carry + weights.astype(int)
        for leaf in jax.tree.leaves(obs):
            values = leaf.reshape(len(carry), -1).astype(int)
            checksum += (values * jnp.arange(1, values.shape[1] + 1)).sum(axis=1)
        checksum %= 1009
        sign = 1 - 2 * (checksum % 2)
        noise = jax.tree.map(lambda leaf: jax.vmap(jnp.multiply)(sign, leaf), noise)
        decision = super().act(weights, obs, noise, carry)
        return decision._replace(extras={"checksum": checksum}, carry=checksum)


@functools.cache
def make_runner(env=make_hooked_env, chunk_size=2, group_count=2, info_keys=(), **env_kwargs):
    """Return a runner with a probed restore method, as on a cluster. Tests share its compiled code."""
    env_factory = EnvFactory(env, env_kwargs, mask_name="auto")
    env_properties = probe_env(env_factory)
    env_factory = env_properties.apply_mask_name(env_factory)
    restore_method = probe_restore_method_tracked(
        env_factory, env_properties, env_properties.make_probe_chunk_spec()
    )
    return LearnerInferenceRunner(
        env_factory,
        env_properties._replace(restore_method=restore_method),
        ChecksumPolicy(env_properties.action_space),
        chunk_size=env_properties.fixed_batch_size or chunk_size,
        rollout_steps=ROLLOUT_STEPS,
        seed=0,
        info_keys=info_keys,
        group_count=group_count,
    )


def make_collector(runner, load_balancer=None, **retry_options):
    shapes = runner.get_rollout_shapes(WEIGHT_SHAPES, ROLLOUT_STEPS, CHUNK_COUNT * runner.chunk_size)
    return InferenceCollector(
        runner, RetryPolicy(**retry_options), WEIGHT_SHAPES, shapes, True, load_balancer
    )


@contextlib.contextmanager
def start_collector(collector, backend=None):
    """Run `collector` on `backend`, or in process if that is None."""
    pool = Pool(None, chunks=CHUNK_COUNT, workers=CHUNK_COUNT if backend else 0, backend=backend)
    with contextlib.closing(collector):
        collector.start(pool)
        yield pool


def collect_rollouts(collector, round_count):
    """Return the next `ReceivedRollout`s. Rollout r acts with the weights r."""
    rollouts = []
    for _ in range(round_count):
        _, payload = collector.plan_rollout(np.float32(collector.submitted_count))
        rollouts.append(collector.receive_rollout(collector.submit_rollout(payload, is_last=False)))
        collector.commit_rollout(rollouts[-1])
    return rollouts


@functools.cache
def collect_worker_inference_rollouts(round_count, **runner_options):
    """Return the arrays of the rollouts that worker inference collects with `make_runner`'s policy."""
    runner = make_runner(**runner_options)
    fields = {field.name: getattr(runner, field.name) for field in dataclasses.fields(PythonEnvRunner)}
    collector = RolloutCollector(PythonEnvRunner(**fields), CHUNK_COUNT, RetryPolicy())
    with start_collector(collector):
        return flatten_rollouts(collect_rollouts(collector, round_count))


def flatten_rollouts(rollouts):
    return [flatten_with_paths(to_host(rollout.transitions)) for rollout in rollouts]
