"""A heartbeat lock that allows one writer per run directory, on any store, and expires if the writer dies."""

import contextlib
import os
import secrets
import socket
import threading
import time
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import psutil

from covey.core.errors import InputError
from covey.core.job_paths import find_mount
from covey.core.schema import from_record, storage_keys, to_record
from covey.core.storage import Directory, StorageError

LOCK_FILE = "writer.json"
PROBE_FILE = "writer.probe"  # by which a contender asks the holder for an immediate heartbeat

_HEARTBEAT_SECONDS = 1.0  # also the interval at which the holder looks for a probe
# An object store limits the rate of writes to one name, and may keep each as a version.
_OBJECT_STORE_HEARTBEAT_SECONDS = 30.0
_BUCKET_MOUNT_TYPES = ("fuse.gcsfuse", "fuse.s3fs", "fuse.rclone", "fuse.goofys", "fuse.geesefs")
_STALE_TIMEOUT_SECONDS = 6.0  # past a heartbeat's due time, after which the holder is presumed dead


@storage_keys(
    "token", "pid", "progress", machine_id="machine", heartbeat_time="time", interval_seconds="interval"
)
class LockHolder(NamedTuple):
    """The content of the lock file."""

    token: str  # random, and different for each acquisition
    machine_id: Annotated[list[Any], msgspec.Meta(min_length=1)]  # from `_get_machine_id`
    pid: int
    heartbeat_time: float = 0.0  # a contender only looks for a change, so clocks need not agree
    interval_seconds: float = 1.0  # between heartbeats that no probe asked for
    progress: dict[str, Any] | None = None

    @property
    def hostname(self) -> str:
        return self.machine_id[0]


class DirectoryLock:
    """A lock that is acquired on construction, and held by rewriting the lock file as a heartbeat.

    On an object store heartbeats are rare, but the holder answers a contender's probe within a second. So a
    dead holder is replaced as soon as on a disk.

    Attributes:
        progress: What the holder adds to its heartbeats, for readers of the directory.
        is_lost: Whether another process has taken over the lock. The holder must then stop writing.

    Raises:
        InputError: A live process holds the lock.
    """

    def __init__(self, directory: Directory) -> None:
        self.is_lost = False
        self.progress: dict[str, Any] | None = None
        self._directory = directory
        self._holder = LockHolder(
            secrets.token_hex(8),
            _get_machine_id(),
            os.getpid(),
            interval_seconds=_get_heartbeat_interval(directory),
        )
        self._released = threading.Event()
        self._acquire()
        self._heartbeat_thread = threading.Thread(
            target=self._send_heartbeats, name="directory-lock", daemon=True
        )
        self._heartbeat_thread.start()

    def detect_takeover(self) -> None:
        """Set `is_lost` if the file names another holder, as it may after this process was suspended."""
        holder = _parse_holder(self._directory.read(LOCK_FILE))
        if holder is not None and holder.token != self._holder.token:
            self.is_lost = True

    def release(self) -> None:
        """Stop the heartbeat, and remove the lock file unless another process has taken it over."""
        self._released.set()
        self._heartbeat_thread.join()
        with contextlib.suppress(StorageError):
            self.detect_takeover()
            if not self.is_lost:
                self._remove_probe()
                self._directory.remove(LOCK_FILE)

    def _acquire(self) -> None:
        while not self._directory.create_exclusive(LOCK_FILE, self._encode_heartbeat()):
            content = self._directory.read(LOCK_FILE)
            if self._is_holder_alive(content):
                holder = _parse_holder(content)
                process = f" (process {holder.pid} on {holder.hostname})" if holder else ""
                raise InputError(
                    f"{self._directory} is being written by a live run{process}. Stop that run first."
                )
            if self._directory.read(LOCK_FILE) == content:
                self._directory.remove(LOCK_FILE)

    def _is_holder_alive(self, content: bytes | None) -> bool:
        """Return whether the process that wrote `content` to the lock file still holds the lock.

        A dead or suspended process on this machine is recognized at once. A running one must still show a
        heartbeat, because this directory may be a copy of the one that it locked.
        """
        holder = _parse_holder(content)
        process_status = _get_process_status(holder) if holder else None
        if process_status in (psutil.STATUS_DEAD, psutil.STATUS_STOPPED):
            return process_status == psutil.STATUS_STOPPED
        if holder is not None and holder.interval_seconds > _HEARTBEAT_SECONDS:
            self._directory.create_exclusive(PROBE_FILE, b"")
        return _wait_for_heartbeat(self._directory, content, _STALE_TIMEOUT_SECONDS)

    def _send_heartbeats(self) -> None:
        last_heartbeat_time = time.monotonic()
        is_probed = False
        while not self._released.wait(_HEARTBEAT_SECONDS) and not self.is_lost:
            with contextlib.suppress(StorageError):  # the run's next write will raise the same error
                # Only the holder removes a probe, and before it answers, so that every contender is answered.
                is_probed = is_probed or self._remove_probe()
                if is_probed or time.monotonic() - last_heartbeat_time >= self._holder.interval_seconds:
                    self.detect_takeover()
                    if not self.is_lost:
                        self._directory.write(LOCK_FILE, self._encode_heartbeat(), durable=False)
                    last_heartbeat_time = time.monotonic()
                    is_probed = False

    def _remove_probe(self) -> bool:
        """Remove the probe file, and return whether there was one."""
        is_present = self._directory.read(PROBE_FILE) is not None
        if is_present:
            self._directory.remove(PROBE_FILE)
        return is_present

    def _encode_heartbeat(self) -> bytes:
        holder = self._holder._replace(heartbeat_time=time.time(), progress=self.progress)
        return msgspec.json.encode(to_record(holder))


