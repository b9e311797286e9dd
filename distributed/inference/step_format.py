"""The bytes that workers and the learner exchange at each step: one row for each env, in each direction.

A group's rows are contiguous, so its observations reach the device in one transfer, however many leaves they
have. In shapes, G is the number of groups, M the chunks of a group, and C the envs of a chunk.
"""

import math
from collections.abc import Buffer, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from covey.core.pytree import flatten_with_paths
from covey.envs.base.frame_stack import FrameStack
from covey.envs.base.transition import Transition

_FIELD_ALIGNMENT = 8
_ARRAY_ALIGNMENT = 64  # lets JAX read an array in place on a CPU


class RowField(NamedTuple):
    """One array in a row."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def padded_nbytes(self) -> int:
        return _round_up(self.nbytes, _FIELD_ALIGNMENT)


class RowFormat(NamedTuple):
    """Arrays that are stored one after another in a row of bytes."""

    fields: tuple[RowField, ...]

    @property
    def nbytes(self) -> int:
        return sum(field.padded_nbytes for field in self.fields)

    def get_views(self, rows: np.ndarray) -> list[np.ndarray]:
        """Return a writable [*batch, ...] view of each field of the [*batch, nbytes] `rows`."""
        return [
            values.view(field.dtype).reshape(rows.shape[:-1] + field.shape, copy=False)
            for field, values in zip(self.fields, self._split_rows(rows))
        ]

    def decode(self, rows: jax.Array) -> list[jax.Array]:
        """Return the [N, ...] fields of [N, nbytes] `rows`, on a device."""
        leaves = []
        for field, values in zip(self.fields, self._split_rows(rows)):
            if field.dtype.itemsize == 1:
                leaf = values.astype(field.dtype)
            else:
                leaf = jax.lax.bitcast_convert_type(values.reshape(-1, field.dtype.itemsize), field.dtype)
            leaves.append(leaf.reshape(len(rows), *field.shape))
        return leaves

    def encode(self, leaves: Sequence[jax.Array]) -> jax.Array:
        """Invert `decode`."""
        columns = []
        for field, leaf in zip(self.fields, leaves, strict=True):
            values = leaf.astype(field.dtype).reshape(len(leaf), -1).view(np.uint8)
            columns.append(jnp.pad(values, [(0, 0), (0, field.padded_nbytes - field.nbytes)]))
        return jnp.concatenate(columns, axis=1)

    def _split_rows(self, rows: Any) -> list[Any]:
        """Return the bytes of each field, without the padding."""
        columns = []
        offset = 0
        for field in self.fields:
            columns.append(rows[..., offset : offset + field.nbytes])
            offset += field.padded_nbytes
        return columns


class StackedLeaf(NamedTuple):
    """An observation leaf that stacks frames, with the subscripts that select parts of a batch of it."""

    leaf_index: int
    axis: int  # negative
    newest_frame: tuple[Any, ...]
    older_frames: tuple[Any, ...]  # all but the newest
    retained_frames: tuple[Any, ...]  # all but the oldest, which are the next step's `older_frames`


class StepArrays(NamedTuple):
    """The [G, M, C, nbytes] rows of one step of all envs."""

    inputs: np.ndarray
    older_frames: np.ndarray  # up to date only in the rows that have `is_new_stack`
    actions: np.ndarray


class StepFormat(NamedTuple):
    """The groups of one learner host's envs, and the format of their rows.

    Chunk k is at position k // G of group k % G. A worker holds consecutive chunks, so it has envs to step in
    one group while the policy runs on another.

    Attributes:
        inputs: The flags `is_new_stack` and `episode_start`, and then the observation's leaves. A stack is
            reduced to its newest frame. It is new unless it is the previous stack shifted by that frame.
        older_frames: The remaining frames of each of the `stacked_leaves`.
        actions: The action's leaves, in the policy's representation.
    """

    group_count: int
    chunks_per_group: int
    chunk_size: int
    stacked_leaves: tuple[StackedLeaf, ...]
    inputs: RowFormat
    older_frames: RowFormat
    actions: RowFormat

    @property
    def chunk_count(self) -> int:
        return self.group_count * self.chunks_per_group

    @property
    def nbytes(self) -> int:
        """The size of the memory that holds the `StepArrays`."""
        return sum(_round_up(math.prod(shape), _ARRAY_ALIGNMENT) for shape in self._get_array_shapes())

    def locate_chunk(self, chunk_index: int) -> tuple[int, int]:
        """Return a chunk's group and its position in that group."""
        position, group = divmod(chunk_index, self.group_count)
        return group, position

    def get_positions_by_group(self, chunk_indices: Sequence[int]) -> dict[int, list[int]]:
        """Return the positions of the chunks in each group that has any, in order of group."""
        positions_by_group: dict[int, list[int]] = {}
        for group, position in sorted(map(self.locate_chunk, chunk_indices)):
            positions_by_group.setdefault(group, []).append(position)
        return positions_by_group

    def make_arrays(self, memory: Buffer | None = None) -> StepArrays:
        """Return arrays in `memory`, which has `nbytes` bytes. By default they are in private memory."""
        if memory is None:
            memory = np.zeros(self.nbytes, np.uint8).data
        arrays = []
        offset = 0
        for shape in self._get_array_shapes():
            arrays.append(np.frombuffer(memory, np.uint8)[offset : offset + math.prod(shape)].reshape(shape))
            offset += _round_up(math.prod(shape), _ARRAY_ALIGNMENT)
        return StepArrays(*arrays)

    def get_new_stack_flags(self, arrays: StepArrays) -> np.ndarray:
        """Return a [G, M, C] view of `is_new_stack`."""
        return self.inputs.get_views(arrays.inputs)[0]

    def _get_array_shapes(self) -> list[tuple[int, ...]]:
        return [
            (self.group_count, self.chunks_per_group, self.chunk_size, row_format.nbytes)
            for row_format in (self.inputs, self.older_frames, self.actions)
        ]


