"""Conversion of a JAX function to ONNX nodes. Values that do not depend on the inputs become constants."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from covey.core.errors import InputError
from covey.core.pytree import PyTree
from covey.onnx_export.elementwise_rules import ELEMENTWISE_RULES
from covey.onnx_export.graph_builder import GraphBuilder, Tensor
from covey.onnx_export.lowering_context import LoweringContext, TypedOperand, UnsupportedVariantError
from covey.onnx_export.reduction_rules import REDUCTION_RULES
from covey.onnx_export.shape_rules import SHAPE_RULES

_LOWERING_RULES = ELEMENTWISE_RULES | SHAPE_RULES | REDUCTION_RULES
_CALL_PRIMITIVES = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
_IDENTITY_PRIMITIVES = ("stop_gradient", "copy", "copy_p", "optimization_barrier", "name")


def convert_function(graph: GraphBuilder, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Trace `function`, and add the equivalent nodes to `graph`.

    Args:
        graph: The graph to extend.
        function: A function that JAX can trace.
        *arguments: Its arguments, as pytrees of `Tensor`.

    Returns:
        Its result, as a pytree of `Tensor`.

    Raises:
        InputError: `function` uses a primitive that has no lowering rule.
    """
    argument_shapes = jax.tree.map(lambda tensor: jax.ShapeDtypeStruct(tensor.shape, tensor.dtype), arguments)
    jaxpr, result_shapes = jax.make_jaxpr(function, return_shape=True)(*argument_shapes)
    results = _convert_jaxpr(graph, jaxpr, jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(result_shapes), results)


def _convert_jaxpr(
    graph: GraphBuilder, program: Any, arguments: Sequence[TypedOperand]
) -> list[TypedOperand]:
    """Convert `program`, which is a `Jaxpr` or a `ClosedJaxpr`, and return its outputs."""
    jaxpr = getattr(program, "jaxpr", program)
    constants = map(np.asarray, getattr(program, "consts", ()))
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def get_value(atom: Any) -> TypedOperand:
        is_literal = hasattr(atom, "val")
        return np.asarray(atom.val, atom.aval.dtype) if is_literal else values[atom]

    for equation in _eliminate_dead_code(jaxpr):
        operands = [get_value(atom) for atom in equation.invars]
        values.update(zip(equation.outvars, _convert_equation(graph, equation, operands)))
    return [get_value(atom) for atom in jaxpr.outvars]


def _eliminate_dead_code(jaxpr: Any) -> list[Any]:
    """Return the equations that the outputs depend on. `act` also computes values that only training uses."""
    live_ids = set(map(id, jaxpr.outvars))
    live_equations = []
    for equation in reversed(jaxpr.eqns):
        if live_ids.intersection(map(id, equation.outvars)):
            live_ids.update(map(id, equation.invars))
            live_equations.append(equation)
    return live_equations[::-1]


def _convert_equation(
    graph: GraphBuilder, equation: Any, operands: list[TypedOperand]
) -> Sequence[TypedOperand]:
    primitive = equation.primitive
    params = equation.params
    if primitive.name in _IDENTITY_PRIMITIVES:
        return operands
    if primitive.name in _CALL_PRIMITIVES:
        return _convert_jaxpr(graph, params.get("jaxpr") or params["call_jaxpr"], operands)
    if params.get("branches_platforms"):
        # This is `platform_dependent`. Its last branch is the default, and its first operand selects one.
        return _convert_jaxpr(graph, params["branches"][-1], operands[1:])

    outputs = [variable.aval for variable in equation.outvars]
    has_symbolic_shape = any(jax.export.is_symbolic_dim(size) for output in outputs for size in output.shape)
    if has_symbolic_shape or any(isinstance(operand, Tensor) for operand in operands):
        return _lower_primitive(primitive.name, LoweringContext(graph, params, outputs), operands)
    with jax.enable_x64(any(value.dtype.itemsize == 8 for value in [*operands, *outputs])):
        constants = primitive.bind(*operands, **params)
    if not primitive.multiple_results:
        constants = [constants]
    return [np.asarray(constant) for constant in constants]


def _lower_primitive(name: str, context: LoweringContext, operands: list[TypedOperand]) -> list[Tensor]:
    if any(output.dtype.name == "bfloat16" for output in context.outputs):
        raise _make_unsupported_error(f"{name} in bfloat16")
    if name not in _LOWERING_RULES:
        raise _make_unsupported_error(name)
    try:
        output_names = _LOWERING_RULES[name](context, *operands)
    except UnsupportedVariantError as error:
        raise _make_unsupported_error(f"{name} {error}") from None
    if isinstance(output_names, str):
        output_names = [output_names]
    return [
        Tensor(output_name, output.shape, output.dtype)
        for output_name, output in zip(output_names, context.outputs)
    ]


def _make_unsupported_error(operation: str) -> InputError:
    return InputError(
        f"the policy cannot be exported, because it uses JAX's {operation}, which has no conversion to ONNX"
    )
