"""A small random env, and variants of it that follow other conventions."""

import gymnasium
import numpy as np
from gymnasium import spaces


class GuessEnv(gymnasium.Env):
    """Shows `offset` ± 1, and pays `prize` for the action that names the sign. An episode has 5 steps."""

    action_space = spaces.Discrete(2)

    def __init__(self, prize=1.0, offset=0.0):
        self.prize = prize
        self.offset = offset
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def observe(self):
        self.target = int(self.np_random.integers(2))
        return np.array([self.offset + 2 * self.target - 1, self.np_random.random()])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        reward = self.prize * float(action == self.target)
        self.t += 1
        return self.observe(), reward, self.t == 5, False, {}


class ConsumingEnv(GuessEnv):
    """Removes its prize from the dict that it receives."""

    def __init__(self, options):
        super().__init__(options.pop("prize", 1.0))


def make_seeded_env(seed=7):
    """Return an env whose prize shows the seed that the factory received."""
    return GuessEnv(prize=float(seed % 1000))
