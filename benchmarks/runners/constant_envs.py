"""Envs whose steps cost almost nothing, so that a run measures only a library's overhead."""

import gymnasium
from gymnasium.spaces import Box, Dict, Discrete

OBSERVATION_SIZE = 64


class ConstantEnv(gymnasium.Env):
    """An env with a constant observation: a binary tree of dicts, with 2**depth leaves of equal size."""

    action_space = Discrete(2)

    def __init__(self, depth=0, episode_length=100, render_mode=None):
        self.episode_length = episode_length
        self.observation_space = Box(-1, 1, (OBSERVATION_SIZE // 2**depth,))
        for _ in range(depth):
            self.observation_space = Dict(a=self.observation_space, b=self.observation_space)
        self.obs = self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.obs, {}

    def step(self, action):
        self.step_count += 1
        terminated = self.step_count == self.episode_length
        return self.obs, 1.0, terminated, False, {}


for depth in (3, 6):
    gymnasium.register(f"Leaves{2**depth}-v0", ConstantEnv, kwargs={"depth": depth})
for episode_length in (1, 10**6):
    gymnasium.register(f"Episodes{episode_length}-v0", ConstantEnv, kwargs={"episode_length": episode_length})
