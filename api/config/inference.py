"""Deciding where the policy of a Python env runs, and the sizes that suit learner inference."""

import dataclasses
import math
import sys
from collections.abc import Collection, Mapping
from typing import Any

from covey.config.settings import RunSettings
from covey.core.errors import InputError, format_count
from covey.distributed.inference.policy_cost import count_policy_flops
from covey.envs.properties import EnvProperties
from covey.learners import Algorithm

# For one action. A smaller policy takes less time on a worker's CPU than the exchange with the learner does.
_MIN_LEARNER_INFERENCE_FLOPS = 1_000_000
_DEFAULT_GROUP_COUNT = 2

# By default, the envs of a host form a limited number of small chunks. With more envs the chunks grow to the
# large size, and only then does their number grow.
_MAX_SMALL_CHUNK_COUNT = 32
_SMALL_CHUNK_SIZE = 2
_LARGE_CHUNK_SIZE = 16

_MANY_CORES = 8
_MIN_HINT_WORKER_COUNT = 4
_MAX_HINT_WORKERS_PER_HOST = 64  # one thread signals all of them at each step
_MIN_UTILIZATION = 0.8  # below which other sizes are suggested
_HINT_CHUNK_SIZE = 4


def resolve_inference(
    run_settings: RunSettings,
    algorithm: Algorithm,
    env_properties: EnvProperties,
    chunk_count: int,
    *,
    has_accelerator: bool,
    uses_swarm: bool,
    explicit_names: Collection[str],
    stored_config: Mapping[str, Any] | None,
) -> tuple[RunSettings, int]:
    """Resolve `inference`, and if that is "learner", also `inference_groups` and the default of `chunks`.

    Args:
        run_settings: The run's settings.
        algorithm: The algorithm, whose policy's size determines the default.
        env_properties: The properties of the env.
        chunk_count: The number of chunks with worker inference.
        has_accelerator: Whether the learner has one.
        uses_swarm: Whether `explore` is "swarm".
        explicit_names: The settings that the user set.
        stored_config: The config of a resumed run, whose choice holds on any machine.

    Returns:
        The settings, and the number of chunks on all learner hosts.

    Raises:
        InputError: Learner inference does not apply to the run, or `inference_groups` does not fit it.
    """
    obstacle = _find_obstacle(run_settings, algorithm, env_properties, uses_swarm)
    inference = run_settings.inference or (stored_config or {}).get("inference")
    if inference is None:
        is_faster_on_learner = (
            obstacle is None
            and has_accelerator
            and count_policy_flops(algorithm) >= _MIN_LEARNER_INFERENCE_FLOPS
        )
        inference = "learner" if is_faster_on_learner else "worker"

    group_count = run_settings.inference_groups
    if inference == "worker":
        if group_count is not None:
            raise InputError(
                f"inference_groups is {group_count}, but it applies only to inference=learner, and inference "
                "is worker. Set inference=learner, or omit inference_groups."
            )
        return dataclasses.replace(run_settings, inference="worker"), chunk_count
    if obstacle is not None:
        raise InputError(f"inference cannot be learner, because {obstacle}. Omit inference.")
    if "chunks" not in explicit_names:
        chunk_count = _choose_chunk_count(run_settings, env_properties) or chunk_count
    group_count = _resolve_group_count(run_settings, chunk_count)
    return dataclasses.replace(run_settings, inference="learner", inference_groups=group_count), chunk_count


def _find_obstacle(
    run_settings: RunSettings, algorithm: Algorithm, env_properties: EnvProperties, uses_swarm: bool
) -> str | None:
    """Return the reason why the run cannot use learner inference, or None if it can."""
    if algorithm.is_offline:
        return "an offline algorithm steps no envs"
    if env_properties.is_jax:
        return "a JAX env is compiled into one program with its policy"
    if uses_swarm:
        return "the searches of explore=swarm run the policy on their workers"
    if run_settings.compress:
        return (
            f"compress is {run_settings.compress}, and learner inference sends no weights or whole rollouts"
        )
    if sys.platform != "linux":
        return f"it needs Linux, and the platform is {sys.platform}"
    return None


