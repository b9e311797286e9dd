"""Hosts on this machine, each in its own Linux namespaces, and a network between them that can fail.

The hosts can reach only each other. They share the machine's files, except for the home directory, /tmp, /run
and /dev/shm. A host's first process reads a pipe from the process that created it. So if that process dies,
the kernel kills every process of the host, and releases its mounts and interfaces.
"""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

SUBNET = "192.0.2.0/24"
HOME_DIRECTORY = "/run/home"
_GATEWAY_ADDRESS = "192.0.2.254"
_NAMESPACE_FLAGS = ["--net", "--mount", "--pid", "--uts", "--ipc"]
_INHERITED_PREFIXES = ("JAX_", "LANG", "LD_LIBRARY_PATH", "PYTHONWARNINGS", "RAY_worker_niceness")
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_DELAY_LINE_SCRIPT = Path(__file__).with_name("delay_line.py")

# The arguments are the host's name, and the directories in the machine's /tmp that the host needs too.
_BOOT_SCRIPT = f"""
set -e
hostname "$1"
ip link set lo up
for directory in /run /dev/shm /var/log; do mount -t tmpfs -o mode=755 tmpfs $directory; done
mkdir -m 700 {HOME_DIRECTORY} /run/machine-tmp
mount --rbind /tmp /run/machine-tmp
mount -t tmpfs tmpfs /tmp
for directory in "${{@:2}}"; do mount --mkdir --rbind "/run/machine-tmp/$directory" "/tmp/$directory"; done
printf '127.0.0.1 localhost\\n127.0.1.1 %s\\n' "$1" > /run/hosts  # as Debian's installer writes it
(echo 'root:*:0:0::{HOME_DIRECTORY}:/bin/bash'; grep -v ^root: /etc/passwd) > /run/passwd
for name in hosts passwd; do mount --bind /run/$name /etc/$name; done
echo ready
cat  # meanwhile, bash reaps the orphans
exit
"""


def find_missing_requirement(*programs):
    """Return why hosts cannot be created here or cannot run `programs`, or None if they can."""
    if sys.platform != "linux" or os.geteuid() != 0:
        return "namespace hosts need Linux and root"
    for program in ("unshare", "nsenter", "ip", *programs):
        if not shutil.which(program, path=_SYSTEM_PATH):
            return f"{program} is not installed"
    probe = subprocess.run(
        ["unshare", *_NAMESPACE_FLAGS, "--fork", "--mount-proc", "true"], capture_output=True, text=True
    )
    if probe.returncode:
        return f"namespaces cannot be created: {probe.stderr.strip()}"
    return None if Path("/dev/net/tun").exists() else "/dev/net/tun does not exist"


