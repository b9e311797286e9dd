import jax
import jax.numpy as jnp
import numpy as np
import pytest

from covey.learners.networks.mlp import MLP, apply_dense
from jax_helpers import assert_trees_close, call_jitted


def test_mlp_init_gives_orthogonal_weights_scaled_by_gain():
    mlp = MLP((3, 8, 2), "tanh", output_gain=0.1)
    hidden_layer, output_layer = call_jitted(lambda: mlp.init(jax.random.key(0)))
    np.testing.assert_allclose(hidden_layer["w"] @ hidden_layer["w"].T, 2 * np.eye(3), atol=1e-5)
    np.testing.assert_allclose(output_layer["w"].T @ output_layer["w"], 0.01 * np.eye(2), atol=1e-6)


@pytest.mark.parametrize("make_jacobian", [jax.jacrev, jax.jacfwd])
@pytest.mark.parametrize("input_shape", [(5,), (7, 5), (3, 2, 5)])
def test_apply_dense_with_narrow_layer_has_jacobian_of_matmul(make_jacobian, input_shape):
    rng = np.random.default_rng(0)
    x = rng.normal(size=input_shape).astype(np.float32)
    layer = {"w": rng.normal(size=(5, 2)).astype(np.float32), "b": rng.normal(size=2).astype(np.float32)}

    def apply_layer(layer, x):
        return jnp.sin(apply_dense(layer, x))

    def apply_reference(layer, x):
        return jnp.sin(x @ layer["w"] + layer["b"])

    jacobians = call_jitted(make_jacobian(apply_layer, (0, 1)), layer, x)
    expected_jacobians = call_jitted(make_jacobian(apply_reference, (0, 1)), layer, x)
    assert_trees_close(jacobians, expected_jacobians, atol=1e-5)
