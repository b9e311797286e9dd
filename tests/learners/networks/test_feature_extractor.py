from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

import covey
from covey.learners import Inputs, NetworkSettings
from covey.learners.running_statistics import update_statistics
from jax_helpers import call_jitted
from shop_env import ShopEnv

SHOP_BATCH = {
    "user": np.int32([2]),
    "shop": {"price": np.float32([[10, 25]]), "shelves": np.int32([[1, 2]]), "stock": np.float32([[3]])},
    "map": np.eye(6, dtype=np.float32)[None],
    "privileged": np.float32([[0.5]]),
}


def make_feature_function(obs_keys, preprocess):
    """Return a function from a batch of one `ShopEnv` observation to its initial features."""
    inputs = Inputs(NetworkSettings(obs_keys=obs_keys, preprocess=preprocess), ShopEnv.observation_space)

    def compute_features(batch):
        return inputs(inputs.init_encoder(jax.random.key(0)), inputs.init_statistics(), batch)[0]

    return compute_features


def test_inputs_by_default_keep_images_one_hot_encode_categories_and_normalize_boxes():
    space = Dict(
        a=Box(0, 255, (1, 2), np.uint8),
        b=Discrete(3, start=-1),
        c=MultiDiscrete([2, 3], start=[0, 5]),
        d=MultiBinary(1),
        e=Box(0, 9, (1,)),
    )
    obs = {
        "a": np.uint8([[[51, 255]], [[0, 0]]]),
        "b": np.int32([-1, 1]),
        "c": np.int32([[1, 7], [0, 5]]),
        "d": np.int32([[1], [1]]),
        "e": np.float32([[2], [6]]),
    }
    inputs = Inputs(NetworkSettings(), space)

    statistics = call_jitted(lambda obs: update_statistics(inputs.init_statistics(), obs), obs)
    preprocessed = call_jitted(inputs.preprocess, statistics, obs)
    features = jax.eval_shape(lambda: inputs(inputs.init_encoder(jax.random.key(0)), statistics, obs))

    (vectors,) = preprocessed.vectors
    (images,) = preprocessed.encoder_inputs
    np.testing.assert_allclose(vectors[0], [1, 0, 0, 0, 1, 0, 0, 1, 1, -1], rtol=1e-6)
    np.testing.assert_array_equal(images, obs["a"], strict=True)
    assert list(statistics) == ["e"]
    assert features.shape == (2, inputs.size)


def test_inputs_with_small_range_uint8_box_normalize_it_as_non_image():
    inputs = Inputs(NetworkSettings(), Box(0, 1, (2, 2), np.uint8))
    assert list(jax.eval_shape(inputs.init_statistics)) == [""]


@pytest.mark.parametrize(
    ("path", "preprocessor", "expected_features"),
    [
        ("shop/price", "scale", [-1, 0.5]),
        ("shop/price", "scale:2", [20, 50]),
        ("shop/price", "normalize", [10, 10]),  # z-scores are clipped to ±10
        ("shop/shelves", "none", [1, 2]),
        ("shop/shelves", "one-hot", [0, 1, 0, 0, 1]),
        ("shop/stock", "one_hot", [0, 0, 0, 1]),
        ("shop/price", lambda x: jnp.stack([x.sum(), x[0], 1]), [35, 10, 1]),
    ],
)
def test_fixed_preprocessor_gives_expected_features(path, preprocessor, expected_features):
    compute_features = make_feature_function((path,), {path: preprocessor})
    assert call_jitted(compute_features, SHOP_BATCH).tolist() == expected_features


@pytest.mark.parametrize(("path", "preprocessor", "size"), [("user", "embed:3", 3), ("map", "cnn", 256)])
def test_trainable_preprocessor_gives_expected_feature_count(path, preprocessor, size):
    compute_features = make_feature_function((path,), {path: preprocessor})
    assert jax.eval_shape(compute_features, SHOP_BATCH).shape == (size,)


def test_embed_preprocessor_gives_each_entry_distinct_vector():
    compute_features = make_feature_function(("shop/shelves",), {"shop/shelves": "embed:2"})
    assert len(set(call_jitted(compute_features, SHOP_BATCH).tolist())) == 4


def test_preprocess_with_overlapping_patterns_uses_longest():
    compute_features = make_feature_function(("shop",), {"shop/price": "scale", "*": "none"})
    assert call_jitted(compute_features, SHOP_BATCH).tolist() == [-1, 0.5, 1, 2, 3]


@pytest.mark.parametrize(
    ("preprocess", "message"),
    [
        ({"user": "embd"}, "Did you mean 'embed'"),
        ({"user": "embed:0"}, "embed must be a positive integer, not '0'"),
        ({"privileged": "embed"}, "embed needs a discrete space or a bounded integer Box"),
        ({"user": "scale"}, "scale needs finite bounds"),
        ({"privileged": "cnn"}, "two axes"),
        ({"privileged": np.log}, "using jax.numpy"),
    ],
)
def test_train_with_invalid_preprocessor_raises_before_creating_directory(train, preprocess, message):
    with pytest.raises(covey.InputError, match=message):
        train(ShopEnv, preprocess=preprocess, out="run")
    assert not Path("run").exists()
