"""The process-wide connection to a Ray cluster.

A pool uses the cluster to which this process is already connected, or else the one named by `address` or by
`RAY_ADDRESS`, which `ray job submit` sets. Otherwise it starts a private cluster, which is restarted if it is
lost. It never joins a cluster that it finds running.
"""

import contextlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from covey.core.errors import InputError
from covey.core.import_guard import leave_excluded_directory
from covey.distributed.cluster.private_cluster import PrivateCluster, start_private_cluster

if TYPE_CHECKING:
    from covey.distributed.cluster.session import ClusterSession

# Ray prints these whenever its autoscaler samples a request whose process is still starting. A request that
# really does not fit is reported by `resources.wait_for_resources`.
_SPURIOUS_MESSAGES = ("infeasible resource requests", "No available node types can fulfill")

_lock = threading.Lock()
_reference_count = 0  # of the open `keep_connection_open` blocks
_cluster_stack = contextlib.ExitStack()
_session_stack = contextlib.ExitStack()  # within `_cluster_stack`; a restart replaces its contents
_session: ClusterSession | None = None
_private_cluster: PrivateCluster | None = None
_private_directory: Path | None = None

logger = logging.getLogger("covey")


def get_session() -> ClusterSession:
    """Return the current session. The caller must be inside a `connect` block."""
    with _lock:
        assert _session is not None
        return _session


def is_ray_client() -> bool:
    """Return whether this process is connected through Ray Client. This does not import Ray."""
    client_module = sys.modules.get("ray.util.client")
    return client_module is not None and client_module.ray.is_connected()


def get_private_directory() -> Path | None:
    """Return the private cluster's temporary directory, or None unless connected to a private cluster.

    Only the current user can access the directory, and it is deleted when the cluster stops.
    """
    return _private_directory


def set_private_directory(directory: Path | None) -> None:
    """Record the private cluster's directory. Its actors call this too, because they may start actors."""
    global _private_directory
    _private_directory = directory


def is_external_cluster(address: str | None) -> bool:
    """Return whether workers would run on a cluster that Covey did not start. This does not import Ray."""
    if _private_directory is not None:
        return False
    ray = sys.modules.get("ray")
    if ray is not None and ray.is_initialized():
        return True
    return (address or os.environ.get("RAY_ADDRESS") or "local") != "local"


def uses_external_workers(worker_count: int | None, address: str | None) -> bool:
    """Return whether there may be workers, and they run on an external cluster."""
    return worker_count != 0 and is_external_cluster(address)


@contextlib.contextmanager
def connect(address: str | None, cpu_count: int = 0, use_gpus: bool = False) -> Iterator[None]:
    """Be connected to Ray during the block. Nested and concurrent blocks share one connection.

    Args:
        address: The cluster to join. The module's docstring describes the default.
        cpu_count: The number of CPUs of a private cluster, if one is started.
        use_gpus: Whether a private cluster has all of this machine's GPUs, or none.

    Raises:
        InputError: The cluster cannot be joined.
        RunError: The private cluster failed to start.
    """
    with keep_connection_open():
        with _lock:
            if _session is None:
                _open_connection(address, cpu_count, use_gpus)
        restart_lost_cluster()
        yield


@contextlib.contextmanager
def keep_connection_open() -> Iterator[None]:
    """Keep any connection open until the last of these blocks has ended. This does not itself connect."""
    global _reference_count
    with _lock:
        _reference_count += 1
    try:
        yield
    finally:
        with _lock:
            _reference_count -= 1
            if not _reference_count:
                _cluster_stack.close()


def restart_lost_cluster() -> None:
    """Restart the private cluster in a new session, if it has been lost. None of its actors survives."""
    with _lock:
        if _private_cluster is None or _session is None or not (reason := _session.find_loss_reason()):
            return
        logger.warning("Restarting the local Ray cluster: %s.", reason)
        _session_stack.close()
        _private_cluster.start_head()
        # The thread that calls `ray.init` derives its task IDs from the job's ID, which is the same in every
        # new cluster. If two such threads call one actor, their IDs can collide, and Ray aborts the process.
        with ThreadPoolExecutor(max_workers=1) as temporary_thread:
            temporary_thread.submit(_open_session, _private_cluster.address).result()


