"""Run a Ray cluster of several nodes on this machine, on loopback and with token authentication.

    python deploy/local_cluster.py CPU=2 CPU=2 [NODE ...] [--home DIR]

A NODE is a list of logical resources, such as CPU=2,GPU=1,licence=4, which need not exist physically. The
head node has none. While the cluster runs, type `remove NUMBER`, or `add NODE` and any environment variables
as NAME=VALUE. Ctrl-C kills the processes that this script started, and no others.
"""

import argparse
import contextlib
import os
import secrets
import shlex
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from covey.distributed.cluster.process_reaper import kill_processes

_TAG_VARIABLE = "COVEY_LOCAL_CLUSTER"  # identifies the processes that this script has started


def parse_node(text: str) -> dict[str, Any]:
    """Convert a resource list such as "CPU=2,licence=4" to keyword arguments of `Cluster.add_node`."""
    resources = {}
    for assignment in text.split(","):
        name, amount = assignment.split("=")
        resources[name] = float(amount)
    cpu_count = int(resources.pop("CPU", 0))
    gpu_count = int(resources.pop("GPU", 0))
    return {"num_cpus": cpu_count, "num_gpus": gpu_count, "resources": resources}


def configure_environment(home_directory: Path) -> dict[str, str]:
    """Create the nodes' home directory and token, and set Ray's variables. Call it before importing Ray.

    Returns:
        The environment variables that a client needs too.
    """
    home_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Without this file, Ray queries cloud metadata servers to detect its provider.
    (home_directory / "ray_bootstrap_config.yaml").write_text("{}")
    token_file = home_directory / "token"
    token_file.touch(mode=0o600)
    token_file.write_text(secrets.token_hex(32))
    client_environment = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(token_file),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds Ray to loopback, on Linux too
    }
    os.environ.pop("RAY_AUTH_TOKEN", None)
    os.environ.update(client_environment)
    os.environ.update(HOME=str(home_directory), RAY_USAGE_STATS_ENABLED="0", RAY_enable_autoscaler_v2="1")
    # Jobs must find the `covey` command of this Python environment.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return client_environment


def run_cluster(
    initial_nodes: list[dict[str, Any]], client_environment: dict[str, str], autoscaling_config: str | None
) -> None:
    """Start the cluster, print a client's `export` command, and process commands until a signal arrives."""
    from ray.cluster_utils import Cluster

    dashboard_port = _find_free_port()
    agent_port = _find_free_port()
    cluster = Cluster(shutdown_at_exit=False)
    cluster.add_node(
        num_cpus=0,
        include_dashboard=True,
        autoscaling_config=autoscaling_config,
        dashboard_port=dashboard_port,
        dashboard_agent_listen_port=agent_port,
    )
    nodes = [_add_node(cluster, node_options) for node_options in initial_nodes]
    while not _is_listening(agent_port):  # Ray rejects jobs until the head's dashboard agent is up
        time.sleep(0.1)
    variables = client_environment | {
        "RAY_ADDRESS": cluster.address,
        "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard_port}",
    }
    print("export", *(f"{name}={shlex.quote(value)}" for name, value in variables.items()), flush=True)
    for line in sys.stdin:
        print(_run_command(line, cluster, nodes), flush=True)
    signal.pause()


def _run_command(command: str, cluster: Any, nodes: list[Any]) -> str:
    """Add a node to `cluster` and `nodes`, or kill one. Return a confirmation, or the usage if that fails."""
    with contextlib.suppress(ValueError, LookupError):
        match command.split():
            case ["add", resources, *assignments]:
                variables = dict(assignment.split("=", 1) for assignment in assignments)
                nodes.append(_add_node(cluster, parse_node(resources) | {"env_vars": variables}))
                return f"added node {len(nodes)}"
            case ["remove", number] if int(number) > 0:
                cluster.remove_node(nodes[int(number) - 1], allow_graceful=False)
                return f"removed node {number}"
    return f"type `add CPU=2`, or `remove` and the number of a live node from 1 to {len(nodes)}"


def _add_node(cluster: Any, node_options: dict[str, Any]) -> Any:
    # In a shared temporary directory, nodes would overwrite each other's copy of a job's working directory.
    node_directory = tempfile.mkdtemp(prefix="", dir=os.environ["RAY_TMPDIR"])
    return cluster.add_node(
        **node_options, temp_dir=node_directory, include_log_monitor=True, dashboard_agent_listen_port=0
    )


def _find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("nodes", nargs="*", metavar="NODE", type=parse_node, help="the initial nodes")
    parser.add_argument("--autoscaling-config", help="a configuration file for Ray's autoscaler")
    parser.add_argument(
        "--home", type=Path, default="cluster-home", help="the nodes' home directory, where jobs write runs"
    )
    args = parser.parse_args()
    client_environment = configure_environment(args.home.resolve())
    tag = secrets.token_hex(8)
    os.environ[_TAG_VARIABLE] = tag

    def is_cluster_process(process: psutil.Process) -> bool:
        return process.ppid() == os.getpid() or process.environ().get(_TAG_VARIABLE) == tag

    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as temporary_directory, contextlib.suppress(KeyboardInterrupt):
        # In the default directory, Ray would register this cluster as the one that `ray.init` finds.
        os.environ["RAY_TMPDIR"] = temporary_directory
        try:
            run_cluster(args.nodes, client_environment, args.autoscaling_config)
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            kill_processes(is_cluster_process)


if __name__ == "__main__":
    main()
