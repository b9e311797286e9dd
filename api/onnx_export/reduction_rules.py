"""Lowering rules for JAX's reductions, matrix products, convolutions and pooling."""

import math
import string

import numpy as np

from covey.onnx_export.graph_builder import Operand, to_int64
from covey.onnx_export.lowering_context import (
    LoweringContext,
    LoweringRule,
    TypedOperand,
    UnsupportedVariantError,
)


def _make_reduce_rule(op_type: str) -> LoweringRule:
    def lower(context: LoweringContext, x: TypedOperand) -> str:
        axes = to_int64(context.params["axes"])
        reduced = context.emit(op_type, context.cast_bool_to_int(x), axes, keepdims=0, noop_with_empty_axes=1)
        return context.cast(reduced)

    return lower


def _make_arg_reduce_rule(op_type: str) -> LoweringRule:
    def lower(context: LoweringContext, x: TypedOperand) -> str:
        axis = context.params["axes"][0]
        return context.cast(context.emit(op_type, context.cast_bool_to_int(x), axis=axis, keepdims=0))

    return lower


def _lower_cumsum(context: LoweringContext, x: Operand) -> str:
    return context.emit("CumSum", x, to_int64(context.params["axis"]), reverse=int(context.params["reverse"]))


def _lower_dot_general(context: LoweringContext, lhs: TypedOperand, rhs: TypedOperand) -> str:
    contracting_axes, batch_axes = context.params["dimension_numbers"]
    lhs_contracting, rhs_contracting = map(list, contracting_axes)
    lhs_batch, rhs_batch = map(list, batch_axes)
    lhs_ndim = len(lhs.shape)
    rhs_ndim = len(rhs.shape)
    operands = [x if x.dtype == context.output.dtype else context.cast(x) for x in (lhs, rhs)]
    if lhs_contracting == [lhs_ndim - 1] and rhs_contracting == [0] and not lhs_batch and rhs_ndim <= 2:
        return context.emit("MatMul", *operands)

    lhs_labels = list(string.ascii_lowercase[:lhs_ndim])
    rhs_labels = list(string.ascii_lowercase[-rhs_ndim:])
    for rhs_axis, lhs_axis in zip(rhs_contracting + rhs_batch, lhs_contracting + lhs_batch):
        rhs_labels[rhs_axis] = lhs_labels[lhs_axis]
    batch_labels = [lhs_labels[axis] for axis in lhs_batch]
    free_labels = [
        label for label in lhs_labels + rhs_labels if (label in lhs_labels) != (label in rhs_labels)
    ]
    equation = f"{''.join(lhs_labels)},{''.join(rhs_labels)}->{''.join(batch_labels + free_labels)}"
    return context.emit("Einsum", *operands, equation=equation)


def _lower_convolution(context: LoweringContext, x: Operand, kernel: Operand) -> str:
    params = context.params
    if max(*params["lhs_dilation"], params["batch_group_count"]) > 1 or np.min(params["padding"]) < 0:
        raise UnsupportedVariantError("as a transposed or cropping convolution")
    input_axes, kernel_axes, output_axes = params["dimension_numbers"]
    convolved = context.emit(
        "Conv",
        context.transpose(x, input_axes),
        context.transpose(kernel, kernel_axes),
        strides=params["window_strides"],
        pads=np.transpose(params["padding"]).ravel().tolist(),
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    return context.transpose(convolved, np.argsort(output_axes))


def _make_pool_rule(op_type: str, padding_value: float) -> LoweringRule:
    """Create a rule for a `reduce_window` primitive. ONNX has no sum pooling, so a mean is scaled up."""

    def lower(context: LoweringContext, x: TypedOperand) -> str:
        params = context.params
        if max(*params["base_dilation"], *params["window_dilation"]) > 1:
            raise UnsupportedVariantError("with dilation")
        window = params["window_dimensions"]
        strides = params["window_strides"]
        padding = params["padding"]
        axes = range(len(window))
        pooled_axes = [axis for axis in axes if (window[axis], strides[axis], *padding[axis]) != (1, 1, 0, 0)]
        permutation = [axis for axis in axes if axis not in pooled_axes] + pooled_axes

        # ONNX pools [N, C, *spatial], so all the other axes are merged into N.
        padded = context.emit("Pad", x, to_int64(padding).T.ravel(), context.make_scalar(padding_value))
        spatial_shape = [x.shape[axis] + sum(padding[axis]) for axis in pooled_axes]
        planes = context.reshape(context.transpose(padded, permutation), [-1, 1, *spatial_shape])
        pooled = context.emit(
            op_type,
            planes,
            kernel_shape=[window[axis] for axis in pooled_axes],
            strides=[strides[axis] for axis in pooled_axes],
        )
        if op_type == "AveragePool":
            pooled = context.emit("Mul", pooled, context.make_scalar(math.prod(window)))
        permuted_shape = [context.output.shape[axis] for axis in permutation]
        return context.transpose(context.reshape(pooled, permuted_shape), np.argsort(permutation))

    return lower


REDUCTION_RULES: dict[str, LoweringRule] = {
    "argmax": _make_arg_reduce_rule("ArgMax"),
    "argmin": _make_arg_reduce_rule("ArgMin"),
    "conv_general_dilated": _lower_convolution,
    "cumsum": _lower_cumsum,
    "dot_general": _lower_dot_general,
    "reduce_and": _make_reduce_rule("ReduceMin"),
    "reduce_max": _make_reduce_rule("ReduceMax"),
    "reduce_min": _make_reduce_rule("ReduceMin"),
    "reduce_or": _make_reduce_rule("ReduceMax"),
    "reduce_prod": _make_reduce_rule("ReduceProd"),
    "reduce_sum": _make_reduce_rule("ReduceSum"),
    "reduce_window_max": _make_pool_rule("MaxPool", -math.inf),
    "reduce_window_sum": _make_pool_rule("AveragePool", 0),
}
