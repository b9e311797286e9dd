import jax
import numpy as np
import pytest
from gymnasium.spaces import Discrete, MultiDiscrete

from covey.envs.base.spaces import SpaceLayout
from covey.learners.networks.embedding import make_compact_embedding


def make_embedding(space):
    return make_compact_embedding(SpaceLayout(space, "observation").leaves[0])


@pytest.mark.parametrize("space", [Discrete(500), MultiDiscrete([3] * 1000)])
def test_small_categories_stay_one_hot(space):
    assert make_embedding(space) is None


@pytest.mark.parametrize(
    "space",
    [Discrete(20_000, start=-5), Discrete(2**31 - 1), MultiDiscrete([10**6, 3]), MultiDiscrete([256] * 128)],
    ids=["one_digit", "largest", "mixed", "many_entries"],
)
def test_large_space_gets_distinct_vectors_from_a_small_table(space):
    space.seed(0)
    values = np.unique(np.int32([space.sample() for _ in range(256)]), axis=0)
    embedding = make_embedding(space)
    table_shape = jax.eval_shape(embedding.init, jax.random.key(0))["table"].shape
    table = np.random.default_rng(0).random(table_shape, np.float32)

    features = jax.jit(embedding.apply)({"table": table}, values)

    assert table.size <= 2**20
    assert features.shape[1] == embedding.size <= 2048
    assert len(np.unique(features, axis=0)) == len(values)
