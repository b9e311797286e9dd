"""A large value that the workers of a private cluster share, in a memory-mapped file.

It bypasses Ray's object store, because Ray terminates a driver that uses the store after its raylet has died.
"""

import mmap
import pickle
import secrets
import weakref
from pathlib import Path
from typing import Any

from covey.distributed.cluster import connection

_ALIGNMENT_BYTES = 64


def share_value(value: Any) -> Any:
    """Return an object that unpickles as `value`, with read-only arrays, for as long as the object exists."""
    directory = connection.get_private_directory()
    assert directory is not None
    try:
        return _SharedValue(value, directory / f"buffers-{secrets.token_hex(8)}")
    except OSError:  # the file system is full, so each call carries the value itself
        return value


class _SharedValue:
    def __init__(self, value: Any, path: Path) -> None:
        self._path = path
        self._spans: list[tuple[int, int]] = []  # the offsets of the pickle, and then of each of its buffers
        weakref.finalize(self, path.unlink, missing_ok=True)
        buffers: list[pickle.PickleBuffer] = []
        header = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
        with path.open("wb") as file:
            for content in (memoryview(header), *(buffer.raw() for buffer in buffers)):
                file.write(bytes(-file.tell() % _ALIGNMENT_BYTES))
                start = file.tell()
                self._spans.append((start, start + file.write(content)))

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_value, (self._path, self._spans)


def _load_value(path: Path, spans: list[tuple[int, int]]) -> Any:
    with path.open("rb") as file:
        view = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False))
    header, *buffers = (view[start:end] for start, end in spans)
    return pickle.loads(header, buffers=buffers)
