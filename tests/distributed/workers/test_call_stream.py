import contextlib
import socket
import threading

import numpy as np
import pytest

from covey.core import pickling
from covey.distributed.workers.call_stream import StreamClient, StreamServer

TIMEOUT_SECONDS = 60


@contextlib.contextmanager
def connect_client(server, handle_request=bytes):
    """Yield a client, and the thread that serves it."""
    with contextlib.closing(StreamClient(server.endpoint)) as client:
        thread = threading.Thread(target=server.serve_requests, args=[handle_request], daemon=True)
        thread.start()
        yield client, thread
    thread.join(TIMEOUT_SECONDS)
    assert not thread.is_alive()
    server._socket.close()


@pytest.fixture
def server():
    return StreamServer("127.0.0.1")


def test_stream_with_messages_beyond_the_socket_buffers_blocks_neither_end(server):
    requests = [bytes([index]) * size for index, size in enumerate([1, 20_000_000, 3, 9_000_001, 70_000])]
    may_start = threading.Event()
    handled_count = threading.Semaphore(0)

    def echo_request(request):
        may_start.wait()
        handled_count.release()
        return bytes(request)

    with connect_client(server, echo_request) as (client, _):
        replies = list(map(client.send_request, requests))
        assert client.wait_for_reply(replies[0], 0.01) is None
        may_start.set()
        assert all(handled_count.acquire(timeout=TIMEOUT_SECONDS) for _ in requests)
        contents = [bytes(client.wait_for_reply(reply, TIMEOUT_SECONDS)) for reply in reversed(replies)]
    assert contents[::-1] == requests


def test_paused_server_returns_after_earlier_requests_and_continues_with_later_ones(server):
    with connect_client(server) as (client, thread):
        first_reply = client.send_request(b"first")
        client.pause_server()
        second_reply = client.send_request(b"second")
        thread.join(TIMEOUT_SECONDS)
        assert client.wait_for_reply(first_reply, TIMEOUT_SECONDS) == b"first"
        assert client.wait_for_reply(second_reply, 0.01) is None
        client.pause_server()
        server.serve_requests(bytes)
        assert client.wait_for_reply(second_reply, TIMEOUT_SECONDS) == b"second"


def test_server_that_ends_fails_the_pending_reply(server):
    with connect_client(server, lambda _: None) as (client, _):
        reply = client.send_request(b"request")
        with pytest.raises(ConnectionError):
            client.wait_for_reply(reply, TIMEOUT_SECONDS)
        assert not client.is_open


def test_server_admits_only_the_client_with_its_key_and_then_closes_its_port(server):
    with pytest.raises(OSError):
        StreamClient(server.endpoint._replace(key=bytes(32)))
    with connect_client(server) as (client, _):
        assert client.wait_for_reply(client.send_request(b"request"), TIMEOUT_SECONDS) == b"request"
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(server.endpoint.address)


def test_decoded_message_shares_memory_only_with_large_read_only_arrays():
    arrays = {
        "odd_size": np.arange(5001).astype(np.uint8),
        "read_only": np.arange(6000.0).reshape(20, 300),
        "strided": np.arange(9000.0)[::2],
        "small": np.arange(3),
        "empty": np.zeros((0, 4)),
        "writable": np.arange(6000.0),
    }
    for name in arrays.keys() - {"writable"}:
        arrays[name].flags.writeable = False
    message = np.frombuffer(pickling.encode_message(arrays), np.uint8)

    decoded = pickling.decode_message(message)

    np.testing.assert_equal(decoded, arrays)
    assert [name for name in decoded if np.shares_memory(decoded[name], message)] == ["odd_size", "read_only"]
    assert decoded["read_only"].flags.aligned
    assert decoded["writable"].flags.writeable
