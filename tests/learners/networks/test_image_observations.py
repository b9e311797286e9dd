"""Training on observations that contain images."""

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box
from gymnasium.wrappers import FilterObservation, TransformAction

import covey
from toy_envs import CounterEnv, JaxCounterEnv, MixedObservationEnv, make_stacked_dot_env


class FloatPixelEnv(JaxCounterEnv):
    """Declares a uint8 image, but returns floats below 1, which a cast would turn into zeros."""

    observation_space = Box(0, 255, (8, 8), np.uint8)

    def reset(self, key):
        return 0, jax.random.uniform(key, (8, 8))


def make_continuous_camera_env():
    env = FilterObservation(MixedObservationEnv(), ["camera", "gauge"])
    return TransformAction(env, lambda action: action[0] > 0, Box(-1, 1, (1,)))


def test_train_with_float_pixels_in_uint8_space_raises(train):
    with pytest.raises(covey.EnvError, match="has non-integer values"):
        train(FloatPixelEnv())


def test_train_with_cnn_setting_and_no_image_raises(train):
    with pytest.raises(covey.InputError, match="the observation space has no image"):
        train(CounterEnv, cnn="nature")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("ppo", {"steps": 8192, "num_envs": 16, "epochs": 4, "minibatches": 4}),
        ("dqn", {"steps": 3072, "batch_size": 32, "n_step": 1}),
    ],
)
def test_train_on_stacked_frames_learns_direction_of_motion(train, algorithm, settings):
    run = train(make_stacked_dot_env, algorithm, discount=0.5, learning_rate=1e-3, **settings)
    assert covey.evaluate(run.path, make_stacked_dot_env).mean_return > 3.7


@pytest.mark.slow
def test_sac_policy_with_image_and_vector_leaves_depends_on_both(train):
    run = train(make_continuous_camera_env, "sac", steps=128)
    policy = covey.load(run.path)
    obs, _ = make_continuous_camera_env().reset(seed=0)

    action = policy(obs).item()
    blank_image_action = policy(obs | {"camera": np.zeros_like(obs["camera"])}).item()
    shifted_vector_action = policy(obs | {"gauge": obs["gauge"] + 3}).item()

    assert action == run.policy(obs).item()
    assert len({action, blank_image_action, shifted_vector_action}) == 3
