"""Independent copies of an env's arguments, one for each copy of the env.

They are made by pickling, which is also how the arguments reach a worker. So an env receives the same values
with any number of workers.
"""

import functools
import hashlib
import io
import mmap
import pickle
import tempfile
import types
import weakref
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np

LARGE_VALUE_BYTES = 2**20
_SHARED_TYPES = (type, types.FunctionType, types.ModuleType, jax.Array)


class ArgumentCopier:
    """Makes deep copies of `value`, in which some parts are shared.

    Shared are code, immutable large values, and objects that cannot be pickled, such as a lock or a
    connection. The containers around those are still copied. A large writable array is mapped copy-on-write,
    so a copy takes memory only for the pages that it changes.
    """

    def __init__(self, value: Any) -> None:
        self._pickled = _PickledValue(value, shared_ids=_find_uncopyable_ids(value, set()))
        self._loaders = [
            _CopyOnWriteArray(part).map_copy
            if _is_large_writable_array(part)
            else _make_constant_function(part)
            for part in self._pickled.external_parts
        ]

    def make_copy(self) -> Any:
        """Return a new copy of the value."""
        return self._pickled.load([load_part() for load_part in self._loaders])


def compute_content_digest(value: Any) -> bytes:
    """Return a hash of the parts of `value` that `ArgumentCopier` copies, except for large arrays."""
    return hashlib.sha256(_PickledValue(value, _find_uncopyable_ids(value, set())).content).digest()


class _PickledValue:
    """A pickle, and the parts of the value that it holds only by reference."""

    def __init__(self, value: Any, shared_ids: Collection[int] = ()) -> None:
        self.external_parts: list[Any] = []
        indices_by_id: dict[int, int] = {}

        def get_external_index(part: Any) -> int | None:
            if not (id(part) in shared_ids or _is_shared(part) or _is_large_writable_array(part)):
                return None
            if id(part) not in indices_by_id:
                indices_by_id[id(part)] = len(self.external_parts)
                self.external_parts.append(part)
            return indices_by_id[id(part)]

        buffer = io.BytesIO()
        pickler = pickle.Pickler(buffer, pickle.HIGHEST_PROTOCOL)
        pickler.persistent_id = get_external_index  # type: ignore[method-assign, assignment]
        pickler.dump(value)
        self.content = buffer.getvalue()

    def load(self, external_parts: list[Any]) -> Any:
        unpickler = pickle.Unpickler(io.BytesIO(self.content))
        unpickler.persistent_load = external_parts.__getitem__  # type: ignore[method-assign, assignment]
        return unpickler.load()


class _CopyOnWriteArray:
    """An array in an unnamed temporary file, of which each mapping is private."""

    def __init__(self, array: np.ndarray) -> None:
        self._is_transposed = array.flags.f_contiguous  # the memory order affects the rounding of sums
        rows = array.T if self._is_transposed else array
        self._shape = rows.shape
        self._dtype = rows.dtype
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        rows.tofile(self._file)
        self._file.flush()

    def map_copy(self) -> np.ndarray:
        memory = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY, trackfd=False)
        rows = np.ndarray(self._shape, self._dtype, memory)
        return rows.T if self._is_transposed else rows


def _find_uncopyable_ids(value: Any, visited_ids: set[int]) -> set[int]:
    """Return the `id` of each object that cannot be copied, searching through plain containers."""
    if id(value) in visited_ids or _is_copyable(value):
        return set()
    visited_ids.add(id(value))
    children: list[Any]
    if isinstance(value, dict):
        children = [*value, *value.values()]
    elif isinstance(value, list | tuple | set | frozenset):
        children = list(value)
    elif isinstance(value, functools.partial):
        children = [value.func, value.args, value.keywords]
    elif isinstance(value, types.SimpleNamespace) or hasattr(type(value), "__dataclass_fields__"):
        children = list(getattr(value, "__dict__", {}).values())
    else:
        return {id(value)}
    shared_ids = set().union(*(_find_uncopyable_ids(child, visited_ids) for child in children))
    return shared_ids if _is_copyable(value, shared_ids) else {id(value)}


def _is_copyable(value: Any, shared_ids: Collection[int] = ()) -> bool:
    try:
        pickled = _PickledValue(value, shared_ids)
        pickled.load(pickled.external_parts)
    except Exception:  # an object's `__reduce__` may raise anything
        return False
    return True


def _is_shared(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.nbytes >= LARGE_VALUE_BYTES and not value.flags.writeable and not value.dtype.hasobject
    if isinstance(value, str | bytes):
        return len(value) >= LARGE_VALUE_BYTES
    return isinstance(value, _SHARED_TYPES) or type(value) is object  # a sentinel is compared by identity


def _is_large_writable_array(value: Any) -> bool:
    if type(value) not in (np.ndarray, np.memmap):
        return False
    return value.nbytes >= LARGE_VALUE_BYTES and value.flags.writeable and not value.dtype.hasobject


def _make_constant_function(value: Any) -> Callable[[], Any]:
    return lambda: value
