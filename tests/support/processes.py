"""Running Covey in a subprocess, as users do, and tracking the processes that it starts."""

import contextlib
import inspect
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import ClassVar

import psutil

REPOSITORY_ROOT = Path(__file__).parents[2]


class PythonProcess:
    """A Python subprocess with captured output. `wait` sets `exit_status`, `stdout` and `stderr`."""

    instances: ClassVar[list] = []

    def __init__(self, *arguments, environment=None, stdin_text=None, track_sockets=False):
        self._stdout_file = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._stderr_file = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = psutil.Popen(
            [sys.executable, *map(str, arguments)],
            stdin=subprocess.DEVNULL if stdin_text is None else subprocess.PIPE,
            stdout=self._stdout_file,
            stderr=self._stderr_file,
            env={**os.environ, **(environment or {})},
            start_new_session=True,
        )
        self.descendants = set()
        self.sockets = set()  # pairs of local and remote TCP addresses
        self._track_sockets = track_sockets  # off by default, since listing sockets is slow
        self.instances.append(self)
        if stdin_text:
            self.write_stdin(stdin_text)

    def has_exited(self):
        return self.process.poll() is not None

    def wait_until(self, condition, timeout=120):
        """Poll `condition`, and meanwhile record this process's descendants."""
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, f"timed out after {timeout} s"
            with contextlib.suppress(psutil.Error):
                descendants = self.process.children(recursive=True)
                self.descendants.update(descendants)
                if self._track_sockets:
                    for process in [self.process, *descendants]:
                        self.sockets.update((tcp.laddr, tcp.raddr) for tcp in process.net_connections("tcp"))
            time.sleep(0.1)

    def wait(self, timeout=120):
        try:
            self.wait_until(self.has_exited, timeout)
        finally:
            if not self.has_exited():
                self.process.kill()
        self.exit_status = self.process.returncode
        self.stdout = _read_and_close(self._stdout_file)
        self.stderr = _read_and_close(self._stderr_file)
        return self

    def write_stdin(self, text):
        self.process.stdin.write(text.encode())
        self.process.stdin.flush()

    def read_stderr(self):
        """Return what the process, which must still be running, has written to stderr so far."""
        assert not self.has_exited(), self.wait().stderr
        return os.pread(self._stderr_file.fileno(), 2**20, 0).decode()

    def find_actors(self, title="CoveyWorker"):
        return find_actors(self.process, title)

    def find_leaked_processes(self):
        """Return the descendants that outlived this process, which has exited."""
        for process in list(self.descendants):
            with contextlib.suppress(psutil.NoSuchProcess):
                if "process_reaper.py" in "".join(process.cmdline()):  # it starts to work only at the exit
                    self.wait_until(lambda reaper=process: not is_alive(reaper), timeout=20)
        return list(filter(is_alive, self.descendants))


def find_actors(ancestor, title):
    """Return the descendants of `ancestor` with `title` in their command line, without their forks."""
    actors = []
    for process in ancestor.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if title in "".join(process.cmdline()) and process.parent() not in actors:
                actors.append(process)
    return actors


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def start_cli(*arguments, **options):
    return PythonProcess("-m", "covey", *arguments, **options)


def get_reference(definition):
    """Return the `file.py:name` of a class or function."""
    return f"{inspect.getfile(definition)}:{definition.__name__}"


def read_metrics(run_directory="run"):
    """Return the complete rows of metrics.jsonl, which a run may still be writing."""
    file = Path(run_directory, "metrics.jsonl")
    if not file.exists():
        return []
    *complete_lines, _ = file.read_text().split("\n")
    return [json.loads(line) for line in complete_lines]


def read_summary(run_directory="run"):
    return json.loads(Path(run_directory, "summary.json").read_text())


def _read_and_close(file):
    with file:
        file.seek(0)
        return file.read()
