"""The rollouts that `PythonEnvRunner` and `JaxEnvRunner` collect."""

import random

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from gymnasium.vector import AutoresetMode

import toy_envs
from counting_algorithm import collect_rollout
from covey import EnvError
from covey.core.pytree import tree_equal
from covey.distributed.compression.rollout_packing import pack_rollout, unpack_rollout
from covey.distributed.rollout.episode_stats import EpisodeTracker
from covey.envs import FrameStack


def list_valid_steps(rollout, env_index):
    """Return `(obs, next_obs, truncated)` for each valid step of an env with a scalar observation."""
    valid = rollout.valid_mask[:, env_index]
    obs = rollout.obs[valid, env_index, 0].tolist()
    next_obs = rollout.next_obs[valid, env_index, 0].tolist()
    truncated = rollout.truncated[valid, env_index].tolist()
    return list(zip(obs, next_obs, truncated))


def seed_global_generators():
    random.seed(1)
    np.random.seed(1)
    np.random.normal()  # NumPy caches a second Gaussian sample, which is part of the state


def sample_global_generators():
    return random.random(), np.random.normal()


@pytest.mark.parametrize("env", [toy_envs.CounterEnv, toy_envs.BufferReusingEnv])
def test_rollout_keeps_final_observation_and_action_even_if_env_reuses_arrays(env):
    rollout = collect_rollout(env, chunk_size=2, rollout_steps=4)
    assert list_valid_steps(rollout, 0) == [(0, 1, False), (1, 2, False), (2, 3, True), (0, 1, False)]
    assert (rollout.action != 99).all()


@pytest.mark.parametrize("autoreset_mode", AutoresetMode)
def test_rollout_has_same_transitions_in_every_autoreset_mode(autoreset_mode):
    rollout = collect_rollout(
        toy_envs.make_counter_vector_env, chunk_size=2, rollout_steps=12, autoreset_mode=autoreset_mode
    )
    assert list_valid_steps(rollout, 0)[:6] == [(0, 1, False), (1, 2, True)] * 3
    assert list_valid_steps(rollout, 1)[:6] == [(0, 1, False), (1, 2, False), (2, 3, True)] * 2
    episodes = EpisodeTracker(2).add_rollout(rollout)
    assert set(zip(episodes.env_indices, episodes.returns, episodes.lengths)) == {(0, 2, 2), (1, 3, 3)}
    valid = rollout.valid_mask
    np.testing.assert_array_equal(rollout.extras["episode_step"][valid], rollout.obs[valid, 0])


def test_rollout_of_vector_env_equals_that_of_single_envs():
    def make_vector_env(num_envs):
        vector_kwargs = {"autoreset_mode": AutoresetMode.SAME_STEP}
        return gymnasium.make_vec("CartPole-v1", num_envs, "sync", vector_kwargs=vector_kwargs)

    sizes = {"chunks": 2, "chunk_size": 3, "rollout_steps": 60}
    assert tree_equal(collect_rollout(make_vector_env, **sizes), collect_rollout("CartPole-v1", **sizes))


def test_jax_rollout_samples_each_initial_state_and_keeps_final_observation():
    rollout = collect_rollout(toy_envs.JaxCounterEnv, rollout_steps=30)
    assert len(set(rollout.obs["start"].ravel().tolist())) == 10
    assert rollout.obs["t"][:4, 0].tolist() == [0, 1, 2, 0]
    assert rollout.extras["episode_step"][:4, 0].tolist() == [0, 1, 2, 0]
    assert rollout.next_obs["t"][:4, 0].tolist() == [1, 2, 3, 1]
    np.testing.assert_array_equal(rollout.next_obs["start"], rollout.obs["start"])
    np.testing.assert_array_equal(rollout.reward, rollout.action - 1)  # the action space has start=-1
    assert rollout.truncated.sum() == 10
    assert not rollout.terminated.any()


@pytest.mark.parametrize("env", [toy_envs.RandomObservationEnv, toy_envs.GlobalRngEnv, "jax/Pendulum"])
def test_rollout_adjacent_seeds_and_envs_have_distinct_random_streams(env):
    initial_observations = set()
    action_sequences = set()
    for seed in (0, 1):
        rollout = collect_rollout(env, chunks=2, chunk_size=2, rollout_steps=40, seed=seed)
        initial_observations.update(rollout.obs[0, :, 0].tolist())
        action_sequences.update(rollout.action[:, env_index].tobytes() for env_index in range(4))
    assert len(initial_observations) == 8
    assert len(action_sequences) == 8


@pytest.mark.parametrize("first_random_step", [0, 5])
def test_rollout_global_generators_are_isolated_for_each_chunk_and_for_caller(first_random_step):
    options = {"chunk_size": 2, "rollout_steps": 20, "first_random_step": first_random_step}
    seed_global_generators()
    expected_samples = sample_global_generators()
    seed_global_generators()
    one_chunk_rollout = collect_rollout(toy_envs.GlobalRngEnv, chunks=1, **options)
    assert sample_global_generators() == expected_samples

    three_chunk_rollout = collect_rollout(toy_envs.GlobalRngEnv, chunks=3, **options)
    np.testing.assert_array_equal(one_chunk_rollout.obs, three_chunk_rollout.obs[:, :2])
    random_obs = three_chunk_rollout.obs[first_random_step:]
    assert len(np.unique(random_obs)) == random_obs.size


def test_rollout_matches_observation_leaves_by_key_in_any_order():
    class AlternatingKeyOrderEnv(toy_envs.CounterEnv):
        leaf_space = toy_envs.CounterEnv.observation_space
        observation_space = gymnasium.spaces.Dict([("b", leaf_space), ("a", leaf_space)])

        def get_observation(self):
            return {"a": [1.0], "b": [2.0]} if self.t % 2 else {"b": [2.0], "a": [1.0]}

    rollout = collect_rollout(AlternatingKeyOrderEnv)
    assert (rollout.obs["a"] == 1).all()
    assert (rollout.obs["b"] == 2).all()


def test_packed_rollout_stores_each_observation_once():
    rollout = collect_rollout("CartPole-v1", chunk_size=4, rollout_steps=50)
    packed_rollout = pack_rollout(rollout, FrameStack(), {})
    assert packed_rollout.transitions.next_obs.shape[1] == rollout.done[:-1].sum() + 4
    assert tree_equal(unpack_rollout(packed_rollout), rollout)


def test_rollout_vector_env_reward_with_extra_axis_raises():
    class ColumnReward(gymnasium.vector.VectorRewardWrapper):
        def rewards(self, rewards):
            return rewards[:, None]

    def make_env():
        return ColumnReward(toy_envs.make_counter_vector_env(AutoresetMode.NEXT_STEP))

    with pytest.raises(EnvError, match=r"reward has shape \(2, 1\), but must have shape \(2,\)"):
        collect_rollout(make_env, chunk_size=2)


def test_open_chunk_env_with_different_spaces_error_names_env_and_chunk():
    def make_env(env_index):
        return toy_envs.AnySpaceEnv(Discrete(2), Discrete(3 if env_index == 3 else 2))

    with pytest.raises(EnvError, match=r"env 3 \(chunk 1\) has the spaces"):
        collect_rollout(make_env, chunks=2, chunk_size=2)
