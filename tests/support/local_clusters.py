"""Real Ray clusters of several nodes on loopback, started by deploy/local_cluster.py."""

import shlex
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import ray
import yaml
from ray.autoscaler._private.fake_multi_node import node_provider as fake_provider

from processes import REPOSITORY_ROOT, PythonProcess, find_actors, is_alive, start_cli


class LocalCluster:
    """A running cluster. `environment` has the variables that a client needs."""

    def __init__(self, home, *arguments):
        self.home = home
        self.process = psutil.Popen(
            [sys.executable, REPOSITORY_ROOT / "deploy/local_cluster.py", "--home", home, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        _, *assignments = shlex.split(self._read_line("export"))
        self.environment = dict(assignment.split("=", 1) for assignment in assignments)

    def run_command(self, command):
        """Send `add NODE` or `remove NUMBER`, and wait for the confirmation."""
        print(command, file=self.process.stdin, flush=True)
        self._read_line(command.split()[0])

    def start_cli(self, *arguments):
        return start_cli(*arguments, environment=self.environment)

    def start_ray_cli(self, *arguments):
        return PythonProcess("-m", "ray.scripts.scripts", *arguments, environment=self.environment)

    def find_actors(self, title="CoveyWorker"):
        return find_actors(self.process, title)

    def close(self):
        descendants = self.process.children(recursive=True)
        self.process.terminate()
        self.process.communicate()
        assert list(filter(is_alive, descendants)) == []

    def _read_line(self, prefix):
        return next(line for line in self.process.stdout if line.startswith(prefix))


def start_autoscaling_cluster(home, node_resources, monkeypatch):
    """Start a head with Ray's autoscaler, which may add one node with `node_resources` on this machine."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    config = yaml.safe_load(
        Path(ray.__file__).with_name("autoscaler").joinpath("local/defaults.yaml").read_text()
    )
    config |= {"max_workers": 1, "head_node_type": fake_provider.FAKE_HEAD_NODE_TYPE}
    config |= {"head_start_ray_commands": [], "worker_start_ray_commands": []}
    config["provider"] = {
        "type": "external",
        "module": f"{fake_provider.__name__}.FakeMultiNodeProvider",
        "gcs_address": f"127.0.0.1:{port}",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
    }
    config["available_node_types"] = {
        fake_provider.FAKE_HEAD_NODE_TYPE: {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "worker": {"resources": node_resources, "node_config": {}, "min_workers": 0, "max_workers": 1},
    }
    Path("autoscaling.yaml").write_text(yaml.safe_dump(config))
    environment = dict.fromkeys(
        ("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), fake_provider.FAKE_HEAD_NODE_ID
    )
    environment |= {"RAY_FAKE_CLUSTER": 1, "RAY_GCS_SERVER_PORT": port, "AUTOSCALER_UPDATE_INTERVAL_S": 1}
    with monkeypatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, str(value))
        return LocalCluster(home, "--autoscaling-config", Path("autoscaling.yaml").resolve())
