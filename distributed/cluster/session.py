"""One period between `ray.init` and `ray.shutdown`, and the detection of the cluster's loss during it.

Ray reports no such loss to a driver. Its calls block, and after a minute it terminates the process.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any

import ray
from ray.experimental import internal_kv

from covey.core.errors import ClusterLostError
from covey.distributed.cluster.private_cluster import PrivateCluster

_POLL_SECONDS = 0.25
_HEALTH_CHECK_INTERVAL_SECONDS = 1.0
_HEALTH_CHECK_TIMEOUT_SECONDS = 5
_RAY_TIMEOUT_VARIABLE = "RAY_gcs_rpc_server_reconnect_timeout_s"
_RAY_RECONNECT_TIMEOUT_SECONDS = 60.0  # its default
_DRAIN_TIMEOUT_SECONDS = 15.0  # for the calls of other threads to return before the disconnection


class ClusterSession:
    """The gate for this process's calls into Ray, which fail with a `ClusterLostError` instead of blocking.

    Args:
        private_cluster: The cluster to which this process is connected, if this process has started it.

    Attributes:
        refused_nodes: Why each node is not used, by node ID.
        verified_nodes: The IDs of the nodes that have this process's versions.
    """

    def __init__(self, private_cluster: PrivateCluster | None = None) -> None:
        self.refused_nodes: dict[str, str] = {}
        self.verified_nodes: set[str] = set()
        self._private_cluster = private_cluster
        self._loss_reason: str | None = None
        self._is_closed = threading.Event()
        self._active_calls: set[object] = set()
        self._monitor_thread: threading.Thread | None = None
        context = ray.get_runtime_context()
        if context.worker.mode == ray.SCRIPT_MODE:  # a task or an actor dies with its cluster
            arguments = (internal_kv.internal_kv_get_gcs_client(), context.get_node_id(), context.gcs_address)
            self._monitor_thread = threading.Thread(
                target=self._monitor_cluster, args=arguments, name="cluster monitor", daemon=True
            )
            self._monitor_thread.start()

    @property
    def is_private(self) -> bool:
        """Whether this process can restart the cluster."""
        return self._private_cluster is not None

    def find_loss_reason(self) -> str | None:
        """Return why the cluster is lost, or None if it is not known to be."""
        if self._loss_reason is None and self._private_cluster is not None:
            self._loss_reason = self._private_cluster.find_failure()
        return self._loss_reason

    @contextlib.contextmanager
    def guard_call(self) -> Iterator[None]:
        """Keep Ray connected during the block, which may make calls that do not wait for the GCS."""
        token = object()
        self._active_calls.add(token)
        try:
            self._raise_if_lost()
            yield
        finally:
            self._active_calls.discard(token)

    def call_gcs[Result](self, function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
        """Call a function of Ray that waits for the GCS. If the cluster is lost, the call is abandoned."""
        self._raise_if_lost()
        if self._monitor_thread is None:
            return function(*args, **kwargs)
        future = Future[Result]()

        def run_call() -> None:
            try:
                future.set_result(function(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        with self.guard_call():
            threading.Thread(target=run_call, name="GCS call", daemon=True).start()
            while not wait([future], _POLL_SECONDS).done:
                self._raise_if_lost()
        return future.result()

    def close(self) -> None:
        """Reject further calls, and wait for those in progress, since Ray must not shut down during one."""
        self._loss_reason = self._loss_reason or "this process has disconnected"
        self._is_closed.set()
        if self._monitor_thread is not None:
            self._monitor_thread.join()
        deadline = time.monotonic() + _DRAIN_TIMEOUT_SECONDS
        while self._active_calls and time.monotonic() < deadline:
            time.sleep(0.01)

    def _raise_if_lost(self) -> None:
        if self._loss_reason is not None:
            raise ClusterLostError(f"the Ray cluster was lost: {self._loss_reason}")

    def _monitor_cluster(self, gcs_client: Any, node_id: str, gcs_address: str) -> None:
        timeout_seconds = self._get_gcs_timeout()
        unresponsive_seconds = 0.0
        while not self._is_closed.wait(_HEALTH_CHECK_INTERVAL_SECONDS) and not self.find_loss_reason():
            start_time = time.monotonic()
            try:
                (is_alive,) = gcs_client.check_alive(
                    [ray.NodeID.from_hex(node_id)], timeout=_HEALTH_CHECK_TIMEOUT_SECONDS
                )
            except ray.exceptions.RayError:
                # The limit excludes any time for which this process was suspended.
                unresponsive_seconds += min(time.monotonic() - start_time, _HEALTH_CHECK_TIMEOUT_SECONDS)
                unresponsive_seconds += _HEALTH_CHECK_INTERVAL_SECONDS
                if unresponsive_seconds >= timeout_seconds:
                    self._loss_reason = (
                        f"its head at {gcs_address} has not responded for {timeout_seconds:g} s"
                    )
                continue
            unresponsive_seconds = 0.0
            if not is_alive:
                self._loss_reason = "the raylet of the driver's node died or stopped responding"

    def _get_gcs_timeout(self) -> float:
        """Return half the time after which Ray terminates a driver, which leaves time for a checkpoint."""
        configured_timeout = None if self.is_private else os.environ.get(_RAY_TIMEOUT_VARIABLE)
        return float(configured_timeout or _RAY_RECONNECT_TIMEOUT_SECONDS) / 2
