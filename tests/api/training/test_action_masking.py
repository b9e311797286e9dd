"""Training with action masks. The Python envs raise at any illegal action, also in probes and evaluations."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import covey
from covey.experiments.resolver import resolve_experiment
from toy_tasks import JaxMaskedChoiceEnv, MaskedChoiceEnv, make_taxi_env, make_taxi_vector_env


class MaskMethodWrapper(gymnasium.Wrapper):
    """Taxi with its mask in `action_masks()`, as Stable-Baselines3 expects, instead of in `info`."""

    def __init__(self):
        super().__init__(make_taxi_env())

    def action_masks(self):
        return (self.env.mask == 1).tolist()

    def reset(self, **options):
        obs, _ = self.env.reset(**options)
        return obs, {}

    def step(self, action):
        *outcome, _ = self.env.step(action)
        return *outcome, {}


def assert_taxi_policy_applies_mask(run):
    assert run.config["action_mask"] == "info/action_mask"
    evaluation = covey.evaluate(run, episodes=4, sample=True)
    assert evaluation.mean_return >= -200  # each of 200 steps costs 1, and an illegal action costs 10

    policy = covey.load(run.path)
    env = make_taxi_env()
    obs, info = env.reset(seed=0)
    for _ in range(50):
        obs, *_, info = env.step(policy.sample(obs, info=info))
    assert policy(np.arange(6), {"action_mask": np.eye(6)}).tolist() == [0, 1, 2, 3, 4, 5]
    with pytest.raises(covey.InputError, match=r"Call policy\(obs, info\)"):
        policy(obs)
    with pytest.raises(covey.InputError, match="no action is legal in row 0 of the policy's input"):
        policy(obs, {"action_mask": [0] * 6})


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "impala"])
def test_info_mask_prevents_illegal_actions(train, algorithm):
    assert_taxi_policy_applies_mask(train(make_taxi_env, algorithm, steps=1024))


@pytest.mark.slow
@pytest.mark.extended
def test_dqn_with_defaults_solves_taxi_without_illegal_actions():
    run = covey.train("dqn", make_taxi_env, hidden=64, workers=0, devices=1, quiet=True)

    assert covey.evaluate(run, make_taxi_env).mean_return > 6  # the optimum is about 7.9
    assert_taxi_policy_applies_mask(run)


@pytest.mark.slow
@pytest.mark.parametrize("autoreset_mode", AutoresetMode)
def test_vector_env_info_mask_applies_to_each_sub_env(train, autoreset_mode):
    run = train(functools.partial(make_taxi_vector_env, autoreset_mode), "dqn")

    assert run.summary["episodes"] > 20


def test_check_reports_info_mask():
    report = covey.check(make_taxi_env, seconds=0.1)

    assert report.problems == []
    assert report.restore_method == "state"
    assert "info/action_mask" in str(report)


@pytest.mark.slow
def test_masked_run_resumes_exactly(train):
    uninterrupted = train(make_taxi_env, steps=256, anneal_steps=256)
    first_half = train(make_taxi_env, steps=128, anneal_steps=256)

    resumed = covey.resume(first_half, make_taxi_env, steps=256)

    assert resumed.summary["params_sha256"] == uninterrupted.summary["params_sha256"]


def test_action_masks_method_is_detected(train):
    policy = train(MaskMethodWrapper).policy
    infos = [{"action_mask": [0, 1, 0, 0, 0, 0]}, {"action_mask": [1, 0, 0, 0, 0, 0]}]

    assert policy([0, 0], infos).tolist() == [1, 0]


@pytest.mark.slow
def test_observation_mask_applies_to_each_entry_of_nested_action(train):
    run = train(MaskedChoiceEnv, action_mask="legal", steps=512)

    assert run.config["action_mask"] == "observation/legal"
    assert np.isfinite(run.metrics[-1]["entropy"])
    assert run.policy({"t": [0], "legal": [0, 1, 1, 0, 0]})["b"].tolist() == [1, 10]


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_jax_env_mask_prevents_illegal_actions(train, algorithm):
    assert train(JaxMaskedChoiceEnv, algorithm).summary["mean_return"] == 0


@pytest.mark.slow
def test_action_mask_none_allows_illegal_actions(train):
    assert train(JaxMaskedChoiceEnv, "dqn", action_mask="none").summary["mean_return"] > 100
    assert resolve_experiment("ppo", JaxMaskedChoiceEnv, {"action_mask": "none"}).algorithm.mask is None


@pytest.mark.parametrize(
    ("env", "action_mask"),
    [(MaskedChoiceEnv, "legal"), pytest.param(JaxMaskedChoiceEnv, "auto", marks=pytest.mark.slow)],
)
def test_empty_mask_error_names_env_and_step(train, env, action_mask):
    message = r"no action is legal in env 0 \(chunk 0\) at its step 2, according to the action mask obs"

    with pytest.raises(covey.EnvError, match=message):
        train(env, action_mask=action_mask, env_kwargs={"empty_mask_step": 2})
