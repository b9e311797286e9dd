"""Connecting the workers to the learner: the listening sockets and the shared memory.

A session serves one assignment of chunks to workers, and ends at the first failure. The next one has new
sockets, new memory and a new key, so a worker that was presumed dead cannot affect it. Neither the memory nor
the Unix socket has a name in the file system, so nothing is left behind if the processes are killed.
"""

import contextlib
import mmap
import os
import queue
import secrets
import socket
import tempfile
import threading
from collections.abc import Sequence
from typing import IO, NamedTuple

from covey.core import connections
from covey.core.errors import RunError
from covey.distributed.inference.channels import (
    Channel,
    LearnerNetworkChannel,
    SharedMemoryChannel,
    WorkerNetworkChannel,
)
from covey.distributed.inference.step_format import StepFormat

_SHARED_MEMORY_DIRECTORY = "/dev/shm"


class Node(NamedTuple):
    """A node of an external cluster."""

    node_id: str
    ip_address: str


def get_current_node() -> Node:
    """Return the node of this process, which must be connected to Ray."""
    import ray

    return Node(ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address())


class Endpoint(NamedTuple):
    """What a worker needs to join a session. It holds the key, so it travels only in Ray's calls."""

    step_format: StepFormat
    key: bytes
    socket_name: str  # in Linux's abstract namespace
    node: Node | None  # the learner's, or None if all workers are on its machine
    port: int  # on `node`

    def connect(self, chunk_indices: Sequence[int], resources: contextlib.ExitStack) -> Channel:
        """Connect the worker that holds `chunk_indices`. Closing `resources` disconnects it.

        Raises:
            OSError: The session has ended or cannot be reached, or the other end does not have the key.
        """
        step_format = self.step_format
        if self.node is not None and self.node.node_id != get_current_node().node_id:
            address = (self.node.ip_address, self.port)
            try:
                connection = socket.create_connection(address, connections.HANDSHAKE_TIMEOUT_SECONDS)
            except OSError as error:
                raise ConnectionError(f"cannot connect to {address[0]}:{self.port}: {error}") from None
            resources.enter_context(connection)
            connections.authenticate_as_client(connection, self.key, chunk_indices[0])
            return WorkerNetworkChannel(connection, step_format.make_arrays(), step_format, chunk_indices)

        connection = resources.enter_context(socket.socket(socket.AF_UNIX))
        connection.connect(self.socket_name)
        connections.authenticate_as_client(connection, self.key, chunk_indices[0])
        _, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
        if not descriptors:
            raise ConnectionResetError("the connection was closed")
        with os.fdopen(descriptors[0], "r+b") as file:
            return SharedMemoryChannel(connection, step_format.make_arrays(_map_file(file)))


class Session:
    """The learner's side of the connections to all workers.

    Args:
        step_format: The groups and their rows.
        chunk_lists: The sorted chunk indices of each worker.
        node: This node, at whose address the workers on other nodes connect. With None, no port is opened.

    Raises:
        RunError: The shared memory cannot be allocated.
    """

    def __init__(self, step_format: StepFormat, chunk_lists: list[list[int]], node: Node | None) -> None:
        self.chunk_lists = chunk_lists
        self._lock = threading.Lock()
        self._is_aborted = False
        self._memory_file = _create_memory_file(step_format.nbytes)
        self.arrays = step_format.make_arrays(_map_file(self._memory_file))
        # Each worker's first chunk index and channel. None reports `abort`.
        self._connected_workers = queue.SimpleQueue[tuple[int, Channel] | None]()
        self._channels_by_group: list[list[Channel]] = []

        socket_name = f"\0covey-inference-{secrets.token_hex(16)}"
        self._listeners = [socket.socket(socket.AF_UNIX)]
        self._listeners[0].bind(socket_name)
        self._listeners[0].listen(socket.SOMAXCONN)
        port = 0
        if node is not None:
            listener = connections.create_listener(node.ip_address)
            self._listeners.append(listener)
            port = listener.getsockname()[1]
        self._sockets = list(self._listeners)
        self.endpoint = Endpoint(step_format, connections.generate_key(), socket_name, node, port)
        for listener in self._listeners:
            connections.start_accepting(listener, self.endpoint.key, self._register_worker)

    def wait_for_channels(self) -> list[list[Channel]]:
        """Wait until all workers have connected, and return the channels of each group's workers.

        Raises:
            ConnectionAbortedError: The session was aborted first.
        """
        if self._channels_by_group:
            return self._channels_by_group
        channels: dict[int, Channel] = {}
        while len(channels) < len(self.chunk_lists):
            connected_worker = self._connected_workers.get()
            if connected_worker is None:
                raise ConnectionAbortedError("the session has ended")
            first_chunk, channels[first_chunk] = connected_worker
        connections.shut_down_sockets(self._listeners)

        step_format = self.endpoint.step_format
        self._channels_by_group = [[] for _ in range(step_format.group_count)]
        for chunk_indices in self.chunk_lists:
            for group in step_format.get_positions_by_group(chunk_indices):
                self._channels_by_group[group].append(channels[chunk_indices[0]])
        return self._channels_by_group

    def abort(self) -> None:
        """Make every wait on the channels raise an `OSError`, at both ends. Any thread may call this."""
        with self._lock:
            self._is_aborted = True
            connections.shut_down_sockets(self._sockets)
        self._connected_workers.put(None)

    def close(self) -> None:
        """Abort the session, and release its descriptors."""
        self.abort()
        with self._lock:
            for connection in self._sockets:
                connection.close()
            self._memory_file.close()

    def _register_worker(self, connection: socket.socket, first_chunk: int) -> None:
        with self._lock:
            if self._is_aborted:
                raise ConnectionAbortedError("the session has ended")
            self._sockets.append(connection)
            self._connected_workers.put((first_chunk, self._make_channel(connection, first_chunk)))

    def _make_channel(self, connection: socket.socket, first_chunk: int) -> Channel:
        if connection.family == socket.AF_UNIX:
            socket.send_fds(connection, [b"\0"], [self._memory_file.fileno()])
            return SharedMemoryChannel(connection, self.arrays)
        (chunk_indices,) = [indices for indices in self.chunk_lists if indices[0] == first_chunk]
        return LearnerNetworkChannel(connection, self.arrays, self.endpoint.step_format, chunk_indices)


def _create_memory_file(size: int) -> IO[bytes]:
    """Return a file in memory that has no name, and that only its owner could open."""
    try:
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(tempfile.TemporaryFile(dir=_SHARED_MEMORY_DIRECTORY))
            os.posix_fallocate(file.fileno(), 0, size)  # otherwise a lack of space would be a SIGBUS later
            stack.pop_all()
    except OSError as error:
        raise RunError(
            f"inference=learner cannot allocate {size:,} bytes in {_SHARED_MEMORY_DIRECTORY}: {error}. "
            "Enlarge it, as with Docker's --shm-size, or lower num_envs."
        ) from None
    return file


def _map_file(file: IO[bytes]) -> mmap.mmap:
    return mmap.mmap(file.fileno(), 0, trackfd=False)
