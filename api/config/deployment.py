"""Planning which processes a run uses. Of these, only the learner's hosts and devices affect the result."""

import dataclasses
import math
from dataclasses import dataclass

from covey.config import inference
from covey.config.settings import RunSettings
from covey.core.concurrency import count_usable_cores
from covey.core.devices import get_platform
from covey.core.errors import InputError, format_count
from covey.distributed import placement
from covey.distributed.cluster.connection import is_external_cluster, uses_external_workers
from covey.distributed.cluster.resources import (
    ResourceBundle,
    ResourceRequest,
    count_schedulable,
    get_reserved_bundles,
    make_bundle,
)
from covey.envs.properties import EnvProperties


@dataclass(frozen=True)
class Deployment:
    """The workers and learner hosts of a run."""

    worker_count: int  # at the start
    max_worker_count: int  # to which an elastic pool may grow
    resource_request: ResourceRequest
    hint: str = ""  # how to resize an experiment that is too small to use the available workers

    def __str__(self) -> str:
        processes = []
        if self.worker_count:
            processes.append(format_count(self.worker_count, "Ray worker"))
        if self.resource_request.learner_bundles:
            processes.append(format_count(len(self.resource_request.learner_bundles), "learner host"))
        return f"on {' and '.join(processes)}" if processes else "in this process"


def make_worker_request(run_settings: RunSettings) -> ResourceRequest:
    """Return the resources that each worker reserves."""
    return ResourceRequest(
        make_bundle(run_settings.worker_cpus, run_settings.worker_gpus, run_settings.worker_resources)
    )


def make_learner_bundle(run_settings: RunSettings) -> ResourceBundle | None:
    """Return the resources that each learner host reserves, or None if the learner runs in this process."""
    return placement.get_learner_bundle(
        host_count=run_settings.learner_hosts,
        gpu_count=run_settings.learner_gpus,
        custom_resources=run_settings.learner_resources,
        device_count=run_settings.devices or 1,
        worker_count=run_settings.workers,
        address=run_settings.address,
    )


def has_accelerator(learner_bundle: ResourceBundle | None) -> bool:
    """Return whether the learner computes on an accelerator, given the result of `make_learner_bundle`."""
    return "GPU" in learner_bundle if learner_bundle else get_platform() != "cpu"


def choose_default_worker_count(
    env_properties: EnvProperties,
    resource_request: ResourceRequest,
    address: str | None,
    *,
    total_steps: int,
    steps_per_round: int,
    available_count: int | None = None,
) -> int:
    """Choose the number of workers for a run or a search that does not set `workers`.

    Args:
        env_properties: The properties of the env to step.
        resource_request: The resources that each worker reserves.
        address: The `address` setting.
        total_steps: The env steps of the whole run.
        steps_per_round: The env steps that all workers together take in one call.
        available_count: The number of workers that an external cluster can start now, if already known.

    Returns:
        0 to step the envs in this process. Otherwise, the capacity of an external cluster but at least 1, or
        the number of local cores. The caller caps it at the number of workers that it can use.
    """
    if _is_faster_in_process(env_properties, resource_request):
        return 0
    if not is_external_cluster(address):
        return placement.get_default_worker_count(env_properties, total_steps, steps_per_round)
    if available_count is None:
        available_count = placement.count_available_workers(address, resource_request)
    return max(available_count, 1)


