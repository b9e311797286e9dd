import gymnasium
import jax
import numpy as np
import pytest

from covey.envs.jax_envs.classic_control import BUILT_IN_ENVS

ENV_CLASSES = {built_in.gymnasium_id: built_in.env_class for built_in in BUILT_IN_ENVS.values()}


def select_exploratory_action(env_id, obs, action_space, rng):
    """Mostly accelerate in the direction of motion, so as to reach goals, walls and speed limits."""
    if rng.random() < 0.1 or env_id == "CartPole-v1":
        return action_space.sample()
    is_moving_forward = obs[-1] > 0
    if env_id in ("Acrobot-v1", "MountainCar-v0"):
        return 2 * is_moving_forward
    return action_space.high if is_moving_forward else action_space.low


def collect_gymnasium_steps(env_id, step_count):
    """Return arrays of the states, actions, next observations, rewards and termination flags."""
    env = gymnasium.make(env_id)
    env.action_space.seed(0)
    rng = np.random.default_rng(0)
    obs, _ = env.reset(seed=0)
    steps = []
    for _ in range(step_count):
        state = np.array(env.unwrapped.state, np.float32)
        action = select_exploratory_action(env_id, obs, env.action_space, rng)
        obs, reward, terminated, truncated, _ = env.step(action)
        steps.append((state, action, obs.copy(), reward, terminated))
        if terminated or truncated:
            obs, _ = env.reset()
    return [np.array(column) for column in zip(*steps)]


@pytest.mark.parametrize("env_id", ENV_CLASSES)
def test_spaces_and_time_limit_match_gymnasium(env_id):
    env = ENV_CLASSES[env_id]()
    reference_env = gymnasium.make(env_id)

    assert env.observation_space == reference_env.observation_space
    assert env.action_space == reference_env.action_space
    assert env.max_episode_steps == reference_env.spec.max_episode_steps


@pytest.mark.parametrize("env_id", ENV_CLASSES)
def test_step_matches_gymnasium(env_id):
    states, actions, next_obs, rewards, terminated = collect_gymnasium_steps(env_id, step_count=2000)

    steps = jax.jit(jax.vmap(ENV_CLASSES[env_id]().step))(states, actions, None)

    np.testing.assert_allclose(steps.obs, next_obs, rtol=1e-4, atol=2e-5)
    np.testing.assert_allclose(steps.reward, rewards, rtol=0, atol=1e-4)
    np.testing.assert_array_equal(steps.terminated, terminated)
    assert terminated.any() == (env_id != "Pendulum-v1")


@pytest.mark.parametrize("env_id", ENV_CLASSES)
def test_reset_range_matches_gymnasium(env_id):
    reference_env = gymnasium.make(env_id)
    expected_obs = np.array([reference_env.reset(seed=seed)[0] for seed in range(1000)])
    tolerance = 0.02 * np.ptp(expected_obs, axis=0)
    keys = jax.random.split(jax.random.key(0), 1000)

    _, obs = jax.jit(jax.vmap(ENV_CLASSES[env_id]().reset))(keys)

    obs = np.asarray(obs)
    assert (np.abs(obs.min(0) - expected_obs.min(0)) <= tolerance).all()
    assert (np.abs(obs.max(0) - expected_obs.max(0)) <= tolerance).all()
