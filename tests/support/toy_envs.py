"""Small envs whose observations and rewards can be computed by hand."""

import random
import time

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from covey.envs import JaxEnv, Step


class CounterEnv(gymnasium.Env):
    """Observes its step count `t`, gives a reward of 1, and is truncated after `max_steps`.

    Subclasses override `get_observation` or `compute_reward`.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Discrete(2)
    keeps_total_steps = True  # whether `total_steps` persists across episodes

    def __init__(self, max_steps=3, env_index=0):
        self.max_steps = max_steps
        self.env_index = env_index
        self.t = 0
        self.total_steps = 0

    def get_observation(self):
        return np.array([self.t], np.float32)

    def compute_reward(self, action):
        return 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        if not self.keeps_total_steps:
            self.total_steps = 0
        return self.get_observation(), {}

    def step(self, action):
        self.t += 1
        self.total_steps += 1
        reward = self.compute_reward(action)
        return self.get_observation(), reward, False, self.t >= self.max_steps, {}


def make_counter_vector_env(autoreset_mode):
    return SyncVectorEnv([lambda: CounterEnv(2), lambda: CounterEnv(3)], autoreset_mode=autoreset_mode)


class ConstantObservationEnv(CounterEnv):
    def get_observation(self):
        return np.zeros(1, np.float32)


class OffsetObservationEnv(CounterEnv):
    """Observes values near 1000."""

    observation_space = spaces.Box(0, 2000, (2,))
    action_space = spaces.Box(-1, 1, (1,))

    def get_observation(self):
        return np.float32([1000 + self.t + 10 * self.env_index, 1000.1])


class RandomObservationEnv(CounterEnv):
    keeps_total_steps = False

    def get_observation(self):
        return self.np_random.random(1, np.float32)


class LegacyRngEnv(CounterEnv):
    """Uses `np.random.RandomState` as its `np_random`."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.np_random = np.random.RandomState(seed)
        return super().reset()

    def get_observation(self):
        return np.float32([self.np_random.rand()])


class WallClockEnv(CounterEnv):
    """Observes the time, so it is not reproducible."""

    def get_observation(self):
        return np.array([time.perf_counter_ns() % 10**6], np.float32)


class GlobalRngEnv(CounterEnv):
    """Samples from the global generators of Python and NumPy, from step `first_random_step` on."""

    def __init__(self, first_random_step=0):
        super().__init__(max_steps=7)
        self.first_random_step = first_random_step

    def get_observation(self):
        if self.total_steps < self.first_random_step:
            return np.zeros(1, np.float32)
        return np.array([random.random() + np.random.normal()], np.float32)


class GlobalRngResetEnv(CounterEnv):
    """Samples its initial state from the global generators."""

    keeps_total_steps = False

    def get_observation(self):
        if self.t == 0:
            self.initial_value = np.random.normal() + random.random()
        return np.array([self.initial_value + self.t], np.float32)


class CurriculumEnv(CounterEnv):
    """Has state that persists across episodes, which a replay of the last episode would lose."""

    def get_observation(self):
        return np.array([self.total_steps + self.np_random.random()], np.float32)


class RestorableCurriculumEnv(CurriculumEnv):
    def get_state(self):
        return {"t": self.t, "total_steps": self.total_steps}

    def set_state(self, state):
        self.t = state["t"]
        self.total_steps = state["total_steps"]


class RestorableWallClockEnv(RestorableCurriculumEnv):
    """Has state methods, but is not reproducible."""

    def get_observation(self):
        return np.float32([self.total_steps + time.perf_counter() % 0.5])


class BufferReusingEnv(CounterEnv):
    """Returns the same observation array at every step, and overwrites its action."""

    action_space = spaces.Box(-1, 1, (2,))
    observation_buffer = np.zeros(1, np.float32)

    def get_observation(self):
        self.observation_buffer[0] = self.t
        return self.observation_buffer

    def compute_reward(self, action):
        action[:] = 99
        return 1.0