def _open_connection(address: str | None, cpu_count: int, use_gpus: bool) -> None:
    global _cluster_stack, _private_cluster
    import ray

    with contextlib.ExitStack() as stack:
        stack.callback(_reset_connection_state)
        if is_ray_client():
            raise InputError(_format_client_refusal("this process is connected through Ray Client"))
        if ray.is_initialized():
            address = None
        elif is_external_cluster(address):
            address = address or os.environ["RAY_ADDRESS"]
            if "://" in address:
                raise InputError(_format_client_refusal(f"address={address!r} is a URL"))
        else:
            _private_cluster = stack.enter_context(start_private_cluster(cpu_count, use_gpus))
            stack.enter_context(_configure_driver_for_private_cluster())
            set_private_directory(_private_cluster.directory)
            stack.callback(set_private_directory, None)
            address = _private_cluster.address
        stack.enter_context(_session_stack)
        _open_session(address)
        _cluster_stack = stack.pop_all()


def _open_session(address: str | None) -> None:
    """Join the cluster at `address`, or with None, use this process's existing connection."""
    global _session
    from covey.distributed.cluster.session import ClusterSession  # imports Ray

    if address is not None:
        _session_stack.enter_context(_filter_ray_messages(drop_all=_private_cluster is not None))
        _session_stack.enter_context(_join_cluster(address, log_to_driver=_private_cluster is None))
    _session = ClusterSession(_private_cluster)
    _session_stack.callback(_session.close)


def _reset_connection_state() -> None:
    global _session, _private_cluster
    _session = None
    _private_cluster = None


def _format_client_refusal(problem: str) -> str:
    return (
        f"{problem}, but a run's driver must be on a node of its cluster. Submit it with `ray job submit "
        "--address http://HEAD:8265 -- covey ...`, or run it on a node with address=HEAD:6379."
    )


@contextlib.contextmanager
def _join_cluster(address: str, log_to_driver: bool) -> Iterator[None]:
    import ray

    if not sys.stdout.isatty():
        os.environ.setdefault("RAY_COLOR_PREFIX", "0")  # no escape codes before the lines that workers print
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        try:
            with leave_excluded_directory():  # Ray puts the working directory on its workers' import path
                ray.init(address, logging_level=logging.ERROR, log_to_driver=log_to_driver)
        except (ConnectionError, ValueError) as error:
            raise InputError(f"cannot connect to the Ray cluster at address={address!r}: {error}") from None
        finally:
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, sigterm_handler)  # `ray.init` has installed its own
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _filter_ray_messages(drop_all: bool) -> Iterator[None]:
    """Drop Ray's spurious messages, or all on a private cluster, whose faults Covey reports itself."""
    # Private Ray API: no option or logger controls the messages that the GCS publishes to all drivers.
    from ray._private import worker

    print_messages = worker.print_to_stdstream

    def print_filtered_messages(data: dict[str, Any], ignore_prefix: bool) -> None:
        lines = [line for line in data["lines"] if not any(text in line for text in _SPURIOUS_MESSAGES)]
        if lines and not drop_all:
            print_messages(data | {"lines": lines}, ignore_prefix)

    worker.print_to_stdstream = print_filtered_messages
    try:
        yield
    finally:
        worker.print_to_stdstream = print_messages


@contextlib.contextmanager
def _configure_driver_for_private_cluster() -> Iterator[None]:
    """Keep this process on loopback and in its Python environment, like the private cluster's head."""
    # Private Ray API: Ray reads these environment variables only once, at import, and the user may have
    # imported it already. The module's constants are the only way to change them afterwards.
    from ray._private import ray_constants

    # Private Ray API: Ray caches the first token that it sees, and has no public way to discard it. A stale
    # token must not be used for this cluster, nor this cluster's token for a later one.
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    constants = vars(ray_constants)
    saved_values = {name: constants[name] for name in ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV")}
    constants.update(dict.fromkeys(saved_values, False))
    AuthenticationTokenLoader.instance().reset_cache()
    try:
        yield
    finally:
        AuthenticationTokenLoader.instance().reset_cache()
        constants.update(saved_values)
