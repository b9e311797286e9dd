"""Reusing the memory of large arrays, since page faults on new memory cost more than a copy into it."""

import math
import weakref
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

_MIN_POOLED_BYTES = 2**20
_ALIGNMENT = 64  # lets JAX read an array in place on a CPU


class ArrayPool:
    """An allocator whose memory is reused once an array and all its views have been garbage-collected."""

    def __init__(self) -> None:
        self._free_buffers = defaultdict[int, list[memoryview]](list)  # by capacity

    def allocate_array(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        """Return an uninitialized array. Only one thread at a time may call this."""
        size = math.prod(shape)
        byte_count = size * dtype.itemsize
        if byte_count < _MIN_POOLED_BYTES or dtype.hasobject:
            return np.empty(shape, dtype)
        # Rounding up bounds the number of buffers if sizes vary. Pages that are never written take no memory.
        capacity = 1 << (byte_count - 1).bit_length()
        free_buffers = self._free_buffers[capacity]
        buffer = free_buffers.pop() if free_buffers else _allocate_buffer(capacity)
        array = np.frombuffer(buffer, dtype, size)  # the `base` of every view of it
        weakref.finalize(array, free_buffers.append, buffer)
        return array.reshape(shape)


def _allocate_buffer(capacity: int) -> memoryview:
    memory = np.empty(capacity + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :].data
