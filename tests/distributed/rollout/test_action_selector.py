import numpy as np

from counting_algorithm import CountingAlgorithm
from covey.distributed.rollout.python_env_runner import PythonEnvRunner
from covey.envs import EnvFactory
from covey.envs.probing import probe_env
from toy_envs import CounterEnv


class ActionRewardEnv(CounterEnv):
    def compute_reward(self, action):
        return float(action)


class NumpyActionSelector:
    """Selects the parity of the weights plus the env's index. Its carry counts the episode's steps."""

    def begin_rollout(self, weights, key_data, env_indices, carry):
        return {"action": (weights + env_indices) % 2, "carry": carry}

    def select_actions(self, state, obs, episode_starts):
        carry = np.where(episode_starts, 0, state["carry"])
        extras = {"carry": carry, "obs": obs[..., 0].copy()}
        return (state["action"], extras), state | {"carry": carry + 1}

    def get_carry(self, state):
        return state["carry"]


class NumpyEnvRunner(PythonEnvRunner):
    action_selector = NumpyActionSelector()


def test_python_env_runner_collects_through_custom_action_selector():
    env_factory = EnvFactory(ActionRewardEnv, {})
    env_properties = probe_env(env_factory)
    policy = CountingAlgorithm(env_properties.action_space)
    runner = NumpyEnvRunner(
        env_properties.apply_mask_name(env_factory),
        env_properties,
        policy,
        chunk_size=1,
        rollout_steps=4,
        seed=0,
    )
    chunks = [runner.open_chunk(0), runner.open_chunk(1)]

    for weights, episode_steps in [(0, [0, 1, 2, 0]), (1, [1, 2, 0, 1])]:
        rollouts = runner.collect_rollouts(chunks, weights)
        assert len(rollouts) == 2
        for env_index, rollout in enumerate(rollouts):
            expected_actions = [(weights + env_index) % 2] * 4
            assert rollout.action[:, 0].tolist() == expected_actions
            assert rollout.reward[:, 0].tolist() == expected_actions
            assert rollout.extras["obs"][:, 0].tolist() == episode_steps
            assert rollout.extras["carry"][:, 0].tolist() == episode_steps
