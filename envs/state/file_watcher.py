"""Noticing the files that envs read in their steps, and whose content is therefore part of their state."""

import functools
import os
import re
import sys
import weakref
from pathlib import Path
from types import FrameType
from typing import Any

import xxhash

from covey.core.code_locations import is_library_file
from covey.envs.state.env_code import EnvCode
from covey.envs.vector.env_batch import EnvBatch

# Each file's path, and the digest of its content or None if that has changed since the envs first read it.
type FileDigests = list[tuple[str, str | None]]

_READING_FUNCTION = re.compile(r"open|connect|loadtxt|genfromtxt|fromfile|memmap|imread|(load|read)(_\w+)?")
_SOURCE_READING_MODULES = ("importlib.", "_frozen_importlib", "zipimport", "linecache")
_SYSTEM_DIRECTORIES = ("/dev/", "/etc/", "/proc/", "/sys/")
_SHARED_MEMORY_DIRECTORY = "/dev/shm/"
_MAX_FILE_COUNT = 1024
_MAX_HASHED_BYTES = 4 * 2**20  # of each file

_watchers = weakref.WeakKeyDictionary[EnvBatch, "FileWatcher"]()


class FileWatcher:
    """Records the files that the envs of `batch` open during its steps, if their `code` may read any."""

    def __init__(self, batch: EnvBatch, code: EnvCode) -> None:
        self._initial_versions: dict[str, Any] = {}  # of each file that was read, by absolute path
        self._digests: dict[str, str | None] = {}
        self._scratch_paths: set[str] = set()  # of the files that the current step has started anew
        self._step_count = 0
        if any(map(_READING_FUNCTION.fullmatch, code.identifiers)):
            _install_audit_hook()
            _watchers[batch] = self

    def record_open(self, path: str, flags: int, step_count: int) -> None:
        """Record that an env opens `path` with the `flags` of `os.open`, in step `step_count`."""
        if step_count != self._step_count:
            self._step_count = step_count
            self._scratch_paths.clear()
        if path in self._initial_versions:
            if flags & (os.O_WRONLY | os.O_TRUNC):
                self._digests[path] = None
        elif flags & (os.O_TRUNC | os.O_EXCL):
            self._scratch_paths.add(path)
        elif not flags & os.O_WRONLY and path not in self._scratch_paths:
            has_capacity = len(self._initial_versions) < _MAX_FILE_COUNT
            if has_capacity and _may_hold_env_state(path):
                self._initial_versions[path] = _get_file_version(path)

    def compute_digests(self) -> FileDigests:
        """Return the digests of the files that were read. Paths in the working directory are relative."""
        for path, initial_version in list(self._initial_versions.items()):
            if _get_file_version(path) != initial_version:
                self._digests[path] = None
            elif path not in self._digests:
                self._digests[path] = _hash_file(path)
        return [(path.removeprefix(f"{Path.cwd()}/"), digest) for path, digest in self._digests.items()]


def find_changed_files(file_digests: FileDigests) -> list[str]:
    """Return the files that changed before the snapshot or since. One that is missing may have been moved."""
    return [path for path, digest in file_digests if digest is None or _hash_file(path) not in (digest, "")]


@functools.cache
def _install_audit_hook() -> None:
    """Install the hook once. It cannot be removed, so only envs that may read files pay for it."""
    sys.addaudithook(_handle_audit_event)


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "sqlite3.connect") or not isinstance(arguments[0], str | bytes | os.PathLike):
        return
    batch = _find_stepping_batch(sys._getframe())
    if batch is not None and (watcher := _watchers.get(batch)):
        path = os.fsdecode(arguments[0])
        if event == "open":
            watcher.record_open(str(Path(path).absolute()), arguments[2], batch.step_count)
        else:
            path = path.removeprefix("file:").partition("?")[0]
            watcher.record_open(str(Path(path).absolute()), os.O_RDWR, batch.step_count)


def _find_stepping_batch(frame: FrameType | None) -> EnvBatch | None:
    """Return the batch whose step is running, unless an import or a traceback is reading source code."""
    while frame is not None and not str(frame.f_globals.get("__name__")).startswith(_SOURCE_READING_MODULES):
        if frame.f_code is EnvBatch.run_step_tasks.__code__:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def _may_hold_env_state(path: str) -> bool:
    is_system_file = path.startswith(_SYSTEM_DIRECTORIES) and not path.startswith(_SHARED_MEMORY_DIRECTORY)
    return not (is_system_file or Path(path).is_dir() or is_library_file(Path(path)))


def _get_file_version(path: str) -> tuple[int, int, int] | None:
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _hash_file(path: str) -> str:
    """Hash the size and the start of a regular file. Return an empty string if there is none to read."""
    if not (Path(path).is_file() and os.access(path, os.R_OK)):
        return ""
    with Path(path).open("rb") as file:
        return xxhash.xxh3_64_hexdigest(file.read(_MAX_HASHED_BYTES), seed=os.fstat(file.fileno()).st_size)
