import jax
import numpy as np
import pytest

from covey import InputError
from covey.learners.parallel import DeviceMesh
from covey.learners.running_statistics import (
    CompensatedSum,
    RunningMeanVariance,
    ScaledMeanVariance,
    init_statistics,
    normalize_tree,
    update_statistics,
)
from jax_helpers import call_jitted


def to_float64(compensated_sum):
    return np.float64(compensated_sum.high) + np.float64(compensated_sum.low)


@pytest.mark.parametrize("device_count", [1, 4])
def test_update_with_weighted_values_near_1000_matches_float64(device_count):
    rng = np.random.default_rng(0)
    feature_stds = [1, 0.01, 0]
    values = (1000 + rng.normal(size=(200, 5, 8, 3)) * feature_stds).astype(np.float32) + np.float32(0.1)
    weights = rng.integers(0, 4, (200, 5, 8)).astype(np.float32)
    weights[[0, 7]] = 0
    mesh = DeviceMesh(jax.devices()[:device_count])
    update = jax.jit(mesh.shard_step(lambda stats, batch: stats.update(*batch)))

    stats = call_jitted(lambda: RunningMeanVariance.create((3,)))
    for batch in zip(values, weights):
        stats = jax.device_get(update(stats, batch))

    rows = values.reshape(-1, 3).astype(np.float64)
    expected_mean = np.average(rows, 0, weights.ravel())
    expected_variance = np.average((rows - expected_mean) ** 2, 0, weights.ravel())
    assert to_float64(stats.weight) == weights.sum()
    np.testing.assert_allclose(to_float64(stats.mean), expected_mean, rtol=0, atol=1e-6)
    np.testing.assert_allclose(to_float64(stats.variance), expected_variance, rtol=1e-5, atol=1e-12)
    constant_feature = call_jitted(RunningMeanVariance.normalize, stats, values[0])[..., 2]
    assert np.abs(constant_feature).max() < 1e-3


@pytest.mark.parametrize("count", [2**24, 2**31, 2**40])
def test_update_beyond_float32_precision_advances_count_and_mean(count):
    update = jax.jit(RunningMeanVariance.update)
    stats = update(call_jitted(RunningMeanVariance.create), np.float32([1000]))
    stats = stats._replace(weight=CompensatedSum(np.float32(count), np.float32(0)))

    for _ in range(101):
        stats = update(stats, np.float32([1100]))

    assert to_float64(stats.weight) == count + 101
    assert to_float64(stats.mean) - 1000 == pytest.approx(100 * 101 / (count + 101), rel=1e-3)


def test_normalize_tree_changes_only_selected_subtree():
    example = {"arm": {"x": np.zeros(1), "y": np.zeros(())}, "army": np.zeros((), int)}
    batch = {"army": np.int32([5, 7]), "arm": {"y": np.float32([0, 4]), "x": np.float32([[1], [3]])}}

    def normalize(batch):
        statistics = update_statistics(init_statistics(example, ("arm",)), batch)
        return normalize_tree(statistics, batch)

    normalized = jax.tree.map(np.ndarray.tolist, call_jitted(normalize, batch))
    assert normalized == {"arm": {"x": [[-1], [1]], "y": [-1, 1]}, "army": [5, 7]}


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (
            update_statistics,
            [{"x": np.zeros((4, 1)), "y": np.zeros(4)}],
            r"'x' has shape \(4, 1\), but its statistics expect \(4, 3\)",
        ),
        (
            update_statistics,
            [{"x": np.zeros((4, 3)), "y": np.zeros((4, 1))}, np.ones(4)],
            r"'y' has shape \(4, 1\)",
        ),
        (normalize_tree, [{"x": np.zeros((4, 1)), "y": np.zeros(4)}], r"'x' has shape \(4, 1\)"),
        (update_statistics, [{"x": np.zeros((4, 3))}], r"lacks the leaves \['y'\]"),
    ],
    ids=["update_row_shape", "update_weight_shape", "normalize_row_shape", "update_missing_leaf"],
)
def test_statistics_with_mismatched_batch_raise(function, arguments, message):
    statistics = jax.eval_shape(lambda: init_statistics({"x": np.zeros(3), "y": np.zeros(())}))
    with pytest.raises(InputError, match=message):
        jax.eval_shape(function, statistics, *arguments)


def test_init_statistics_with_unknown_path_raises():
    with pytest.raises(InputError, match="there is no leaf 'z'"):
        init_statistics({"x": np.zeros(3)}, ("z",))


@jax.jit
def compute_z_scores(batches):
    """Return the z-scores of [rounds, rows, features] values, by statistics that were updated each round."""
    statistics = {"": ScaledMeanVariance.create(batches.shape[2:])}
    statistics, _ = jax.lax.scan(
        lambda stats, rows: (update_statistics(stats, rows), None), statistics, batches
    )
    return normalize_tree(statistics, batches)


@pytest.mark.parametrize("seed", range(10))
def test_scaled_statistics_with_any_float32_offsets_and_units_give_the_same_z_scores(seed):
    rng = np.random.default_rng(seed)
    signal = rng.normal(size=(5, 32, 8))
    signal[:2, :, 0] = 0  # constant at first
    signal[:2, :, 1] *= 1e-15  # far smaller at first
    signal[2:, :, 2] *= 1e-15
    units = 10.0 ** rng.uniform(-32, 33, 8)
    offsets = rng.choice([-1e3, 0, 1e3], 8)

    z_scores = compute_z_scores(np.float32(units * (offsets + signal)))

    expected = (signal - signal.mean((0, 1))) / signal.std((0, 1))
    np.testing.assert_allclose(z_scores, expected, rtol=1e-2, atol=1e-3)


def test_scaled_statistics_ignore_the_magnitude_of_invalid_rows():
    values = np.float32([1e-30, 3e-30, 1e30])
    is_valid = np.array([True, True, False])
    z_scores = call_jitted(lambda: ScaledMeanVariance.create().update(values, is_valid).normalize(values[:2]))
    np.testing.assert_allclose(z_scores, [-1, 1], rtol=1e-2)


def test_scaled_statistics_do_not_amplify_jitter():
    rng = np.random.default_rng(0)
    values = np.float32(np.full((5, 32, 8), [1e-30, 1e-7, 0.3, 1, 1000, 1.8e9, 1e30, 1]))
    values = np.where(rng.random(values.shape) < 0.5, values, np.nextafter(values, np.inf))
    values[..., -1] = rng.normal(size=(5, 32))
    assert np.abs(compute_z_scores(values)[..., :-1]).max() < 0.3


@pytest.mark.parametrize("constant", [0, 7, 1e-30, 1e30])
def test_scaled_statistics_of_a_constant_leaf_give_an_input_of_norm_1(constant):
    z_scores = compute_z_scores(np.full((5, 32, 8), constant, np.float32))
    np.testing.assert_allclose(np.linalg.norm(z_scores, axis=-1), 1, rtol=1e-3)


def test_scaled_statistics_of_ordinary_values_match_running_mean_variance_exactly():
    values = np.float32(np.random.default_rng(0).normal([0, 1.25, -40], [1, 0.01, 20], (64, 3)))

    def normalize(statistics_class):
        return statistics_class.create((3,)).update(values[:32]).update(values[32:]).normalize(values)

    expected = call_jitted(lambda: normalize(RunningMeanVariance))
    np.testing.assert_array_equal(call_jitted(lambda: normalize(ScaledMeanVariance)), expected)
