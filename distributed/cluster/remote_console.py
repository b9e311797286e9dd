"""Access to the driver's terminal for actors on the same machine, for their output and for `breakpoint()`.

An actor connects to the driver's Unix socket once per channel, and first sends the line "CHANNEL NAME".
"""

import contextlib
import io
import os
import pdb
import socket
import sys
import threading
from enum import StrEnum
from pathlib import Path
from typing import Any

_STDIN_FD = 0
_STDOUT_FD = 1
_STDERR_FD = 2
_DRAIN_TIMEOUT_SECONDS = 1.0  # for each connection's remaining output to be printed

_terminal_lock = threading.Lock()  # held while an actor's debugger uses the terminal


class _Channel(StrEnum):
    STDOUT = "stdout"
    STDERR = "stderr"
    TERMINAL = "terminal"  # the actor uses the driver's stdin and stderr until it disconnects


def is_debugger_active() -> bool:
    """Return whether an actor's debugger is using this process's terminal."""
    return _terminal_lock.locked()


class ConsoleServer:
    """The driver's side, which prints each actor's output with the actor's name as a prefix.

    Args:
        socket_path: Where to listen. It must be in a directory that only the current user can access.
    """

    def __init__(self, socket_path: Path) -> None:
        self.address = str(socket_path)
        self._server = socket.create_server(self.address, family=socket.AF_UNIX)  # type: ignore[arg-type]
        self._threads: dict[socket.socket, threading.Thread] = {}
        threading.Thread(target=self._accept_connections, name="console", daemon=True).start()

    def close(self) -> None:
        """Print all output that has been sent, and stop listening."""
        for connection, thread in list(self._threads.items()):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RD)
            thread.join(_DRAIN_TIMEOUT_SECONDS)
        with self._server, contextlib.suppress(OSError):
            self._server.shutdown(socket.SHUT_RDWR)

    def _accept_connections(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._server.accept()
                thread = threading.Thread(target=self._serve_connection, args=[connection], daemon=True)
                self._threads[connection] = thread
                thread.start()

    def _serve_connection(self, connection: socket.socket) -> None:
        with connection, connection.makefile(errors="replace") as reader:
            channel, _, actor_name = reader.readline().strip().partition(" ")
            if channel == _Channel.TERMINAL:
                with _terminal_lock, contextlib.suppress(OSError):
                    socket.send_fds(connection, [b"."], [_STDIN_FD, _STDERR_FD])
                    reader.read()  # blocks until the debugger disconnects
            for line in reader:
                stream = sys.stdout if channel == _Channel.STDOUT else sys.stderr
                # Keep reading even if printing fails, or the actor would block on a full socket.
                with contextlib.suppress(OSError, ValueError):
                    print(f"[{actor_name}] {line.rstrip()}\n", end="", file=stream, flush=True)
        del self._threads[connection]


def attach_to_console(address: str, actor_name: str) -> None:
    """Send this actor's output to the `ConsoleServer` at `address`, and use its terminal for pdb."""
    sys.stdout = _redirect_output(_STDOUT_FD, address, f"{_Channel.STDOUT} {actor_name}")
    sys.stderr = _redirect_output(_STDERR_FD, address, f"{_Channel.STDERR} {actor_name}")

    def start_debugger(*args: object, **kwargs: object) -> None:
        _RemoteDebugger(address, actor_name).set_trace(sys._getframe(1))

    if os.environ.get("PYTHONBREAKPOINT") != "0":
        sys.breakpointhook = start_debugger


def _redirect_output(fd: int, address: str, header: str) -> io.TextIOWrapper:
    # Replacing the file descriptor also redirects the output of native code and of child processes.
    with _connect(address, header) as connection:
        os.dup2(connection.fileno(), fd)
    return os.fdopen(fd, "w", buffering=1, closefd=False)


class _RemoteDebugger(pdb.Pdb):
    """A debugger that acquires the driver's stdin and stderr at each stop."""

    def __init__(self, address: str, actor_name: str) -> None:
        super().__init__(stdout=sys.stderr, nosigint=True)
        self.prompt = f"(Pdb, {actor_name}) "
        self._address = address

    def interaction(self, *args: Any) -> None:
        with _connect(self._address, _Channel.TERMINAL) as connection:
            _, (input_fd, output_fd), *_ = socket.recv_fds(connection, 1, 2)
            with _UnbufferedInput(input_fd) as stdin, os.fdopen(output_fd, "w", buffering=1) as stdout:
                self.stdin = stdin  # type: ignore[assignment]
                self.stdout = stdout
                super().interaction(*args)
        self.stdout = sys.stderr


class _UnbufferedInput(io.FileIO):
    """Text input without a buffer, so that it never consumes lines that are meant for the next stop."""

    def readline(self, *_: Any) -> Any:
        return super().readline().decode(errors="replace")


def _connect(address: str, header: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    connection.sendall(f"{header}\n".encode())
    return connection
