"""Evaluation ends although the greedy policy would never end an episode."""

from pathlib import Path

import jax
import minari
import numpy as np
import pytest

import covey
from covey.core import memory
from covey.inference import evaluation_protocol
from guessing_envs import GuessEnv
from random_policies import make_random_policy


class OptionallyEndlessEnv(GuessEnv):
    """Ends its episodes only while `has_end` is set, which no argument shows."""

    has_end = True

    def step(self, action):
        obs, reward, terminated, *rest = super().step(action)
        return obs, reward, terminated and self.has_end, *rest


@pytest.fixture
def small_step_limit(monkeypatch):
    monkeypatch.setattr(evaluation_protocol, "_MIN_STEP_LIMIT", 20)


def make_constant_policy(env, **settings):
    """Return a policy whose logits are all equal, so that its greedy action is always 0."""
    policy = make_random_policy(env, **settings)
    return policy.with_weights(jax.tree.map(np.zeros_like, policy.weights) | {"obs": policy.weights["obs"]})


@pytest.mark.slow
def test_evaluate_breakout_policy_that_never_fires_finishes_its_games():
    env_kwargs = {"obs_type": "ram"}
    policy = make_constant_policy("ALE/Breakout-v5", env_kwargs=env_kwargs)

    evaluation = covey.evaluate(policy, "ALE/Breakout-v5", env_kwargs=env_kwargs, episodes=1)
    purely_greedy = covey.evaluate(
        policy, "ALE/Breakout-v5", env_kwargs=env_kwargs, episodes=1, epsilon=0, max_steps=1_500
    )

    assert evaluation.unfinished == 0
    assert evaluation.mean_length < 1_500
    assert purely_greedy.unfinished == 1


def test_record_with_epsilon_stores_the_random_actions():
    policy = make_constant_policy(GuessEnv)

    dataset = minari.MinariDataset(Path(covey.record(policy, GuessEnv, episodes=40, epsilon=0.5), "data"))

    assert np.mean([episode.actions for episode in dataset]) == pytest.approx(0.25, abs=0.08)
    for episode in dataset:
        np.testing.assert_array_equal(episode.rewards, episode.actions == (episode.observations[:-1, 0] > 0))


@pytest.mark.slow
def test_endless_episodes_are_cut_off_at_ten_training_lengths(train, small_step_limit, monkeypatch):
    run = train(OptionallyEndlessEnv)
    monkeypatch.setattr(OptionallyEndlessEnv, "has_end", False)

    evaluation = covey.evaluate(run.path, OptionallyEndlessEnv)
    dataset = minari.MinariDataset(Path(covey.record(run, OptionallyEndlessEnv), "data"))

    assert evaluation.mean_length == 50
    assert evaluation.unfinished == 10
    assert dataset.total_steps == 500


@pytest.mark.slow
def test_periodic_evaluation_of_endless_env_is_bounded_by_training_steps(
    train, small_step_limit, monkeypatch, caplog
):
    monkeypatch.setattr(OptionallyEndlessEnv, "has_end", False)

    run = train(OptionallyEndlessEnv, eval_every=128)

    assert [row["eval_length"] for row in run.metrics if "eval_length" in row] == [320, 640]
    assert caplog.text.count("did not end") == 1


def test_evaluate_refuses_more_envs_than_fit_in_memory(monkeypatch):
    monkeypatch.setattr(memory, "get_available_memory", lambda: 10**9)

    with pytest.raises(covey.InputError, match="evaluating with num_envs=10,000,000 needs"):
        covey.evaluate(make_constant_policy(GuessEnv), GuessEnv, num_envs=10**9 + 7, episodes=10**7)
