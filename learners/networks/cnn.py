"""Convolutional networks that encode an image as a feature vector."""

import itertools
import math
from abc import ABC, abstractmethod
from typing import Literal

import jax
import jax.numpy as jnp

from covey.core.errors import InputError
from covey.core.pytree import Array
from covey.envs.base.spaces import SpaceLeaf, find_pixel_axes
from covey.learners.networks.convolution_kernels import ConvolveFunction, apply_with_platform_convolution
from covey.learners.networks.mlp import RELU_GAIN, LayerParams, apply_dense, init_orthogonal_layers
from covey.learners.networks.pooling import apply_max_pool

CNNName = Literal["auto", "nature", "impala"]


class CNN(ABC):
    """Convolutional layers, then one dense layer. Every axis but the height and width counts as channels."""

    size: int  # the number of output features

    def __init__(self, image_shape: tuple[int, ...]) -> None:
        self._image_shape = image_shape
        self._pixel_axes = find_pixel_axes(image_shape)
        self._height, self._width = (image_shape[axis] for axis in self._pixel_axes)
        self._channel_count = math.prod(image_shape) // (self._height * self._width)

    def init(self, key: jax.Array) -> list[LayerParams]:
        kernel_shapes = self._get_kernel_shapes()
        output_pixels = self._get_output_length(self._height) * self._get_output_length(self._width)
        output_channels = kernel_shapes[-1][-1]
        shapes = [*kernel_shapes, (output_pixels * output_channels, self.size)]
        return init_orthogonal_layers(key, shapes, self._get_gains(len(shapes)))

    def apply(self, params: list[LayerParams], images: Array) -> jax.Array:
        """Map [*batch, *image_shape] to [*batch, size]."""

        def apply_torso(convolve: ConvolveFunction, x: jax.Array) -> jax.Array:
            x = jnp.moveaxis(x, self._pixel_axes, (1, 2)).reshape(len(x), self._height, self._width, -1)
            x = jax.nn.relu(self._apply_convolutions(convolve, params[:-1], x))
            return x.reshape(len(x), -1)

        activations = apply_with_platform_convolution(apply_torso, images.reshape(-1, *self._image_shape))
        features = jax.nn.relu(apply_dense(params[-1], activations))
        batch_shape = images.shape[: -len(self._image_shape)]
        return features.reshape(*batch_shape, self.size)

    def _get_gains(self, layer_count: int) -> list[float]:
        """Return the initialization gain of each layer, including the dense layer."""
        return [RELU_GAIN] * layer_count

    @abstractmethod
    def _get_kernel_shapes(self) -> list[tuple[int, ...]]:
        """Return the (height, width, input channels, output channels) of each kernel."""

    @abstractmethod
    def _get_output_length(self, input_length: int) -> int:
        """Return the height or width after the convolutions, given the image's."""

    @abstractmethod
    def _apply_convolutions(
        self, convolve: ConvolveFunction, layers: list[LayerParams], x: jax.Array
    ) -> jax.Array:
        """Apply the convolutional layers to [N, H, W, C] images, without the final activation."""


class NatureCNN(CNN):
    """The network of Mnih et al. 2015."""

    size = 512
    min_side_length = 36

    def _get_kernel_shapes(self) -> list[tuple[int, ...]]:
        return [(8, 8, self._channel_count, 32), (4, 4, 32, 64), (3, 3, 64, 64)]

    def _get_output_length(self, input_length: int) -> int:
        return (input_length // 4 - 1) // 2 - 3

    def _apply_convolutions(
        self, convolve: ConvolveFunction, layers: list[LayerParams], x: jax.Array
    ) -> jax.Array:
        x = jax.nn.relu(convolve(layers[0], x, 4))
        x = jax.nn.relu(convolve(layers[1], x, 2))
        return convolve(layers[2], x, 1)


class ImpalaCNN(CNN):
    """The network of Espeholt et al. 2018, figure 3.

    Each of its three stages has five layers: a convolution, which a max-pool follows, and two residual blocks
    of two convolutions.
    """

    size = 256

    def _get_kernel_shapes(self) -> list[tuple[int, ...]]:
        channel_counts = [self._channel_count] + [16] * 5 + [32] * 10
        return [(3, 3, inputs, outputs) for inputs, outputs in itertools.pairwise(channel_counts)]

    def _get_gains(self, layer_count: int) -> list[float]:
        # Each residual branch starts small. Otherwise the activations would grow with every block.
        stage_gains = [1, RELU_GAIN, 0.25, RELU_GAIN, 0.25]
        return [*stage_gains * 3, RELU_GAIN]

    def _get_output_length(self, input_length: int) -> int:
        return math.ceil(input_length / 8)

    def _apply_convolutions(
        self, convolve: ConvolveFunction, layers: list[LayerParams], x: jax.Array
    ) -> jax.Array:
        def convolve_padded(layer_index: int, x: jax.Array) -> jax.Array:
            return convolve(layers[layer_index], jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), 1)

        for stage_start in (0, 5, 10):
            x = convolve_padded(stage_start, x)
            x = apply_max_pool(x, size=3, stride=2)
            for block_start in (stage_start + 1, stage_start + 3):
                residual = convolve_padded(block_start, jax.nn.relu(x))
                x += convolve_padded(block_start + 1, jax.nn.relu(residual))
        return x


def make_cnn(image_leaf: SpaceLeaf, name: CNNName) -> CNN:
    """Create the named CNN. "auto" is the Nature CNN, which is far cheaper, unless the image is too small."""
    shape = image_leaf.shape
    is_large_enough = min(shape[axis] for axis in find_pixel_axes(shape)) >= NatureCNN.min_side_length
    if name == "nature" and not is_large_enough:
        raise InputError(
            f"cnn='nature' needs a height and width of at least {NatureCNN.min_side_length} pixels, but "
            f"{image_leaf.name} has shape {shape}. Use cnn='impala'."
        )
    if name == "impala" or not is_large_enough:
        return ImpalaCNN(shape)
    return NatureCNN(shape)
