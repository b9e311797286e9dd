"""The `Network` interface, a multilayer perceptron, and the dense layers that other networks share."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from covey.core.devices import get_platform
from covey.core.pytree import Array, PyTree
from covey.core.setting_types import StoredDefault
from covey.learners.precision import apply_network_precision

Activation = Literal["tanh", "relu"]

type LayerParams = dict[str, jax.Array]  # "w": [..., outputs] weights, and "b": [outputs] biases

RELU_GAIN = 2**0.5

_SIMD_WIDTH = 16  # float32 values in one vector register


class Network(Protocol):
    """A stateless network, whose parameters are a pytree that the caller holds."""

    @property
    def size(self) -> int:
        """The number of outputs."""

    def init(self, key: jax.Array) -> PyTree:
        """Return initial parameters."""

    def apply(self, params: PyTree, inputs: PyTree, /) -> jax.Array:
        """Map [*batch, ...] inputs to [*batch, size] outputs."""


@dataclass(frozen=True)
class MLP:
    """A multilayer perceptron with orthogonal initialization and a linear output layer."""

    layer_sizes: tuple[int, ...]  # the input size, each hidden size, and the output size
    activation: Activation  # the name of a function in `jax.nn`
    output_gain: float = 1.0
    has_gradient_at_zero: Annotated[bool, StoredDefault(False)] = True  # for ReLU; see `_relu`

    @property
    def size(self) -> int:
        return self.layer_sizes[-1]

    def init(self, key: jax.Array) -> list[LayerParams]:
        shapes = list(itertools.pairwise(self.layer_sizes))
        hidden_gains = [RELU_GAIN] * (len(shapes) - 1)
        return init_orthogonal_layers(key, shapes, [*hidden_gains, self.output_gain])

    def apply(self, params: list[LayerParams], inputs: Array) -> jax.Array:
        """Map [*batch, input size] to [*batch, size]."""
        x = inputs.reshape(-1, self.layer_sizes[0])
        activate = getattr(jax.nn, self.activation)
        if self.activation == "relu" and self.has_gradient_at_zero:
            activate = _relu
        for layer in params[:-1]:
            x = activate(apply_dense(layer, x))
        return apply_dense(params[-1], x).reshape(*inputs.shape[:-1], self.size)


@dataclass(frozen=True)
class NetworkWithHead:
    """A `body` followed by a `head`. Their parameters are stored under the keys "body" and "top"."""

    body: Network
    head: Network

    @property
    def size(self) -> int:
        return self.head.size

    def init(self, key: jax.Array) -> PyTree:
        body_key, head_key = jax.random.split(key)
        return {"body": self.body.init(body_key), "top": self.head.init(head_key)}

    def apply(self, params: PyTree, inputs: PyTree) -> jax.Array:
        features = self.body.apply(params["body"], inputs)
        return self.head.apply(params["top"], features)


@jax.custom_jvp
def _relu(x: jax.Array) -> jax.Array:
    """ReLU with a slope of 1 at 0. With a slope of 0, no hidden unit could learn from inputs of all zeros."""
    return jnp.maximum(x, 0)


_relu.defjvps(lambda dx, _, x: jax.lax.select(x >= 0, dx, jax.lax.full_like(dx, 0)))


def init_orthogonal_layers(
    key: jax.Array, shapes: Sequence[tuple[int, ...]], gains: Sequence[float]
) -> list[LayerParams]:
    """Initialize layers with orthogonal weights and zero biases.

    Args:
        key: The PRNG key for all the layers.
        shapes: The shape of each layer's weights. The last axis is the layer's outputs.
        gains: The factor that scales each layer's weights.
    """
    sizes = [math.prod(shape) for shape in shapes]
    # One sample covers all layers, because each call of `normal` takes about 0.1 s to compile.
    samples = jax.random.normal(key, (sum(sizes),), jnp.float32)
    samples_by_layer = jnp.split(samples, np.cumsum(sizes)[:-1])
    weights_by_layer = [
        _orthogonalize(layer_samples.reshape(-1, shape[-1])).reshape(shape)
        for layer_samples, shape in zip(samples_by_layer, shapes)
    ]
    return [
        {"w": gain * weights, "b": jnp.zeros(weights.shape[-1], jnp.float32)}
        for weights, gain in zip(weights_by_layer, gains)
    ]


def _orthogonalize(matrix: jax.Array) -> jax.Array:
    """Return the nearest matrix with orthonormal rows or columns.

    For a Gaussian `matrix`, the result is uniformly distributed over all such matrices.
    """
    u, _, vt = jnp.linalg.svd(matrix, full_matrices=False)
    return u @ vt


def apply_dense(layer: LayerParams, x: Array) -> jax.Array:
    """Apply an affine layer, mapping [*batch, inputs] to [*batch, outputs]."""
    is_narrow = layer["w"].shape[1] < _SIMD_WIDTH and get_platform() == "cpu"
    matmul = _narrow_matmul if is_narrow else jnp.matmul
    with apply_network_precision():
        return matmul(x, layer["w"]) + layer["b"]


_narrow_matmul = jax.custom_jvp(jnp.matmul)


@_narrow_matmul.defjvp
def _compute_narrow_matmul_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Compute the JVP of `x @ w` so that the gradient of `w` becomes `(dy.T @ x).T`.

    On a CPU, the usual `x.T @ dy` takes as long for two outputs as for 64.
    """
    x, w = primals
    dx, dw = tangents
    barrier = jax.lax.optimization_barrier  # keeps XLA from folding each transpose back into the matmul
    transposed_term = barrier(jnp.tensordot(barrier(dw.T), x, (1, -1)))
    weight_term = jnp.moveaxis(transposed_term, 0, -1)
    return x @ w, dx @ w + weight_term
