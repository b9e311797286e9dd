"""Placement decisions: where an env is probed, where the learner runs, and how many workers a run uses."""

import contextlib
import dataclasses
import functools
import os
import time
from collections.abc import Callable, Iterator

from covey.core.concurrency import count_usable_cores
from covey.core.devices import get_platform, select_cpu
from covey.core.errors import EnvError, InputError
from covey.core.job_paths import is_ray_job
from covey.distributed.cluster import connection, resources
from covey.distributed.cluster.process_reaper import tag_child_processes, track_child_processes
from covey.distributed.cluster.resources import ResourceBundle, ResourceRequest
from covey.distributed.rollout.python_env_runner import probe_restore_method_tracked
from covey.distributed.workers.pool import Pool
from covey.distributed.workers.watchdog import Timeout, enforce_timeout
from covey.envs import probing
from covey.envs.factory import EnvFactory
from covey.envs.properties import EnvProperties

# With less env stepping than this per run or per round, starting or calling Ray costs more than it saves.
_MIN_STEPPING_SECONDS_PER_RUN = 10.0
_MIN_STEPPING_SECONDS_PER_ROUND = 0.005
_MAX_MIGRATABLE_CONSTRUCTION_SECONDS = 1.0  # an env that takes longer to create is not worth migrating
_RELEASE_TIMEOUT_SECONDS = 3.0
_RELEASE_POLL_SECONDS = 0.06


def probe_env_on_cluster(
    env_factory: EnvFactory,
    worker_count: int | None,
    address: str | None,
    resource_request: ResourceRequest,
    timeout: Timeout | None = None,
    check: Callable[[EnvFactory], None] | None = None,
) -> EnvProperties:
    """Determine an env's properties, in this process or on a worker.

    Args:
        env_factory: Creates the env.
        worker_count: As for `run_probe`.
        address: As for `run_probe`.
        resource_request: As for `run_probe`.
        timeout: As for `run_probe`.
        check: An additional check for a Python env, which raises if the env is unsuitable.
    """
    is_for_cluster = connection.uses_external_workers(worker_count, address)
    probe = functools.partial(_probe_env_in_process, env_factory, is_for_cluster, check)
    env_properties, ran_on_worker = run_probe(probe, worker_count, address, resource_request, timeout)
    return env_properties._replace(is_worker_only=ran_on_worker)


def run_probe[Result](
    probe: Callable[[], Result],
    worker_count: int | None,
    address: str | None,
    resource_request: ResourceRequest,
    timeout: Timeout | None,
) -> tuple[Result, bool]:
    """Run a function that creates an env, in this process if possible.

    On an external cluster, the env may exist only on the workers' nodes. The function then runs on a worker
    if it fails here, or if workers need resources other than CPUs.

    Args:
        probe: The function to run.
        worker_count: The run's `workers` setting, which is None if it is chosen automatically.
        address: The run's cluster.
        resource_request: What each of the run's workers reserves.
        timeout: The time limit of each attempt.

    Returns:
        The function's result, and whether it ran on a worker.
    """
    uses_external_workers = connection.uses_external_workers(worker_count, address)
    needs_non_cpu_resources = uses_external_workers and bool(resource_request.worker_bundle.keys() - {"CPU"})
    if not needs_non_cpu_resources:
        try:
            with tag_child_processes(), track_child_processes(), enforce_timeout(timeout):
                return probe(), False
        except InputError, EnvError:
            if not uses_external_workers:
                raise
    with (
        _wait_for_release_on_exit(address, resource_request),
        Pool(chunks=1, workers=1, address=address, resource_request=resource_request) as pool,
    ):
        (call,) = pool.submit(lambda chunks, arguments: [probe()], {0: None}, timeout=timeout)
        return call.result().results[0], True


def avoid_unreserved_gpus(gpu_count: int | None, worker_count: int | None, address: str | None) -> None:
    """Compute on the CPU in this process if `gpu_count` is 0, or if its GPUs may be another job's.

    Ray names the GPUs that a job's entry point or an actor has reserved in CUDA_VISIBLE_DEVICES. Without it,
    the learner reserves a GPU for itself, as a learner host.
    """
    is_on_cluster = connection.uses_external_workers(worker_count, address) or is_ray_job()
    if gpu_count == 0 or (is_on_cluster and not os.environ.get("CUDA_VISIBLE_DEVICES")):
        select_cpu()