def _resolve_group_count(run_settings: RunSettings, chunk_count: int) -> int:
    group_count = run_settings.inference_groups
    chunks_per_host = chunk_count // run_settings.learner_hosts
    if group_count is None:
        return 1 if chunks_per_host % _DEFAULT_GROUP_COUNT else _DEFAULT_GROUP_COUNT
    if chunks_per_host % group_count:
        label = "chunks" if run_settings.learner_hosts == 1 else "chunks / learner_hosts"
        divisor = max(count for count in range(1, group_count) if chunks_per_host % count == 0)
        raise InputError(
            f"inference_groups is {group_count}, which does not divide {label} ({chunks_per_host}). "
            f"Try {divisor}."
        )
    return group_count


def _choose_chunk_count(run_settings: RunSettings, env_properties: EnvProperties) -> int | None:
    """Return a default for `chunks` that gives equal groups, or None if there is none.

    A worker needs a chunk in each group, so there are more chunks than with worker inference. Their number
    affects the result, and so does not depend on the machine.
    """
    if env_properties.fixed_batch_size and not env_properties.agent_count:
        return None  # each vector env is one chunk
    group_count = run_settings.inference_groups or _DEFAULT_GROUP_COUNT
    env_count = run_settings.num_envs // run_settings.learner_hosts // (env_properties.agent_count or 1)
    small_chunk_count = min(env_count // _SMALL_CHUNK_SIZE, _MAX_SMALL_CHUNK_COUNT)
    max_count = max(group_count, small_chunk_count, env_count // _LARGE_CHUNK_SIZE)
    counts = [count for count in range(group_count, max_count + 1, group_count) if env_count % count == 0]
    return counts[-1] * run_settings.learner_hosts if counts else None


def fit_worker_count(chunk_count: int, core_count: int) -> int:
    """Return the default number of workers on the learner's machine, which has `core_count` cores.

    Each step waits for the workers with the most chunks, so workers that cannot lower that are omitted.
    """
    chunks_per_worker = math.ceil(chunk_count / count_worker_cores(core_count))
    return math.ceil(chunk_count / chunks_per_worker)


def count_worker_cores(core_count: int) -> int:
    """Return the cores that remain beside the thread that runs the policy and, if there are many, Ray."""
    return max(core_count - (2 if core_count >= _MANY_CORES else 1), 1)


def format_size_hint(
    run_settings: RunSettings, env_properties: EnvProperties, chunk_count: int, worker_capacity: int
) -> str:
    """Suggest sizes that keep `worker_capacity` workers busy, or return "" if the run's sizes nearly do."""
    group_count = max(run_settings.inference_groups or 1, _DEFAULT_GROUP_COUNT)
    worker_capacity = min(worker_capacity, _MAX_HINT_WORKERS_PER_HOST * run_settings.learner_hosts)
    worker_capacity -= worker_capacity % run_settings.learner_hosts
    if worker_capacity < _MIN_HINT_WORKER_COUNT:
        return ""
    # A worker without a chunk in some group is idle for that group's turn.
    busy_count = chunk_count / max(math.ceil(chunk_count / worker_capacity), group_count)
    if busy_count >= _MIN_UTILIZATION * worker_capacity:
        return ""
    chunk_size = run_settings.num_envs // chunk_count
    if not env_properties.fixed_batch_size:
        chunk_size = max(chunk_size, _HINT_CHUNK_SIZE)
    suggested_count = worker_capacity * group_count
    return (
        f"{run_settings.num_envs} envs in {format_count(chunk_count, 'chunk')} keep about "
        f"{math.ceil(busy_count)} of {worker_capacity} workers busy. "
        f"Try --num-envs {suggested_count * chunk_size} --chunks {suggested_count}"
    )
