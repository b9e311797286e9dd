"""Which traced programs are better left to the host loop. On a CPU the choice does not change the result."""

import math
from collections.abc import Iterator

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

_CALLBACK_PRIMITIVES = {"pure_callback", "io_callback", "debug_callback"}
# On a CPU, the gradient of a convolution is 10 to 30 times slower inside a loop.
_SLOW_CPU_PRIMITIVES = {"conv_general_dilated"}

# The host loop adds a millisecond to a round, but runs chunks, and PPO's two networks, on separate cores.
_MAX_SINGLE_CORE_ROUND_SECONDS = 5e-3

# A rough model of one core.
_SECONDS_PER_OPERATION = 2e-8
_SECONDS_PER_ELEMENT = 1e-10
_SECONDS_PER_MULTIPLY_ADD = 4e-11
_IN_PLACE_PRIMITIVES = {"scatter", "dynamic_update_slice"}


def calls_python(jaxpr: Jaxpr) -> bool:
    """Return whether the program has a callback to Python."""
    operations = _iterate_operations(jaxpr, repeat_count=1)
    return any(equation.primitive.name in _CALLBACK_PRIMITIVES for equation, _ in operations)


def is_faster_in_host_loop(jaxpr: Jaxpr, platform: str, has_idle_cores: bool) -> bool:
    """Return whether the program would be slower with many rounds in a dispatch.

    Args:
        jaxpr: The traced program.
        platform: The platform on which it would run.
        has_idle_cores: Whether the process has cores that no other seed or device uses.
    """
    if platform != "cpu":
        return False
    operations = list(_iterate_operations(jaxpr, repeat_count=1))
    primitives = {equation.primitive.name for equation, _ in operations}
    round_seconds = sum(_estimate_seconds(equation) * repeat_count for equation, repeat_count in operations)
    is_round_long = round_seconds > _MAX_SINGLE_CORE_ROUND_SECONDS
    return bool(primitives & _SLOW_CPU_PRIMITIVES) or (has_idle_cores and is_round_long)


def _iterate_operations(jaxpr: Jaxpr, repeat_count: int) -> Iterator[tuple[JaxprEqn, int]]:
    """Yield each innermost equation with the number of times that it runs. A `while` body counts once."""
    for equation in jaxpr.eqns:
        inner_jaxprs = list(jaxprs_in_params(equation.params))
        length = equation.params["length"] if equation.primitive.name == "scan" else 1
        for inner_jaxpr in inner_jaxprs:
            yield from _iterate_operations(inner_jaxpr, repeat_count * length)
        if not inner_jaxprs:
            yield equation, repeat_count


def _estimate_seconds(equation: JaxprEqn) -> float:
    if equation.primitive.name in _IN_PLACE_PRIMITIVES:
        return _SECONDS_PER_OPERATION
    element_count = sum(getattr(variable.aval, "size", 0) for variable in equation.outvars)
    seconds_per_element = _SECONDS_PER_ELEMENT
    if equation.primitive.name == "dot_general":
        (contracted_axes, _), _ = equation.params["dimension_numbers"]
        left_shape = getattr(equation.invars[0].aval, "shape", ())
        seconds_per_element += _SECONDS_PER_MULTIPLY_ADD * math.prod(
            left_shape[axis] for axis in contracted_axes
        )
    return _SECONDS_PER_OPERATION + element_count * seconds_per_element
