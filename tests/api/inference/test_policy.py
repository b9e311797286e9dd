import pickle

import numpy as np
import pytest

import covey
from in_process_workers import use_in_process_workers
from random_policies import make_random_policy
from toy_envs import OffsetObservationEnv


@pytest.fixture(scope="module")
def policy():
    return make_random_policy("CartPole-v1")


def test_policy_with_single_observation_returns_scalar_action(policy):
    assert isinstance(policy(np.zeros(4)), np.int64)


def test_policy_with_batch_keeps_leading_axes(policy):
    assert policy(np.zeros((2, 3, 4))).shape == (2, 3)


def test_sample_without_generator_draws_every_action(policy):
    assert {policy.sample(np.zeros(4)) for _ in range(50)} == {0, 1}


def test_sample_with_seeded_generator_is_reproducible(policy):
    obs = np.zeros((50, 4))

    first_actions = policy.sample(obs, np.random.default_rng(1))
    second_actions = policy.sample(obs, np.random.default_rng(1))

    np.testing.assert_array_equal(first_actions, second_actions)


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        (np.zeros(3), "has shape"),
        ((np.zeros(4), {}), "pair from reset"),
        (np.zeros((0, 4)), "empty"),
        (1.0, "has shape"),
        ([0, np.nan, 0, 0], "is NaN"),
    ],
)
def test_policy_with_invalid_observation_raises(policy, obs, message):
    with pytest.raises(covey.InputError, match=message):
        policy(obs)


@pytest.mark.slow
def test_observation_statistics_cover_all_workers_and_stay_frozen_in_policy(train, monkeypatch):
    use_in_process_workers(monkeypatch)
    run = train(OffsetObservationEnv, workers=2, rollout_steps=15, steps=240)
    policy = covey.load(run.path)
    training_obs = np.array(
        [[1000 + t + 10 * env_index, np.float32(1000.1)] for t in range(3) for env_index in range(4)]
    )

    statistics = policy.weights["obs"][""]
    np.testing.assert_allclose(statistics.mean.high, training_obs.mean(0), rtol=1e-7)
    np.testing.assert_allclose(statistics.variance.high, training_obs.var(0), rtol=1e-5, atol=1e-10)
    actions = policy(training_obs)
    assert len(np.unique(actions)) == 12  # without normalization, all inputs would saturate the network

    covey.evaluate(policy, OffsetObservationEnv, episodes=5)
    for equal_policy in (policy, run.policy, pickle.loads(pickle.dumps(policy))):
        np.testing.assert_array_equal(equal_policy(training_obs), actions)
