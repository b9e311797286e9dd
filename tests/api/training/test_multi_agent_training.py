"""Training and evaluating one shared policy in PettingZoo's parallel envs."""

import pytest

import covey
from toy_tasks import VariableAgentsEnv

SETTINGS = {"num_envs": 12, "learning_rate": 0.01}  # tests that keep these share compiled code


class AbsentAgentEnv(VariableAgentsEnv):
    ACTIVE_STEPS = VariableAgentsEnv.ACTIVE_STEPS | {"agent_2": range(0)}


class LongEpisodeEnv(VariableAgentsEnv):
    """The episode of `agent_1` has 200 steps, and those of the other agents have 2."""

    ACTIVE_STEPS = VariableAgentsEnv.ACTIVE_STEPS | {"agent_1": range(200)}

    def step(self, actions):
        obs, rewards, terminated, _, infos = super().step(actions)
        return obs, rewards, terminated, {}, infos


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "masked"), [("ppo", False), ("impala", True), ("dqn", True)])
def test_shared_policy_reaches_optimal_return(train, algorithm, masked):
    run = train(VariableAgentsEnv, algorithm, steps=4000, env_kwargs={"masked": masked}, **SETTINGS)

    assert run.summary["env_steps"] == pytest.approx(run.summary["episodes"] * 8 / 3, abs=12)
    assert sorted(covey.evaluate(run, episodes=5).returns) == [2, 2, 2, 2, 4, 4]


def test_evaluate_does_not_wait_for_absent_agent(train):
    run = train(AbsentAgentEnv, **SETTINGS)

    assert covey.evaluate(run, episodes=6).episodes == 4


def test_evaluate_counts_equal_episodes_for_each_agent(train):
    run = train(LongEpisodeEnv, **SETTINGS)

    assert covey.evaluate(run, episodes=9, num_envs=3).mean_length == (2 + 200 + 2) / 3


@pytest.mark.slow
def test_masked_recurrent_run_resumes_mid_episode_on_workers_exactly(train):
    settings = {
        "env_kwargs": {"masked": True},
        "num_envs": 12,
        "rollout_steps": 6,
        "anneal_steps": 400,
        "recurrent": True,
        "carry_size": 4,
    }
    uninterrupted = train(VariableAgentsEnv, steps=400, **settings)
    first_part = train(VariableAgentsEnv, steps=130, **settings)

    resumed = covey.resume(first_part, VariableAgentsEnv, steps=400, workers=2)

    assert resumed.config["action_mask"] == "info/action_mask"
    assert resumed.summary["params_sha256"] == uninterrupted.summary["params_sha256"]
    assert resumed.summary["exact"]


@pytest.mark.slow
def test_pettingzoo_rock_paper_scissors_passes_check_and_trains(train):
    env_name = "pettingzoo.classic.rps.rps:parallel_env"

    report = covey.check(env_name, seconds=0.1)
    run = train(env_name, "dqn", steps=600)

    assert report.problems == []
    assert report.properties.agent_count == 2
    assert report.restore_method == "state"
    assert run.summary["mean_return"] == 0  # the game is zero-sum


def test_num_envs_not_divisible_by_agent_count_is_rejected(train):
    with pytest.raises(covey.InputError, match=r"counts agents, and each instance of this env has 3\. Try 9"):
        train(VariableAgentsEnv, num_envs=8)


def test_plan_rejects_multi_agent_env():
    with pytest.raises(covey.InputError, match="has several agents"):
        covey.plan(VariableAgentsEnv, steps=10)
