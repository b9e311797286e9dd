import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from covey.envs.base.frame_stack import FrameStack
from covey.envs.jax_envs.base import JaxEnv, Step
from covey.envs.jax_envs.frame_stack_probe import probe_frame_stack


class NoiseFramesEnv(JaxEnv):
    """Each step replaces the `new_frame_count` oldest of four frames."""

    observation_space = spaces.Box(0, 255, (8, 8, 4), np.uint8)
    action_space = spaces.Discrete(2)
    max_episode_steps = 5

    def __init__(self, new_frame_count):
        self.new_frame_count = new_frame_count

    def reset(self, key):
        frames = jax.random.bits(key, (8, 8, 4), jnp.uint8)
        return frames, frames

    def step(self, state, action, key):
        new_frames = jax.random.bits(key, (8, 8, self.new_frame_count), jnp.uint8)
        frames = jnp.concatenate([state[..., self.new_frame_count :], new_frames], axis=-1)
        return Step(frames, frames, reward=0.0)


@pytest.mark.parametrize(
    ("new_frame_count", "expected"), [(1, FrameStack(4, -1, ("",))), (4, FrameStack(leaves=()))]
)
def test_probe_finds_stack_only_if_frames_shift(new_frame_count, expected):
    assert probe_frame_stack(NoiseFramesEnv(new_frame_count)) == expected
