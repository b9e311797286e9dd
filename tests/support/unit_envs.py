"""Envs in which naming a hidden sign pays 1, for 10 steps. They differ in how observations encode it."""

from typing import ClassVar

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from covey.envs import JaxEnv, Step

EPISODE_LENGTH = 10


class EncodedSignEnv(gymnasium.Env):
    """The observation is `encode(sign, rng)`, where the sign is 0 or 1."""

    action_space = spaces.Discrete(2)

    def __init__(self, observation_space, encode):
        self.observation_space = observation_space
        self._encode = encode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._step_count = 0
        return self._draw_observation(), {}

    def step(self, action):
        reward = float(action == self.sign)
        self._step_count += 1
        return self._draw_observation(), reward, self._step_count == EPISODE_LENGTH, False, {}

    def get_state(self):
        return self.sign, self._step_count

    def set_state(self, state):
        self.sign, self._step_count = state

    def _draw_observation(self):
        self.sign = int(self.np_random.integers(2))
        return self._encode(self.sign, self.np_random)


def make_affine_env(offset=0.0, unit=1.0, dtype="float64"):
    """The first feature is `offset + unit * sign`. The second is uniform noise, and the third is constant."""
    is_float = np.dtype(dtype).kind == "f"
    limits = (-np.inf, np.inf) if is_float else (np.iinfo(dtype).min, np.iinfo(dtype).max)

    def encode(sign, rng):
        return np.array([offset + unit * sign, rng.random() if is_float else rng.integers(9), 3], dtype)

    return EncodedSignEnv(spaces.Box(*limits, (3,), np.dtype(dtype).type), encode)


def make_code_grid_env(side=7, codes=(0, 1)):
    """One cell of a grid of bytes holds `codes[sign]`. Any further codes fill the first row."""

    def encode(sign, _rng):
        grid = np.zeros((side, side, 3), np.uint8)
        grid[0, : len(codes) - 2, 0] = codes[2:]
        grid[3, 2, 1] = codes[sign]
        return grid

    return EncodedSignEnv(spaces.Box(0, 255, (side, side, 3), np.uint8), encode)


def make_large_discrete_env(size):
    return EncodedSignEnv(spaces.Discrete(size), lambda sign, _rng: (size - 1) * sign)


class JaxTimestampEnv(JaxEnv):
    """The first feature is 4,000,000,000 plus the sign."""

    observation_space = spaces.Box(0, 2**32 - 1, (3,), np.uint32)
    action_space = spaces.Discrete(2)
    max_episode_steps = EPISODE_LENGTH

    def reset(self, key):
        sign = jax.random.randint(key, (), 0, 2)
        return sign, jnp.uint32([4_000_000_000, 0, 3]).at[0].add(sign.astype(jnp.uint32))

    def step(self, sign, action, key):
        return Step(*self.reset(key), reward=action == sign)


class ConstantEnv(gymnasium.Env):
    """Action 0 pays 1 and is truncated, and action 1 pays 2 and terminates. The observation never changes."""

    action_space = spaces.Discrete(2)

    def __init__(self, observation_space, obs):
        self.observation_space = observation_space
        self._obs = obs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._obs, {}

    def step(self, action):
        return self._obs, 1.0 + int(action), bool(action), not action, {}


class ParallelAffineEnv(ParallelEnv):
    """Each agent has its own copy of `make_affine_env`. `agent_1` is truncated after half of the episode."""

    metadata: ClassVar = {}
    possible_agents: ClassVar = ["agent_0", "agent_1"]

    def __init__(self, offset, unit):
        self._envs = {agent: make_affine_env(offset, unit) for agent in self.possible_agents}

    def observation_space(self, agent):
        return self._envs[agent].observation_space

    def action_space(self, agent):
        return self._envs[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self._step_count = 0
        obs = {}
        for index, (agent, env) in enumerate(self._envs.items()):
            obs[agent], _ = env.reset(seed=None if seed is None else 2 * seed + index)
        return obs, {agent: {} for agent in self.agents}

    def step(self, actions):
        self._step_count += 1
        obs, rewards, terminated, truncated, infos = {}, {}, {}, {}, {}
        for agent, action in actions.items():
            obs[agent], rewards[agent], terminated[agent], _, infos[agent] = self._envs[agent].step(action)
            truncated[agent] = agent == "agent_1" and self._step_count == EPISODE_LENGTH // 2
        self.agents = [agent for agent in self.agents if not (terminated[agent] or truncated[agent])]
        return obs, rewards, terminated, truncated, infos
