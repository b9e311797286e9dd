"""PPO trained end to end on each kind of env and space."""

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import covey
from toy_envs import AnySpaceEnv, NestedCopyEnv

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("jax_env", "gymnasium_env", "min_return"),
    [("jax/CartPole", "CartPole-v1", 475), ("jax/Pendulum", "Pendulum-v1", -200)],
)
@pytest.mark.extended
def test_preset_trained_on_jax_env_solves_gymnasium_env(jax_env, gymnasium_env, min_return):
    run = covey.train("ppo", jax_env, devices=1, quiet=True)
    assert covey.evaluate(run, gymnasium_env).mean_return >= min_return


@pytest.mark.extended
def test_ppo_learns_with_nested_observations_and_actions(train):
    run = train(
        NestedCopyEnv, steps=30_000, num_envs=16, epochs=4, minibatches=2, hidden=(32,), learning_rate=5e-3
    )
    assert covey.evaluate(run).mean_return > 2.8  # the optimum is 3, and a random policy gets about 1.3

    action = covey.load(run.path)({"a": [0.7], "pick": (-1,), "b": [-0.7]})
    pick, bit = action["keys"]
    assert action["slide"] == pytest.approx([0.7], abs=0.2)
    assert pick == -1
    assert not bit


@pytest.mark.extended
def test_ppo_learns_on_native_vector_env_without_counting_reset_steps():
    def make_vector_env(num_envs):
        return gymnasium.make_vec("CartPole-v1", num_envs, "vector_entry_point")

    settings = {"steps": 60_000, "rollout_steps": 32, "minibatches": 4, "learning_rate": 1e-3}
    run = covey.train("ppo", make_vector_env, devices=1, workers=0, quiet=True, **settings)
    assert covey.evaluate(run, episodes=20).mean_return > 300

    round_count = run.summary["updates"] // (run.config["epochs"] * run.config["minibatches"])
    row_count = round_count * run.config["num_envs"] * run.config["rollout_steps"]
    assert 60_000 <= run.summary["env_steps"] < row_count


def test_actions_are_within_space_in_training_and_after_loading(train):
    space = Dict(
        z=Tuple([Discrete(3, start=-1), MultiDiscrete([[2], [3]], start=[[5], [-1]]), MultiBinary([2, 2])]),
        narrow=Box(-0.1, 0.1, (2,), np.float64),
        offset=Box(300, 500, (2, 2)),
        scalar=Box(0, 1, ()),
        half_open=Box(np.float32([-2, 3, -np.inf, -np.inf]), np.float32([4, np.inf, 5, np.inf])),
        image=Box(0, 255, (3, 3, 1), np.uint8),
        integer=Box(-3, 3, (2,), np.int64),
    )
    # The env asserts that each action is valid. Flattening the image avoids compiling a CNN.
    run = train(lambda: AnySpaceEnv(space, space), initial_std=3, preprocess={"image": jnp.ravel})

    policy = covey.load(run.path, preprocess={"image": jnp.ravel})
    for _ in range(20):
        assert space.contains(policy(space.sample()))
        assert space.contains(policy.sample(space.sample()))
    batch_space = gymnasium.vector.utils.batch_space(space, 5)
    assert batch_space.contains(policy.sample(batch_space.sample()))
