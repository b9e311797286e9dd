"""Envs that need recurrence, mask their actions, have several agents, or are differentiable."""

from typing import ClassVar

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from pettingzoo import ParallelEnv

from covey.envs import JaxEnv, Step


class RecallEnv(gymnasium.Env):
    """Shows a cue once, and after 4 to 8 steps gives ±1 for repeating it. A random policy's return is 0."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.choice([-1, 1]))
        self.remaining_steps = int(self.np_random.integers(4, 9))
        return np.float32([self.cue, 0]), {}

    def step(self, action):
        self.remaining_steps -= 1
        terminated = self.remaining_steps < 0
        reward = float(terminated * (2 * action - 1) * self.cue)
        return np.float32([0, self.remaining_steps == 0]), reward, terminated, False, {}


class JaxRecallEnv(JaxEnv):
    observation_space = RecallEnv.observation_space
    action_space = RecallEnv.action_space

    def reset(self, key):
        cue_index, remaining_steps = jax.random.randint(key, (2,), jnp.array([0, 4]), jnp.array([2, 9]))
        cue = 2 * cue_index - 1
        return (cue, remaining_steps), jnp.float32([cue, 0])

    def step(self, state, action, key):
        cue, remaining_steps = state
        remaining_steps -= 1
        terminated = remaining_steps < 0
        reward = terminated * (2 * action - 1) * cue
        obs = jnp.float32([0, remaining_steps == 0])
        return Step(
            (cue, remaining_steps), obs, reward, terminated, info={"remaining_steps": remaining_steps}
        )

    def render(self, state):
        _, remaining_steps = state
        return np.full((9, 11, 3), 25 * int(remaining_steps + 1), np.uint8)


class AssertLegalActions(gymnasium.Wrapper):
    """Asserts that the action mask in the last `info` allows each action."""

    def reset(self, **options):
        obs, info = self.env.reset(**options)
        self.mask = info["action_mask"]
        return obs, info

    def step(self, action):
        assert self.mask[action], f"{action} is illegal"
        *outcome, info = self.env.step(action)
        self.mask = info["action_mask"]
        return *outcome, info


def make_taxi_env(**kwargs):
    return AssertLegalActions(gymnasium.make("Taxi-v4", **kwargs))


def make_taxi_vector_env(autoreset_mode):
    return SyncVectorEnv([lambda: make_taxi_env(max_episode_steps=7)] * 2, autoreset_mode=autoreset_mode)


class MaskedChoiceEnv(gymnasium.Env):
    """Each choice is rewarded with its index, but only a random subset is legal.

    At step `empty_mask_step`, by default the last, the second choice has no legal action.
    """

    observation_space = spaces.Dict(t=spaces.Box(0, 9, (1,)), legal=spaces.MultiBinary(5))
    action_space = spaces.Dict(a=spaces.Box(-1, 1, (1,)), b=spaces.MultiDiscrete([2, 3], start=[0, 10]))

    def __init__(self, empty_mask_step=4):
        self.empty_mask_step = empty_mask_step

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.sample_observation(), {}

    def sample_observation(self):
        self.legal = self.np_random.integers(2, size=5, dtype=np.int8)
        self.legal[self.np_random.integers([0, 2], [2, 5])] = 1
        if self.t == self.empty_mask_step:
            self.legal[2:] = 0
        return {"t": np.float32([self.t]), "legal": self.legal}

    def step(self, action):
        first_index, second_index = action["b"] - self.action_space["b"].start
        assert self.legal[first_index], "illegal"
        assert self.legal[2 + second_index], "illegal"
        self.t += 1
        return self.sample_observation(), float(first_index + second_index), self.t == 4, False, {}


class JaxMaskedChoiceEnv(JaxEnv):
    """Action `t % 3` is illegal, and its reward would be 100. At `empty_mask_step` no action is legal."""

    observation_space = spaces.Dict(t=spaces.Box(0, 9, ()), action_mask=spaces.Box(0, 1, (3,)))
    action_space = spaces.Discrete(3)
    max_episode_steps = 6

    def __init__(self, empty_mask_step=-1):
        self.empty_mask_step = empty_mask_step

    def get_observation(self, t):
        return {"t": t, "action_mask": (jnp.arange(3) != t % 3) & (t != self.empty_mask_step)}

    def reset(self, key):
        return 0, self.get_observation(0)

    def step(self, t, action, key):
        return Step(t + 1, self.get_observation(t + 1), 100 * (action == t % 3))


class VariableAgentsEnv(ParallelEnv):
    """Three agents that each observe the step count and a coin, and get 1 for copying the coin.

    `agent_0` is terminated after 2 steps and `agent_1` is truncated after 4. `agent_2` joins after 1 step,
    and leaves after 3 with neither flag.
    """

    metadata: ClassVar = {"render_fps": 4}
    possible_agents: ClassVar = ["agent_0", "agent_1", "agent_2"]
    ACTIVE_STEPS: ClassVar = {"agent_0": range(2), "agent_1": range(4), "agent_2": range(1, 3)}

    def __init__(self, masked=False, render_mode=None):
        self.masked = masked

    def observation_space(self, agent):
        return spaces.Dict(t=spaces.Box(0, 9, (1,)), coin=spaces.Discrete(2, start=5))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        self.t = 0
        return self.sample_observations(done_agents=[])

    def sample_observations(self, done_agents):
        self.agents = [agent for agent, steps in self.ACTIVE_STEPS.items() if self.t in steps]
        self.coins = {agent: self.rng.integers(2) for agent in self.agents + done_agents}
        obs = {agent: {"t": np.float32([self.t]), "coin": coin + 5} for agent, coin in self.coins.items()}
        infos = {agent: {"action_mask": np.int8([1, 1, 0])} if self.masked else {} for agent in self.agents}
        return obs, infos

    def step(self, actions):
        assert sorted(actions) == self.agents
        assert not (self.masked and 2 in actions.values())
        rewards = {agent: float(action == self.coins[agent]) for agent, action in actions.items()}
        self.t += 1
        terminated = {"agent_0": self.t == 2}
        truncated = {"agent_1": self.t == 4}
        done_agents = [agent for agent, done in (terminated | truncated).items() if done]
        obs, infos = self.sample_observations(done_agents)
        return obs, rewards, terminated, truncated, infos

    def render(self):
        return np.full((16, 16, 3), 50 * self.t, np.uint8)


class PointMassEnv(JaxEnv):
    """A differentiable point that is rewarded for staying near 0. `fault` breaks its gradient or reward."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(-1, 1, (2,))
    max_episode_steps = 10

    def __init__(self, fault=""):
        self.fault = fault
        self.decay = jnp.array([0.9, 0.8])

    def reset(self, key):
        position = jax.random.normal(key, (2,))
        return position, position

    def step(self, position, action, key):
        position = self.decay * position + 0.3 * action
        if self.fault == "stop_gradient":
            position = jax.lax.stop_gradient(position)
        if self.fault == "while_loop":
            position = jax.lax.while_loop(lambda x: x @ x > 9, lambda x: x / 2, position)
        squared_distance = position @ position
        reward = -squared_distance - 0.1 * (action @ action)
        if self.fault == "sparse_reward":
            reward = jnp.where(squared_distance < 0.1, 1.0, 0.0)
        if self.fault == "constant_reward":
            reward = 1.0
        if self.fault in ("rare_nan_gradient", "nan_gradient"):
            probability = 1 if self.fault == "nan_gradient" else 0.002
            reward += 0 * jnp.sqrt(squared_distance * (jax.random.uniform(key) >= probability))
        if self.fault == "nan_reward":
            reward += jnp.where(jax.random.uniform(key) < 0.01, jnp.nan, 0)
        return Step(position, position, reward)
