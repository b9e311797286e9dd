"""Resource requests, a cluster's capacity for them, and waiting until the cluster can satisfy them."""

import dataclasses
import json
import logging
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from covey.core.errors import InputError, RunError, format_count
from covey.distributed.cluster import connection

type ResourceBundle = Mapping[str, float]  # amounts of Ray resources that must be on one node

_WAIT_WARNING_SECONDS = 10.0  # how long to wait for resources before telling the user
_AUTOSCALER_TIMEOUT_SECONDS = 15.0  # for an autoscaler to react; it polls every 5 s
_MAX_REFUSED_NODE_COUNT = 3  # after which an autoscaler's further nodes are not waited for
_UNLIMITED_COUNT = 2**31
# Messages omit the resources that Ray creates itself: those of nodes, of memory and of placement groups.
_INTERNAL_RESOURCE_MARKERS = (":", "memory", "_group_")

logger = logging.getLogger("covey")


def make_bundle(cpus: float, gpus: float, custom_resources: ResourceBundle) -> ResourceBundle:
    """Return a bundle of the amounts that are not zero."""
    amounts = {"CPU": cpus, "GPU": gpus, **custom_resources}
    return {name: amount for name, amount in amounts.items() if amount}


@dataclass(frozen=True)
class ResourceRequest:
    """What a pool's workers need from the cluster."""

    worker_bundle: ResourceBundle = field(default_factory=lambda: {"CPU": 1})
    act_on_gpu: bool = False
    is_elastic: bool = False  # all workers but the first are started only if there is capacity for them
    # One per learner host, if those run on the cluster too. Each host then has its own pool.
    learner_bundles: tuple[ResourceBundle, ...] = ()
    recovery_timeout: float | None = None  # seconds for lost nodes to return; None before the run has started

    def with_recovery_timeout(self, seconds: float) -> Self:
        """Return the request as it applies once the run has started."""
        return dataclasses.replace(self, recovery_timeout=seconds)


# Capacity


def get_live_nodes() -> dict[str, dict[str, Any]]:
    """Return Ray's record of each live node that has not been refused, by node ID."""
    import ray

    session = connection.get_session()
    live_nodes = {node["NodeID"]: node for node in session.call_gcs(ray.nodes) if node["Alive"]}
    return {node_id: node for node_id, node in live_nodes.items() if node_id not in session.refused_nodes}


def get_node_resources(available_only: bool = False) -> dict[str, ResourceBundle]:
    """Return the total resources, or the unreserved resources, of each of `get_live_nodes()`."""
    # Private Ray API: the public `ray.available_resources` gives only the sum over all nodes, which does
    # not tell whether a bundle fits on any one of them.
    from ray._private.state import available_resources_per_node

    total_resources = {node_id: node["Resources"] for node_id, node in get_live_nodes().items()}
    if not available_only:
        return total_resources
    available_resources = connection.get_session().call_gcs(available_resources_per_node)
    return {node_id: available_resources.get(node_id, {}) for node_id in total_resources}


def get_reserved_bundles() -> list[ResourceBundle] | None:
    """Return what this process leaves unused of its placement group.

    Returns:
        The remaining resources of each bundle if this process's actors must stay in the group, as those of a
        Ray Tune trial must. Otherwise None.
    """
    ray = sys.modules.get("ray")
    if ray is None or connection.is_ray_client() or not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    if not (context.get_placement_group_id() and context.should_capture_child_tasks_in_placement_group):
        return None
    bundles = [Counter[str](bundle) for bundle in ray.util.get_current_placement_group().bundle_specs]
    used_resources = context.get_assigned_resources()
    for bundle in bundles:
        if _count_on_node(used_resources, bundle):
            bundle.subtract(used_resources)
            break
    return list(bundles)


