"""Connections between the processes of a run, in which each end proves that it has a shared key.

The proof is an HMAC that covers a nonce of the other end's. Nothing else is read before it.
"""

import contextlib
import hmac
import secrets
import socket
import threading
from collections.abc import Callable, Iterable

HANDSHAKE_TIMEOUT_SECONDS = 30.0
_NONCE_BYTES = 32
_DIGEST_BYTES = 32
_INDEX_BYTES = 4


def generate_key() -> bytes:
    return secrets.token_bytes(_DIGEST_BYTES)


def create_listener(ip_address: str) -> socket.socket:
    """Listen on a random TCP port of `ip_address`."""
    family = socket.AF_INET6 if ":" in ip_address else socket.AF_INET
    return socket.create_server((ip_address, 0), family=family, backlog=socket.SOMAXCONN)


def start_accepting(
    listener: socket.socket, key: bytes, register_client: Callable[[socket.socket, int], None]
) -> None:
    """Accept clients in the background, until `listener` is shut down.

    Args:
        listener: A listening socket.
        key: The key that a client must have.
        register_client: Called with each authenticated connection and its client's index. If it raises an
            `OSError`, the connection is closed.
    """

    def admit_client(connection: socket.socket) -> None:
        try:
            register_client(connection, _authenticate_as_server(connection, key))
        except OSError:
            connection.close()

    def accept_clients() -> None:
        with contextlib.suppress(OSError):  # the listener was shut down
            while True:
                connection, _ = listener.accept()
                # With a thread each, a client that stays silent does not delay the others.
                threading.Thread(target=admit_client, args=[connection], daemon=True).start()

    threading.Thread(target=accept_clients, name="accept", daemon=True).start()


def authenticate_as_client(connection: socket.socket, key: bytes, client_index: int = 0) -> None:
    """Perform the client's part of the handshake, or raise an `OSError`."""
    connection.settimeout(HANDSHAKE_TIMEOUT_SECONDS)
    challenge = _receive_bytes(connection, _NONCE_BYTES)
    response = secrets.token_bytes(_NONCE_BYTES) + client_index.to_bytes(_INDEX_BYTES)
    connection.sendall(response + hmac.digest(key, b"client" + challenge + response, "sha256"))
    _verify_digest(connection, key, b"server" + challenge + response)
    connection.settimeout(None)


def shut_down_sockets(sockets: Iterable[socket.socket]) -> None:
    """Unlike `close`, this wakes the threads that wait on a socket, and also affects a fork's copy of it."""
    for connection in sockets:
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


def receive_into(connection: socket.socket, buffer: memoryview) -> None:
    """Fill `buffer` from `connection`."""
    while buffer:
        size = connection.recv_into(buffer, len(buffer), socket.MSG_WAITALL)
        if not size:
            raise ConnectionResetError("the connection was closed")
        buffer = buffer[size:]


def _authenticate_as_server(connection: socket.socket, key: bytes) -> int:
    """Return the client's index."""
    connection.settimeout(HANDSHAKE_TIMEOUT_SECONDS)
    challenge = secrets.token_bytes(_NONCE_BYTES)
    connection.sendall(challenge)
    response = _receive_bytes(connection, _NONCE_BYTES + _INDEX_BYTES)
    _verify_digest(connection, key, b"client" + challenge + response)
    connection.sendall(hmac.digest(key, b"server" + challenge + response, "sha256"))
    connection.settimeout(None)
    return int.from_bytes(response[_NONCE_BYTES:])


def _verify_digest(connection: socket.socket, key: bytes, message: bytes) -> None:
    digest = _receive_bytes(connection, _DIGEST_BYTES)
    if not hmac.compare_digest(digest, hmac.digest(key, message, "sha256")):
        raise PermissionError("the other end of the connection does not have the key")


def _receive_bytes(connection: socket.socket, size: int) -> bytes:
    buffer = bytearray(size)
    receive_into(connection, memoryview(buffer))
    return bytes(buffer)
