import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box

from covey import InputError
from covey.core.pytree import flatten_with_paths
from covey.envs.base.spaces import SpaceLayout
from covey.learners.networks import cnn, convolution_kernels
from jax_helpers import call_jitted


def make_network(image_shape, name="auto"):
    (leaf,) = SpaceLayout(Box(0, 255, image_shape, np.uint8), "observation").leaves
    return cnn.make_cnn(leaf, name)


def get_param_shapes(network):
    return jax.eval_shape(lambda: network.init(jax.random.key(0)))


@pytest.mark.parametrize(
    ("image_shape", "batch_size"),
    [((4, 84, 84), 2), ((39, 50, 3), 19), pytest.param((2, 9, 7, 3), 3, marks=pytest.mark.slow)],
)
def test_cnn_output_and_gradient_match_xla_convolution(image_shape, batch_size, monkeypatch):
    network = make_network(image_shape)
    rng = np.random.default_rng(0)

    def sample_weights(leaf):
        fan_in = np.prod(leaf.shape[:-1])
        return rng.normal(0, fan_in**-0.5, leaf.shape).astype(np.float32)

    params = jax.tree.map(sample_weights, get_param_shapes(network))
    images = rng.integers(256, size=(batch_size, *image_shape), dtype=np.uint8)

    def compute_loss_and_gradient():
        # JAX caches traces by function, so each call needs a new function to see the patched convolution.
        def compute_loss(params, images):
            return jnp.sin(network.apply(params, images)).mean()

        return flatten_with_paths(call_jitted(jax.value_and_grad(compute_loss), params, images))

    def apply_with_xla(apply_torso, images):
        return apply_torso(convolution_kernels._convolve_with_xla, images)

    results = compute_loss_and_gradient()
    monkeypatch.setattr(cnn, "apply_with_platform_convolution", apply_with_xla)
    for path, expected in compute_loss_and_gradient().items():
        np.testing.assert_allclose(results[path], expected, atol=1e-4 * abs(expected).max(), err_msg=path)


@pytest.mark.parametrize(
    ("image_shape", "name", "expected_count"),
    [((4, 84, 84), "auto", 1_684_128), ((84, 84, 4), "nature", 1_684_128), ((64, 64, 3), "impala", 622_144)],
)
def test_cnn_parameter_count_matches_published_architecture(image_shape, name, expected_count):
    param_shapes = get_param_shapes(make_network(image_shape, name))
    assert sum(leaf.size for leaf in jax.tree.leaves(param_shapes)) == expected_count


def test_make_cnn_auto_selects_impala_below_36_pixels():
    assert isinstance(make_network((36, 36)), cnn.NatureCNN)
    assert isinstance(make_network((35, 90)), cnn.ImpalaCNN)


def test_make_cnn_nature_below_36_pixels_raises():
    with pytest.raises(InputError, match="needs a height and width of at least 36 pixels"):
        make_network((35, 90), "nature")
