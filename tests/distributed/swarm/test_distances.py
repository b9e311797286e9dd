import jax
import numpy as np
import pytest

from covey.distributed.swarm.distances import balanced_distance, euclidean_distance

SIGNAL = np.random.default_rng(0).integers(0, 100, (2, 16, 2))


@pytest.mark.parametrize(
    ("offset", "unit", "dtype", "is_compiled"),
    [
        (1.8e9, 30, np.float64, False),
        (0, 1e-200, np.float64, False),
        (0, 1e200, np.float64, False),
        (2**62, 1, np.int64, False),
        (0, 1e-30, np.float32, True),
        (0, 1e30, np.float32, True),
        (4_000_000_000, 1, np.uint32, True),
    ],
)
def test_balanced_distance_does_not_depend_on_offset_or_unit(offset, unit, dtype, is_compiled):
    distance = jax.jit(balanced_distance) if is_compiled else balanced_distance
    distances = distance(*(offset + unit * SIGNAL).astype(dtype))
    np.testing.assert_allclose(distances, euclidean_distance(*SIGNAL), rtol=1e-5)


def test_balanced_distance_counts_a_feature_of_a_far_smaller_unit():
    distances = balanced_distance(*(SIGNAL * [1, 2.0**-300]))
    np.testing.assert_allclose(distances, euclidean_distance(*SIGNAL))


def test_balanced_distance_ignores_jitter():
    values = np.stack([SIGNAL[..., 0], 1 + np.finfo(float).eps * (SIGNAL[..., 1] % 2)], axis=-1)
    np.testing.assert_allclose(balanced_distance(*values), euclidean_distance(*SIGNAL[..., :1]), atol=1e-12)
