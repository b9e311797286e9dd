"""The setting `log_info`, which logs fields of the env's `info`."""

import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import covey
from toy_envs import InfoEnv
from toy_tasks import JaxRecallEnv

# 12 steps hold whole episodes, both with and without a reset step after each.
SETTINGS = {"rollout_steps": 12, "steps": 96, "log_info": ["t", "won", "episode/r"]}
EXPECTED_METRICS = {
    "info/t": 2,
    "info/won": 1,
    "info/episode/r": 4,
    "final_info/t": 3,
    "final_info/won": 1,
    "final_info/episode/r": 4,
}


def get_info_metrics(run):
    return {name: value for name, value in run.metrics[0].items() if "info/" in name}


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "workers"), [("ppo", 2), ("dqn", 0)])
def test_log_info_averages_each_field_over_steps_that_have_it(train, algorithm, workers):
    run = train(InfoEnv, algorithm, workers=workers, **SETTINGS)
    assert get_info_metrics(run) == EXPECTED_METRICS


@pytest.mark.slow
@pytest.mark.parametrize("autoreset_mode", list(AutoresetMode))
def test_log_info_vector_env_gives_same_averages_in_each_autoreset_mode(train, autoreset_mode):
    run = train(lambda: SyncVectorEnv([InfoEnv] * 2, autoreset_mode=autoreset_mode), **SETTINGS)
    assert get_info_metrics(run) == EXPECTED_METRICS


@pytest.mark.slow
def test_log_info_jax_env_logs_present_field_and_warns_of_missing_one(train, caplog):
    row = train(JaxRecallEnv, log_info=["remaining_steps", "missing"]).metrics[-1]
    assert row["final_info/remaining_steps"] == -1
    assert 1 < row["info/remaining_steps"] < 4
    assert caplog.messages == ["log_info names 'missing', but no step's info had that key."]


def test_log_info_non_numeric_field_raises(train):
    with pytest.raises(covey.EnvError, match=r"info\['name'\] is 'text', but log_info needs a single number"):
        train(InfoEnv, log_info="name")