class Host:
    """A running host. `environment` has the variables of the processes that are started on it."""

    def __init__(self, name, address=None):
        self.name = name
        self.address = address
        self.environment = {
            key: text for key, text in os.environ.items() if key.startswith(_INHERITED_PREFIXES)
        }
        self.environment |= {
            "HOME": HOME_DIRECTORY,
            "PATH": f"{Path(sys.executable).parent}:{_SYSTEM_PATH}",
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        unshare_command = ["unshare", *_NAMESPACE_FLAGS, "--kill-child", "--mount-proc"]
        self._unshare_process = psutil.Popen(
            [*unshare_command, "bash", "-c", _BOOT_SCRIPT, "boot", name, *_list_shared_tmp_directories()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self.environment,
            start_new_session=True,
        )
        if not self._unshare_process.stdout.readline():
            raise ChildProcessError(f"host {name} failed to boot with status {self._unshare_process.wait()}")
        (self.init_process,) = self._unshare_process.children()
        self._processes = []

    def start_process(self, *command, directory=HOME_DIRECTORY, **popen_options):
        """Start `command` on the host. The result is its parent, which has its exit status."""
        nsenter_command = ["nsenter", f"--target={self.init_process.pid}", *_NAMESPACE_FLAGS]
        process = psutil.Popen(
            [*nsenter_command, "env", f"--chdir={directory}", *map(str, command)],
            **{"stdin": subprocess.DEVNULL, "env": self.environment, "start_new_session": True}
            | popen_options,
        )
        self._processes.append(process)
        return process

    def run_command(self, *command, directory=HOME_DIRECTORY, timeout=240):
        """Run `command` on the host, and return its output. Raise a `ChildProcessError` if it fails."""
        process = self.start_process(
            *command, directory=directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        output, _ = process.communicate(timeout=timeout)
        if process.returncode:
            raise ChildProcessError(f"{command} on {self.name} had status {process.returncode}:\n{output}")
        return output

    def configure_network(self, *ip_commands):
        """Run commands of `ip` in the host's network namespace. Process ids in them are the machine's."""
        subprocess.run(
            ["nsenter", f"--target={self.init_process.pid}", "--net", "ip", "-batch", "-"],
            input="\n".join(ip_commands),
            text=True,
            env=self.environment,
            check=True,
        )

    def get_path(self, path):
        """Return where this process finds the host's `path`, which is absolute or in its home directory."""
        return Path(f"/proc/{self.init_process.pid}/root{Path(HOME_DIRECTORY, path)}")

    def find_processes(self, title):
        """Return the host's processes with `title` in the first word of their command line."""
        namespace = Path(f"/proc/{self.init_process.pid}/ns/pid").readlink()
        processes = []
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError, IndexError):
                if Path(f"/proc/{pid}/ns/pid").readlink() == namespace:
                    process = psutil.Process(pid)
                    if title in process.cmdline()[0]:
                        processes.append(process)
        return processes

    def close(self):
        """Kill all processes of the host at once."""
        if self._unshare_process.returncode is None:
            self._unshare_process.communicate()  # which closes the pipe
            for process in self._processes:
                process.wait()


class Network:
    """Hosts in `SUBNET` that are connected by a router. `close` kills them all."""

    def __init__(self):
        self._router = Host("router")
        self._hosts = []
        self._router.run_command(
            "bash", "-c", "echo 1 > ip_forward; echo 0 | tee conf/*/rp_filter", directory="/proc/sys/net/ipv4"
        )

    def add_host(self, address):
        """Boot a host. It replaces any closed host that had this address."""
        port = f"port{len(self._hosts)}"
        host = Host(f"host{address.rpartition('.')[2]}", address)
        self._hosts.append(host)
        self._router.configure_network(
            f"link add {port} up type veth peer name eth0 netns {host.init_process.pid}",
            f"address add {_GATEWAY_ADDRESS}/32 dev {port}",
            f"route replace {address} dev {port}",
        )
        host.configure_network(
            "link set eth0 up",
            f"address add {address}/32 dev eth0",
            f"route add {SUBNET} via {_GATEWAY_ADDRESS} dev eth0 onlink",
        )
        return host

    def partition_host(self, host):
        """Return a context in which packets from and to `host` are silently dropped."""
        return self._apply_rules(
            f"priority 1 from {host.address} blackhole",
            f"priority 1 to {host.address} blackhole",
        )

    @contextlib.contextmanager
    def delay_packets(self, round_trip_seconds):
        """Add a delay to the round trip between any two hosts during the block, half in each direction."""
        command = [sys.executable, "-I", _DELAY_LINE_SCRIPT, "delay0", round_trip_seconds / 2]
        delay_line = self._router.start_process(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        try:
            delay_line.stdout.readline()
            self._router.configure_network(
                "link set delay0 up txqueuelen 10000", "route add default dev delay0 table 100"
            )
            with self._apply_rules("priority 2 iif delay0 lookup main", "priority 3 lookup 100"):
                yield
        finally:
            delay_line.communicate()

    def close(self):
        for host in [*self._hosts, self._router]:
            host.close()

    @contextlib.contextmanager
    def _apply_rules(self, *rules):
        self._router.configure_network(*(f"rule add {rule}" for rule in rules))
        try:
            yield
        finally:
            self._router.configure_network(*(f"rule delete {rule}" for rule in rules))


def _list_shared_tmp_directories():
    """Return the names in /tmp that contain this checkout, its Python or the compilation cache."""
    paths = [__file__, sys.prefix, sys.base_prefix, os.environ.get("JAX_COMPILATION_CACHE_DIR", "/")]
    resolved_paths = [Path(path).resolve() for path in paths]
    return sorted({path.parts[2] for path in resolved_paths if path.is_relative_to("/tmp")})
