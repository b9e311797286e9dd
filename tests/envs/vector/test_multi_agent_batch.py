import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo.utils import parallel_to_aec

import covey
from counting_algorithm import collect_rollout
from toy_tasks import VariableAgentsEnv


class UnequalSpacesEnv(VariableAgentsEnv):
    def action_space(self, agent):
        return spaces.Discrete(2 if agent == "agent_1" else 3)


class RewardsByIndexEnv(VariableAgentsEnv):
    def step(self, actions):
        obs, rewards, terminated, truncated, infos = super().step(actions)
        return obs, dict(enumerate(rewards.values())), terminated, truncated, infos


class ActiveAfterTerminationEnv(VariableAgentsEnv):
    ACTIVE_STEPS = VariableAgentsEnv.ACTIVE_STEPS | {"agent_0": range(4)}


def make_turn_based_env():
    return parallel_to_aec(VariableAgentsEnv())


def test_multi_agent_column_is_valid_only_while_agent_is_active():
    expected_episode_flags = {  # [time, agent]
        "valid": [[1, 1, 0], [1, 1, 1], [0, 1, 1], [0, 1, 0]],
        "terminated": [[0, 0, 0], [1, 0, 0], [0, 0, 0], [0, 0, 0]],
        "truncated": [[0, 0, 0], [0, 0, 0], [0, 0, 1], [0, 1, 0]],
    }

    rollout = collect_rollout(VariableAgentsEnv, chunk_size=6, rollout_steps=8)  # 2 episodes of 2 envs

    for field, flags in expected_episode_flags.items():
        np.testing.assert_array_equal(getattr(rollout, field), np.tile(flags, (2, 2)))
    first_episode = np.s_[:4, :3]
    next_step_counts = rollout.next_obs["t"][first_episode][rollout.valid[first_episode]]
    assert next_step_counts[:, 0].tolist() == [1, 1, 2, 2, 2, 3, 2, 4]
    coins = rollout.obs["coin"] - 5
    np.testing.assert_array_equal(rollout.reward, rollout.valid & (rollout.action == coins))
    assert not np.array_equal(coins[:, :3], coins[:, 3:])


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (UnequalSpacesEnv, r"action space of agent_1 is Discrete\(2\), and that of agent_0 is Discrete\(3\)"),
        (RewardsByIndexEnv, "the rewards must be a dict keyed by agent"),
        (ActiveAfterTerminationEnv, "the agent 'agent_0' has ended, but it is still among the env's agents"),
        (make_turn_based_env, "turn-based API"),
    ],
)
def test_invalid_multi_agent_env_is_rejected(train, env, message):
    with pytest.raises((covey.InputError, covey.EnvError), match=message):
        train(env, num_envs=6)
