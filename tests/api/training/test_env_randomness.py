"""The run's seed determines every source of randomness that an env may use."""

import multiprocessing
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import covey
from covey.envs.jax_envs.classic_control import Pendulum
from toy_envs import JaxCounterEnv


@pytest.mark.slow
def test_train_another_seed_changes_result(train):
    first_run = train("CartPole-v1", seed=0)
    second_run = train("CartPole-v1", seed=1)
    assert first_run.summary["params_sha256"] != second_run.summary["params_sha256"]


@pytest.mark.slow
def test_jax_env_factory_using_global_rng_is_reproducible(train):
    def make_env():
        return Pendulum(g=np.random.uniform(5, 15))

    assert train(make_env).summary["params_sha256"] == train(make_env).summary["params_sha256"]


def test_jax_env_factory_with_env_index_raises(train):
    with pytest.raises(covey.InputError, match="takes env_index"):
        train(lambda env_index: Pendulum())


@pytest.mark.slow
def test_jax_env_state_may_contain_prng_key(train):
    class KeyInStateEnv(JaxCounterEnv):
        def reset(self, key):
            counter_state, obs = super().reset(key)
            return (counter_state, key), obs

        def step(self, state, action, key):
            counter_state, _ = state
            step = super().step(counter_state, action, key)
            return step._replace(state=(step.state, key))

    assert train(KeyInStateEnv()).metrics[-1]["mean_length"] == 3


@pytest.mark.slow
@pytest.mark.filterwarnings("error:os.fork")
def test_async_vector_env_with_list_infos_matches_individual_envs(train):
    def make_vector_env(num_envs):
        vector_kwargs = {"autoreset_mode": "SameStep"}
        env = gymnasium.make_vec("CartPole-v1", num_envs, "async", vector_kwargs=vector_kwargs)
        return gymnasium.wrappers.vector.DictInfoToList(env)

    run = train(make_vector_env, minibatches=4, learning_rate=1e-3)  # as in CartPole's preset
    assert run.summary["params_sha256"] == train("CartPole-v1").summary["params_sha256"]


ASYNC_ENV_SOURCE = """
import gymnasium
import numpy as np

class GlobalRngRewardEnv(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), np.random.random(), True, False, {}

def make_vector_env(num_envs):
    return gymnasium.vector.AsyncVectorEnv([GlobalRngRewardEnv] * num_envs, autoreset_mode="SameStep")
"""


@pytest.mark.slow
def test_async_vector_env_from_file_has_seeded_global_rngs_in_subprocesses(train):
    Path("async_env.py").write_text(ASYNC_ENV_SOURCE)
    first_run = train("async_env.py:make_vector_env")
    second_run = train("async_env.py:make_vector_env")
    assert first_run.summary["params_sha256"] == second_run.summary["params_sha256"]
    assert multiprocessing.get_start_method() != "fork"
