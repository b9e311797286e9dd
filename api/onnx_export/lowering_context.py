"""The interface of the rules that lower JAX primitives to ONNX operators."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from covey.onnx_export.graph_builder import GraphBuilder, Operand, Tensor, to_onnx_dtype

type TypedOperand = Tensor | np.ndarray  # an operand with a known shape and dtype

# Takes a `LoweringContext` and the primitive's operands, and returns the names of its outputs.
type LoweringRule = Callable[..., str | list[str]]


class UnsupportedVariantError(Exception):
    """A rule cannot lower this use of its primitive. The message describes it, as in "with dilation"."""


class LoweringContext(NamedTuple):
    """One call of a primitive. Methods that add a node return the name of its output."""

    graph: GraphBuilder
    params: dict[str, Any]  # the primitive's static parameters
    outputs: list[Any]  # the shape and dtype of each output

    @property
    def output(self) -> Any:
        """The shape and dtype of the first output."""
        return self.outputs[0]

    def emit(self, op_type: str, *inputs: Operand, **attributes: Any) -> str:
        """Apply an ONNX operator."""
        return self.graph.add_node(op_type, *inputs, **attributes)

    def cast(self, x: Operand, dtype: Any = None) -> str:
        """Cast `x` to `dtype`, by default the output's."""
        return self.emit("Cast", x, to=to_onnx_dtype(self.output.dtype if dtype is None else dtype))

    def reshape(self, x: Operand, shape: Sequence[Any] | None = None) -> str:
        """Reshape `x` to `shape`, by default the output's."""
        return self.emit("Reshape", x, self.graph.make_shape(self.output.shape if shape is None else shape))

    def transpose(self, x: Operand, permutation: Any) -> str:
        """Permute the axes of `x`."""
        return self.emit("Transpose", x, perm=[int(axis) for axis in permutation])

    def cast_bool_to_int(self, x: TypedOperand) -> Operand:
        """Cast `x` to int32 if it is boolean, for operators that accept only numbers."""
        return self.cast(x, np.int32) if x.dtype == bool else x

    def make_scalar(self, value: float) -> np.ndarray:
        """Return a scalar constant with the output's dtype."""
        return np.array(value, self.output.dtype)