class LockState(NamedTuple):
    """What a reader can tell about a directory's lock."""

    holder: LockHolder
    is_alive: bool
    is_suspended: bool = False


def inspect_lock(directory: Directory) -> LockState | None:
    """Return the state of a directory's lock, or None if it has none. Nothing is written.

    The heartbeat's age is taken by the holder's clock and by the store's. Only if they disagree on whether it
    has expired does this wait for the next one.
    """
    content = directory.read(LOCK_FILE)
    holder = _parse_holder(content)
    if holder is None:
        return None
    process_status = _get_process_status(holder)
    if process_status in (psutil.STATUS_DEAD, psutil.STATUS_STOPPED):
        is_suspended = process_status == psutil.STATUS_STOPPED
        return LockState(holder, is_alive=is_suspended, is_suspended=is_suspended)
    timeout = min(holder.interval_seconds, _OBJECT_STORE_HEARTBEAT_SECONDS) + _STALE_TIMEOUT_SECONDS
    timestamps = [holder.heartbeat_time, directory.get_modification_time(LOCK_FILE) or holder.heartbeat_time]
    is_recent = [abs(time.time() - timestamp) < timeout for timestamp in timestamps]
    is_alive = all(is_recent) or (any(is_recent) and _wait_for_heartbeat(directory, content, timeout))
    return LockState(holder, is_alive)


def _wait_for_heartbeat(directory: Directory, content: bytes | None, timeout: float) -> bool:
    """Return whether the lock file changes from `content` within `timeout` seconds, and is not removed."""
    deadline = time.monotonic() + timeout
    while current_content := directory.read(LOCK_FILE):
        if current_content != content:
            return True
        if time.monotonic() >= deadline:
            break
        time.sleep(_HEARTBEAT_SECONDS / 4)
    return False


def _get_heartbeat_interval(directory: Directory) -> float:
    if not directory.is_local:
        return _OBJECT_STORE_HEARTBEAT_SECONDS
    _, filesystem_type = find_mount(Path(directory.get_path()))
    return _OBJECT_STORE_HEARTBEAT_SECONDS if filesystem_type in _BUCKET_MOUNT_TYPES else _HEARTBEAT_SECONDS


def _get_process_status(holder: LockHolder) -> str | None:
    """Return psutil's status of the holder, with a zombie as dead, or None if it is on another machine."""
    if holder.machine_id != _get_machine_id():
        return None
    try:
        status = psutil.Process(holder.pid).status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_DEAD
    return psutil.STATUS_DEAD if status == psutil.STATUS_ZOMBIE else status


def _get_machine_id() -> list[Any]:
    """Identify this machine. Containers may share a hostname, but not the start time of process 1."""
    with contextlib.suppress(psutil.Error):
        return [socket.gethostname(), psutil.Process(1).create_time()]
    return [socket.gethostname(), psutil.boot_time()]


def _parse_holder(content: bytes | None) -> LockHolder | None:
    """Return None if the file is missing, or incomplete because its writer was killed while creating it."""
    try:
        record = msgspec.json.decode(content or b"", type=dict)
        return msgspec.convert(tuple(from_record(LockHolder, record)), LockHolder)
    except msgspec.DecodeError, TypeError:
        return None
