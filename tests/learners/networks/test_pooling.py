import jax
import numpy as np
import pytest

from covey.learners.networks import pooling


@pytest.mark.parametrize("shape", [(2, 8, 7, 3), (1, 1, 2, 1)])
def test_max_pool_for_gpu_matches_reduce_window_and_its_gradient_has_no_scatter(shape, monkeypatch):
    images = np.random.default_rng(0).normal(size=shape).astype(np.float32)

    def trace_pool(platform):
        def pool_with_gradient(x):
            pooled, compute_gradient = jax.vjp(lambda x: pooling.apply_max_pool(x, size=3, stride=2), x)
            return pooled, compute_gradient(pooled)

        monkeypatch.setattr(pooling, "get_platform", lambda: platform)
        return jax.jit(pool_with_gradient).trace(images)

    gpu_program = trace_pool("gpu")
    cpu_program = trace_pool("cpu")

    pooled, gradient = gpu_program.lower().compile()(images)
    expected_pooled, expected_gradient = cpu_program.lower().compile()(images)
    np.testing.assert_array_equal(pooled, expected_pooled)
    np.testing.assert_allclose(gradient, expected_gradient, rtol=1e-6)
    assert "scatter" in str(cpu_program.jaxpr)
    assert "scatter" not in str(gpu_program.jaxpr)
