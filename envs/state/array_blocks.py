"""Per-block digests of large arrays, so that a snapshot stores only the blocks that have changed."""

import contextlib
import mmap
import threading
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import xxhash

from covey.envs.state.write_tracking import WriteTracker, find_copied_ranges, find_source_file

BLOCK_BYTES = 4096
_MIN_TRACKED_BYTES = 4 * 2**20  # a smaller array is hashed in under a millisecond
_MAX_TRACKER_COUNT = 128  # each holds a file descriptor
_MAX_STORED_FILE_BYTES = 64 * 2**20
_MIN_SAMPLED_BYTES = 64 * 2**20
_SAMPLE_BLOCK_COUNT = 1024

_caches_by_array_id: dict[int, _DigestCache] = {}  # of the whole process, since chunks may share an array
_cache_lock = threading.Lock()
_current_caches = ContextVar["set[_DigestCache] | None"]("current_caches", default=None)
_is_sampling = ContextVar("is_sampling", default=False)


class ArrayBlocks(NamedTuple):
    """The stored blocks of one large array. The others are those of the newly constructed env."""

    indices: np.ndarray
    content: bytes
    is_complete: bool


@contextlib.contextmanager
def hash_arrays_once() -> Iterator[None]:
    """Declare that no array changes in this block, so that one that several chunks share is read once."""
    with _current_caches.set(set()):
        yield


@contextlib.contextmanager
def sample_untracked_arrays() -> Iterator[None]:
    """In this block, reread a very large array without write tracking only if a sample of it has changed."""
    with _is_sampling.set(True):
        yield


def get_byte_view(array: np.ndarray) -> np.ndarray:
    """Return the bytes of `array` in memory order. They are a copy only if it is not contiguous."""
    return np.asarray(array).ravel(order="A").view(np.uint8)


def compute_block_digests(array: np.ndarray) -> np.ndarray:
    """Return the uint64 digest of each block of `array`, reusing those of blocks that cannot have changed."""
    data = get_byte_view(array)
    if len(data) < _MIN_TRACKED_BYTES or not array.flags.forc:
        return _hash_all_blocks(data)
    current_caches = _current_caches.get()
    with _cache_lock:
        cache = _caches_by_array_id.get(id(array))
        if cache is None or cache.location != (data.ctypes.data, len(data)):
            cache = _DigestCache(array, data)
            _caches_by_array_id[id(array)] = cache
            weakref.finalize(array, _caches_by_array_id.pop, id(array), None)
        elif current_caches is None or cache not in current_caches:
            cache.update_digests(data)
        if current_caches is not None:
            current_caches.add(cache)
        return cache.digests


def read_blocks(array: np.ndarray, block_indices: np.ndarray) -> bytes:
    """Return the concatenated bytes of the blocks at the increasing `block_indices`."""
    data = get_byte_view(array).data
    starts = (block_indices * BLOCK_BYTES).tolist()
    return b"".join([data[start : start + BLOCK_BYTES] for start in starts])


def write_blocks(array: np.ndarray, block_indices: np.ndarray, content: bytes) -> None:
    """Invert `read_blocks`, for a contiguous and writable `array`."""
    data = get_byte_view(array).data
    for position, start in enumerate((block_indices * BLOCK_BYTES).tolist()):
        data[start : start + BLOCK_BYTES] = content[position * BLOCK_BYTES : (position + 1) * BLOCK_BYTES]


def write_array_data(target: np.ndarray, data: bytes | str, blocks: ArrayBlocks | None) -> None:
    """Write the bytes `data` into `target`, or if `data` is a digest, any `blocks`. It becomes writable."""
    if not target.nbytes:
        return
    target.flags.writeable = True
    contiguous_target = target if target.flags.forc else np.ascontiguousarray(target)
    if isinstance(data, bytes):
        get_byte_view(contiguous_target)[:] = np.frombuffer(data, np.uint8)
    elif blocks is not None:
        write_blocks(contiguous_target, blocks.indices, blocks.content)
    if contiguous_target is not target:
        target[...] = contiguous_target


def is_large_mapped_file(array: np.ndarray) -> bool:
    """Return whether `array` is a read-only map of a file that is too large to read for a snapshot."""
    is_large = array.nbytes > _MAX_STORED_FILE_BYTES and array.flags.forc
    return is_large and isinstance(array.base, mmap.mmap) and _is_read_only_buffer(array.base)


