import jax
import numpy as np
import pytest
from gymnasium import spaces

from covey import InputError
from covey.envs.base.observation_summary import FeatureRanges, choose_rescaling, summarize_observations
from covey.envs.base.rescaling import apply_rescalings
from covey.envs.base.spaces import SpaceLayout


def make_box(dtype, size):
    limits = (-np.inf, np.inf) if np.dtype(dtype).kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return spaces.Box(*limits, (size,), dtype)


def detect_leaf(space, sample):
    """Return the leaf that stores values as `sample` calls for, after a round trip through the setting."""
    rescaling = choose_rescaling(space, FeatureRanges.from_rows(sample))
    entries = {} if rescaling is None else {"observation": rescaling.to_setting()}
    return SpaceLayout(apply_rescalings(space, entries), "observation").leaves[0]


def store(leaf, values):
    return leaf.extract_checked(values, (len(values),)).astype(leaf.dtype)


def standardize(values):
    values = values.astype(np.float64)
    return (values - values.mean(0)) / values.std(0)


@pytest.mark.parametrize("seed", range(20))
def test_float64_features_of_any_offsets_and_units_keep_their_z_scores(seed):
    rng = np.random.default_rng(seed)
    units = 10.0 ** rng.choice([-290, -100, -30, -7, 0, 3, 30, 100, 290], 6)
    offsets = units * rng.choice([-1, 0, 1], 6) * 10.0 ** rng.uniform(0, 12, 6)
    signal = rng.normal(size=(200, 6))
    values = offsets + units * signal

    leaf = detect_leaf(make_box(np.float64, 6), values[:4])
    stored = store(leaf, values)

    assert stored.dtype == np.float32
    np.testing.assert_allclose(standardize(stored), standardize(signal), atol=1e-2)
    np.testing.assert_allclose((leaf.decode(stored) - offsets) / units, signal, atol=1e-2)


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_integers_anywhere_in_their_range_are_decoded_exactly(dtype):
    rng = np.random.default_rng(0)
    limits = np.iinfo(dtype)
    offsets = [limits.min, limits.max - 1000, *rng.integers(limits.min, limits.max - 1000, 4, dtype).tolist()]
    values = np.array(offsets, dtype) + rng.integers(0, 1001, (200, 6), dtype)

    leaf = detect_leaf(make_box(dtype, 6), values[:4])

    np.testing.assert_array_equal(leaf.decode(store(leaf, values)), values, strict=True)


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_encode_in_jax_does_not_wrap_around(dtype):
    limits = np.iinfo(dtype)
    origin = limits.max - 5
    values = np.array([[origin], [origin + 3], [origin - 70_000], [limits.min]], dtype)
    leaf = detect_leaf(make_box(dtype, 1), values[:1])

    expected = np.float32([[0], [3], [-70_000], [limits.min - origin]])
    np.testing.assert_array_equal(jax.jit(leaf.encode)(values), expected)


def test_ordinary_features_are_not_rescaled():
    sample = np.array([[1.25, 0, 0.7, 1e-17], [1.24, 0, 0.8, -3e-17]])
    assert detect_leaf(make_box(np.float64, 4), sample).rescaling is None


def test_feature_that_is_constant_in_the_sample_keeps_later_variation_and_loses_jitter():
    leaf = detect_leaf(make_box(np.float64, 1), np.full((4, 1), 1.8e9))
    constant, jittered, changed = store(leaf, np.array([[1.8e9], [np.nextafter(1.8e9, 0)], [1.8e9 + 0.5]]))

    assert jittered == pytest.approx(constant, rel=2**-23)
    assert changed - constant == pytest.approx(0.5, rel=1e-3)


@pytest.mark.parametrize(("offset", "unit"), [(100.0, 1e-7), (-1.0, 1e-12), (1e-5, 1e-16)])
def test_small_constant_beside_varying_feature_keeps_later_variation(offset, unit):
    leaf = detect_leaf(make_box(np.float64, 2), np.array([[offset, 0.1], [offset, 0.2]]))
    signal = np.arange(5.0)[:, None].repeat(2, axis=1)
    stored = store(leaf, [offset, 0] + [unit, 1] * signal)
    np.testing.assert_allclose(standardize(stored), standardize(signal), atol=5e-2)


def test_float64_values_in_a_float32_space_are_rescaled_as_float64():
    values = 1.8e9 + np.array([[1.0], [2.0], [30.0]])
    leaf = detect_leaf(make_box(np.float32, 1), values)
    np.testing.assert_array_equal(leaf.decode(store(leaf, values)), values, strict=True)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"obs": {}}, "names 'obs', but the Box observations are: observation"),
        ({"observation": {"scale": 0}}, "must have a finite origin and a positive scale"),
        ({"observation": {"origin": [1, 2, 3]}}, r"array of shape \(2,\)"),
        ({"observation": {"offset": 1}}, "has the key 'offset'"),
        ({"observation": 3}, "obs_rescaling for observation is 3"),
    ],
)
def test_apply_rescalings_with_invalid_entry_raises(entries, message):
    with pytest.raises(InputError, match=message):
        apply_rescalings(make_box(np.float64, 2), entries)


@pytest.mark.parametrize(
    ("side", "values", "is_code_grid"),
    [
        (7, [0], True),
        (7, range(11), True),
        (7, [0, 1, 2, 255], True),
        (64, [0, 1], True),
        (7, [0, 128, 255], False),
        (32, range(256), False),
        (84, [0], False),
        (84, [87, 88, 236], False),
    ],
)
def test_summary_tells_grids_of_codes_from_photos(side, values, is_code_grid):
    layout = SpaceLayout(spaces.Box(0, 255, (side, side, 3), np.uint8), "observation")
    sample = np.random.default_rng(0).choice(np.uint8(values), (4, side, side, 3))
    assert bool(summarize_observations(layout, [sample]).code_grids) == is_code_grid
