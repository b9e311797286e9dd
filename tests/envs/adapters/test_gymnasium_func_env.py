import gymnasium
import jax
import numpy as np
import pytest

import covey
from covey.envs import EnvFactory

pytest.importorskip("flax.struct")

pytestmark = pytest.mark.parametrize(
    "env_id",
    [
        "phys2d/Pendulum-v0",
        pytest.param("tabular/Blackjack-v0", marks=pytest.mark.slow),
        pytest.param("tabular/CliffWalking-v0", marks=pytest.mark.slow),
    ],
)


def test_func_env_step_and_time_limit_match_gymnasium(env_id):
    env = EnvFactory(env_id).make_env()
    reference_env = gymnasium.make(env_id)
    func_env = reference_env.unwrapped.func_env

    @jax.jit
    def step_both_envs(key, action):
        state, _ = env.reset(key)
        expected_obs = func_env.observation(func_env.transition(state, action, key), key)
        return env.step(state, action, key).obs, expected_obs

    obs, expected_obs = step_both_envs(jax.random.key(0), env.action_space.sample())

    np.testing.assert_array_equal(obs, expected_obs, strict=True)
    assert env.max_episode_steps == reference_env.spec.max_episode_steps


def test_func_env_passes_check(env_id):
    assert covey.check(env_id, seconds=0.1).problems == []
