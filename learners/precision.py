"""The precision of the networks' matrix products. All other arithmetic, such as env physics, is float32."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Literal

import jax
import jax.numpy as jnp

from covey.core.devices import get_platform

Precision = Literal["float32", "tf32", "bfloat16"]

_traced_precision = contextvars.ContextVar[Precision]("precision", default="float32")


@contextlib.contextmanager
def trace_with_precision(precision: Precision) -> Iterator[None]:
    """Set the precision of the networks that this thread traces during the block."""
    token = _traced_precision.set(precision)
    try:
        yield
    finally:
        _traced_precision.reset(token)


def apply_network_precision() -> contextlib.AbstractContextManager[None]:
    """Return a context in which JAX's matrix products have the precision of `trace_with_precision`."""
    precision = _traced_precision.get()
    if precision == "bfloat16":
        return jax.default_matmul_precision("BF16_BF16_F32")
    if precision == "tf32" and get_platform() != "cpu":  # a CPU has no such format, and uses float32
        return jax.default_matmul_precision("tensorfloat32")
    return contextlib.nullcontext()


def cast_convolution_operand(operand: jax.Array) -> jax.Array:
    """Round to bfloat16 if that is the precision, since convolutions ignore that value of JAX's option."""
    return operand.astype(jnp.bfloat16) if _traced_precision.get() == "bfloat16" else operand
