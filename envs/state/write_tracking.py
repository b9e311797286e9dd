"""Finding the pages of an array that were written, without reading the array.

Linux 6.7 and later can write-protect pages asynchronously: the first write to a page only clears its
protection, and the `PAGEMAP_SCAN` request lists such pages. See userfaultfd(2) and PAGEMAP_SCAN(2const).
A copy-on-write map of a file needs neither, because a write replaces the file's page by an anonymous one.
"""

import ctypes
import fcntl
import mmap
import os
import platform
import sys
import weakref
from pathlib import Path

import numpy as np

_USERFAULTFD_SYSCALLS = {"x86_64": 323, "aarch64": 282}
_UFFD_USER_MODE_ONLY = 1  # needs no privileges
_UFFD_API = 0xAA
_UFFD_FEATURES = 1 << 13 | 1 << 15  # WP_UNPOPULATED and WP_ASYNC
_UFFDIO_API = 0xC018AA3F
_UFFDIO_REGISTER = 0xC020AA00
_UFFDIO_REGISTER_MODE_WP = 2
_PAGEMAP_SCAN = 0xC0606610
_SCAN_ARGUMENT_BYTES = 96
_SCAN_FLAGS = 1 | 2  # PM_SCAN_WP_MATCHING and PM_SCAN_CHECK_WPASYNC
_PAGE_IS_WRITTEN = 2
_MAX_REGIONS_PER_SCAN = 4096
# The entries of /proc/self/pagemap.
_ENTRY_BYTES = 8
_ENTRY_IS_FILE = np.uint64(1 << 61)
_ENTRY_IS_IN_MEMORY = np.uint64(1 << 62 | 1 << 63)  # swapped or present


class WriteTracker:
    """Reports the byte ranges of a buffer that this process may have written since the previous report.

    Args:
        address: The start of the buffer.
        byte_count: Its length.

    Raises:
        OSError: The system does not permit write tracking.
    """

    def __init__(self, address: int, byte_count: int) -> None:
        if sys.platform != "linux" or platform.machine() not in _USERFAULTFD_SYSCALLS:
            raise OSError(f"{sys.platform} on {platform.machine()} has no userfaultfd")
        self._address = address
        self._byte_count = byte_count
        # The first and the last page may hold other allocations, so they are not registered.
        self._start = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
        self._stop = (address + byte_count) // mmap.PAGESIZE * mmap.PAGESIZE
        syscall = ctypes.CDLL(None, use_errno=True).syscall
        descriptor = syscall(_USERFAULTFD_SYSCALLS[platform.machine()], os.O_CLOEXEC | _UFFD_USER_MODE_ONLY)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), "userfaultfd failed")
        weakref.finalize(self, os.close, descriptor)  # which also unregisters the pages
        _send_request(descriptor, _UFFDIO_API, [_UFFD_API, _UFFD_FEATURES, 0])
        registration = [self._start, self._stop - self._start, _UFFDIO_REGISTER_MODE_WP, 0]
        _send_request(descriptor, _UFFDIO_REGISTER, registration)
        self.pop_written_ranges()

    def pop_written_ranges(self) -> list[tuple[int, int]]:
        """Return the (start, stop) offsets of the written ranges, and protect their pages again.

        Raises:
            OSError: The pages are no longer registered, as in a forked process.
        """
        category_masks = [0, _PAGE_IS_WRITTEN, 0, _PAGE_IS_WRITTEN]  # inverted, required, any of, returned
        ranges = [(0, self._start - self._address), (self._stop - self._address, self._byte_count)]
        regions = np.zeros((_MAX_REGIONS_PER_SCAN, 3), np.uint64)  # start, stop and categories
        position = self._start
        with Path("/proc/self/pagemap").open("rb", buffering=0) as pagemap:
            while position < self._stop:
                fields = [_SCAN_ARGUMENT_BYTES, _SCAN_FLAGS, position, self._stop, 0]
                fields += [regions.ctypes.data, len(regions), 0, *category_masks]
                region_count, reply = _send_request(pagemap.fileno(), _PAGEMAP_SCAN, fields)
                for start, stop, _ in regions[:region_count].tolist():
                    ranges.append((start - self._address, stop - self._address))
                position = reply[4]  # `walk_end`
        return ranges


def find_copied_ranges(address: int, byte_count: int) -> list[tuple[int, int]]:
    """Return the (start, stop) offsets of the pages of a copy-on-write map that were ever written."""
    first_page = address // mmap.PAGESIZE
    page_count = -(-(address + byte_count) // mmap.PAGESIZE) - first_page
    with Path("/proc/self/pagemap").open("rb") as pagemap:
        pagemap.seek(first_page * _ENTRY_BYTES)
        entries = np.frombuffer(pagemap.read(page_count * _ENTRY_BYTES), np.uint64)
    is_copied = (entries & _ENTRY_IS_IN_MEMORY != 0) & (entries & _ENTRY_IS_FILE == 0)
    starts = (np.flatnonzero(is_copied) + first_page) * mmap.PAGESIZE - address
    return [(max(start, 0), start + mmap.PAGESIZE) for start in starts.tolist()]


def find_source_file(address: int, byte_count: int) -> tuple[str, str, int, int] | None:
    """Return the device, inode, offset and length that a private buffer maps, or None if it is anonymous.

    Raises:
        OSError: Another process may write to the buffer, or the system does not list its memory maps.
    """
    source = None
    with Path("/proc/self/maps").open(errors="replace") as maps:
        for line in maps:
            address_range, permissions, file_offset, device, inode, *_ = line.split()
            start, stop = (int(bound, 16) for bound in address_range.split("-"))
            if start < address + byte_count and address < stop and not permissions.endswith("p"):
                raise OSError(f"the memory at {address_range} is shared")
            if start <= address and address + byte_count <= stop and inode != "0":
                source = (device, inode, int(file_offset, 16) + address - start, byte_count)
    return source


def _send_request(descriptor: int, request: int, fields: list[int]) -> tuple[int, list[int]]:
    """Call `ioctl` with a struct of 64-bit `fields`. Return its result and the updated fields."""
    argument = bytearray(np.array(fields, np.uint64).tobytes())
    result = fcntl.ioctl(descriptor, request, argument)
    return result, np.frombuffer(argument, np.uint64).tolist()
