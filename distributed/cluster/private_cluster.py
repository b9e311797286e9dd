"""The processes of a private cluster, which listens on loopback only and makes no outbound connections."""

import contextlib
import os
import secrets
import shutil
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from covey.core.errors import RunError
from covey.distributed.cluster.process_reaper import CLUSTER_TAG_VARIABLE, kill_processes

_HEAD_SCRIPT = Path(__file__).with_name("local_head.py")
_SHARED_MEMORY_DIRECTORY = "/dev/shm"
_SERVICE_NAMES = ("gcs_server", "raylet")
_HEAD_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would otherwise upload the working directory and reinstall the dependencies.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # This makes Ray bind to loopback, on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # These two only feed the dashboard, which is not started.
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_metrics_collection": "0",
}
# For the driver too, which Ray would otherwise terminate when one of the services dies.
_SHARED_ENVIRONMENT = {
    "RAY_gcs_rpc_server_reconnect_timeout_s": str(10**8),
    # With these, no value passes through the object store. See `shared_buffers.py` for the reason.
    "RAY_max_direct_call_object_size": str(2**31 - 2**25),
    "RAY_task_rpc_inlined_bytes_limit": str(2**31 - 2**25),
    "RAY_max_grpc_message_size": str(2**31 - 1),
}


class PrivateCluster:
    """A cluster of one node, which `start_private_cluster` creates.

    Ray starts in a separate process, so that this one never forks while JAX's threads are running.

    Attributes:
        directory: A temporary directory that only the current user can access. It outlives restarts.
        address: The address of the GCS, which changes with each restart.
    """

    def __init__(self, directory: Path, cpu_count: int, use_gpus: bool) -> None:
        self.directory = directory
        self.address = ""
        self._cpu_count = cpu_count
        self._use_gpus = use_gpus
        self._head_process: subprocess.Popen[bytes] | None = None
        self._services: dict[str, psutil.Process] = {}

    def start_head(self) -> None:
        """Start Ray, after killing any processes that remain from an earlier start.

        Raises:
            RunError: Ray failed to start.
        """
        self.kill_head()
        self.directory.mkdir(mode=0o700, exist_ok=True)
        # Undocumented Ray behavior: without this file in its home directory, Ray queries the cloud providers'
        # metadata addresses to find out where it is running.
        (self.directory / "ray_bootstrap_config.yaml").write_text("{}")
        # Python looks for the packages of `pip install --user` under HOME, unless PYTHONUSERBASE is set.
        home_environment = {"HOME": str(self.directory), "PYTHONUSERBASE": site.getuserbase()}
        read_fd, write_fd = os.pipe()
        script_arguments = (_HEAD_SCRIPT, self._cpu_count, int(self._use_gpus), write_fd, self.directory)
        with tempfile.TemporaryFile("w+") as log_file, os.fdopen(read_fd) as address_pipe:
            with os.fdopen(write_fd, "w"):
                self._head_process = subprocess.Popen(
                    [sys.executable, "-P", *map(str, script_arguments)],
                    env={**os.environ, **_HEAD_ENVIRONMENT, **home_environment},
                    stdin=subprocess.PIPE,
                    stdout=log_file,
                    stderr=log_file,
                    pass_fds=[write_fd],
                    start_new_session=True,  # Ctrl-C must reach only the driver, which first closes the envs
                )
            self.address, *service_pids = address_pipe.readline().split() or [""]
            if not self.address:
                log_file.seek(0)
                raise RunError(f"Ray failed to start:\n{log_file.read()}")
        self._services = {name: psutil.Process(int(pid)) for name, pid in zip(_SERVICE_NAMES, service_pids)}

    def find_failure(self) -> str | None:
        """Describe a service that has exited, if any has. Continue those that a signal has stopped."""
        for name, process in self._services.items():
            with contextlib.suppress(psutil.NoSuchProcess):
                status = process.status()
                if status == psutil.STATUS_STOPPED:
                    process.resume()
                if status != psutil.STATUS_ZOMBIE:
                    continue
            return f"Ray's {name} process exited"
        return None

    def kill_head(self) -> None:
        """Kill every process of the cluster, including the orphans of dead workers."""
        head_process = self._head_process
        if head_process is None:
            return
        head_pid = head_process.pid if head_process.poll() is None else None

        def is_cluster_process(process: psutil.Process) -> bool:
            return process.pid == head_pid or process.environ().get(CLUSTER_TAG_VARIABLE) == str(
                self.directory
            )

        kill_processes(is_cluster_process)
        head_process.communicate()
        self._head_process = None


@contextlib.contextmanager
def start_private_cluster(cpu_count: int, use_gpus: bool = False) -> Iterator[PrivateCluster]:
    """Run a private cluster during the block, with the variables that a client needs in `os.environ`."""
    parent_directory = _SHARED_MEMORY_DIRECTORY if os.access(_SHARED_MEMORY_DIRECTORY, os.W_OK) else None
    directory = Path(tempfile.mkdtemp(prefix="covey-", dir=parent_directory))
    auth_environment = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    cluster = PrivateCluster(directory, cpu_count, use_gpus)
    with _override_environment(auth_environment | _SHARED_ENVIRONMENT), contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, directory, ignore_errors=True)
        stack.callback(cluster.kill_head)
        cluster.start_head()
        yield cluster


@contextlib.contextmanager
def _override_environment(variables: dict[str, str]) -> Iterator[None]:
    saved_variables = {name: os.environ.pop(name) for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(saved_variables)