def plan_deployment(
    run_settings: RunSettings,
    chunk_count: int,
    env_properties: EnvProperties | None,
    learner_bundle: ResourceBundle | None,
) -> Deployment:
    """Decide how many workers a run uses, and what they reserve. All learner hosts get equally many.

    Args:
        run_settings: The run's settings.
        chunk_count: The number of chunks, which caps the number of workers.
        env_properties: The properties of the env, or None for an offline run, which has no workers.
        learner_bundle: The result of `make_learner_bundle`.

    Raises:
        InputError: `worker_gpus` is set, but `workers` is 0.
    """
    host_count = run_settings.learner_hosts
    learner_bundles = (learner_bundle,) * host_count if learner_bundle else ()
    if env_properties is None:
        return Deployment(0, 0, ResourceRequest(learner_bundles=learner_bundles))
    if run_settings.workers == 0 and run_settings.worker_gpus:
        raise InputError(f"worker_gpus={run_settings.worker_gpus} needs workers, but workers is 0")

    resource_request = dataclasses.replace(
        make_worker_request(run_settings),
        act_on_gpu=env_properties.is_jax and run_settings.worker_gpus > 0,
        learner_bundles=learner_bundles,
    )
    is_external = uses_external_workers(run_settings.workers, run_settings.address)
    reserved_bundles = get_reserved_bundles()  # of the placement group that this process runs in
    if reserved_bundles is not None:
        available_count = count_schedulable(resource_request.worker_bundle, reserved_bundles)
    elif is_external:
        available_count = placement.count_available_workers(run_settings.address, resource_request)
    else:
        available_count = 0

    if run_settings.workers is not None:
        requested_count = run_settings.workers
    elif reserved_bundles is not None:
        requested_count = 0 if _is_faster_in_process(env_properties, resource_request) else available_count
    elif run_settings.worker_gpus:
        requested_count = max(available_count, 1)
    else:
        requested_count = choose_default_worker_count(
            env_properties,
            resource_request,
            run_settings.address,
            total_steps=run_settings.steps,
            steps_per_round=run_settings.num_envs * run_settings.rollout_steps,
            available_count=available_count,
        )
        if requested_count and not is_external and run_settings.inference == "learner":
            available_count = inference.count_worker_cores(count_usable_cores())
            requested_count = inference.fit_worker_count(chunk_count, count_usable_cores())
        elif requested_count and not is_external and has_accelerator(learner_bundle):
            available_count = count_usable_cores()
    if learner_bundle and not env_properties.is_jax:
        # A learner host runs its loop off the main thread, where a timeout cannot interrupt a Python env.
        requested_count = max(requested_count, 1)
    worker_count = math.ceil(min(requested_count, chunk_count) / host_count) * host_count

    hint = _format_hint(run_settings, chunk_count, worker_count, available_count)
    if run_settings.inference == "learner":
        worker_capacity = available_count if run_settings.workers is None else run_settings.workers
        hint = inference.format_size_hint(run_settings, env_properties, chunk_count, worker_capacity)

    is_elastic = (
        is_external and worker_count > 0 and run_settings.workers is None and reserved_bundles is None
    )
    return Deployment(
        worker_count=worker_count,
        max_worker_count=chunk_count if is_elastic else worker_count,
        resource_request=dataclasses.replace(resource_request, is_elastic=is_elastic),
        hint=hint,
    )


def _is_faster_in_process(env_properties: EnvProperties, resource_request: ResourceRequest) -> bool:
    """Return whether this is a JAX env that can step in the learner's process, where it is fastest."""
    return env_properties.is_jax and not (env_properties.is_worker_only or resource_request.act_on_gpu)


def _format_hint(run_settings: RunSettings, chunk_count: int, worker_count: int, available_count: int) -> str:
    """Suggest sizes that use more workers, or return "" if `chunk_count` is not what limits them."""
    num_envs = run_settings.num_envs
    host_count = run_settings.learner_hosts
    candidate_worker_count = run_settings.workers or 0
    if available_count >= 2 * chunk_count:
        candidate_worker_count = max(candidate_worker_count, available_count)
    candidate_worker_count -= candidate_worker_count % host_count
    if worker_count != chunk_count or candidate_worker_count <= chunk_count:
        return ""

    candidates = range(chunk_count, min(candidate_worker_count, num_envs) + 1, host_count)
    max_chunk_count = max(count for count in candidates if num_envs % count == 0)
    if max_chunk_count > max(chunk_count, candidate_worker_count / 2):
        limit = f"chunks is {chunk_count}"
        flags = f"--chunks {max_chunk_count}"
    else:
        limit = f"num_envs is {num_envs}"
        if chunk_count < num_envs:
            limit += f", in {chunk_count} chunks"
        suggested_num_envs = candidate_worker_count * (num_envs // chunk_count)
        flags = f"--num-envs {suggested_num_envs} --chunks {candidate_worker_count}"
    return f"Only {chunk_count} of {candidate_worker_count} workers can be used, since {limit}. Try {flags}"
