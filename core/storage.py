"""File access in a directory on a local disk or at any fsspec URL."""

import contextlib
import os
import posixpath
from collections.abc import Iterator
from pathlib import Path

import fsspec

from covey.core.errors import InputError, RunError

PARTIAL_SUFFIX = ".partial"  # of a local file that is still being written

# These have no directories to create. Their `makedirs` inspects the bucket, which takes a further permission,
# and creates one for a misspelled name.
_OBJECT_STORE_PROTOCOLS = {"s3", "gs", "abfs", "oss", "oci"}


class StorageError(RunError):
    """A file could not be read or written."""


class Directory:
    """A local directory or a prefix in an object store.

    File names are relative and slash-separated. The empty name is the location itself, which may be a file.
    Every method raises `StorageError` if the file system reports an error.

    Attributes:
        location: The path, or for an object store the URL, as the user gave it.
        is_local: Whether it is on a local disk.
    """

    def __init__(self, location: str | os.PathLike[str]) -> None:
        path_or_url = os.fspath(location).removeprefix("file://")
        self.is_local = "://" not in path_or_url
        self.location: Path | str
        if self.is_local:
            self.location = Path(path_or_url).expanduser()
            self._filesystem = fsspec.filesystem("file")
            # The root is absolute, since an env may change the working directory.
            self._root = str(self.location.resolve())
            return
        self.location = path_or_url.rstrip("/")
        try:
            self._filesystem, self._root = fsspec.url_to_fs(self.location, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise InputError(f"cannot use {path_or_url}: {error}") from None

    def __str__(self) -> str:
        return str(self.location)

    def get_path(self, name: str = "") -> str:
        """Return the absolute path of a file within its file system, without the URL's scheme."""
        return f"{self._root}/{name}" if name else self._root

    def list_names(self, subdirectory: str = "") -> list[str]:
        """Return the sorted names of the entries in `subdirectory`, or none unless it is a directory."""
        with self._wrap_errors("list", subdirectory), contextlib.suppress(FileNotFoundError):
            directory_path = self.get_path(subdirectory).rstrip("/")
            paths = {path.rstrip("/") for path in self._filesystem.ls(directory_path or "/", detail=False)}
            # An object store lists a directory's marker, which consoles create, under the directory's path.
            return sorted(map(posixpath.basename, paths - {directory_path}))
        return []

    def has_descendant(self, file_name: str) -> bool:
        """Return whether a file of that name is in this directory or at any depth below it."""
        with self._wrap_errors("list", ""):
            return any(file_name in file_names for *_, file_names in self._filesystem.walk(self._root))

    def is_file(self, name: str = "") -> bool:
        with self._wrap_errors("read", name):
            return self._filesystem.isfile(self.get_path(name))

    def read(self, name: str = "") -> bytes | None:
        """Return the content of a file, or None if it does not exist."""
        with self._wrap_errors("read", name), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return self._filesystem.cat_file(self.get_path(name))
        return None

    def read_tail(self, name: str, max_bytes: int) -> bytes:
        """Return the last `max_bytes` of a file, or nothing if it does not exist."""
        with self._wrap_errors("read", name), contextlib.suppress(FileNotFoundError):
            start = max(self._filesystem.size(self.get_path(name)) - max_bytes, 0)
            return self._filesystem.cat_file(self.get_path(name), start=start or None)
        return b""

    def get_modification_time(self, name: str) -> float | None:
        """Return a file's Unix time by the store's clock, or None if it is missing or the store has none."""
        with self._wrap_errors("read", name), contextlib.suppress(FileNotFoundError, NotImplementedError):
            return self._filesystem.modified(self.get_path(name)).timestamp()
        return None

    def create_exclusive(self, name: str, content: bytes) -> bool:
        """Create a file unless it exists, and return whether this call created it."""
        if self.is_file(name):  # some object stores ignore the precondition of a conditional write
            return False
        with self._wrap_errors("write", name):
            self._create_parent_directory(name)
            try:
                with self._filesystem.open(self.get_path(name), "xb") as file:
                    file.write(content)
            except FileExistsError:
                return False
            except OSError:
                if not self.is_local and self.is_file(name):  # each store reports a lost race differently
                    return False
                self.remove(name)
                raise
        return True

    def write(self, name: str, content: bytes, durable: bool = True) -> None:
        """Write a file atomically. If `durable`, also sync it to disk, so that it survives a power loss."""
        with self._wrap_errors("write", name):
            self._create_parent_directory(name)
            if not self.is_local:
                self._filesystem.pipe_file(self.get_path(name), content)
                return
            partial_path = Path(self.get_path(name) + PARTIAL_SUFFIX)
            try:
                partial_path.unlink(missing_ok=True)  # a symlink there would redirect the write
                partial_path.write_bytes(content)
                if durable:
                    _fsync(partial_path)
                partial_path.replace(self.get_path(name))
            finally:
                partial_path.unlink(missing_ok=True)
            if durable:
                _fsync(partial_path.parent)

    def copy_from(self, source_path: Path, name: str) -> None:
        """Copy a local file of any size into this directory as `name`."""
        with self._wrap_errors("write", name):
            self._create_parent_directory(name)
            self._filesystem.put_file(str(source_path), self.get_path(name))

    def append(self, name: str, content: bytes) -> None:
        """Append to a file in a local directory."""
        with self._wrap_errors("write", name), Path(self.get_path(name)).open("ab") as file:
            file.write(content)

    def sync(self, name: str) -> None:
        """Sync a file in a local directory to disk."""
        with self._wrap_errors("write", name):
            _fsync(Path(self.get_path(name)))

    def remove(self, name: str) -> None:
        """Remove a file if it exists."""
        with self._wrap_errors("remove", name), contextlib.suppress(FileNotFoundError):
            self._filesystem.rm_file(self.get_path(name))

    def _create_parent_directory(self, name: str) -> None:
        protocols = self._filesystem.protocol
        if _OBJECT_STORE_PROTOCOLS.isdisjoint([protocols] if isinstance(protocols, str) else protocols):
            self._filesystem.makedirs(posixpath.dirname(self.get_path(name)), exist_ok=True)

    @contextlib.contextmanager
    def _wrap_errors(self, operation: str, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each store's client has its own exception types
            reason = getattr(error, "strerror", None) or error
            path = posixpath.join(str(self), name).rstrip("/")
            raise StorageError(f"cannot {operation} {path}: {reason}") from None


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
