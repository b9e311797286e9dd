"""Training reaches the best return however observations encode their information."""

import functools
import itertools
import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import covey
from covey.envs.base.rescaling import apply_rescalings
from covey.envs.factory import EnvFactory
from covey.envs.instantiation import make_env_batch
from covey.envs.probing import run_random_rollout
from covey.envs.vector.chunk_spec import ChunkSpec
from covey.experiments.resolver import resolve_experiment
from covey.learners import PPO, Inputs, NetworkSettings
from covey.learners.learner import get_weight_shapes
from jax_helpers import call_jitted
from unit_envs import (
    EPISODE_LENGTH,
    ConstantEnv,
    EncodedSignEnv,
    JaxTimestampEnv,
    ParallelAffineEnv,
    make_affine_env,
    make_code_grid_env,
    make_large_discrete_env,
)

pytestmark = pytest.mark.slow

LEARNING = {"steps": 2048, "learning_rate": 1e-2, "discount": 0.5}
TIMESTAMP = {"offset": 1.8e9, "unit": 30.0}


def compute_return(select_action, env):
    obs, _ = env.reset(seed=1)
    episode_return = 0
    for _ in range(EPISODE_LENGTH):
        obs, reward, *_ = env.step(select_action(obs))
        episode_return += reward
    return episode_return


def assert_best_return(run, env, **user_code):
    """Check the return of the loaded policy and of the exported one."""
    session = onnxruntime.InferenceSession(covey.export(run))

    def select_exported_action(obs):
        return session.run(None, {"observation": np.asarray(obs)[None]})[0][0]

    assert compute_return(covey.load(run.path, **user_code), env) == EPISODE_LENGTH
    assert compute_return(select_exported_action, env) == EPISODE_LENGTH


@pytest.mark.parametrize(
    "env_kwargs",
    [
        {"offset": -3e-91, "unit": 1e-100},
        {"offset": 1_800_000_000_000_000_000, "unit": 1, "dtype": "int64"},
    ],
    ids=str,
)
def test_ppo_with_any_offset_and_unit_reaches_best_return(train, env_kwargs):
    run = train(make_affine_env, env_kwargs=env_kwargs, **LEARNING)
    assert_best_return(run, make_affine_env(**env_kwargs))


def test_ppo_with_jax_env_of_timestamps_reaches_best_return(train):
    run = train(JaxTimestampEnv, **LEARNING)
    assert_best_return(run, make_affine_env(4_000_000_000, 1, "uint32"))


def test_ppo_with_multi_agent_timestamps_reaches_best_return(train):
    run = train(ParallelAffineEnv, env_kwargs=TIMESTAMP, **LEARNING)
    assert compute_return(run.policy, make_affine_env(**TIMESTAMP)) == EPISODE_LENGTH


def test_dqn_with_swarm_exploration_and_timestamps_reaches_best_return(train):
    run = train(make_affine_env, "dqn", env_kwargs=TIMESTAMP, explore="swarm", **LEARNING)
    assert_best_return(run, make_affine_env(**TIMESTAMP))


def test_recorded_timestamps_train_bc_whose_policy_starts_ppo(train):
    expert = train(make_affine_env, env_kwargs=TIMESTAMP, **LEARNING)
    data = covey.record(expert, episodes=20, out="data-v0")

    clone = covey.train("bc", data=data, steps=200, hidden=16, learning_rate=1e-2, devices=1, quiet=True)
    tuned = train(make_affine_env, env_kwargs=TIMESTAMP, init_from=clone.path, steps=64)

    assert_best_return(clone, make_affine_env(**TIMESTAMP))
    assert covey.evaluate(tuned, episodes=4).mean_return == EPISODE_LENGTH


def resolve_rescaling(env_kwargs, stored_config=None, algorithm="ppo", **overrides):
    overrides |= {"env_kwargs": env_kwargs, "workers": 0, "devices": 1}
    experiment = resolve_experiment(algorithm, make_affine_env, overrides, stored_config=stored_config)
    return experiment.algorithm.settings.obs_rescaling


def test_resumed_run_keeps_its_rescaling_when_the_probe_sees_other_values():
    stored_config = {"adaptive_inputs": True, "obs_rescaling": resolve_rescaling(TIMESTAMP)}
    rescaling = resolve_rescaling({"offset": 1.8e9 + 60, "unit": 30.0}, stored_config)
    assert rescaling["observation"]["origin"][0] == 1.8e9


def test_resumed_run_of_format_1_is_not_rescaled():
    assert resolve_rescaling(TIMESTAMP, stored_config={}) == {}


def test_warm_start_from_format_1_keeps_its_preprocessing():
    saved_run = Path(__file__).parents[2] / "stored_runs/format_1/bc/run"
    experiment = resolve_experiment("ppo", "CartPole-v1", {"init_from": saved_run, "workers": 0})
    assert not experiment.algorithm.settings.adaptive_inputs


def test_vector_env_stores_rescaled_observations():
    env_factory = EnvFactory(
        lambda num_envs: SyncVectorEnv([lambda: make_affine_env(**TIMESTAMP)] * num_envs)
    )
    batch = make_env_batch(env_factory, ChunkSpec(chunk_index=0, size=2, seed=0))
    batch.store_observations_as(
        apply_rescalings(batch.observation_layout.space, resolve_rescaling(TIMESTAMP))
    )

    (stored,) = run_random_rollout(batch, 12, seed=0).buffer.obs

    assert np.unique(stored[..., 0]).tolist() == [0, 30]


