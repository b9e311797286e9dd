"""A TCP connection that carries a worker's calls and their replies, in order.

A Ray call costs its caller several times the CPU time of a message on a socket, which would limit the number
of workers that a coordinator can serve. A message is its size in 8 bytes, and then its content.
"""

import contextlib
import select
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Buffer, Callable, Iterator
from typing import NamedTuple

import numpy as np

from covey.core import connections

_HEADER_BYTES = 8
_KEEPALIVE_IDLE_SECONDS = 60


class StreamEndpoint(NamedTuple):
    """What a client needs to connect. It holds the key, so it travels only in Ray's calls."""

    address: tuple[str, int]
    key: bytes


class _MessageSocket:
    """Either end of the connection. Sending never blocks, and an incomplete read can be continued."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        # Otherwise a call without a timeout would wait forever if a firewall dropped only this connection.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        if sys.platform == "linux":
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_IDLE_SECONDS)
        self._connection = connection
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)
        self._sender: threading.Thread | None = None
        self._header = memoryview(bytearray(_HEADER_BYTES))
        self._content: memoryview | None = None  # once the header is complete
        self._unfilled = self._header

    def send_message(self, content: bytes) -> None:
        """Send a message. A thread sends the part that does not fit in the socket's buffer."""
        header = len(content).to_bytes(_HEADER_BYTES)
        sent_count = 0
        if self._sender is None or not self._sender.is_alive():
            with contextlib.suppress(BlockingIOError):
                sent_count = self._connection.sendmsg([header, content], [], socket.MSG_DONTWAIT)
        if sent_count < len(header) + len(content):
            parts = [header[sent_count:], memoryview(content)[max(sent_count - len(header), 0) :]]
            self._sender = threading.Thread(target=self._send_after, args=[self._sender, parts], daemon=True)
            self._sender.start()

    def wait_until_readable(self, timeout_seconds: float | None) -> bool:
        """Return whether data, or the end of the connection, has arrived within the timeout."""
        return bool(self._poller.poll(None if timeout_seconds is None else 1e3 * timeout_seconds))

    def read_message(self) -> memoryview | None:
        """Read the data that has arrived, and return the next message if that completes it."""
        while self._unfilled or self._content is None:
            if not self._unfilled:
                self._content = self._unfilled = np.empty(int.from_bytes(self._header), np.uint8).data
                continue
            try:
                byte_count = self._connection.recv_into(self._unfilled, 0, socket.MSG_DONTWAIT)
            except BlockingIOError:
                return None
            if not byte_count:
                raise ConnectionResetError("the connection was closed")
            self._unfilled = self._unfilled[byte_count:]
        content, self._content, self._unfilled = self._content, None, self._header
        return content

    def shut_down(self) -> None:
        connections.shut_down_sockets([self._connection])

    def close(self) -> None:
        self._connection.close()

    def _send_after(self, previous_sender: threading.Thread | None, parts: list[Buffer]) -> None:
        if previous_sender is not None:
            previous_sender.join()
        with contextlib.suppress(OSError):  # the next read reports it
            for part in parts:
                self._connection.sendall(part)


class StreamServer:
    """The worker's end. It listens on a random port of `ip_address` until its one client has connected."""

    def __init__(self, ip_address: str) -> None:
        self._listener = connections.create_listener(ip_address)
        self._is_connected = threading.Event()
        port = self._listener.getsockname()[1]
        self.endpoint = StreamEndpoint((ip_address, port), connections.generate_key())
        connections.start_accepting(self._listener, self.endpoint.key, self._register_client)

    def serve_requests(self, handle_request: Callable[[memoryview], bytes | None]) -> None:
        """Reply to each request, until the client pauses or disconnects, or `handle_request` returns None."""
        self._is_connected.wait()
        with contextlib.suppress(OSError):
            while True:
                self._socket.wait_until_readable(None)
                request = self._socket.read_message()
                if request is None:
                    continue
                if not request:
                    return
                reply = handle_request(request)
                if reply is None:
                    break
                self._socket.send_message(reply)
        self._socket.shut_down()

    def _register_client(self, connection: socket.socket, _client_index: int) -> None:
        connections.shut_down_sockets([self._listener])
        self._listener.close()
        self._socket = _MessageSocket(connection)
        self._is_connected.set()


class PendingReply:
    """The reply to one request, which is None until it has been read."""

    content: memoryview | None = None


class StreamClient:
    """The caller's end. One thread may send while others wait for replies.

    Raises:
        OSError: The server cannot be reached, or does not have the key.
    """

    def __init__(self, endpoint: StreamEndpoint) -> None:
        with contextlib.ExitStack() as stack:
            connection = socket.create_connection(endpoint.address, connections.HANDSHAKE_TIMEOUT_SECONDS)
            stack.enter_context(connection)
            connections.authenticate_as_client(connection, endpoint.key)
            self._socket = _MessageSocket(connection)
            stack.pop_all()
        self.is_open = True
        self._pending_replies: deque[PendingReply] = deque()
        self._read_lock = threading.Lock()

    def send_request(self, request: bytes) -> PendingReply:
        """Send a nonempty request. If the connection has ended, `wait_for_reply` reports that."""
        reply = PendingReply()
        with contextlib.suppress(OSError), self._shut_down_on_error():
            self._pending_replies.append(reply)
            self._socket.send_message(request)
        return reply

    def pause_server(self) -> None:
        """Make `serve_requests` return, once it has handled the requests that were sent before."""
        with contextlib.suppress(OSError), self._shut_down_on_error():
            self._socket.send_message(b"")

    def wait_for_reply(self, reply: PendingReply, timeout_seconds: float) -> memoryview | None:
        """Return the content of `reply`, or None if the timeout expires first.

        Raises:
            OSError: The connection has ended.
        """
        deadline = time.monotonic() + timeout_seconds
        while reply.content is None and (remaining_seconds := deadline - time.monotonic()) > 0:
            with self._read_lock:
                if reply.content is None:  # otherwise another thread has read it meanwhile
                    self._read_next_reply(remaining_seconds)
        return reply.content

    def close(self) -> None:
        """End the connection, even while another thread waits for a reply."""
        self._shut_down()
        with self._read_lock:
            self._socket.close()

    def _read_next_reply(self, timeout_seconds: float) -> None:
        if not self.is_open:
            raise ConnectionAbortedError("the connection was closed")
        if self._socket.wait_until_readable(timeout_seconds):
            with self._shut_down_on_error():
                if (content := self._socket.read_message()) is not None:
                    self._pending_replies.popleft().content = content

    def _shut_down(self) -> None:
        self.is_open = False
        self._socket.shut_down()

    @contextlib.contextmanager
    def _shut_down_on_error(self) -> Iterator[None]:
        """After any exception in a transfer, Ctrl-C included, the position in the stream is unknown."""
        try:
            yield
        except BaseException:
            self._shut_down()
            raise
