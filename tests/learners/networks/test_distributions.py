import itertools

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, MultiBinary, MultiDiscrete
from scipy import special, stats

from covey.learners.networks.distributions import ActionDistribution, SquashedGaussian
from jax_helpers import call_jitted


def test_categorical_distribution_samples_match_reported_probabilities():
    distribution = ActionDistribution(MultiDiscrete([2, 3]))
    logits = np.float32([0, 1, 50, -1, 0, 1])  # the 50 is padding
    log_std = distribution.init(0.0)
    all_actions = np.array(list(itertools.product(range(2), range(3))))
    sample_count = 40_000

    log_probs = call_jitted(distribution.log_prob, np.tile(logits, (6, 1)), log_std, all_actions)
    entropy = call_jitted(distribution.entropy, logits, log_std)
    noise = call_jitted(lambda: distribution.noise(jax.random.key(0), (sample_count,)))
    samples = call_jitted(distribution.sample, np.tile(logits, (sample_count, 1)), log_std, noise)
    mode = call_jitted(distribution.sample, logits, log_std, None)

    probabilities = np.exp(log_probs)
    expected_probabilities = np.outer(special.softmax(logits[:2]), special.softmax(logits[3:])).ravel()
    np.testing.assert_allclose(probabilities, expected_probabilities, rtol=1e-5)
    assert entropy == pytest.approx(stats.entropy(probabilities), rel=1e-5)
    frequencies = [(samples == action).all(1).mean() for action in all_actions]
    np.testing.assert_allclose(frequencies, probabilities, atol=0.01)
    assert mode.tolist() == [1, 2]


def test_nested_distribution_log_prob_describes_unclipped_sample():
    distribution = ActionDistribution(Dict(x=Box(-0.1, 0.1, (2,)), bit=MultiBinary(1)))
    outputs = np.float32([0, 0, 0.5, -1])
    log_std = call_jitted(lambda: distribution.init(np.log(2)))
    noise = {"bit": np.float32([[0, 1]]), "x": np.float32([3, 0])}

    action = call_jitted(distribution.sample, outputs, log_std, noise)
    log_prob = call_jitted(distribution.log_prob, outputs, log_std, action)
    entropy = call_jitted(distribution.entropy, outputs, log_std)

    gaussian = stats.norm([0.5, -1], 2)
    assert action["x"].tolist() == [6.5, -1]
    assert action["bit"].tolist() == [1]
    assert log_prob == pytest.approx(gaussian.logpdf([6.5, -1]).sum() - np.log(2))
    assert entropy == pytest.approx(gaussian.entropy().sum() + np.log(2))


def test_squashed_gaussian_log_prob_follows_change_of_variables_and_is_finite_at_saturation():
    distribution = SquashedGaussian(Box(-2, 2, (1,)))
    outputs = np.float32([[0.3, np.log(0.5)], [50, 0]])
    noise = np.float32([[1], [0]])

    actions, log_probs = call_jitted(distribution.sample, outputs, noise)

    expected_log_prob = stats.norm(0.3, 0.5).logpdf(0.8) - np.log(1 - np.tanh(0.8) ** 2)
    assert actions[0, 0] == pytest.approx(np.tanh(0.8))
    assert log_probs[0] == pytest.approx(expected_log_prob, rel=1e-5)
    assert np.isfinite(log_probs).all()
