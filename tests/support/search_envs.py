"""Envs with state methods, for the swarm."""

import time

import numpy as np
from gymnasium import spaces

from toy_envs import CounterEnv


class CorridorEnv(CounterEnv):
    """Observes its position and step count. The action (−1, 0 or 1) is both the move and the reward."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Discrete(3, start=-1)
    process_step_count = 0  # of all instances in this process

    def __init__(self, max_steps=30, goal_position=10**9, sleep_seconds=0.0):
        super().__init__(max_steps)
        self.goal_position = goal_position
        self.sleep_seconds = sleep_seconds
        self.position = 0

    def get_observation(self):
        return np.float32([self.position, self.t])

    def reset(self, *, seed=None, options=None):
        self.position = 0
        return super().reset(seed=seed)

    def step(self, action):
        if self.sleep_seconds:
            time.sleep(self.sleep_seconds)
        CorridorEnv.process_step_count += 1
        self.position += int(action)
        obs, _, _, truncated, info = super().step(action)
        return obs, float(action), self.position == self.goal_position, truncated, info

    def get_state(self):
        return self.position, self.t

    def set_state(self, state):
        self.position, self.t = state


class IncompleteStateEnv(CorridorEnv):
    """Omits `total_steps` from its state, although it changes the reward once it exceeds `step_threshold`."""

    def __init__(self, step_threshold):
        super().__init__()
        self.step_threshold = step_threshold

    def step(self, action):
        obs, reward, *flags_and_info = super().step(action)
        return obs, reward + (self.total_steps > self.step_threshold), *flags_and_info


class DelayedDeathEnv(CorridorEnv):
    """Moving left at every 50th step gives a bonus of 50, but costs the only life 12 steps later."""

    def __init__(self):
        super().__init__(max_steps=200)
        self.steps_since_bonus = 0

    def reset(self, *, seed=None, options=None):
        self.steps_since_bonus = 0
        obs, _ = super().reset(seed=seed)
        return obs, {"lives": 1}

    def step(self, action):
        obs, reward, terminated, truncated, _ = super().step(action)
        has_bonus = action == -1 and self.t % 50 == 0
        if has_bonus or self.steps_since_bonus:
            self.steps_since_bonus += 1
        return (
            obs,
            reward + 50 * has_bonus,
            terminated,
            truncated,
            {"lives": int(self.steps_since_bonus < 12)},
        )

    def get_state(self):
        return super().get_state(), self.steps_since_bonus

    def set_state(self, state):
        corridor_state, self.steps_since_bonus = state
        super().set_state(corridor_state)
