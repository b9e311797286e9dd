"""The worker backend that runs workers as Ray actors, and scales with an external cluster's capacity."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Container, Iterator
from typing import Any

import ray

from covey.core.errors import ClusterLostError, LearnerLostError, RunError
from covey.core.pickling import Prepickled
from covey.core.pytree import PyTree, to_host, tree_nbytes
from covey.distributed.cluster import connection, resources
from covey.distributed.cluster.node_versions import NodeVerifier
from covey.distributed.cluster.resources import ResourceRequest
from covey.distributed.cluster.shared_buffers import share_value
from covey.distributed.workers.ray_actor import (
    POOL_CLOSED_MESSAGE,
    CoveyWorker,
    RayActorHandle,
    connect_for_actors,
    terminate_actors,
)
from covey.distributed.workers.watchdog import Timeout
from covey.distributed.workers.worker import Worker

# How long to wait for a worker that the cluster seemed to have capacity for, before continuing without it.
_STARTUP_TIMEOUT_SECONDS = 30.0
_POLL_SECONDS = 0.1
_MIN_SHARED_BYTES = 2**19  # sending less to each worker costs less than resolving a reference
_SETTING_NAMES = "workers, worker_cpus, worker_gpus or worker_resources"


class RayBackend:
    """A `WorkerBackend` with one Ray actor per worker.

    Args:
        worker_count: The maximum number of workers. All are required unless the request is elastic.
        address: The cluster to join, as for `connection.connect`.
        resource_request: What each worker reserves.

    Raises:
        InputError: The placement group or the local machine cannot provide the resources.
    """

    def __init__(self, worker_count: int, address: str | None, resource_request: ResourceRequest) -> None:
        self.is_external_cluster = connection.is_external_cluster(address)
        self._resource_request = resource_request
        self._max_worker_count = worker_count
        # This many are requested even without capacity, so that an autoscaler sees the demand.
        self._min_worker_count = 1 if resource_request.is_elastic else worker_count
        self._pool_count = max(len(resource_request.learner_bundles), 1)  # each learner host has a pool
        self._actors: dict[int, RayActorHandle] = {}
        self._startup_deadlines: dict[int, float] = {}  # of the workers that have not started yet
        self._refused_counts: dict[int, int] = {}  # the number of refused nodes when each was requested
        self._has_had_workers = False
        self._is_closed = False
        self._lock = threading.Lock()

        # After a restart the cluster may be too small for all pools, so at first each keeps to its quota.
        self._quota_expiry_time = time.monotonic()
        if resource_request.recovery_timeout and self._pool_count > 1:
            self._quota_expiry_time += _STARTUP_TIMEOUT_SECONDS

        worker_bundle = resource_request.worker_bundle
        with contextlib.ExitStack() as stack:
            self._local_context = stack.enter_context(
                connect_for_actors(address, worker_count, use_gpus="GPU" in worker_bundle)
            )
            self._node_verifier = NodeVerifier(worker_bundle)
            stack.callback(self._shutdown)
            resources.check_reserved_capacity(worker_bundle, worker_count)
            if self._local_context:
                resources.check_local_gpus(worker_bundle, worker_count, "worker", _SETTING_NAMES)
                for worker_index in range(worker_count):
                    self._start_worker(worker_index, has_capacity=True)
            self._exit_stack = stack.pop_all()

    def call[*Args, Result](
        self,
        worker_index: int,
        method: Callable[[Worker, Timeout | None, *Args], Result],
        timeout: Timeout | None,
        *args: *Args,
    ) -> Callable[[], Result]:
        return self._actors[worker_index].call(method, timeout, *args, timeout=timeout)

    def put_shared(self, arrays: PyTree) -> Any:
        """Put a large pytree into shared memory, which copies it once per node and not once per worker."""
        arrays = to_host(arrays)
        if tree_nbytes(arrays) <= _MIN_SHARED_BYTES:
            return Prepickled(arrays)
        if self._local_context:
            return share_value(arrays)
        if len(self._actors) > 1:
            # If the store is full, the calls carry the arrays themselves.
            with (
                self._lock_if_open(),
                contextlib.suppress(ray.exceptions.RayError, ClusterLostError),
                connection.get_session().guard_call(),
            ):
                return ray.put(arrays)
        return arrays

    def replace_worker(self, worker_index: int) -> None:
        with self._lock_if_open():
            actor = self._actors.pop(worker_index)
            terminate_actors([actor])
            connection.restart_lost_cluster()
            if self._local_context or actor.node_id in resources.get_node_resources():
                self._start_worker(worker_index, has_capacity=True)

    def wait_for_ready_workers(
        self, busy_workers: Container[int], timeout_seconds: float | None
    ) -> list[int]:
        if self._local_context:
            # A private cluster has capacity for all workers, and calls queue until their worker has started.
            return sorted(self._actors)
        if timeout_seconds != 0:
            self._wait_for_workers(busy_workers, timeout_seconds)
        return self._poll_workers(busy_workers)

    def close(self) -> None:
        self._exit_stack.close()

    def _wait_for_workers(self, busy_workers: Container[int], timeout_seconds: float | None) -> None:
        if timeout_seconds:
            resource_request = self._resource_request.with_recovery_timeout(timeout_seconds)
            required_count = 1
        else:
            resource_request = self._resource_request
            required_count = self._min_worker_count
        starvation_deadline = math.inf
        if self._pool_count > 1 and self._has_had_workers:
            starvation_deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS

        def are_workers_ready() -> bool:
            live_workers = self._poll_workers(busy_workers)
            now = time.monotonic()
            is_none_starting = all(deadline < now for deadline in self._startup_deadlines.values())
            if len(live_workers) >= required_count and is_none_starting:
                return True
            if not live_workers and now > starvation_deadline and self._compute_worker_quota():
                raise LearnerLostError(
                    "one learner host has no workers, and the other hosts hold the remaining resources"
                )
            time.sleep(_POLL_SECONDS)
            return False

        def are_workers_starting() -> bool:
            request = self._resource_request
            nodes = resources.get_node_resources(available_only=True).values()
            has_capacity = resources.count_schedulable(request.worker_bundle, nodes) >= total_count
            with self._lock_if_open():
                scheduled_count = sum(actor.is_scheduled() for actor in self._actors.values())
            return (
                has_capacity
                or scheduled_count >= required_count
                or any(deadline > time.monotonic() for deadline in self._startup_deadlines.values())
            )

        total_count = required_count * self._pool_count
        resources.wait_for_resources(
            are_workers_ready, total_count, "worker", resource_request, _SETTING_NAMES, are_workers_starting
        )
        self._has_had_workers = True

    def _poll_workers(self, busy_workers: Container[int]) -> list[int]:
        """Return the workers that have started on a verified live node, and request the missing ones."""
        with self._lock_if_open():
            session = connection.get_session()
            are_all_nodes_probed = self._node_verifier.poll_nodes()
            live_nodes = resources.get_node_resources()
            live_workers = []
            for worker_index, actor in sorted(self._actors.items()):
                if not actor.is_started():
                    continue
                if actor.node_id:
                    is_live = actor.node_id in live_nodes
                    is_verified = actor.node_id in session.verified_nodes
                else:
                    # A worker that failed to start counts as live, so that a call to it reports the reason,
                    # unless it may have run on a node that has been refused since.
                    is_live = self._refused_counts[worker_index] == len(session.refused_nodes)
                    is_verified = are_all_nodes_probed
                if is_live and not is_verified:
                    continue
                self._startup_deadlines.pop(worker_index, None)
                if is_live:
                    live_workers.append(worker_index)
                elif actor.node_id in session.refused_nodes and resources.get_reserved_bundles() is not None:
                    raise RunError(session.refused_nodes[actor.node_id])  # a placement group cannot move
                elif worker_index not in busy_workers:  # a busy worker is replaced when its call fails
                    terminate_actors([self._actors.pop(worker_index)])
            self._scale_up(len(live_workers))
            return live_workers

    def _scale_up(self, live_count: int) -> None:
        quota = self._compute_worker_quota()
        available_resources = resources.get_node_resources(available_only=True).values()
        available_count = resources.count_schedulable(
            self._resource_request.worker_bundle, available_resources
        )
        if live_count >= quota:
            self._startup_deadlines.clear()
        capacity = min(quota, live_count + available_count)
        min_count = self._min_worker_count if time.monotonic() >= self._quota_expiry_time else 1
        for worker_index in range(self._max_worker_count):
            if worker_index not in self._actors and len(self._actors) < max(capacity, min_count):
                self._start_worker(worker_index, has_capacity=len(self._actors) < capacity)

    def _compute_worker_quota(self) -> int:
        """Return this pool's equal share of the workers that fit on the cluster beside the learner hosts."""
        request = self._resource_request
        nodes = resources.get_node_resources().values()
        total_count = resources.count_schedulable(request.worker_bundle, nodes, request.learner_bundles)
        return max(total_count, 0) // self._pool_count

    def _start_worker(self, worker_index: int, has_capacity: bool) -> None:
        """Request a worker's actor. Its startup is only waited for if the cluster `has_capacity` for it."""
        bundle = self._resource_request.worker_bundle
        if self._local_context:
            # A private cluster exists only for its driver's pools, so they need not queue for its CPUs.
            bundle = {name: amount for name, amount in bundle.items() if name == "GPU"}
        self._actors[worker_index] = RayActorHandle(
            CoveyWorker,
            Worker,
            f"worker {worker_index}",
            self._local_context,
            bundle,
            cpu_only=not self._resource_request.act_on_gpu,
            label_selector=self._node_verifier.make_label_selector(),
        )
        self._refused_counts[worker_index] = len(connection.get_session().refused_nodes)
        self._startup_deadlines[worker_index] = time.monotonic() + (
            _STARTUP_TIMEOUT_SECONDS if has_capacity else 0
        )

    @contextlib.contextmanager
    def _lock_if_open(self) -> Iterator[None]:
        """Prevent `close` during the block, or raise a `RunError` if it has already been called."""
        with self._lock:
            if self._is_closed:
                raise RunError(POOL_CLOSED_MESSAGE)
            yield

    def _shutdown(self) -> None:
        with self._lock:
            self._is_closed = True
            terminate_actors(list(self._actors.values()))