def hash_sampled_blocks(array: np.ndarray) -> np.ndarray:
    """Return the digests of evenly spaced blocks of `array`."""
    data = get_byte_view(array)
    return _hash_blocks(data, range(0, len(data), _get_sample_stride(data) * BLOCK_BYTES))


class _DigestCache:
    """The last digests of one large array, and the means to tell which of them are outdated."""

    def __init__(self, array: np.ndarray, data: np.ndarray) -> None:
        self.location = (data.ctypes.data, len(data))
        self._is_immutable = _is_read_only_buffer(array.base)
        self._tracker: WriteTracker | None = None
        self._source_file: tuple[str, str, int, int] | None = None  # if the array maps it copy-on-write
        self._copied_ranges: list[tuple[int, int]] = []  # in which `digests` may differ from that file's
        caches = list(_caches_by_array_id.values())
        if not self._is_immutable:
            with contextlib.suppress(OSError):
                self._start_tracking(caches)
        self.digests: np.ndarray = self._hash_new_array(data, caches)  # never modified in place

    def update_digests(self, data: np.ndarray) -> None:
        """Rehash the blocks that may have changed."""
        if self._source_file is not None:
            self._copied_ranges = find_copied_ranges(*self.location)
            self.digests = _rehash_ranges(data, self.digests, self._copied_ranges)
            return
        if self._tracker is not None:
            try:
                self.digests = _rehash_ranges(data, self.digests, self._tracker.pop_written_ranges())
                return
            except OSError:
                self._tracker = None
        if not self._is_immutable and not self._matches_sample(data):
            self.digests = _hash_all_blocks(data)

    def _matches_sample(self, data: np.ndarray) -> bool:
        if not _is_sampling.get() or len(data) < _MIN_SAMPLED_BYTES:
            return False
        return np.array_equal(hash_sampled_blocks(data), self.digests[:: _get_sample_stride(data)])

    def _start_tracking(self, caches: list[_DigestCache]) -> None:
        if source_file := find_source_file(*self.location):
            self._copied_ranges = find_copied_ranges(*self.location)
            self._source_file = source_file
            return
        tracked_caches = [cache for cache in caches if cache._tracker]
        # A scan clears the marks of written pages, so two trackers must not cover the same memory.
        if len(tracked_caches) < _MAX_TRACKER_COUNT and not any(map(self._overlaps, tracked_caches)):
            self._tracker = WriteTracker(*self.location)

    def _hash_new_array(self, data: np.ndarray, caches: list[_DigestCache]) -> np.ndarray:
        """Hash all blocks, unless another array is a copy-on-write map of the same file, as arguments are."""
        for other in caches:
            if self._source_file is not None and other._source_file == self._source_file:
                return _rehash_ranges(data, other.digests, self._copied_ranges + other._copied_ranges)
        return _hash_all_blocks(data)

    def _overlaps(self, other: _DigestCache) -> bool:
        return self.location[0] < sum(other.location) and other.location[0] < sum(self.location)


def _rehash_ranges(data: np.ndarray, digests: np.ndarray, byte_ranges: list[tuple[int, int]]) -> np.ndarray:
    is_outdated = np.zeros(len(digests), bool)
    for start, stop in byte_ranges:
        is_outdated[start // BLOCK_BYTES : -(-stop // BLOCK_BYTES)] = True
    indices = np.flatnonzero(is_outdated)
    new_digests = _hash_blocks(data, (indices * BLOCK_BYTES).tolist())
    if np.array_equal(new_digests, digests[indices]):
        return digests
    digests = digests.copy()
    digests[indices] = new_digests
    return digests


def _get_sample_stride(data: np.ndarray) -> int:
    return max(len(data) // BLOCK_BYTES // _SAMPLE_BLOCK_COUNT, 1)


def _is_read_only_buffer(base: Any) -> bool:
    return isinstance(base, bytes | mmap.mmap) and memoryview(base).readonly


def _hash_all_blocks(data: np.ndarray) -> np.ndarray:
    return _hash_blocks(data, range(0, len(data), BLOCK_BYTES))


def _hash_blocks(data: np.ndarray, starts: range | list[int]) -> np.ndarray:
    view = data.data
    hash_block = xxhash.xxh3_64_intdigest
    return np.array([hash_block(view[start : start + BLOCK_BYTES]) for start in starts], np.uint64)