def make_step_format(
    rollout_shapes: Transition, frame_stack: FrameStack, chunk_size: int, group_count: int
) -> StepFormat:
    """Derive the format from the [T, B, ...] shapes of a learner host's rollout."""
    stacked_paths = frame_stack.get_stacked_paths(rollout_shapes.obs)
    stacked_leaves = []
    obs_fields = []
    older_frame_fields = []
    for leaf_index, (path, leaf) in enumerate(flatten_with_paths(rollout_shapes.obs).items()):
        field = _make_field(leaf)
        if path in stacked_paths:
            stacked_leaf = _make_stacked_leaf(leaf_index, field.shape, frame_stack)
            stacked_leaves.append(stacked_leaf)
            stack = np.empty(field.shape, field.dtype)
            older_frame_fields.append(field._replace(shape=stack[stacked_leaf.older_frames].shape))
            field = field._replace(shape=stack[stacked_leaf.newest_frame].shape)
        obs_fields.append(field)
    flag_field = RowField((), np.dtype(bool))
    return StepFormat(
        group_count=group_count,
        chunks_per_group=rollout_shapes.reward.shape[1] // chunk_size // group_count,
        chunk_size=chunk_size,
        stacked_leaves=tuple(stacked_leaves),
        inputs=RowFormat((flag_field, flag_field, *obs_fields)),
        older_frames=RowFormat(tuple(older_frame_fields)),
        actions=RowFormat(tuple(map(_make_field, jax.tree.leaves(rollout_shapes.action)))),
    )


def _make_field(leaf: jax.ShapeDtypeStruct) -> RowField:
    return RowField(leaf.shape[2:], np.dtype(leaf.dtype))


def _make_stacked_leaf(leaf_index: int, shape: tuple[int, ...], frame_stack: FrameStack) -> StackedLeaf:
    frame_size = shape[frame_stack.axis] // frame_stack.frames
    trailing_slices = (slice(None),) * (-frame_stack.axis - 1)
    return StackedLeaf(
        leaf_index,
        frame_stack.axis,
        newest_frame=(..., slice(-frame_size, None), *trailing_slices),
        older_frames=(..., slice(None, -frame_size), *trailing_slices),
        retained_frames=(..., slice(frame_size, None), *trailing_slices),
    )


def _round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple
