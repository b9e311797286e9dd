"""Killing the processes that envs start, once the process that holds the envs has exited for any reason.

Run as a script, this file is the reaper: it waits until its standard input closes, and then kills every
process that has the tag given as its argument. The tag is the path of a temporary file. A process that has
executed a new program has it in an environment variable. A plain fork shows only its parent's initial
environment to other processes, so it holds the file open instead.

The file imports nothing from Covey, so that the reaper and `local_head.py` start quickly and without JAX.
"""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import psutil

_TAG_VARIABLE = "COVEY_ENVS"
# Set in all processes of a private cluster to the cluster's directory, which is deleted when it stops.
CLUSTER_TAG_VARIABLE = "COVEY_CLUSTER"


class _Reaper(NamedTuple):
    tag: str
    pipe_fd: int  # the write end of the reaper's standard input


@contextlib.contextmanager
def tag_child_processes() -> Iterator[None]:
    """Tag the processes that start during the block, so that they are killed when this process exits."""
    os.environ[_TAG_VARIABLE] = _start_reaper().tag
    try:
        yield
    finally:
        os.environ[_TAG_VARIABLE] = ""  # deleting it would race with native threads that read the environment


@contextlib.contextmanager
def track_child_processes() -> Iterator[None]:
    """Report the processes that start during the block to the reaper, to be killed when this process exits.

    Unlike `tag_child_processes`, this covers processes with a separate environment, but takes milliseconds.
    """
    import psutil

    previous_children = set(psutil.Process().children(recursive=True))
    try:
        yield
    finally:
        for child in set(psutil.Process().children(recursive=True)) - previous_children:
            with contextlib.suppress(psutil.Error, OSError):
                os.write(_start_reaper().pipe_fd, f"{_format_process_id(child)}\n".encode())


def kill_processes(predicate: Callable[[psutil.Process], bool]) -> None:
    """Kill all other processes that satisfy `predicate`, and their descendants, and wait until they are dead.

    An orphan may remain as a zombie.
    """
    import psutil

    targets = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.pid != os.getpid() and predicate(process):
                targets |= {process, *process.children(recursive=True)}
    while targets:
        for process in list(targets):
            try:
                process.kill()
                if process.status() == psutil.STATUS_ZOMBIE:
                    targets.remove(process)
            except psutil.Error:
                targets.remove(process)


def kill_child_processes() -> None:
    """Send SIGKILL to this process's descendants, except Python's resource tracker, which exits by itself."""
    import psutil

    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "resource_tracker" not in " ".join(child.cmdline()):
                child.kill()


@functools.cache
def _start_reaper() -> _Reaper:
    """Start this process's reaper on the first call, and return it."""
    tag_fd, tag_path = tempfile.mkstemp(prefix="covey-envs-", dir=os.environ.get(CLUSTER_TAG_VARIABLE))
    os.close(tag_fd)
    tag = os.path.realpath(tag_path)
    read_fd, write_fd = os.pipe()
    subprocess.run(
        [sys.executable, "-P", __file__, tag],
        stdin=read_fd,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    os.close(read_fd)

    def tag_forked_process() -> None:
        # Reusing the pipe's descriptor also closes the fork's copy, which would keep the reaper waiting.
        path = tag if os.environ.get(_TAG_VARIABLE) == tag else os.devnull
        os.dup2(os.open(path, os.O_RDONLY), write_fd, inheritable=False)

    os.register_at_fork(after_in_child=tag_forked_process)
    return _Reaper(tag, write_fd)


def _format_process_id(process: psutil.Process) -> str:
    """Return an identifier that, unlike the PID alone, is not reused."""
    return f"{process.pid} {process.create_time()}"


def _run_reaper(tag: str) -> None:
    tracked_ids = set(sys.stdin.read().splitlines())

    def is_tracked_or_tagged(process: psutil.Process) -> bool:
        return (
            _format_process_id(process) in tracked_ids
            or process.environ().get(_TAG_VARIABLE) == tag
            or any(file.path == tag for file in process.open_files())
        )

    kill_processes(is_tracked_or_tagged)
    Path(tag).unlink()


if __name__ == "__main__":
    # The reaper is a fork whose parent exits, so killing the descendants of its starter does not kill it.
    is_fork = os.fork() == 0
    if is_fork:
        _run_reaper(sys.argv[1])
