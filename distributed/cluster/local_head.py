"""The head process of one driver's private Ray cluster. `private_cluster.py` runs this file as a script.

Usage: local_head.py CPU_COUNT USE_GPUS ADDRESS_FD HOME_DIRECTORY

It writes the cluster's address, and the PIDs of its GCS and raylet, to ADDRESS_FD. Its standard input
closes if the driver is killed before it has stopped the cluster. It then kills every process that the cluster
has started, and deletes the temporary HOME_DIRECTORY. To start quickly, it imports nothing from Covey.
"""

import contextlib
import os
import runpy
import select
import shutil
import sys
import time
import traceback
from pathlib import Path
from typing import Any

_process_reaper = runpy.run_path(str(Path(__file__).with_name("process_reaper.py")))
_CLUSTER_TAG_VARIABLE = _process_reaper["CLUSTER_TAG_VARIABLE"]
_kill_processes = _process_reaper["kill_processes"]

_NODE_REGISTRATION_TIMEOUT_SECONDS = 5.0
_POLL_SECONDS = 0.01


def patch_ray_for_fast_startup() -> None:
    """Halve the duration of `ray.init`. Only speed depends on these patches."""
    # If importing aiohttp fails, Ray starts its agents in their minimal form.
    sys.modules["aiohttp"] = None  # type: ignore[assignment]
    # Private Ray API: Ray has no public options to skip these services or to shorten its polling interval.
    from ray._private.node import Node

    start_ray_processes = Node.start_ray_processes

    def start_and_wait_for_node(node: Node) -> None:
        # Ray itself checks only once a second whether the new node has registered.
        start_ray_processes(node)
        deadline = time.monotonic() + _NODE_REGISTRATION_TIMEOUT_SECONDS
        with contextlib.suppress(AttributeError):
            while not node.get_gcs_client().get_all_node_info() and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)

    Node.start_ray_processes = start_and_wait_for_node  # type: ignore[method-assign,assignment]
    # A private cluster needs no usage reporter, autoscaler or log relay.
    for method_name in ("start_api_server", "start_monitor", "start_log_monitor"):
        setattr(Node, method_name, lambda *args, **kwargs: None)


def run_cluster(cpu_count: int, use_gpus: bool, address_fd: int) -> None:
    """Start Ray, write its address to `address_fd`, and block until standard input closes."""
    with contextlib.suppress(ImportError, AttributeError):
        patch_ray_for_fast_startup()
    import psutil
    import ray

    context: Any = ray.init(
        address="local", num_cpus=cpu_count, num_gpus=None if use_gpus else 0, include_dashboard=False
    )
    pids = {child.name(): child.pid for child in psutil.Process().children()}
    reply = f"{context.address_info['gcs_address']} {pids['gcs_server']} {pids['raylet']}\n"
    os.write(address_fd, reply.encode())
    sys.stdin.read()


def kill_cluster_processes(home_directory: str) -> None:
    """Kill this process's descendants, and the orphans of dead workers, which have the cluster's tag."""

    def is_cluster_process(process: Any) -> bool:
        return process.ppid() == os.getpid() or process.environ().get(_CLUSTER_TAG_VARIABLE) == home_directory

    _kill_processes(is_cluster_process)


def main(cpu_count: str, use_gpus: str, address_fd: str, home_directory: str) -> None:
    os.environ[_CLUSTER_TAG_VARIABLE] = home_directory
    try:
        run_cluster(int(cpu_count), bool(int(use_gpus)), int(address_fd))
    except Exception:
        traceback.print_exc()
    finally:
        kill_cluster_processes(home_directory)
        is_driver_dead = bool(select.select([sys.stdin], [], [], 0)[0])
        if is_driver_dead:  # otherwise the driver needs the directory for a restart
            shutil.rmtree(home_directory, ignore_errors=True)
        os._exit(0)  # Ray's exit hooks would wait for the processes that have been killed


if __name__ == "__main__":
    main(*sys.argv[1:])