def count_schedulable(
    bundle: ResourceBundle, nodes: Iterable[ResourceBundle], other_bundles: Sequence[ResourceBundle] = ()
) -> int:
    """Count the copies of `bundle` that fit on `nodes` after `other_bundles` have been placed on them.

    Returns:
        The count, or -1 if `other_bundles` themselves do not fit.
    """
    remaining_nodes = [Counter(node) for node in nodes]
    for other_bundle in other_bundles:
        candidates = [node for node in remaining_nodes if _count_on_node(other_bundle, node)]
        if not candidates:
            return -1
        # Use the node where it displaces the fewest copies, so that no feasible request is rejected.
        displaced_counts = [
            _count_on_node(bundle, node) - _count_on_node(bundle, node - Counter(other_bundle))
            for node in candidates
        ]
        best_node = candidates[displaced_counts.index(min(displaced_counts))]
        best_node.subtract(other_bundle)
    return sum(_count_on_node(bundle, node) for node in remaining_nodes)


def _count_on_node(bundle: ResourceBundle, node: ResourceBundle) -> int:
    # The epsilon tolerates rounding error in fractional amounts.
    counts = (int(node.get(name, 0) / amount + 1e-6) for name, amount in bundle.items())
    return min(counts, default=_UNLIMITED_COUNT)


# Checking and waiting


def check_reserved_capacity(worker_bundle: ResourceBundle, worker_count: int) -> None:
    """Raise an `InputError` if the workers exceed the placement group, where Ray would wait forever."""
    reserved_bundles = get_reserved_bundles()
    if reserved_bundles is not None and count_schedulable(worker_bundle, reserved_bundles) < worker_count:
        raise InputError(
            f"the run needs {_format_request(worker_count, 'worker', worker_bundle)}, but its placement "
            f"group has only {_format_resources(reserved_bundles)} left. Reserve a bundle for each worker, "
            "or reduce workers."
        )


def check_local_gpus(bundle: ResourceBundle, count: int, role: str, setting_names: str) -> None:
    """Raise an `InputError` if a private cluster, which cannot grow, has too few GPUs.

    Args:
        bundle: The resources of each process.
        count: The number of processes.
        role: What the processes are, such as "worker", for the error message.
        setting_names: The settings that determine the request, for the error message.
    """
    if not bundle.get("GPU"):
        return
    gpu_bundle = {"GPU": bundle["GPU"]}
    nodes = get_node_resources().values()
    if count_schedulable(gpu_bundle, nodes) < count:
        gpu_count = sum(node.get("GPU", 0) for node in nodes)
        raise InputError(
            f"the run needs {_format_request(count, role, gpu_bundle)}, but this machine has "
            f"{gpu_count:g} GPU. Change {setting_names}."
        )


def check_reserved_gpu(setting_name: str) -> None:
    """Raise a `RunError` if this actor has reserved a GPU that JAX cannot use, unless JAX_PLATFORMS=cpu."""
    import jax
    import ray

    if ray.get_gpu_ids() and jax.config.values["jax_platforms"] != "cpu" and jax.default_backend() == "cpu":
        raise RunError(
            f"a GPU is reserved on the node {ray.util.get_node_ip_address()}, but JAX cannot use it. Install "
            f"Covey's cuda extra and a driver for CUDA 13 there, or set {setting_name}=0."
        )


