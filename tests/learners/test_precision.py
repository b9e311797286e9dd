"""The setting `precision` applies to the networks' matrix products, and to nothing else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from covey.learners.networks.cnn import NatureCNN
from covey.learners.networks.mlp import apply_dense
from covey.learners.networks.user_network import UserNetwork
from covey.learners.precision import trace_with_precision

ABOVE_ONE = 1 + 2**-10  # which bfloat16 rounds to 1


@pytest.mark.parametrize(("precision", "expected"), [("float32", ABOVE_ONE), ("bfloat16", 1)])
def test_precision_rounds_networks_and_no_other_product(precision, expected):
    inputs = np.full((4, 4), ABOVE_ONE, np.float32)
    identity = np.eye(4, dtype=np.float32)
    user_network = UserNetwork((lambda key, x: identity, lambda w, x: x @ w), inputs[:1], "network")

    @jax.jit
    def compute_products(x):
        with trace_with_precision(precision):
            dense_output = apply_dense({"w": identity, "b": 0}, x)
            user_output = user_network.apply(user_network.init(jax.random.key(0)), x)
            return dense_output, user_output, jnp.matmul(x, identity, precision="float32"), x @ identity

    dense_output, user_output, reference, other_output = compute_products(inputs)

    np.testing.assert_array_equal(dense_output, expected)
    np.testing.assert_array_equal(user_output, expected)
    np.testing.assert_array_equal(other_output, reference)


@pytest.mark.parametrize(("precision", "dtype"), [("float32", "f32"), ("bfloat16", "bf16")])
def test_cnn_gradient_for_gpu_uses_native_convolutions_of_that_precision(precision, dtype):
    cnn = NatureCNN((4, 36, 36))
    params = jax.eval_shape(cnn.init, jax.random.key(0))
    images = np.zeros((2, 4, 36, 36), np.uint8)

    with trace_with_precision(precision):
        traced = jax.jit(jax.grad(lambda params: cnn.apply(params, images).sum())).trace(params)
    lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()

    convolutions = [line for line in lines if "stablehlo.convolution" in line]
    assert len(convolutions) == 8  # three forward, three for the kernels and two for the inputs
    assert all(line.endswith(f"x{dtype}>") for line in convolutions)


def test_train_bfloat16_changes_the_result_and_is_stored(train):
    default_run = train("CartPole-v1")
    rounded_run = train("CartPole-v1", precision="bfloat16")

    assert rounded_run.config["precision"] == "bfloat16"
    assert rounded_run.summary["params_sha256"] != default_run.summary["params_sha256"]
