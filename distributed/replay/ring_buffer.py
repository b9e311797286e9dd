"""A preallocated ring buffer of rows, and a uniform replay buffer for any pytree of arrays."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np

from covey.core.errors import InputError
from covey.core.memory import check_available_memory
from covey.core.pytree import PyTree, describe_first_difference, flatten_with_paths, get_signatures, to_host
from covey.distributed.replay.record_array import RecordArray
from covey.distributed.workers.batching import convert_to_arrays, count_rows

_CAPACITY_PATTERN = re.compile(r"(?P<number>\d+\.?\d*(?:e\d+)?) ?(?P<prefix>[kmgt]?)(?P<bytes>b?)")
_SI_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_MAX_SEGMENT_BYTES = 64 * 2**20


class Segment(NamedTuple):
    """A copy of consecutive rows of a replay buffer: the unit in which checkpoints store it."""

    start_id: int
    end_id: int  # exclusive
    columns: dict[str, np.ndarray]  # [end_id - start_id, ...], by "<record array index>/<leaf path>"


class _Capacity(NamedTuple):
    amount: int
    is_in_bytes: bool  # otherwise, in rows


class RingBuffer:
    """Record arrays of equal length, in which new rows overwrite the oldest.

    A row's id is the number of rows that were appended before it. Its slot is its id modulo the capacity.

    Args:
        capacity: A number of rows, or a size such as "2 GB".

    Attributes:
        capacity: The maximum number of rows. If it was specified in bytes, it is 0 until allocation.
        appended_count: The number of rows ever appended, which is the id of the next row.
        nbytes: The allocated size in bytes.
    """

    def __init__(self, capacity: int | str) -> None:
        self._requested_capacity = _parse_capacity(capacity)
        self.capacity = 0 if self._requested_capacity.is_in_bytes else self._requested_capacity.amount
        self.appended_count = 0
        self.nbytes = 0
        self._record_arrays: list[RecordArray] = []

    def __len__(self) -> int:
        return min(self.appended_count, self.capacity)

    @property
    def oldest_row_id(self) -> int:
        """The id of the oldest row that has not been overwritten."""
        return self.appended_count - len(self)

    def copy_segments(self, start_id: int, end_id: int) -> list[Segment]:
        """Copy the rows from `start_id` up to `end_id`, except those that have been overwritten."""
        max_row_count = max(_MAX_SEGMENT_BYTES * self.capacity // self.nbytes, 1)
        segments = []
        start_id = max(start_id, self.oldest_row_id)
        while start_id < end_id:
            slot = start_id % self.capacity
            row_count = min(max_row_count, end_id - start_id, self.capacity - slot)
            segments.append(Segment(start_id, start_id + row_count, self._copy_rows(slot, row_count)))
            start_id += row_count
        return segments

    def restore_segments(self, segments: Iterable[Segment]) -> None:
        """Write segments back into their slots.

        Args:
            segments: Segments in order of id, from a buffer with the same capacity and row structure.

        Raises:
            InputError: A segment's columns do not match this buffer's.
        """
        columns = self._get_columns_by_path()
        expected_signatures = get_signatures(columns, variable_axis=0)
        for segment in segments:
            signatures = get_signatures(segment.columns, variable_axis=0)
            if difference := describe_first_difference(expected_signatures, signatures):
                raise InputError(
                    f"the stored replay buffer does not match the settings and the env: {difference}"
                )
            start_slot = segment.start_id % self.capacity
            end_slot = start_slot + segment.end_id - segment.start_id
            for path, column in columns.items():
                column[start_slot:end_slot] = segment.columns[path]

    def _copy_rows(self, start_slot: int, row_count: int) -> dict[str, np.ndarray]:
        columns = self._get_columns_by_path()
        return {path: column[start_slot : start_slot + row_count].copy() for path, column in columns.items()}

    def _get_columns_by_path(self) -> dict[str, np.ndarray]:
        return flatten_with_paths([record_array.get_columns() for record_array in self._record_arrays])

    def _allocate_record_arrays(self, examples: list[PyTree], extra_row_bytes: int = 0) -> None:
        """Allocate one record array for each [N, ...] example. `extra_row_bytes` are allocated elsewhere."""
        record_arrays = [RecordArray(example) for example in examples]
        row_bytes = sum(record_array.records.itemsize for record_array in record_arrays) + extra_row_bytes
        amount, is_in_bytes = self._requested_capacity
        row_count = max(amount // row_bytes, 1) if is_in_bytes else amount
        check_available_memory(
            row_count * row_bytes, f"a replay buffer of {row_count:,} rows", "Lower its capacity."
        )
        for record_array in record_arrays:
            record_array.allocate(row_count)
        self.capacity = row_count
        self.nbytes = row_count * row_bytes
        self._record_arrays = record_arrays

    def _check_not_empty(self) -> None:
        if len(self) == 0:
            raise InputError("cannot sample from an empty replay buffer. Call append first.")


class ReplayMemory(RingBuffer):
    """A replay buffer that keeps the newest rows of a pytree of arrays and samples them uniformly.

    The first `append` allocates the buffer and fixes the structure, shapes and dtypes of a row.

    Args:
        capacity: A number of rows, or a size such as "2 GB".

    Raises:
        InputError: `capacity` is not a positive number or size.
    """

    def append(self, rows: PyTree) -> None:
        """Append rows, overwriting the oldest if the buffer is full.

        Args:
            rows: A pytree of [N, ...] arrays.

        Raises:
            InputError: The rows do not match the earlier rows, or the buffer does not fit in the available
                RAM. The buffer is then unchanged.
        """
        rows = to_host(convert_to_arrays(rows))
        row_count = count_rows(rows)
        if not self._record_arrays:
            self._allocate_record_arrays([rows])
        record_array = self._record_arrays[0]
        record_array.check_same_structure(rows)
        self.appended_count += row_count
        dropped_count = max(row_count - self.capacity, 0)
        slots = self._get_newest_slots(row_count - dropped_count)
        for column, leaf in zip(jax.tree.leaves(record_array.get_columns()), jax.tree.leaves(rows)):
            column[slots] = leaf[dropped_count:]

    def get_newest_rows(self, row_count: int) -> PyTree:
        """Return a copy of the most recently appended rows.

        Args:
            row_count: The number of rows.

        Returns:
            A pytree of [row_count, ...] arrays, oldest first.

        Raises:
            InputError: `row_count` is not between 1 and the number of rows in the buffer.
        """
        if not 0 < row_count <= len(self):
            raise InputError(
                f"row_count is {row_count}, but must be between 1 and the replay buffer's {len(self)} rows"
            )
        return self._record_arrays[0].gather_rows(self._get_newest_slots(row_count))

    def sample(self, shape: int | tuple[int, ...], rng: np.random.Generator) -> PyTree:
        """Sample rows uniformly, with replacement.

        Args:
            shape: The batch size or batch shape.
            rng: The random generator.

        Returns:
            A pytree of [*shape, ...] arrays.

        Raises:
            InputError: The buffer is empty.
        """
        self._check_not_empty()
        return self._record_arrays[0].gather_rows(rng.integers(len(self), size=shape))

    def _get_newest_slots(self, row_count: int) -> np.ndarray:
        return np.arange(self.appended_count - row_count, self.appended_count) % self.capacity


def divide_capacity(capacity: int | str, shard_count: int) -> int | str:
    """Return the capacity of each of `shard_count` equal shards, rounded up and in the same unit."""
    amount, is_in_bytes = _parse_capacity(capacity)
    shard_amount = (amount + shard_count - 1) // shard_count
    return f"{shard_amount} B" if is_in_bytes else shard_amount


def _parse_capacity(capacity: int | str) -> _Capacity:
    match = _CAPACITY_PATTERN.fullmatch(str(capacity).lower().replace("_", ""))
    if match:
        amount = int(float(match["number"]) * _SI_MULTIPLIERS[match["prefix"]])
        if amount >= 1:
            return _Capacity(amount, is_in_bytes=bool(match["bytes"]))
    raise InputError(
        f"the replay buffer's capacity is {capacity!r}, "
        "but must be a positive number of rows or a size such as '2 GB'"
    )
