import math

import jax
import numpy as np
import pytest

from covey.distributed.swarm.distances import euclidean_distance
from covey.distributed.swarm.selection import (
    Selection,
    normalize_to_positive,
    select_migration_sources,
)

ALL_ALIVE = np.ones(4, bool)
# The normalized values at one standard deviation below and above the mean.
BELOW_MEAN = math.exp(-1)
ABOVE_MEAN = 1 + math.log(2)


@pytest.mark.parametrize("scale", [1e-200, 1.0, 1e200])
def test_normalize_to_positive_matches_formula_at_any_scale(scale):
    normalized = normalize_to_positive(scale * np.array([1.0, 3, 1, 3]), ALL_ALIVE)

    np.testing.assert_allclose(normalized, [BELOW_MEAN, ABOVE_MEAN, BELOW_MEAN, ABOVE_MEAN])


@pytest.mark.parametrize("values", [[0.0] * 4, [0.1] * 4, [0.3, 0.1 + 0.2, 0.3, 0.3]])
def test_normalize_to_positive_maps_values_equal_up_to_rounding_to_one(values):
    assert normalize_to_positive(np.array(values), ALL_ALIVE).tolist() == [1] * 4


def test_normalize_to_positive_ignores_masked_and_non_finite_values():
    values = np.array([1, np.nan, 3, np.inf, -np.inf, 1e9])

    normalized = normalize_to_positive(values, mask=np.arange(6) < 5)

    np.testing.assert_allclose(normalized, [BELOW_MEAN, 0, ABOVE_MEAN, 0, 0, 0])


def test_euclidean_distance_of_uint8_does_not_overflow():
    distances = euclidean_distance(np.uint8([[0], [1], [255]]), np.uint8([[1], [0], [0]]))

    np.testing.assert_allclose(distances / distances[0], [1, 1, 255])


def test_euclidean_distance_normalizes_each_leaf():
    first = {"large": np.array([1e6, 0]), "small": np.array([0, 1e-6])}
    second = {"large": np.zeros(2), "small": np.zeros(2)}

    np.testing.assert_allclose(euclidean_distance(first, second), [2**0.5, 2**0.5])


def test_clone_frequency_matches_virtual_reward_formula():
    """Each of two walkers is the other's companion, so the worse one clones with probability V₁ / V₀ − 1."""
    rng = np.random.default_rng(0)
    selection = Selection(reward_power=0.25)
    score = np.array([0.0, 1])

    sources = np.array(
        [
            selection.select_clone_sources(score, np.eye(2), ALL_ALIVE[:2], rng.random((3, 2)))
            for _ in range(2000)
        ]
    )

    assert (sources[:, 1] == 1).all()
    assert sources[:, 0].mean() == pytest.approx((ABOVE_MEAN / BELOW_MEAN) ** 0.25 - 1, abs=0.04)


def test_dead_walkers_clone_living_walkers_uniformly():
    rng = np.random.default_rng(0)
    alive = np.arange(3000) % 1000 == 500

    sources = Selection().select_clone_sources(
        rng.random(3000), rng.random((3000, 2)), alive, rng.random((3, 3000))
    )

    unique_sources, counts = np.unique(sources, return_counts=True)
    assert unique_sources.tolist() == [500, 1500, 2500]
    assert counts.min() > 900


def test_no_walker_clones_if_all_are_dead():
    uniform_samples = np.random.default_rng(0).random((3, 4))

    sources = Selection().select_clone_sources(np.zeros(4), np.eye(4), ~ALL_ALIVE, uniform_samples)

    assert sources.tolist() == [0, 1, 2, 3]


def test_clone_sources_are_equal_in_numpy_and_jax():
    rng = np.random.default_rng(0)
    score = rng.random(64, np.float32)
    obs = rng.random((64, 3), np.float32)
    alive = rng.random(64) < 0.8
    arguments = (score, obs, alive, rng.random((3, 64)))
    select_clone_sources = Selection(reward_power=2).select_clone_sources

    np.testing.assert_array_equal(jax.jit(select_clone_sources)(*arguments), select_clone_sources(*arguments))


def test_migration_replaces_worst_walkers_by_best_living_ones():
    score = np.array([[3.0, 0, 2, 1], [4, 5, 99, 7], [-1, -2, -3, -4]])
    alive = np.array([[1, 1, 1, 1], [1, 1, 0, 1], [0, 0, 0, 0]], bool)

    sources = select_migration_sources(score, alive, migrant_count=1)

    assert sources.tolist() == [[0, 7, 2, 3], [0, 5, 7, 7], [7, 7, 10, 11]]