def get_learner_bundle(
    host_count: int,
    gpu_count: int | None,
    custom_resources: ResourceBundle,
    device_count: int,
    worker_count: int | None,
    address: str | None,
) -> ResourceBundle | None:
    """Return the resources that each learner host reserves, or None if the learner runs in this process.

    Args:
        host_count: The number of learner hosts.
        gpu_count: The GPUs per host. With None, a remote learner reserves `device_count` if there are any.
        custom_resources: The other resources per host.
        device_count: The learner's devices per host.
        worker_count: The run's `workers` setting.
        address: The run's cluster.
    """
    is_external = connection.is_external_cluster(address)
    if gpu_count is None:
        gpu_count = 0
        if host_count > 1 or _may_move_learner_to_gpu_node(worker_count, address):
            has_gpus = _has_gpu_nodes(address) if is_external else get_platform() == "gpu"
            gpu_count = device_count if has_gpus else 0
    if host_count > 1 or (is_external and (gpu_count or custom_resources)):
        return resources.make_bundle(1, gpu_count, custom_resources)
    return None


def get_default_worker_count(env_properties: EnvProperties, total_steps: int, steps_per_round: int) -> int:
    """Return the default number of workers on one machine: one per core, or 0 if Ray would not pay off."""
    is_worthwhile = (
        total_steps * env_properties.step_seconds > _MIN_STEPPING_SECONDS_PER_RUN
        and steps_per_round * env_properties.step_seconds > _MIN_STEPPING_SECONDS_PER_ROUND
    )
    if is_worthwhile and count_usable_cores() > 1:
        return count_usable_cores()
    return 0


def count_available_workers(address: str | None, resource_request: ResourceRequest) -> int:
    """Count the workers that an external cluster could start now."""
    with connection.connect(address):
        nodes = resources.get_node_resources(available_only=True).values()
        count = resources.count_schedulable(
            resource_request.worker_bundle, nodes, resource_request.learner_bundles
        )
        return max(count, 0)


def _may_move_learner_to_gpu_node(worker_count: int | None, address: str | None) -> bool:
    """Return whether this process has no accelerator, and may use any node of an external cluster."""
    return (
        connection.uses_external_workers(worker_count, address)
        and get_platform() == "cpu"
        and resources.get_reserved_bundles() is None
    )


def _has_gpu_nodes(address: str | None) -> bool:
    with connection.connect(address):
        return any("GPU" in node for node in resources.get_node_resources().values())


@contextlib.contextmanager
def _wait_for_release_on_exit(address: str | None, resource_request: ResourceRequest) -> Iterator[None]:
    """Wait after the block until Ray counts its actors' resources as available, which takes a moment."""
    with connection.connect(address):
        initial_count = count_available_workers(address, resource_request)
        yield
        deadline = time.monotonic() + _RELEASE_TIMEOUT_SECONDS
        while count_available_workers(address, resource_request) < initial_count:
            if time.monotonic() >= deadline:
                break
            time.sleep(_RELEASE_POLL_SECONDS)


def _probe_env_in_process(
    env_factory: EnvFactory, is_for_cluster: bool, check: Callable[[EnvFactory], None] | None
) -> EnvProperties:
    env_properties = probing.probe_env(env_factory)
    if env_properties.is_jax:
        return env_properties
    if check:
        check(dataclasses.replace(env_factory, modified_variables=env_properties.modified_variables))
    # Whether chunks can migrate must be determined now, because a later probe would disturb the open envs.
    if is_for_cluster and env_properties.construction_seconds < _MAX_MIGRATABLE_CONSTRUCTION_SECONDS:
        restore_method = probe_restore_method_tracked(
            env_properties.apply_mask_name(env_factory),
            env_properties,
            env_properties.make_probe_chunk_spec(),
        )
        return env_properties._replace(restore_method=restore_method)
    return env_properties
