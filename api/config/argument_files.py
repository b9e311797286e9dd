"""The files that `env_kwargs` name, whose content is a condition of the run."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from covey.core.credentials import is_credential

_BLOCK_BYTES = 2**20
_MAX_BLOCK_COUNT = 256  # of a larger file, only this many evenly spaced blocks are hashed
_MAX_DEPTH = 8
_MAX_LIST_LENGTH = 256  # a longer list is data, or too many files to read at launch
_FILE_SUFFIX = re.compile(r"_?(file|path)$", re.IGNORECASE)


class ArgumentFile(NamedTuple):
    """A file as it was at launch."""

    path: Path
    modification_time: int  # in nanoseconds
    sha256: str

    @property
    def is_modified(self) -> bool:
        """Whether the file was written or removed since the launch, as an output of the env is."""
        try:
            return self.path.stat().st_mtime_ns != self.modification_time
        except OSError:
            return True


def hash_argument_files(env_kwargs: Mapping[str, Any]) -> dict[str, ArgumentFile]:
    """Return each readable file that an argument names, by the key of its condition."""
    files = {}
    for name, path in _iterate_paths(dict(env_kwargs), "env_kwargs", _MAX_DEPTH):
        with contextlib.suppress(OSError):
            if path.is_file():
                files[f"file/{name}"] = ArgumentFile(path, path.stat().st_mtime_ns, _hash_file(path))
    return files


def _iterate_paths(value: Any, name: str, max_depth: int) -> Iterator[tuple[str, Path]]:
    """Yield each value that may be a path, with its dotted name. A file of credentials is skipped."""
    if isinstance(value, str | Path):
        yield name, Path(os.path.expanduser(value)).absolute()  # noqa: PTH111 (it never raises)
    elif max_depth and isinstance(value, dict | list | tuple) and len(value) <= _MAX_LIST_LENGTH:
        for key, entry in value.items() if isinstance(value, dict) else enumerate(value):
            if not is_credential(
                _FILE_SUFFIX.sub("", str(key)), str(entry) if isinstance(entry, Path) else entry
            ):
                yield from _iterate_paths(entry, f"{name}.{key}", max_depth - 1)


def _hash_file(path: Path) -> str:
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for offset in range(0, size, max(_BLOCK_BYTES, size // _MAX_BLOCK_COUNT)):
            file.seek(offset)
            digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()
