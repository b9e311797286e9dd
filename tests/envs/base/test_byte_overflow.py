"""A JAX env's image value outside the range of uint8 is reported, and never wraps around."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from covey.core.errors import EnvError
from covey.envs import JaxEnv, Step
from covey.envs.base.byte_overflow import get_overflowed_byte, mark_byte_overflow
from covey.envs.base.spaces import SpaceLayout

IMAGE_SPACE = spaces.Box(0, 255, (4, 4), np.uint8)


class JaxBrighteningEnv(JaxEnv):
    """Every pixel is 13 times the step count, which exceeds 255 at step 20."""

    observation_space = IMAGE_SPACE
    action_space = spaces.Discrete(2)

    def reset(self, key):
        return jnp.int32(0), jnp.zeros((4, 4), jnp.int32)

    def step(self, step_count, action, key):
        return Step(step_count + 1, jnp.full((4, 4), 13 * (step_count + 1)), reward=1.0)


def compute_marked_reward(pixel, dtype):
    layout = SpaceLayout(spaces.Dict(image=IMAGE_SPACE, x=spaces.Box(0, 1)), "observation")
    obs = {"image": np.full((4, 4), 7, dtype), "x": np.float32([300])}
    obs["image"][2, 1] = pixel
    return np.asarray(jax.jit(lambda obs: mark_byte_overflow(jnp.float32(0.5), layout, obs))(obs))


@pytest.mark.parametrize(("pixel", "dtype"), [(256, np.int32), (-1, np.int8), (65_535, np.uint16)])
def test_mark_byte_overflow_stores_value_in_reward(pixel, dtype):
    assert get_overflowed_byte(compute_marked_reward(pixel, dtype)) == pixel


@pytest.mark.parametrize(("pixel", "dtype"), [(0, np.int32), (255, np.int32), (255, np.uint8)])
def test_mark_byte_overflow_with_valid_image_keeps_reward(pixel, dtype):
    assert compute_marked_reward(pixel, dtype) == 0.5


@pytest.mark.parametrize("reward", [np.nan, -np.nan, np.inf, 1.0])
def test_get_overflowed_byte_of_unmarked_reward_is_none(reward):
    assert get_overflowed_byte(np.float32(reward)) is None


@pytest.mark.slow
def test_train_with_late_byte_overflow_raises_with_value(train):
    with pytest.raises(EnvError, match="an image observation is 260, outside the range of uint8"):
        train(JaxBrighteningEnv)
