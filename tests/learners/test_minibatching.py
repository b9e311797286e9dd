import jax
import numpy as np
import pytest

from covey.learners.minibatching import sample_permutations
from jax_helpers import call_jitted


@pytest.mark.parametrize("size", [1, 2, 6, 13, 250, 4096])
def test_sample_permutations_contain_each_index_once(size):
    permutations = call_jitted(lambda: sample_permutations(jax.random.key(0), 3, size))
    np.testing.assert_array_equal(np.sort(permutations), [np.arange(size)] * 3)


def test_sample_permutations_assign_rows_to_minibatches_uniformly():
    permutations = call_jitted(lambda: sample_permutations(jax.random.key(0), 4000, 256))
    minibatch_indices = np.argsort(permutations) // 64

    same_as_first_row_rates = (minibatch_indices[:, :1] == minibatch_indices[:, 1:]).mean(0)
    first_minibatch_rates = (minibatch_indices == 0).mean(0)
    assert np.abs(same_as_first_row_rates - 63 / 255).max() < 0.03
    assert np.abs(first_minibatch_rates - 0.25).max() < 0.03
