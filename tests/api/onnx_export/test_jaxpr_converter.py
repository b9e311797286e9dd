"""ONNX Runtime agrees with JAX on the operations that networks use."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest

from covey.onnx_export.graph_builder import GraphBuilder
from covey.onnx_export.jaxpr_converter import convert_function


def apply_activations(x):
    names = ["elu", "softplus", "mish", "hard_swish", "log_softmax"]
    return sum(getattr(jax.nn, name)(x) for name in names)


def apply_transcendental_functions(x):
    return jax.nn.gelu(x, approximate=False) + jnp.sin(x) * jnp.cos(x) + jnp.abs(x) ** 1.5


def apply_powers_and_rounding(x):
    powers = x**3 + (x + 9) ** -2
    return powers + jnp.floor(3 * x) + jnp.ceil(x) * jnp.sign(x) + x % 0.7 + jnp.round(x)


def apply_shape_operations(x):
    return jnp.stack([jnp.tile(x[1, ::2], 2), jnp.flip(x, (0, 1))[0], jnp.roll(x[2], 2), *x]).T


def apply_padding(x):
    return jnp.pad(x, ((1, 0), (2, 3)), constant_values=4).cumsum(1)


def apply_indexing(x):
    maxima = jnp.take_along_axis(x, x.argmax(0)[None], 0)
    return x[x.argmin(0)].sum(0) + maxima + x[[2, 0], [1, 3]].prod()


def apply_logical_operations(x):
    condition = (x > 0).any(0) ^ ~(x != x.min()).all(0)
    return jnp.where(condition, jnp.isfinite(x) & (x <= 1), x < 0)


def apply_pooling(x):
    image = x[..., None]
    return nn.avg_pool(image, (2, 3), (1, 2), "SAME") + nn.max_pool(image, (2, 2), (1, 2), "SAME")


def apply_products(x):
    return jnp.einsum("ab,cb->ca", x, x**2) + jnp.outer(x[:, 0], x[:, 1]) + x[0] @ x[1]


def apply_convolution(x):
    kernel = np.arange(12, dtype=np.float32).reshape(6, 1, 2)
    return jax.lax.conv_general_dilated(
        x[None], kernel, window_strides=(2,), padding=[(1, 2)], rhs_dilation=(2,), feature_group_count=3
    )


@pytest.mark.parametrize(
    "function",
    [
        apply_activations,
        apply_transcendental_functions,
        apply_powers_and_rounding,
        apply_shape_operations,
        apply_padding,
        apply_indexing,
        apply_logical_operations,
        apply_pooling,
        apply_products,
        apply_convolution,
    ],
)
def test_converted_function_matches_jax(function):
    batched_function = jax.vmap(function)
    x = np.random.default_rng(0).normal(size=(37, 3, 6)).astype(np.float32)
    graph = GraphBuilder()
    graph.add_output("y", convert_function(graph, batched_function, graph.add_input("x", (3, 6), np.float32)))

    session = onnxruntime.InferenceSession(graph.build_model().SerializeToString())
    (actual,) = session.run(None, {"x": x})

    np.testing.assert_allclose(actual, jax.jit(batched_function)(x), rtol=1e-4, atol=1e-5, strict=True)