def test_rescaling_from_the_config_of_another_env_is_replaced(caplog):
    assert resolve_rescaling({}, obs_rescaling={"observation": {"origin": 1.8e9}}) == resolve_rescaling({})
    assert "does not suit its values" in caplog.text


def test_scale_preprocessor_maps_bounds_of_a_rescaled_leaf_to_unit_range():
    space = apply_rescalings(
        spaces.Box(1.8e9, 1.8e9 + 30, (2,), np.float64), {"observation": {"origin": 1.8e9}}
    )
    inputs = Inputs(NetworkSettings(preprocess={"*": "scale"}), space)
    np.testing.assert_allclose(inputs([], {}, np.float32([[0, 30]])), [[-1, 1]])


def test_leaf_with_preprocess_function_that_float32_resolves_is_not_rescaled():
    assert resolve_rescaling({}, preprocess={"*": jnp.log1p}) == {}


class TimestampNetwork:
    def init(self, key, x):
        return jnp.zeros((1, 2))

    def apply(self, params, x):
        return (x[:, :1] - (1.8e9 + 7.5)) @ params


@pytest.mark.filterwarnings("error:Explicitly requested dtype")
def test_ppo_with_user_network_as_preprocessor_of_timestamps_reaches_best_return(train):
    env_kwargs = {"offset": 1.8e9 + 7, "unit": 1.0}
    preprocess = {"*": TimestampNetwork}
    run = train(make_affine_env, env_kwargs=env_kwargs, preprocess=preprocess, **LEARNING)
    assert_best_return(run, make_affine_env(**env_kwargs), preprocess=preprocess)


@pytest.mark.parametrize(
    ("dtype", "entry", "spec"),
    [
        (np.float64, {"scale": 1e-100}, "scale:1e100"),
        (np.float64, {"origin": 1.8e9 + 7}, lambda value: value - (1.8e9 + 7)),
        (np.int64, {"origin": 2**62 + 1}, lambda value: value - (2**62 + 1)),
    ],
)
def test_preprocessor_of_rescaled_leaf_receives_raw_values(dtype, entry, spec):
    space = apply_rescalings(spaces.Box(0, 2**63 - 1, (2,), dtype), {"observation": entry})
    inputs = Inputs(NetworkSettings(preprocess={"*": spec}), space)
    np.testing.assert_allclose(call_jitted(inputs, [], {}, np.float32([[-1, 3]])), [[-1, 3]])


def make_late_feature_env(unit):
    """The first feature is 0 for 200 steps, and then `unit` times the sign."""
    step_counter = itertools.count()

    def encode(sign, rng):
        return np.array([unit * sign * (next(step_counter) > 200), rng.random(), rng.random()])

    return EncodedSignEnv(spaces.Box(-np.inf, np.inf, (3,), np.float64), encode)


def test_feature_that_underflows_after_the_probe_raises_with_its_scale(train):
    with pytest.raises(covey.InputError, match=r"element 0 of observation .* scale 1e-100 in obs_rescaling"):
        train(make_late_feature_env, env_kwargs={"unit": 1e-100}, **LEARNING | {"steps": 16_384})


class ObservingPPO(PPO):
    def update(self, state, batch, key, progress):
        state, metrics = super().update(state, batch, key, progress)
        return state, metrics | {"first_feature": batch.obs[0, 0, 0]}


class ScaledLossPPO(PPO):
    def policy_loss(self, log_prob, rows):
        loss, metrics = super().policy_loss(log_prob, rows)
        return 2 * loss, metrics


def test_subclass_that_receives_observations_has_only_unresolved_features_rescaled(caplog):
    entry = resolve_rescaling(TIMESTAMP, algorithm=ObservingPPO)["observation"]
    assert entry["origin"] == [1.8e9, 0, 0]
    assert entry["scale"] == [1, 1, 1]
    assert "ObservingPPO receives (value - origin) / scale" in caplog.text


def test_subclass_that_receives_observations_keeps_values_that_float32_resolves():
    env_kwargs = {"offset": 1e5, "unit": 1.0}
    assert resolve_rescaling(env_kwargs) != {}
    assert resolve_rescaling(env_kwargs, algorithm=ObservingPPO) == {}


def test_subclass_that_overrides_only_a_loss_is_rescaled():
    assert resolve_rescaling(TIMESTAMP, algorithm=ScaledLossPPO) == resolve_rescaling(TIMESTAMP) != {}


def test_ppo_with_grid_of_codes_reaches_best_return(train):
    assert_best_return(train(make_code_grid_env, **LEARNING), make_code_grid_env())


def test_ppo_with_large_discrete_space_reaches_best_return_with_few_weights(train):
    size = 2**31 - 1
    run = train(make_large_discrete_env, env_kwargs={"size": size}, **LEARNING)
    assert_best_return(run, make_large_discrete_env(size))
    assert get_weight_shapes(run.policy.algorithm)["actor"]["encoder"][0]["table"].size < 2**20


@pytest.mark.parametrize(
    ("space", "obs"),
    [(spaces.Box(0, 9, (2,)), np.float32([7, 7])), (spaces.MultiBinary(2), np.int8([0, 0]))],
    ids=["normalized", "zeros"],
)
def test_dqn_with_constant_observation_learns_action_values(train, space, obs):
    settings = {"steps": 4000, "discount": 0.9, "target_period": 10, "hidden": (64, 64), "anneal": False}
    run = train(functools.partial(ConstantEnv, space, obs), "dqn", learning_rate=3e-3, **settings)

    last_row = json.loads(Path(run.path, "metrics.jsonl").read_text().splitlines()[-1])
    assert run.policy(obs) == 0
    assert last_row["mean_q"] > 5  # Q is 10 for action 0, and 2 for action 1
