"""The cluster of deploy/on-premises.yaml, started by `ray up` over SSH on namespace hosts."""

import contextlib
import json
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import psutil
import ray
import yaml

from namespace_hosts import HOME_DIRECTORY, Network
from processes import REPOSITORY_ROOT

REQUIRED_PROGRAMS = ("sshd", "ssh", "ssh-keygen", "rsync", "ss")
_CONFIG_NAME = "deploy/on-premises.yaml"
_CONFIG_TEXT = (REPOSITORY_ROOT / _CONFIG_NAME).read_text()
_WORKSTATION_ADDRESS = "192.0.2.100"
_TIMEOUT_SECONDS = 300
_NODE_ENVIRONMENT = {
    # There is no package index, so pip must find every requirement installed.
    "PIP_NO_INDEX": "1",
    "PIP_NO_BUILD_ISOLATION": "0",  # to pip, 0 means no isolation
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "RAY_OVERRIDE_RESOURCES": '{"CPU": 2}',  # whatever this machine has
    # By default, Ray takes over a minute to declare a silent node dead. With these it takes 12 s.
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_timeout_ms": "2000",
    "AUTOSCALER_UPDATE_INTERVAL_S": "1",
}
_SSHD_OPTIONS = ["HostKey=/run/host_key", "PidFile=none", "PasswordAuthentication=no"]