def wait_for_resources(
    is_ready: Callable[[], bool],
    count: int,
    role: str,
    resource_request: ResourceRequest,
    setting_names: str,
    is_starting: Callable[[], bool] = lambda: False,
) -> None:
    """Wait until processes have been scheduled, and log a warning if that takes long.

    Args:
        is_ready: Returns whether they have been scheduled. It must block briefly before it returns False.
        count: The number of processes.
        role: What the processes are, such as "worker", for messages.
        resource_request: Its `worker_bundle` is what each process needs.
        setting_names: The settings that determine the request, for the error message.
        is_starting: Returns whether the processes have their resources, and are only slow to start.

    Raises:
        InputError: Before the run, the cluster is too small and no autoscaler is adding nodes.
        RunError: It is too small without the refused nodes, or the request's `recovery_timeout` has expired.
    """
    bundle = resource_request.worker_bundle
    learner_bundles = resource_request.learner_bundles
    recovery_timeout = resource_request.recovery_timeout
    demand = _format_request(count, role, bundle)
    if learner_bundles:
        demand += f", in addition to the learner's {_format_resources(learner_bundles)}"

    start_time = time.monotonic()
    timer_start_time = start_time
    has_warned = False
    session = connection.get_session()
    while not is_ready():
        now = time.monotonic()
        nodes = list(get_node_resources().values())
        is_feasible = count_schedulable(bundle, nodes, learner_bundles) >= count
        refusals = list(session.refused_nodes.values())
        is_scaling_up = len(refusals) < _MAX_REFUSED_NODE_COUNT and session.call_gcs(
            _is_autoscaler_adding_nodes
        )
        # Before the run, a feasible request waits indefinitely for other jobs to release their resources.
        if is_scaling_up or (is_feasible and not recovery_timeout):
            timer_start_time = now
        if now - timer_start_time > (recovery_timeout or _AUTOSCALER_TIMEOUT_SECONDS):
            error_class = RunError if recovery_timeout or refusals else InputError
            raise error_class(
                f"the run needs {demand}, but {_format_cluster(nodes, show_available=is_feasible)}, and no "
                f"autoscaler is adding the missing resources. Change {setting_names}, or add nodes."
                + "".join(f" {refusal}" for refusal in refusals[-_MAX_REFUSED_NODE_COUNT:])
            )
        if is_feasible and is_starting():
            start_time = now
        elif not has_warned and (is_scaling_up or now - start_time > _WAIT_WARNING_SECONDS):
            has_warned = True
            supply = _format_cluster(nodes, show_available=is_feasible)
            autoscaler_note = " The autoscaler is adding nodes." if is_scaling_up else ""
            logger.warning("Waiting for %s; %s.%s", demand, supply, autoscaler_note)


def _is_autoscaler_adding_nodes() -> bool:
    """Return whether version 1 or 2 of Ray's autoscaler is adding nodes, or is trying to."""
    # Private Ray API: Ray has no public function that reports pending nodes. Version 2 of the autoscaler
    # publishes them in the GCS's cluster status, and version 1 in the internal key-value store.
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply  # type: ignore[attr-defined]
    from ray.experimental import internal_kv

    cluster_status = internal_kv.internal_kv_get_gcs_client().get_cluster_status()
    v2_state = GetClusterStatusReply.FromString(cluster_status).autoscaling_state
    v1_status = json.loads(internal_kv._internal_kv_get("__autoscaling_status") or "{}")
    v1_report = v1_status.get("autoscaler_report", {})
    return bool(
        v2_state.pending_instance_requests
        or v2_state.pending_instances
        or v2_state.failed_instance_requests
        or v1_report.get("pending_launches")
        or v1_report.get("pending_nodes")
    )


# Messages


def _format_request(count: int, role: str, bundle: ResourceBundle) -> str:
    if count > 1:
        return f"{count} {role}s with {_format_resources([bundle])} each"
    return f"a {role} with {_format_resources([bundle])}"


def _format_resources(bundles: Iterable[ResourceBundle]) -> str:
    """Format the sum of `bundles`, as in "2 CPU, 0.5 GPU"."""
    totals = Counter[str]()
    for bundle in bundles:
        totals.update(bundle)
    items = []
    for name, amount in sorted(totals.items()):
        if amount and not any(marker in name for marker in _INTERNAL_RESOURCE_MARKERS):
            items.append(f"{amount:g} {name}")
    return ", ".join(items) if items else "no resources"


def _format_cluster(nodes: list[ResourceBundle], show_available: bool) -> str:
    node_counts = Counter(_format_resources([node]) for node in nodes)
    groups = [f"{format_count(count, 'node')} with {node_type}" for node_type, count in node_counts.items()]
    description = f"the cluster has {' and '.join(groups)}"
    if show_available:
        available_resources = get_node_resources(available_only=True).values()
        description += f" (available: {_format_resources(available_resources)})"
    return description
