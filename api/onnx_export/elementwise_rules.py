"""Lowering rules for JAX's elementwise primitives."""

from covey.onnx_export.graph_builder import Operand
from covey.onnx_export.lowering_context import (
    LoweringContext,
    LoweringRule,
    TypedOperand,
    UnsupportedVariantError,
)

_OP_TYPES_BY_PRIMITIVE = {
    "abs": "Abs",
    "add": "Add",
    "add_any": "Add",
    "ceil": "Ceil",
    "cos": "Cos",
    "div": "Div",
    "eq": "Equal",
    "erf": "Erf",
    "exp": "Exp",
    "floor": "Floor",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "log": "Log",
    "logistic": "Sigmoid",
    "lt": "Less",
    "max": "Max",
    "min": "Min",
    "mul": "Mul",
    "neg": "Neg",
    "pow": "Pow",
    "sign": "Sign",
    "sin": "Sin",
    "sqrt": "Sqrt",
    "sub": "Sub",
    "tanh": "Tanh",
}


def _make_direct_rule(op_type: str) -> LoweringRule:
    def lower(context: LoweringContext, *operands: Operand) -> str:
        return context.emit(op_type, *operands)

    return lower


def _make_logical_rule(op_type: str) -> LoweringRule:
    """Create a rule that uses the logical operator for booleans, and the bitwise one for integers."""

    def lower(context: LoweringContext, *operands: Operand) -> str:
        return context.emit(op_type if context.output.dtype == bool else f"Bitwise{op_type}", *operands)

    return lower


def _lower_is_finite(context: LoweringContext, x: Operand) -> str:
    is_non_finite = context.emit("Or", context.emit("IsInf", x), context.emit("IsNaN", x))
    return context.emit("Not", is_non_finite)


def _lower_integer_pow(context: LoweringContext, x: Operand) -> str:
    exponent = context.params["y"]
    product = context.cast(context.make_scalar(1))
    for _ in range(abs(exponent)):
        product = context.emit("Mul", product, x)
    if exponent < 0:
        return context.emit("Div", context.make_scalar(1), product)
    return product


def _lower_round(context: LoweringContext, x: Operand) -> str:
    if context.params["rounding_method"].name != "TO_NEAREST_EVEN":
        raise UnsupportedVariantError("with ties away from zero")
    return context.emit("Round", x)


def _lower_select(context: LoweringContext, selector: TypedOperand, *cases: TypedOperand) -> str:
    if selector.dtype != bool:
        raise UnsupportedVariantError("with more than two cases")
    numeric_cases = [context.cast_bool_to_int(case) for case in cases]
    return context.cast(context.emit("Where", selector, numeric_cases[1], numeric_cases[0]))


ELEMENTWISE_RULES: dict[str, LoweringRule] = {
    **{primitive: _make_direct_rule(op_type) for primitive, op_type in _OP_TYPES_BY_PRIMITIVE.items()},
    "and": _make_logical_rule("And"),
    "not": _make_logical_rule("Not"),
    "or": _make_logical_rule("Or"),
    "xor": _make_logical_rule("Xor"),
    "clamp": lambda context, low, x, high: context.emit("Min", context.emit("Max", x, low), high),
    "convert_element_type": LoweringContext.cast,
    "erfc": lambda context, x: context.emit("Sub", context.make_scalar(1), context.emit("Erf", x)),
    "expm1": lambda context, x: context.emit("Sub", context.emit("Exp", x), context.make_scalar(1)),
    "integer_pow": _lower_integer_pow,
    "is_finite": _lower_is_finite,
    "log1p": lambda context, x: context.emit("Log", context.emit("Add", x, context.make_scalar(1))),
    "ne": lambda context, x, y: context.emit("Not", context.emit("Equal", x, y)),
    "rem": lambda context, x, y: context.emit("Mod", x, y, fmod=1),
    "round": _lower_round,
    "rsqrt": lambda context, x: context.emit("Reciprocal", context.emit("Sqrt", x)),
    "select_n": _lower_select,
    "square": lambda context, x: context.emit("Mul", x, x),
}
