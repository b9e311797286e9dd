"""Row-major storage for a pytree of arrays."""

import functools

import jax
import numpy as np

from covey.core.array_pool import ArrayPool
from covey.core.concurrency import run_concurrently
from covey.core.errors import InputError
from covey.core.pytree import PyTree, describe_first_difference, get_signatures

_PARALLEL_COPY_MIN_BYTES = 2**21  # smaller copies do not repay the cost of waking a second thread


class RecordArray:
    """Rows of a pytree, stored as a NumPy structured array with one field for each leaf.

    The leaves of a row are contiguous, so reading a random row costs one CPU cache miss.

    Args:
        example: A pytree of [N, ...] arrays that defines the structure, shapes and dtypes of a row.
    """

    def __init__(self, example: PyTree) -> None:
        # Checkpoints store a hash of an offline dataset's records, so the field order and the alignment are
        # part of the stored format.
        fields = [
            ("", object if leaf.dtype.kind == "U" else leaf.dtype, leaf.shape[1:])
            for leaf in jax.tree.leaves(example)
        ]
        self.records = np.empty(0, np.dtype(fields, align=True))
        self._structure = jax.tree.structure(example)
        self._signatures = get_signatures(example, variable_axis=0)
        self._array_pool = ArrayPool()

    def allocate(self, row_count: int) -> None:
        """Replace the contents by `row_count` zeroed rows."""
        self.records = np.zeros(row_count, self.records.dtype)

    def check_same_structure(self, rows: PyTree) -> None:
        """Raise an `InputError` unless the [N, ...] `rows` have the example's paths, shapes and dtypes."""
        if difference := describe_first_difference(self._signatures, get_signatures(rows, variable_axis=0)):
            raise InputError(f"the appended rows do not match those in the replay buffer: {difference}")

    def get_columns(self) -> PyTree:
        """Return a pytree of writable [row_count, ...] views."""
        return self._unflatten_records(self.records)

    def gather_rows(self, slots: np.ndarray) -> PyTree:
        """Return a [*slots.shape, ...] copy of the rows at `slots`, which wrap around at the end."""
        if slots.size * self.records.itemsize < _PARALLEL_COPY_MIN_BYTES or self.records.dtype.hasobject:
            return self._unflatten_records(self.records.take(slots, mode="wrap"))
        output = self._array_pool.allocate_array([slots.size], self.records.dtype)
        # NumPy holds the GIL while it copies structured records, but releases it for plain bytes.
        source_bytes = self.records[:, None].view(np.uint8)
        output_bytes = output[:, None].view(np.uint8)
        halves = zip(np.array_split(slots.ravel(), 2), np.array_split(output_bytes, 2))
        run_concurrently(
            [
                functools.partial(source_bytes.take, half_slots, axis=0, out=half_output, mode="wrap")
                for half_slots, half_output in halves
            ]
        )
        return self._unflatten_records(output.reshape(slots.shape))

    def _unflatten_records(self, records: np.ndarray) -> PyTree:
        return jax.tree.unflatten(self._structure, [records[name] for name in records.dtype.names or ()])
