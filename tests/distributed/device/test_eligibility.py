import jax
import jax.numpy as jnp
import pytest

from covey.distributed.device.eligibility import is_faster_in_host_loop


def trace_matmul_loop(length):
    def multiply_repeatedly(x):
        return jax.lax.scan(lambda x, _: (x @ x, None), x, length=length)

    return jax.make_jaxpr(multiply_repeatedly)(jax.ShapeDtypeStruct((64, 64), jnp.float32)).jaxpr


@pytest.mark.parametrize(
    ("length", "platform", "has_idle_cores", "expected"),
    [
        (10, "cpu", True, False),
        (10_000, "cpu", True, True),
        (10_000, "cpu", False, False),
        (10_000, "gpu", True, False),
    ],
)
def test_long_round_needs_host_loop_only_on_cpu_with_idle_cores(length, platform, has_idle_cores, expected):
    assert is_faster_in_host_loop(trace_matmul_loop(length), platform, has_idle_cores) == expected


@pytest.mark.parametrize(("platform", "expected"), [("cpu", True), ("gpu", False)])
def test_convolution_needs_host_loop_only_on_cpu(platform, expected):
    signal = jax.ShapeDtypeStruct((8,), jnp.float32)

    jaxpr = jax.make_jaxpr(jnp.convolve)(signal, signal).jaxpr

    assert is_faster_in_host_loop(jaxpr, platform, has_idle_cores=False) == expected
