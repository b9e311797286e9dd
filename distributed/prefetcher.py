"""Transfers batches to the devices ahead of the learner."""

import queue
import threading
from collections.abc import Iterable, Iterator
from typing import Any, Self

import jax
import numpy as np

from covey.core.errors import InputError
from covey.core.pytree import Array, PyTree, check_prefixes_exist, flatten_with_paths, has_path_prefix
from covey.learners.parallel import device_put

_JOIN_TIMEOUT_SECONDS = 5.0


class Prefetcher(Iterator[PyTree]):
    """An iterator over the pytrees of `source`, in order, which a thread transfers to the devices in advance.

    Use it as a context manager. An exception in `source` is raised by `next`, after the batches that
    preceded it.

    Args:
        source: The batches, as pytrees.
        sharding: The sharding of each array. None selects the default device.
        depth: The maximum number of batches that are held ready.
        host_only: The paths of leaves or subtrees that stay on the host. Leaves that are not numeric arrays
            always do.
        copy: Whether to copy each batch first, so that `source` may modify its arrays afterwards.

    Raises:
        InputError: `depth` is below 1. `next` raises it if a path in `host_only` matches no leaf, or if an
            integer does not fit the device's dtype.
    """

    def __init__(
        self,
        source: Iterable[PyTree],
        sharding: jax.sharding.Sharding | None = None,
        *,
        depth: int = 2,
        host_only: tuple[str, ...] = (),
        copy: bool = True,
    ) -> None:
        if depth < 1:
            raise InputError(f"a Prefetcher needs a depth of at least 1, not {depth}")
        self._sharding = sharding
        self._host_only = host_only
        self._copy = copy
        self._queue: queue.SimpleQueue[tuple[PyTree, BaseException | None]] = queue.SimpleQueue()
        self._free_slots = threading.Semaphore(depth)
        self._is_closed = False
        self._thread = threading.Thread(
            target=self._fill_queue, args=[iter(source)], name="prefetch", daemon=True
        )
        self._thread.start()

    def __next__(self) -> PyTree:
        if self._is_closed:
            raise StopIteration
        batch, error = self._queue.get()
        if error is not None:
            self.close()
            raise error
        self._free_slots.release()
        return batch

    def close(self) -> None:
        """Stop the thread. If it is blocked in `source`, it stops as soon as `source` returns."""
        if self._is_closed:
            return
        self._is_closed = True
        self._free_slots.release()
        self._thread.join(_JOIN_TIMEOUT_SECONDS)
        self._queue = queue.SimpleQueue()  # frees the batches on the devices

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _fill_queue(self, source: Iterator[PyTree]) -> None:
        try:
            while True:
                self._free_slots.acquire()
                if self._is_closed:
                    return
                self._queue.put((self._transfer_batch(next(source)), None))
        except BaseException as error:  # includes the StopIteration at the end of `source`
            self._queue.put((None, error))

    def _transfer_batch(self, batch: PyTree) -> PyTree:
        # The source may overwrite its arrays, and on a CPU the result of `device_put` can alias its input.
        leaves = {
            path: leaf.copy() if self._copy and isinstance(leaf, np.ndarray) else leaf
            for path, leaf in flatten_with_paths(batch).items()
        }
        check_prefixes_exist(self._host_only, leaves)
        device_leaves = {
            path: leaf
            for path, leaf in leaves.items()
            if _is_numeric_array(leaf) and not has_path_prefix(path, self._host_only)
        }
        for path, leaf in device_leaves.items():
            _check_integer_range(path, leaf)
        leaves |= device_put(device_leaves, self._sharding)
        return jax.tree.unflatten(jax.tree.structure(batch), leaves.values())


def _is_numeric_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc")


def _check_integer_range(path: str, leaf: Array) -> None:
    """Raise an `InputError` if narrowing a 64-bit integer, which JAX does silently, would change a value."""
    device_dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
    is_narrowed = leaf.dtype.kind in "iu" and device_dtype != leaf.dtype
    if is_narrowed and (leaf.astype(device_dtype) != leaf).any():
        raise InputError(
            f"{path!r} holds values that do not fit the device's {device_dtype}; list it in host_only"
        )
