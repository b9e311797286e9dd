"""Max pooling whose gradient is both deterministic and parallel on a GPU."""

import functools

import jax
import jax.numpy as jnp

from covey.core.devices import get_platform


def apply_max_pool(x: jax.Array, size: int, stride: int) -> jax.Array:
    """Take the maximum of each `size` × `size` window of [N, H, W, C] images, with "SAME" padding."""
    window_shape = (1, size, size, 1)
    strides = (1, stride, stride, 1)
    if get_platform() != "gpu":
        return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window_shape, strides, "SAME")

    # The gradient of `reduce_window` is a scatter, which under `xla_gpu_deterministic_ops` may become a loop
    # with an iteration for each element. The gradient of a slice is a pad.
    x = jnp.pad(x, jax.lax.padtype_to_pads(x.shape, window_shape, strides, "SAME"), constant_values=-jnp.inf)
    for axis in (1, 2):
        start_count = x.shape[axis] - size + 1
        slices = [
            jax.lax.slice_in_dim(x, offset, offset + start_count, stride, axis) for offset in range(size)
        ]
        x = functools.reduce(jnp.maximum, slices)
    return x
