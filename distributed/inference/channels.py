"""The two ends of the connection between the learner and one worker. They carry only rows of raw bytes.

Both ends go through the worker's groups in order, once for each step, so a message needs no header. Every
method raises an `OSError` once the connection is closed.
"""

import contextlib
import socket
from collections import deque
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from covey.core.connections import receive_into
from covey.distributed.inference.step_format import StepArrays, StepFormat

_SIGNAL = b"\0"


class Channel(Protocol):
    """One end of a connection. A worker sends inputs and receives actions, and the learner the reverse."""

    @property
    def arrays(self) -> StepArrays:
        """The rows at this end."""

    def send(self, group: int) -> None:
        """Pass on the rows of the worker's chunks in `group`."""

    def receive(self, group: int) -> None:
        """Wait until `arrays` has the other end's rows of the worker's chunks in `group`."""


class SharedMemoryChannel:
    """Either end on the learner's node. Both map the same `arrays`, so a message is a one-byte signal.

    Unlike a semaphore, a socket has no name to clean up, and wakes its reader when the other end dies.
    """

    def __init__(self, connection: socket.socket, arrays: StepArrays) -> None:
        self.arrays = arrays
        self._connection = connection

    def send(self, group: int) -> None:
        self._connection.send(_SIGNAL, socket.MSG_NOSIGNAL)

    def receive(self, group: int) -> None:
        if not self._connection.recv(1):
            raise ConnectionResetError("the connection was closed")


class _NetworkChannel:
    """An end of a TCP connection, with its own `arrays`."""

    def __init__(
        self,
        connection: socket.socket,
        arrays: StepArrays,
        step_format: StepFormat,
        chunk_indices: Sequence[int],
    ) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.arrays = arrays
        self._connection = connection
        self._new_stack_flags = step_format.get_new_stack_flags(arrays)
        self._positions_by_group = {
            group: np.array(positions)
            for group, positions in step_format.get_positions_by_group(chunk_indices).items()
        }

    def _locate_new_stacks(self, group: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the position and the column in `group` of each of the worker's rows with a new stack."""
        positions = self._positions_by_group[group]
        local_indices, columns = np.nonzero(self._new_stack_flags[group, positions])
        return positions[local_indices], columns

    def _receive_rows(self, rows: np.ndarray, *indices: np.ndarray) -> None:
        """Read `rows[indices]` from the connection."""
        received = np.empty((len(indices[0]), *rows.shape[len(indices) :]), np.uint8)
        if received.size:
            receive_into(self._connection, received.reshape(-1).data)
            rows[indices] = received


class LearnerNetworkChannel(_NetworkChannel):
    """The learner's end for a worker on another node."""

    def send(self, group: int) -> None:
        rows = self.arrays.actions[group, self._positions_by_group[group]]
        self._connection.sendall(rows.data, socket.MSG_NOSIGNAL)

    def receive(self, group: int) -> None:
        self._receive_rows(self.arrays.inputs[group], self._positions_by_group[group])
        self._receive_rows(self.arrays.older_frames[group], *self._locate_new_stacks(group))


class WorkerNetworkChannel(_NetworkChannel):
    """A worker's end on another node than the learner's.

    A message is sent at once, so that all groups' round trips overlap. But while an earlier message has no
    reply, only as much is sent as the socket buffers: two ends that both block in `send` would deadlock.
    """

    def __init__(
        self,
        connection: socket.socket,
        arrays: StepArrays,
        step_format: StepFormat,
        chunk_indices: Sequence[int],
    ) -> None:
        super().__init__(connection, arrays, step_format, chunk_indices)
        self._unsent_parts: deque[memoryview] = deque()  # of each message that has no reply yet

    def send(self, group: int) -> None:
        inputs = self.arrays.inputs[group, self._positions_by_group[group]]
        older_frames = self.arrays.older_frames[group][self._locate_new_stacks(group)]
        self._unsent_parts.append(memoryview(inputs.tobytes() + older_frames.tobytes()))
        self._flush_messages()

    def receive(self, group: int) -> None:
        self._receive_rows(self.arrays.actions[group], self._positions_by_group[group])
        self._unsent_parts.popleft()
        self._flush_messages()

    def _flush_messages(self) -> None:
        """Send all of the oldest message, and as much of the later ones as is possible without blocking."""
        parts = self._unsent_parts
        with contextlib.suppress(BlockingIOError):
            for index in range(len(parts)):
                flags = socket.MSG_NOSIGNAL | (socket.MSG_DONTWAIT if index else 0)
                while parts[index]:
                    parts[index] = parts[index][self._connection.send(parts[index], flags) :]