class LauncherCluster:
    """A workstation, on which `launch_cluster` runs `ray up`, and the three hosts that the file lists."""

    def __init__(self):
        self.network = Network()
        self.workstation = self.network.add_host(_WORKSTATION_ADDRESS)
        self.hosts = {}  # by address
        self._config = _make_offline_config()
        self.head_address = self._config["provider"]["head_ip"]
        self.worker_addresses = self._config["provider"]["worker_ips"]

    @property
    def head(self):
        return self.hosts[self.head_address]

    def launch_cluster(self):
        """Boot the hosts, and run the commands in the file's header that precede the job's submission."""
        key_path = self._config["auth"]["ssh_private_key"].removeprefix("~/")
        self.workstation.get_path(key_path).parent.mkdir(mode=0o700)
        self.workstation.run_command("ssh-keygen", "-t", "ed25519", "-N", "", "-f", key_path)
        self._public_key = self.workstation.get_path(f"{key_path}.pub").read_text()
        self.workstation.get_path("cluster.yaml").write_text(yaml.safe_dump(self._config))
        for address in [self.head_address, *self.worker_addresses]:
            self.boot_host(address)

        self.workstation.run_command(*_get_header_command("ray up"), "--yes", directory=REPOSITORY_ROOT)
        self.workstation.start_process(
            *_get_header_command("ray dashboard"),
            directory=REPOSITORY_ROOT,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        wait_until(lambda: "127.0.0.1:8265" in self.workstation.run_command("ss", "--listening", "-tn"))

    def boot_host(self, address):
        """Boot a host that has an SSH server, and a Python environment with everything but Covey."""
        host = self.hosts[address] = self.network.add_host(address)
        _create_virtual_environment(host)
        variables = host.environment | _NODE_ENVIRONMENT
        variables["PATH"] = f"{HOME_DIRECTORY}/venv/bin:{variables['PATH'].partition(':')[2]}"
        exports = [f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()]
        host.get_path(".bashrc").write_text("".join(exports))
        host.get_path(".ssh").mkdir(mode=0o700)
        host.get_path(".ssh/authorized_keys").write_text(self._public_key)
        host.get_path("/run/sshd").mkdir(mode=0o755)
        host.run_command("ssh-keygen", "-t", "ed25519", "-N", "", "-f", "/run/host_key")
        host.run_command("/usr/sbin/sshd", "-f", "/dev/null", *(f"-o{option}" for option in _SSHD_OPTIONS))

    def wait_for_nodes(self):
        """Wait until the autoscaler has started Ray on every host, and no job holds a CPU."""
        program = (
            "import ray, time\n"
            "ray.init('auto')\n"
            f"while ray.available_resources().get('CPU') != {2 * len(self.hosts)}: time.sleep(0.5)"
        )
        command = f"source ~/.bashrc; RAY_AUTH_MODE=token python -P -c {shlex.quote(program)}"
        try:
            self.head.run_command("bash", "-c", command, timeout=_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            log = self.head.run_command("bash", "-c", "tail -n 40 /tmp/ray/session_latest/logs/monitor.*")
            raise AssertionError(f"the nodes did not start. The autoscaler's log:\n{log}") from None

    def submit_job(self, *arguments, run_name):
        """Submit the header's job, with further arguments of `covey train`."""
        return Job(self, [*_get_header_command("ray job submit"), *arguments], f"runs/{run_name}")

    def kill_drivers(self):
        """End any job that a failed test has left running."""
        for supervisor in self.head.find_processes("JobSupervisor"):
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in supervisor.children(recursive=True):
                    process.kill()

    def close(self):
        self.network.close()


class Job:
    """A `ray job submit` on the workstation, whose run writes to `output_directory` on the head."""

    def __init__(self, cluster, command, output_directory):
        self.run_directory = cluster.head.get_path(output_directory)
        self._log_path = cluster.workstation.get_path(f"{self.run_directory.name}.log")
        with self._log_path.open("w") as log_file:
            self._process = cluster.workstation.start_process(
                *command,
                f"--out={output_directory}",
                directory=REPOSITORY_ROOT,
                stdout=log_file,
                stderr=log_file,
                env=cluster.workstation.environment | {"PYTHONUNBUFFERED": "1"},
            )

    def read_log(self):
        return self._log_path.read_text()

    def wait_for_rounds(self, round_count=4):
        """Wait for further rounds. The default exceeds the number that can already be in flight."""
        target_count = self._count_rounds() + round_count
        wait_until(
            lambda: self._process.poll() is not None or self._count_rounds() >= target_count, self.read_log
        )
        assert self._process.poll() is None, self.read_log()

    def wait_for_summary(self):
        """Wait for the job to succeed, and return its run's summary."""
        assert self._process.wait(_TIMEOUT_SECONDS) == 0, self.read_log()
        return json.loads((self.run_directory / "summary.json").read_text())

    def _count_rounds(self):
        metrics_path = self.run_directory / "metrics.jsonl"
        return metrics_path.read_bytes().count(b"\n") if metrics_path.exists() else 0


def wait_until(condition, read_log=str):
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"timed out after {_TIMEOUT_SECONDS} s\n{read_log()}"
        time.sleep(0.1)


def _make_offline_config():
    """Return the file's config without Docker and the extras that are not installed here, for root."""
    config = yaml.safe_load(re.sub(r"\bcluster(,\w+)+", "cluster", _CONFIG_TEXT))
    del config["docker"]
    config["auth"]["ssh_user"] = "root"
    return config


def _get_header_command(prefix):
    """Return the command with `prefix` from the file's header comment."""
    (line,) = re.findall(rf"^#   ({prefix} .*?)(?: &)?$", _CONFIG_TEXT, re.MULTILINE)
    return shlex.split(line.replace(_CONFIG_NAME, f"{HOME_DIRECTORY}/cluster.yaml"))


def _create_virtual_environment(host):
    """Create ~/venv, which finds this environment's packages but not its editable install of Covey."""
    directory = host.get_path("venv")
    host.run_command(sys.executable, "-m", "venv", "--without-pip", "venv")
    (site_directory,) = directory.glob("lib/*/site-packages")
    (site_directory / "machine.pth").write_text(str(Path(ray.__file__).parents[1]))
    _, script = Path(sys.executable).with_name("ray").read_text().split("\n", 1)
    (directory / "bin/ray").write_text(f"#!{HOME_DIRECTORY}/venv/bin/python\n{script}")
    (directory / "bin/ray").chmod(0o755)
