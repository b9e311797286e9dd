"""A builder of ONNX graphs whose tensors have a dynamic batch size."""

import importlib.metadata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import onnx
from onnx import helper, numpy_helper

from covey.core.errors import InputError

_OPSET_VERSION = 18
_IR_VERSION = 8
_BATCH_AXIS_NAME = "rows"
(_BATCH_SIZE,) = jax.export.symbolic_shape(_BATCH_AXIS_NAME)


@dataclass(frozen=True)
class Tensor:
    """A tensor in the graph that depends on its inputs."""

    name: str
    shape: tuple[Any, ...]  # integers, and multiples of the symbolic batch size
    dtype: np.dtype


type Operand = Tensor | str | np.ndarray  # a tensor, the name of one, or a constant


def to_onnx_dtype(dtype: Any) -> int:
    """Return ONNX's element type for a NumPy dtype."""
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def to_int64(values: Any) -> np.ndarray:
    """Return an int64 constant, which is ONNX's type for shapes, axes and indices."""
    return np.array(values, np.int64)


class GraphBuilder:
    """An ONNX graph under construction."""

    def __init__(self) -> None:
        self._graph = helper.make_graph([], "policy", [], [])

    def add_input(self, name: str, row_shape: Sequence[int], dtype: Any) -> Tensor:
        """Add an input of shape [batch size, *row_shape]."""
        tensor = Tensor(name, (_BATCH_SIZE, *row_shape), np.dtype(dtype))
        self._graph.input.append(_make_value_info(name, tensor))
        return tensor

    def add_output(self, name: str, tensor: Tensor) -> None:
        self._graph.node.append(helper.make_node("Identity", [tensor.name], [name]))
        self._graph.output.append(_make_value_info(name, tensor))

    def add_node(self, op_type: str, *inputs: Operand, **attributes: Any) -> str:
        """Add a node with one output, and return the output's name."""
        input_names = [self._register_operand(operand) for operand in inputs]
        output_name = f"{op_type}:{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(op_type, input_names, [output_name], **attributes))
        return output_name

    def cast(self, tensor: Tensor, dtype: Any) -> Tensor:
        return Tensor(self.add_node("Cast", tensor, to=to_onnx_dtype(dtype)), tensor.shape, np.dtype(dtype))

    def make_shape(self, shape: Sequence[Any]) -> Operand:
        """Return `shape` as an int64 vector, which is computed at run time if it depends on the batch size.

        Raises:
            InputError: A symbolic size is not a constant multiple of the batch size.
        """
        is_symbolic = [jax.export.is_symbolic_dim(size) for size in shape]
        if not any(is_symbolic):
            return to_int64(shape)
        factors = []
        for size in shape:
            if not jax.export.is_symbolic_dim(size):
                factors.append(size)
                continue
            factor = size // _BATCH_SIZE
            if jax.export.is_symbolic_dim(factor) or factor * _BATCH_SIZE != size:
                raise InputError(
                    f"the policy cannot be exported, because it creates an array of shape {shape}. Each "
                    "dimension must be a constant, or a constant multiple of the number of rows"
                )
            factors.append(factor)
        batch_size = self.add_node("Shape", self._graph.input[0].name, end=1)
        multipliers = self.add_node("Where", np.array(is_symbolic), batch_size, to_int64([1]))
        return self.add_node("Mul", to_int64(factors), multipliers)

    def build_model(self) -> onnx.ModelProto:
        return helper.make_model(
            self._graph,
            opset_imports=[helper.make_opsetid("", _OPSET_VERSION)],
            ir_version=_IR_VERSION,
            producer_name="covey",
            producer_version=importlib.metadata.version("covey"),
        )

    def _register_operand(self, operand: Operand) -> str:
        """Return the name of `operand`. A constant is first added as an initializer."""
        if isinstance(operand, str):
            return operand
        if isinstance(operand, Tensor):
            return operand.name
        name = f"constant:{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(operand), name))
        return name


def _make_value_info(name: str, tensor: Tensor) -> onnx.ValueInfoProto:
    shape = [_BATCH_AXIS_NAME, *tensor.shape[1:]]
    return helper.make_tensor_value_info(name, to_onnx_dtype(tensor.dtype), shape)