class InfoEnv(CounterEnv):
    """Returns numbers and text in `info`, and further fields at the last step of an episode."""

    def step(self, action):
        *outcome, _ = super().step(action)
        info = {"t": self.t, "name": "text"}
        if self.t == self.max_steps:
            info |= {"won": True, "episode": {"r": np.array([4.0])}}
        return *outcome, info


class AnySpaceEnv(gymnasium.Env):
    """Observes samples of any space, and asserts that each action is in its action space."""

    def __init__(self, observation_space, action_space):
        self.observation_space = observation_space
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.observation_space.sample(), 0.0, False, self.np_random.random() < 0.2, {}


class NestedCopyEnv(gymnasium.Env):
    """Rewards copying a nested observation to a nested action. Its values order keys unlike its space."""

    observation_space = spaces.Dict(
        b=spaces.Box(-1, 1, (1,)),
        a=spaces.Box(-1, 1, (1,)),
        pick=spaces.Tuple([spaces.Discrete(3, start=-1)]),
    )
    action_space = spaces.Dict(
        slide=spaces.Box(-1, 1, (1,)),
        keys=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(1)]),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        a, b = self.np_random.uniform(-1, 1, (2, 1)).astype(np.float32)
        self.obs = {"pick": (self.np_random.integers(-1, 2),), "a": a, "b": b}
        return self.obs, {}

    def step(self, action):
        pick, bit = action["keys"]
        match_count = int(pick == self.obs["pick"][0]) + int(bit[0] == (self.obs["b"][0] > 0))
        reward = match_count + 1 - abs(action["slide"][0] - self.obs["a"][0])
        return self.obs, reward, True, False, {}


class JaxCounterEnv(JaxEnv):
    """Observes its random initial value and step count. The reward is the action, or NaN at `nan_step`."""

    observation_space = spaces.Dict(start=spaces.Box(0, 1, ()), t=spaces.Box(0, np.inf, ()))
    action_space = spaces.Discrete(3, start=-1)
    max_episode_steps = 3

    def __init__(self, nan_step=-1):
        self.nan_step = nan_step

    def reset(self, key):
        state = {"t": 0, "start": jax.random.uniform(key)}
        return state, state

    def step(self, state, action, key):
        state = state | {"t": state["t"] + 1}
        return Step(state, state, jnp.where(state["t"] == self.nan_step, jnp.nan, action))


class MovingDotEnv(CounterEnv):
    """A dot moves across an image. The reward is for predicting its direction, which takes two frames."""

    keeps_total_steps = False

    def __init__(self, image_size=40, max_steps=5):
        super().__init__(max_steps)
        self.image_size = image_size
        self.observation_space = spaces.Box(0, 255, (image_size, image_size), np.uint8)

    def get_observation(self):
        if self.t == 0:
            self.initial_cell = self.np_random.integers(8, size=2)
            self.direction = self.np_random.integers(2)
        row, initial_column = self.initial_cell
        grid = np.zeros((8, 8), np.uint8)
        grid[row, (initial_column + self.t * (2 * self.direction - 1)) % 8] = 255
        return grid.repeat(self.image_size // 8, 0).repeat(self.image_size // 8, 1)

    def compute_reward(self, action):
        return float(action == self.direction and self.t > 1)


def make_stacked_dot_env(**kwargs):
    """The optimal return is 4, and a random policy's is 2."""
    return gymnasium.wrappers.FrameStackObservation(MovingDotEnv(**kwargs), 3)


class MixedObservationEnv(gymnasium.ObservationWrapper):
    """Observes stacked color frames with the channels last, a constant image, and a scalar."""

    def __init__(self):
        super().__init__(make_stacked_dot_env(image_size=16))
        self.observation_space = spaces.Dict(
            camera=spaces.Box(0, 255, (16, 16, 6), np.uint8),
            map=spaces.Box(0, 255, (4, 4), np.uint8),
            gauge=spaces.Box(0, 9, (1,)),
        )

    def observation(self, frames):
        camera = np.concatenate([np.stack([frame, frame // 2], -1) for frame in frames], -1)
        return {"camera": camera, "map": np.eye(4, dtype=np.uint8), "gauge": np.float32([self.unwrapped.t])}
