"""The envs from which RLlib and Minari write datasets for the readers' tests."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple


class NestedSpacesEnv(gymnasium.Env):
    observation_space = Dict(
        pair=Tuple([Discrete(3), Box(-1, 1, (2,))]),
        grid=Box(-1, 1, (2, 3)),
        arm=Dict(gears=MultiDiscrete([2, 3]), lamps=MultiBinary(2)),
    )
    action_space = Dict(push=Box(-2, 2, (2,)), gear=Discrete(3))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.t += 1
        terminated = self.np_random.random() < 0.15
        return self.observation_space.sample(), self.t / 4, terminated, self.t == 5, {}


class FlattenableEnv(NestedSpacesEnv):
    """Has sorted keys and only Box leaves, since RLlib fails to flatten other nested observations."""

    observation_space = Dict(grid=Box(-1, 1, (2, 3)), pair=Tuple([Box(-1, 1, (1,)), Box(-1, 1, (2,))]))


ENV_CONSTRUCTORS = {
    "flattenable": FlattenableEnv,
    "cartpole": lambda: gymnasium.make("CartPole-v1"),
    "pendulum": lambda: gymnasium.make("Pendulum-v1", max_episode_steps=10),
    "lake": lambda: gymnasium.make("FrozenLake-v1"),
    "nested": NestedSpacesEnv,
}


def get_spaces(env):
    return env.observation_space, env.action_space


def collect_random_steps(env, step_count=30):
    """Return `[obs, action, next_obs, reward, terminated, truncated]` for each step of a random policy."""
    env.action_space.seed(0)
    obs, _ = env.reset(seed=0)
    steps = []
    for _ in range(step_count):
        action = env.action_space.sample()
        next_obs, reward, terminated, truncated, _ = env.step(action)
        steps.append([obs, action, next_obs, reward, terminated, truncated])
        obs = env.reset()[0] if terminated or truncated else next_obs
    return steps


def to_json_value(value):
    """Convert arrays and tuples to lists, at any depth."""
    if isinstance(value, dict):
        return {key: to_json_value(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(child) for child in value]
    return np.asarray(value).tolist()
