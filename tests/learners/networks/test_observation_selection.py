"""Training with the settings `obs_keys` and `critic_keys`."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Discrete
from gymnasium.wrappers import TransformAction

import covey
from covey.learners.learner import get_state_shapes
from shop_env import ShopEnv, sample_shop_observation

USER_PREPROCESSORS = {"shop/price": jnp.log}


def make_discrete_shop_env():
    return TransformAction(ShopEnv(), int, Discrete(2))


@pytest.fixture(scope="module")
def privileged_run(tmp_path_factory):
    """A PPO run with a user's preprocessor, an embedding, and leaves that only the critic reads."""
    return covey.train(
        "ppo",
        ShopEnv,
        critic_keys=("privileged", "map"),
        preprocess=USER_PREPROCESSORS | {"user": "embed:4"},
        steps=256,
        num_envs=4,
        rollout_steps=16,
        hidden=(16,),
        epochs=2,
        workers=0,
        devices=1,
        quiet=True,
        out=tmp_path_factory.mktemp("privileged") / "run",
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"obs_keys": "usr"}, "'usr' matches no path. The paths are: map, privileged, shop/price"),
        ({"critic_keys": "*"}, "the policy has no input"),
    ],
)
def test_train_with_invalid_keys_raises_before_creating_directory(train, settings, message):
    with pytest.raises(covey.InputError, match=message):
        train(ShopEnv, out="run", **settings)
    assert not Path("run").exists()


@pytest.mark.slow
def test_critic_keys_lower_value_loss_and_are_not_required_by_policy(train):
    settings = {
        "obs_keys": "user",
        "preprocess": {"user": "embed:4"},
        "steps": 8192,
        "num_envs": 16,
        "learning_rate": 0.01,
    }
    baseline_run = train(ShopEnv, **settings)
    run = train(ShopEnv, critic_keys="privileged", **settings)

    assert baseline_run.metrics[-1]["value_loss"] > 0.5
    assert run.metrics[-1]["value_loss"] < 0.1

    users = np.arange(1, 51)
    actions = covey.load(run.path)({"user": users})
    assert (np.sign(actions[:, 0]) == (-1) ** users).mean() > 0.9

    session = onnxruntime.InferenceSession(covey.export(run))
    onnx_actions = session.run(None, {"observation/user": users})[0]
    np.testing.assert_allclose(onnx_actions, actions, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["sac", "dqn", "iql"])
def test_q_learning_algorithm_applies_obs_keys_and_preprocessors(train, algorithm, request):
    env = make_discrete_shop_env if algorithm == "dqn" else ShopEnv
    settings = {
        "obs_keys": ("user", "shop/p*"),
        "preprocess": USER_PREPROCESSORS | {"user": "embed:4", "privileged": "scale"},
    }
    embedding_shape = (50, 4)
    policy_input_layer_shape = (6, 16)
    expected_shapes = {embedding_shape, policy_input_layer_shape}
    if algorithm != "dqn":
        settings["critic_keys"] = "privileged"
        expected_shapes.add((8, 16))  # a critic also reads `privileged` and the action
    if algorithm == "iql":
        privileged_run = request.getfixturevalue("privileged_run")
        settings["data"] = covey.record(privileged_run, env, episodes=20, out="episodes-v0")

    run = train(env, algorithm, **settings)

    param_shapes = {leaf.shape for leaf in jax.tree.leaves(get_state_shapes(run.policy.algorithm).params)}
    assert expected_shapes <= param_shapes
    obs = sample_shop_observation()
    selected_obs = {"user": obs["user"], "shop": {"price": obs["shop"]["price"]}}
    assert covey.load(run.path, preprocess=USER_PREPROCESSORS)(selected_obs) == run.policy(obs)
    with pytest.raises(covey.InputError, match=r"Pass preprocess=\{'shop/price': ...\} again"):
        covey.load(run.path)


@pytest.mark.slow
def test_bc_init_from_policy_with_critic_keys_and_user_preprocessor_keeps_actions(train, privileged_run):
    bc_run = train(
        None,
        "bc",
        data=covey.record(privileged_run, ShopEnv, episodes=5, out="episodes-v0"),
        init_from=privileged_run.path,
        preprocess=USER_PREPROCESSORS,
        optimizers={"*": {"freeze": True}},
    )
    obs = sample_shop_observation()
    assert bc_run.policy(obs) == pytest.approx(privileged_run.policy(obs), abs=0.01)
