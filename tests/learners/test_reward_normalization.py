import jax
import numpy as np
import pytest

from covey.core.pytree import to_host
from covey.envs import Transition
from covey.learners import RewardNormalizer
from covey.learners.parallel import DeviceMesh
from covey.learners.reward_normalization import denormalize_values
from jax_helpers import assert_trees_close

BATCH_SHAPE = (32, 128)
DISCOUNT = 0.99
NORMALIZER = RewardNormalizer(DISCOUNT)
normalize = jax.jit(NORMALIZER.normalize)


def make_batch(reward, *, terminated=False, valid=True, duration=1, weight=1):
    def broadcast(values, dtype):
        return np.broadcast_to(values, BATCH_SHAPE).astype(dtype)

    return Transition(
        obs=(),
        action=(),
        reward=broadcast(reward, np.float32),
        terminated=broadcast(terminated, bool),
        truncated=broadcast(False, bool),
        next_obs=(),
        valid=broadcast(valid, bool),
        duration=broadcast(duration, np.float32),
        weight=broadcast(weight, np.float32),
    )


def make_mask(row_count):
    """Return a mask of the batch's first `row_count` rows."""
    return np.arange(np.prod(BATCH_SHAPE)).reshape(BATCH_SHAPE) < row_count


def normalize_batches(*batches, normalize=normalize):
    """Normalize the batches in order, and return the last result."""
    scaling = NORMALIZER.init()
    for batch in batches:
        result = to_host(normalize(scaling, batch))
        scaling = result.scaling
    return result


@pytest.mark.parametrize("seed", range(8))
def test_normalize_at_any_scale_gives_unit_root_mean_square(seed):
    rng = np.random.default_rng(seed)
    scale = 10 ** rng.uniform(-30, 30)
    is_nonzero = rng.random(BATCH_SHAPE) < 10 ** rng.uniform(-2, 0)
    batch = make_batch(scale * rng.normal(size=BATCH_SHAPE) * is_nonzero)

    result = normalize_batches(batch)

    root_mean_square = np.sqrt(np.mean(result.batch.reward[is_nonzero] ** 2))
    assert 0.6 < root_mean_square < 1.6
    np.testing.assert_array_equal(result.batch.reward * result.scaling.units.scale, batch.reward)


@pytest.mark.parametrize("discount", [0.9, 0.99, 0.9999])
def test_normalize_constant_n_step_rewards_leaves_them_unchanged(discount):
    duration = np.random.default_rng(0).integers(1, 4, BATCH_SHAPE)
    batch = make_batch(-(1 - discount**duration) / (1 - discount), duration=duration)

    result = normalize_batches(batch, normalize=jax.jit(RewardNormalizer(discount).normalize))

    np.testing.assert_array_equal(result.batch.reward, batch.reward)


@pytest.mark.parametrize("reward", [2.0**-27, 2.0**27])
def test_normalize_first_nonzero_reward_sets_scale(reward):
    empty_batch = make_batch(0)

    result = normalize_batches(empty_batch, empty_batch, make_batch(reward * make_mask(1)))

    assert result.batch.reward.max() == 1
    assert result.correction == 1


def test_normalize_without_further_rewards_keeps_scale():
    result = normalize_batches(make_batch(8 * make_mask(1)), *[make_batch(0)] * 100)
    assert result.scaling.units.scale == 8


def test_normalize_grown_rewards_returns_correction_to_new_scale():
    result = normalize_batches(make_batch(1), make_batch(2.0**20))

    assert result.scaling.units.scale in (2**19, 2**20)
    assert result.correction == 1 / result.scaling.units.scale


def test_normalize_outlier_is_kept_and_barely_moves_scale():
    batch = make_batch(np.where(make_mask(1), 1e9, 1))

    result = normalize_batches(*[make_batch(1)] * 30, batch)

    assert result.scaling.units.scale <= 2
    assert result.batch.reward.max() * result.scaling.units.scale == 1e9


