"""Rollouts on a `Pool` of chunks: the tasks that the workers run, and the concatenation of their results."""

import functools
import itertools
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from covey.core import serialization
from covey.core.array_pool import ArrayPool
from covey.core.errors import EnvError
from covey.core.process_conditions import Conditions
from covey.core.pytree import PyTree, to_host, tree_nbytes
from covey.distributed.compression.rollout_packing import PackedRollout, unpack_rollout
from covey.distributed.compression.tree_codec import decode_tree
from covey.distributed.rollout.env_runner import Chunk, EnvRunner
from covey.distributed.rollout.jax_env_runner import JaxEnvRunner
from covey.distributed.rollout.python_env_runner import PythonEnvRunner
from covey.distributed.rollout.worker_conditions import pop_worker_conditions
from covey.distributed.workers.batching import concatenate_results
from covey.distributed.workers.pool import Pool, gather_results
from covey.distributed.workers.watchdog import Timeout
from covey.envs.base.transition import Transition
from covey.envs.factory import EnvFactory
from covey.envs.properties import EnvProperties
from covey.envs.state.array_blocks import hash_arrays_once
from covey.learners.algorithm import PolicyInterface

type ChunkRollout = Transition | PackedRollout  # packed if it comes from another process

_MIN_WORKER_VALIDATION_BYTES = 2**17  # smaller rollouts are faster to validate all at once


class ChunkRolloutResult(NamedTuple):
    """What one chunk returns for a training rollout."""

    rollout: ChunkRollout
    snapshot: bytes | None  # of the chunk after the rollout, if one was requested
    snapshot_seconds: float
    is_validated: bool  # otherwise the receiver must validate `rollout`
    conditions: Conditions | None = None  # of the worker, if it has not reported them yet


def make_env_runner(
    env_factory: EnvFactory, env_properties: EnvProperties, policy: PolicyInterface, **runner_fields: Any
) -> EnvRunner:
    """Create the runner for a JAX or a Python env. `runner_fields` are the other fields of `EnvRunner`."""
    runner_class = JaxEnvRunner if env_properties.is_jax else PythonEnvRunner
    return runner_class(env_properties.apply_mask_name(env_factory), env_properties, policy, **runner_fields)


# Tasks, which run on the workers


def collect_rollouts(is_remote: bool, chunks: list[Chunk], weights: list[PyTree]) -> list[ChunkRollout]:
    """Collect one rollout from each chunk, and pack it if `is_remote`. All chunks get the same weights."""
    rollouts = _run_policy(is_remote, chunks, weights)
    return list(map(chunks[0].runner.pack_rollout, rollouts) if is_remote else rollouts)


def collect_training_rollouts(
    is_remote: bool, take_snapshots: bool, chunks: list[Chunk], weights: list[PyTree]
) -> list[ChunkRolloutResult]:
    """Collect as `collect_rollouts` does, and then snapshot each chunk if `take_snapshots`."""
    runner = chunks[0].runner
    results = []
    rollouts = _run_policy(is_remote, chunks, weights)
    with hash_arrays_once():
        for chunk, rollout in zip(chunks, rollouts):
            is_validated = is_remote and _validate_if_large(runner, rollout)
            sent_rollout = runner.pack_rollout(rollout) if is_remote else rollout
            start_time = time.perf_counter()
            snapshot = serialization.dumps(chunk.snapshot()) if take_snapshots else None
            snapshot_seconds = time.perf_counter() - start_time
            results.append(ChunkRolloutResult(sent_rollout, snapshot, snapshot_seconds, is_validated))
    if conditions := pop_worker_conditions(chunks, is_remote):
        results[0] = results[0]._replace(conditions=conditions)
    return results


def _run_policy(is_remote: bool, chunks: list[Chunk], weights: list[PyTree]) -> list[Transition]:
    runner = chunks[0].runner
    decoded_weights = decode_tree(weights[0]) if runner.compression.weights else weights[0]
    rollouts = runner.collect_rollouts(chunks, decoded_weights)
    return to_host(rollouts) if is_remote else rollouts


def _validate_if_large(runner: EnvRunner, rollout: Transition) -> bool:
    """Return whether `rollout` is large and valid. The receiver names the first fault of all chunks."""
    if tree_nbytes(rollout.obs) < _MIN_WORKER_VALIDATION_BYTES:
        return False
    try:
        runner.validate_rollout(rollout, first_step=0)
    except EnvError:
        return False
    return True


# The caller's side


def concatenate_rollouts(
    rollouts: Mapping[int, ChunkRollout],
    worker_indices: Mapping[int, int],
    array_pool: ArrayPool | None = None,
) -> Transition:
    """Decode the chunks' rollouts, and concatenate them to one [T, B, ...] rollout in order of env.

    Args:
        rollouts: The rollouts by chunk index, in increasing order.
        worker_indices: The worker of each chunk, for the error if the rollouts differ in structure.
        array_pool: Allocates the result on the host.
    """
    decoded_rollouts = {chunk_index: decode_tree(rollout) for chunk_index, rollout in rollouts.items()}
    rollout = concatenate_results(decoded_rollouts, worker_indices, axis=1, array_pool=array_pool)
    return unpack_rollout(rollout, array_pool) if isinstance(rollout, PackedRollout) else rollout


def iterate_rollouts(
    pool: Pool, runner: EnvRunner, weights: PyTree, timeout: Timeout | None = None
) -> Iterator[Transition]:
    """Yield rollouts with fixed weights, without end and without retries. Each `next` runs one.

    Args:
        pool: A pool of newly opened chunks from `runner.open_chunk`.
        runner: The runner of those chunks.
        weights: The policy's weights.
        timeout: The time that a worker may take for one rollout.

    Yields:
        Validated [T, B, ...] rollouts on the host.

    Raises:
        EnvError: An env raised an exception or returned an invalid value.
    """
    is_remote = pool.worker_count > 0
    task = functools.partial(collect_rollouts, is_remote)
    arguments = dict.fromkeys(range(pool.chunk_count), to_host(weights) if is_remote else weights)
    for first_step in itertools.count(0, runner.rollout_steps):
        results = gather_results(pool.submit(task, arguments, timeout=timeout))
        rollout = to_host(concatenate_rollouts(results.values_by_chunk, results.worker_indices))
        del results  # or the chunks' copies of the data would stay in memory until the next rollout has ended
        runner.validate_rollout(rollout, first_step)
        yield rollout
