"""Convolution for each platform.

On a CPU, XLA's gradient of a convolution is very slow inside a loop, so this module computes convolutions
there as matrix products of image patches (im2col). Other platforms use XLA's convolution.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from covey.core.pytree import Array
from covey.learners.networks.mlp import LayerParams
from covey.learners.precision import apply_network_precision, cast_convolution_operand

# Takes a layer with a [K, K, C, filters] kernel, [N, H, W, C] images and a stride. It does not pad.
type ConvolveFunction = Callable[[LayerParams, jax.Array, int], jax.Array]

_CPU_BLOCK_SIZE = 16  # the number of images whose patches fit in the CPU's cache


def apply_with_platform_convolution(
    network: Callable[[ConvolveFunction, jax.Array], jax.Array], images: Array
) -> jax.Array:
    """Return `network(convolve, images)`, with the fastest `convolve` for the platform.

    `convolve` scales uint8 inputs to [0, 1].
    """

    def apply_in_blocks(images: jax.Array) -> jax.Array:
        if len(images) <= _CPU_BLOCK_SIZE:
            return network(_convolve_with_matmul, images)
        padding = [(0, -len(images) % _CPU_BLOCK_SIZE)] + [(0, 0)] * (images.ndim - 1)
        blocks = jnp.pad(images, padding).reshape(-1, _CPU_BLOCK_SIZE, *images.shape[1:])
        outputs = jax.lax.map(apply_in_blocks, blocks)
        return jax.lax.collapse(outputs, 0, 2)[: len(images)]

    def apply_with_xla(images: jax.Array) -> jax.Array:
        return network(_convolve_with_xla, images).astype(jnp.float32)

    with apply_network_precision():
        return jax.lax.platform_dependent(images, cpu=apply_in_blocks, default=apply_with_xla)


def _convolve_with_xla(layer: LayerParams, x: jax.Array, stride: int) -> jax.Array:
    y = jax.lax.conv_general_dilated(
        cast_convolution_operand(_to_float(x)),
        cast_convolution_operand(layer["w"]),
        (stride, stride),
        "VALID",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    return y + layer["b"].astype(y.dtype)


def _convolve_with_matmul(layer: LayerParams, x: jax.Array, stride: int) -> jax.Array:
    """Reduce a strided convolution to one of stride 1, by applying space-to-depth to the kernel and `x`."""
    filters = jnp.moveaxis(layer["w"], -1, 0)
    kernel = jnp.moveaxis(_space_to_depth(filters, stride), 0, -1)
    return _convolve_unit_stride(kernel, layer["b"], _space_to_depth(x, stride))


def _space_to_depth(x: jax.Array, block_size: int) -> jax.Array:
    """Move each square of `block_size` × `block_size` pixels of [N, H, W, C] into the channel axis."""
    height = x.shape[1] // block_size
    width = x.shape[2] // block_size
    cropped = x[:, : height * block_size, : width * block_size]
    blocks = cropped.reshape(len(x), height, block_size, width, block_size, -1)
    return blocks.swapaxes(2, 3).reshape(len(x), height, width, -1)


def _extract_patches(x: jax.Array, kernel_size: int) -> jax.Array:
    """Return the patches of [N, H, W, C] as floats of shape [N × positions, kernel_size² × C]."""
    height = x.shape[1] - kernel_size + 1
    width = x.shape[2] - kernel_size + 1
    shifted = [x[:, i : i + height, j : j + width] for i in range(kernel_size) for j in range(kernel_size)]
    return _to_float(jax.lax.collapse(jnp.concatenate(shifted, axis=-1), 0, 3))


def _to_float(x: jax.Array) -> jax.Array:
    return x / jnp.float32(255) if x.dtype == jnp.uint8 else x


@jax.custom_vjp
def _convolve_unit_stride(kernel: jax.Array, bias: jax.Array, x: jax.Array) -> jax.Array:
    kernel_size = len(kernel)
    y = _extract_patches(x, kernel_size) @ jax.lax.collapse(kernel, 0, 3) + bias
    return y.reshape(len(x), x.shape[1] - kernel_size + 1, x.shape[2] - kernel_size + 1, -1)


def _convolve_unit_stride_forward(
    kernel: jax.Array, bias: jax.Array, x: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    # The backward pass extracts the patches again, which costs less than saving them.
    return _convolve_unit_stride(kernel, bias, x), (kernel, x)


def _convolve_unit_stride_backward(
    residuals: tuple[jax.Array, jax.Array], dy: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    kernel, x = residuals
    kernel_size = len(kernel)
    dy = jax.lax.collapse(dy, 0, 3)
    barrier = jax.lax.optimization_barrier  # keeps XLA from undoing each rearrangement
    # Multiplying by the identity transposes several times faster than XLA's own transpose.
    dy_transposed = barrier(barrier(jnp.eye(dy.shape[1], dtype=dy.dtype)) @ dy.T)
    d_kernel = barrier(dy_transposed @ _extract_patches(x, kernel_size)).T.reshape(kernel.shape)
    d_bias = barrier(jnp.ones(len(dy), dy.dtype)) @ dy
    if x.dtype == jnp.uint8:
        return d_kernel, d_bias, None
    scatter_patches = jax.linear_transpose(lambda x: _extract_patches(x, kernel_size), x)
    (dx,) = scatter_patches(dy @ jax.lax.collapse(kernel, 0, 3).T)
    return d_kernel, d_bias, dx


_convolve_unit_stride.defvjp(_convolve_unit_stride_forward, _convolve_unit_stride_backward)