@pytest.mark.parametrize(("outlier", "expected_scale"), [(2.0**12, 8), (-1e6, 1)])
def test_normalize_counts_rare_large_reward_unless_it_is_extreme(outlier, expected_scale):
    result = normalize_batches(make_batch(np.where(make_mask(1), outlier, 1)))
    assert result.scaling.units.scale == expected_scale


@pytest.mark.parametrize("factor", [2.0**-10, 2.0**-40])
def test_normalize_fallen_rewards_sets_new_scale_after_1024_steps(factor):
    batches = [make_batch(1), *[make_batch(factor)] * (1024 // BATCH_SHAPE[0])]

    assert normalize_batches(*batches[:-1]).scaling.units.scale > 8 * factor
    assert normalize_batches(*batches).scaling.units.scale == factor
    assert normalize_batches(*batches).correction == 1


def test_normalize_small_rewards_between_periodic_large_ones_keeps_scale():
    episode = [make_batch(1), *[make_batch(1e-4)] * (1000 // BATCH_SHAPE[0])]
    assert normalize_batches(*episode * 3).scaling.units.scale >= 1 / 16


def test_normalize_outlier_among_first_rewards_is_forgotten():
    first_batch = make_batch(np.where(make_mask(1), 1e9, make_mask(10)))

    result = normalize_batches(first_batch, *[make_batch(1)] * 100)

    assert result.scaling.units.scale == 1


def test_normalize_discounts_rows_by_validity_and_importance_weight():
    is_large = make_mask(100)
    reward = np.where(is_large, 1e9, 1)

    masked = normalize_batches(make_batch(reward, valid=~is_large))
    weighted = normalize_batches(make_batch(reward, weight=np.where(is_large, 0.01, 1)))

    assert masked.scaling.units.scale == 1
    assert weighted.scaling.units.scale <= 16


@pytest.mark.parametrize("offset", [-1e4, 100])
def test_normalize_with_offset_amplifies_signal_and_preserves_td_targets(offset):
    rng = np.random.default_rng(0)
    first_batch = make_batch(offset + rng.uniform(-1.5, 1.5, BATCH_SHAPE))
    duration = rng.integers(1, 4, BATCH_SHAPE)
    batch = make_batch(offset * duration, terminated=make_mask(2), duration=duration)

    first_result = normalize_batches(first_batch)
    result = normalize_batches(first_batch, batch)

    assert first_result.batch.reward.std() == pytest.approx(0.87, abs=0.05)
    discounts = np.where(batch.terminated, 0, DISCOUNT**duration)
    next_value = 3.0
    td_targets = denormalize_values(result.batch.reward + discounts * next_value, result.scaling)
    expected = batch.reward + discounts * denormalize_values(next_value, result.scaling)
    np.testing.assert_allclose(td_targets, expected, rtol=1e-4)


def test_normalize_with_terminations_keeps_constant_reward():
    reward = 100 + np.random.default_rng(0).uniform(-1, 1, BATCH_SHAPE)
    result = normalize_batches(make_batch(reward, terminated=make_mask(1)))
    assert result.scaling.units.offset == 0


@pytest.mark.parametrize(
    ("reward", "expected"), [(0.25, 2), (0.5, 0.5), (8, 8), (16, 2), (2.0**-27, 2), (2.0**27, 2)]
)
def test_normalize_with_tolerance_changes_only_rewards_outside_it(reward, expected):
    normalizer = RewardNormalizer(magnitude=2, tolerance=4)
    result = normalize_batches(make_batch(reward), normalize=jax.jit(normalizer.normalize))
    assert result.batch.reward[0, 0] == expected


def test_normalize_on_four_devices_matches_one_device():
    batch = make_batch(1000 + np.linspace(-10, 10, BATCH_SHAPE[1]) ** 3 / 100)
    mesh = DeviceMesh(jax.devices()[:4])
    compute_scaling = mesh.shard_step(lambda scaling, batch: NORMALIZER.normalize(scaling, batch).scaling)

    scaling = jax.jit(compute_scaling)(NORMALIZER.init(), batch)

    expected = normalize_batches(batch).scaling
    assert_trees_close(scaling.units, expected.units, rtol=1e-6)
    assert scaling.exponent_counts.sum() == expected.exponent_counts.sum()
