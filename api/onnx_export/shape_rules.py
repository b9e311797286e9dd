"""Lowering rules for JAX's primitives that reshape, slice, join and index arrays."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from covey.onnx_export.graph_builder import Operand, Tensor, to_int64
from covey.onnx_export.lowering_context import (
    LoweringContext,
    LoweringRule,
    TypedOperand,
    UnsupportedVariantError,
)

_UNBOUNDED_SLICE_END = 2**62


def _lower_reshape(context: LoweringContext, x: Operand) -> str:
    permutation = context.params.get("dimensions")
    if permutation is not None:
        x = context.transpose(x, permutation)
    return context.reshape(x)


def _lower_broadcast(context: LoweringContext, x: TypedOperand) -> str:
    shape = context.output.shape
    sizes_by_axis = dict(zip(context.params["broadcast_dimensions"], x.shape))
    aligned = context.reshape(x, [sizes_by_axis.get(axis, 1) for axis in range(len(shape))])
    return context.emit("Expand", aligned, context.graph.make_shape(shape))


def _lower_slice(context: LoweringContext, x: Operand) -> str:
    starts = context.params["start_indices"]
    ends = context.graph.make_shape(context.params["limit_indices"])
    axes = range(len(starts))
    strides = context.params["strides"] or [1] * len(starts)
    return context.emit("Slice", x, to_int64(starts), ends, to_int64(axes), to_int64(strides))


def _lower_dynamic_slice(context: LoweringContext, x: TypedOperand, *start_indices: Any) -> str:
    if any(isinstance(index, Tensor) for index in start_indices):
        raise UnsupportedVariantError("at an index that depends on the observation")
    sizes = context.params["slice_sizes"]
    # As in JAX, each start is clamped so that the slice fits.
    starts = [
        0 if size == axis_size else min(max(int(index), 0), axis_size - size)
        for index, size, axis_size in zip(start_indices, sizes, x.shape)
    ]
    ends = context.graph.make_shape([start + size for start, size in zip(starts, sizes)])
    return context.emit("Slice", x, to_int64(starts), ends)


def _lower_split(context: LoweringContext, x: Operand) -> list[str]:
    axes = to_int64([context.params["axis"]])
    offsets = itertools.accumulate(context.params["sizes"], initial=0)
    return [
        context.emit("Slice", x, to_int64([start]), to_int64([end]), axes)
        for start, end in itertools.pairwise(offsets)
    ]


def _lower_concatenate(context: LoweringContext, *operands: Operand) -> str:
    return context.emit("Concat", *operands, axis=context.params["dimension"])


def _lower_stack(context: LoweringContext, *operands: Operand) -> str:
    axis = context.params["axis"]
    expanded = [context.emit("Unsqueeze", x, to_int64([axis])) for x in operands]
    return context.emit("Concat", *expanded, axis=axis)


def _lower_unstack(context: LoweringContext, x: Operand) -> list[str]:
    axis = context.params["axis"]
    return [context.emit("Gather", x, to_int64(index), axis=axis) for index in range(len(context.outputs))]


def _lower_reverse(context: LoweringContext, x: Operand) -> str:
    axes = to_int64(context.params["dimensions"])
    minus_ones = np.full_like(axes, -1)
    return context.emit("Slice", x, minus_ones, minus_ones * _UNBOUNDED_SLICE_END, axes, minus_ones)


def _lower_pad(context: LoweringContext, x: Operand, padding_value: Operand) -> str:
    before, after, interior = zip(*context.params["padding_config"])
    if any(interior):
        raise UnsupportedVariantError("with interior padding")
    return context.emit("Pad", x, to_int64(before + after), padding_value)


def _lower_iota(context: LoweringContext) -> str:
    return _emit_iota(context, context.output.shape, context.params["dimension"], context.output.dtype)


def _emit_iota(context: LoweringContext, shape: Sequence[Any], axis: int, dtype: Any) -> str:
    """Emit an array of `shape` whose values are their own indices along `axis`."""
    length = context.reshape(context.graph.make_shape([shape[axis]]), ())
    indices = context.emit("Range", to_int64(0), length, to_int64(1))
    aligned = context.reshape(indices, [size if index == axis else 1 for index, size in enumerate(shape)])
    return context.emit("Expand", context.cast(aligned, dtype), context.graph.make_shape(shape))


def _lower_gather(context: LoweringContext, x: TypedOperand, indices: TypedOperand) -> str:
    """Lower a gather in which each axis of `x` is indexed, is taken in full, or is a batching axis."""
    dimensions = context.params["dimension_numbers"]
    slice_sizes = context.params["slice_sizes"]
    indexed_axes = list(dimensions.start_index_map)
    batching_axes = list(dimensions.operand_batching_dims)
    full_axes = [axis for axis in range(len(x.shape)) if axis not in indexed_axes + batching_axes]
    has_indexed_window = any(slice_sizes[axis] != 1 for axis in indexed_axes)
    if has_indexed_window or any(slice_sizes[axis] != x.shape[axis] for axis in full_axes):
        raise UnsupportedVariantError("with slices that are neither single elements nor whole axes")

    # GatherND indexes the leading axes, so each batching axis gets an explicit coordinate.
    *batch_shape, _ = indices.shape
    coordinates = [
        _emit_iota(context, (*batch_shape, 1), axis, np.int64)
        for axis in dimensions.start_indices_batching_dims
    ]
    max_indices = to_int64([x.shape[axis] - 1 for axis in indexed_axes])
    capped_indices = context.emit("Min", context.cast(indices, np.int64), max_indices)
    coordinates.append(context.emit("Max", capped_indices, to_int64(0)))
    transposed = context.transpose(x, batching_axes + indexed_axes + full_axes)
    gathered = context.emit("GatherND", transposed, context.emit("Concat", *coordinates, axis=-1))

    # The result has the batch axes first. JAX puts the axes of each slice at `offset_dims`.
    dropped_axes = (*dimensions.collapsed_slice_dims, *batching_axes)
    offset_shape = [size for axis, size in enumerate(slice_sizes) if axis not in dropped_axes]
    output_ndim = len(batch_shape) + len(offset_shape)
    output_batch_axes = [axis for axis in range(output_ndim) if axis not in dimensions.offset_dims]
    permutation = np.argsort([*output_batch_axes, *dimensions.offset_dims])
    return context.transpose(context.reshape(gathered, batch_shape + offset_shape), permutation)


SHAPE_RULES: dict[str, LoweringRule] = {
    "broadcast_in_dim": _lower_broadcast,
    "concatenate": _lower_concatenate,
    "dynamic_slice": _lower_dynamic_slice,
    "gather": _lower_gather,
    "iota": _lower_iota,
    "pad": _lower_pad,
    "reshape": _lower_reshape,
    "rev": _lower_reverse,
    "slice": _lower_slice,
    "split": _lower_split,
    "squeeze": LoweringContext.reshape,
    "stack": _lower_stack,
    "tile": lambda context, x: context.emit("Tile", x, to_int64(context.params["reps"])),
    "transpose": lambda context, x: context.transpose(x, context.params["permutation"]),
    "unstack": _lower_unstack,
}
