import functools

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from counting_algorithm import make_coordinator
from covey.distributed.interfaces import TrainingSchedule
from covey.distributed.rollout.rollout_tasks import make_env_runner
from covey.envs import EnvFactory, Transition
from covey.envs.probing import probe_env
from covey.learners import PPO, Learner
from covey.learners.algorithms.ppo import LossInputs
from covey.learners.networks.feature_extractor import PreprocessedObservation
from covey.learners.parallel import DeviceMesh
from jax_helpers import assert_trees_close, call_jitted, make_initial_state
from toy_envs import ConstantObservationEnv

SPACES = (Box(-9, 9, (3,)), Dict(force=Box(-1, 1, (2,)), gear=Discrete(3)))
BATCH_SHAPE = (6, 8)
MINIBATCH_SETTINGS = PPO.Settings(epochs=2, minibatches=2, hidden=(16,))

assert_close = functools.partial(assert_trees_close, rtol=1e-4, atol=1e-6)


def make_random_batch(valid_fraction=1.0):
    rng = np.random.default_rng(0)

    def sample_normal(*shape):
        return rng.normal(size=(*BATCH_SHAPE, *shape)).astype(np.float32)

    action = {"force": sample_normal(2), "gear": rng.integers(3, size=BATCH_SHAPE, dtype=np.int32)}
    terminated, truncated = rng.random((2, *BATCH_SHAPE)) < 0.1
    valid = rng.random(BATCH_SHAPE) < valid_fraction
    return Transition(
        extras={"log_prob": sample_normal() * 0.2 - 4},
        obs=sample_normal(3),
        action=action,
        reward=sample_normal(),
        terminated=terminated,
        truncated=truncated,
        next_obs=sample_normal(3),
        valid=None if valid.all() else valid,
    )


def merge_batch_axes(rows):
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), rows)


def compute_reference_gradient(ppo, params, rows):
    """Compute the gradient without the module `parallel`: NumPy standardizes, and `pmap` averages."""
    valid = np.ones(len(rows.advantage), bool) if rows.valid is None else rows.valid
    advantage = (rows.advantage - rows.advantage[valid].mean()) / rows.advantage[valid].std()
    rows = rows._replace(advantage=advantage, valid=valid / valid.mean())

    def compute_loss(params, shard):
        losses, _ = ppo.loss(params, shard)
        return (losses * shard.valid).mean()

    def compute_mean_gradient(shard):
        return jax.lax.pmean(jax.grad(compute_loss)(params, shard), "devices")

    shards = jax.tree.map(lambda leaf: leaf.reshape(4, -1, *leaf.shape[1:]), rows)
    replicas = jax.pmap(compute_mean_gradient, "devices")(shards)
    return jax.tree.map(lambda leaf: np.asarray(leaf)[0], replicas)


@pytest.fixture(scope="module")
def learner():
    return Learner(PPO(MINIBATCH_SETTINGS, *SPACES), seed=0)


def test_ppo_loss_matches_manual_clipped_objective():
    ppo = PPO(PPO.Settings(hidden=()), Box(0, 1, (1,)), Discrete(2))
    params = make_initial_state(ppo).params  # for zero inputs, both probabilities are ½ and the value is 0
    ratios = np.array([1.5, 1.5, 0.5, 0.5, 1.1])
    rows = LossInputs(
        inputs=PreprocessedObservation([np.zeros((5, 1))], []),
        action=np.zeros(5, int),
        log_prob=np.log(0.5 / ratios),
        advantage=np.array([1.0, -1, 1, -1, 2]),
        target=np.full(5, 2.0),
        valid=None,
    )

    losses, metrics = call_jitted(ppo.loss, params, rows)

    expected_policy_losses = np.array([-1.2, 1.5, -0.5, 0.8, -2.2])
    np.testing.assert_allclose(losses, expected_policy_losses + 0.5 * 2**2, rtol=1e-6)
    assert metrics["clip_fraction"].tolist() == [True, True, True, True, False]


@pytest.mark.slow
@pytest.mark.parametrize("valid_fraction", [1.0, 0.6])
def test_ppo_gradient_on_four_devices_matches_one_device_and_pmap(valid_fraction):
    ppo = PPO(PPO.Settings(entropy_weight=0.01), *SPACES)
    state = make_initial_state(ppo)
    batch = make_random_batch(valid_fraction)

    def compute_gradient(state, batch):
        state, rows = ppo.compute_advantages(state, batch)
        grads, _ = ppo.compute_gradients(state.params, merge_batch_axes(rows))
        return grads

    one_device_grads = call_jitted(DeviceMesh(jax.devices()[:1]).shard_step(compute_gradient), state, batch)
    four_device_grads = call_jitted(DeviceMesh(jax.devices()[:4]).shard_step(compute_gradient), state, batch)

    _, rows = call_jitted(ppo.compute_advantages, state, batch)
    assert_close(four_device_grads, one_device_grads)
    assert_close(four_device_grads, compute_reference_gradient(ppo, state.params, merge_batch_axes(rows)))
    assert max(np.abs(leaf).max() for leaf in jax.tree.leaves(four_device_grads)) > 0.1


@pytest.mark.slow
def test_ppo_update_with_shuffled_minibatches_keeps_device_replicas_identical():
    learner = Learner(PPO(MINIBATCH_SETTINGS, *SPACES), seed=0, device_count=4)
    initial_state = learner.init()

    state = learner.update(initial_state, make_random_batch(0.6), 0, 0.0).state

    for leaf in jax.tree.leaves(state):
        distinct_replicas = {np.asarray(shard.data).tobytes() for shard in leaf.addressable_shards}
        assert len(distinct_replicas) == 1
    initial_weights = initial_state.params["actor"]["network"][0]["w"]
    assert not np.array_equal(state.params["actor"]["network"][0]["w"], initial_weights)


@pytest.mark.slow
def test_ppo_update_ignores_invalid_rows(learner):
    valid = np.ones(BATCH_SHAPE, bool)
    valid[3, ::2] = False
    batch = make_random_batch()
    batch = batch._replace(valid=valid, truncated=batch.truncated | np.roll(~valid, -1, 0))
    corrupted_batch = batch._replace(
        reward=np.where(valid, batch.reward, np.float32(1e3)),
        obs=np.where(valid[..., None], batch.obs, batch.obs + 7),
    )

    expected_state = learner.update(learner.init(), batch, 0, 0.0).state
    state = learner.update(learner.init(), corrupted_batch, 0, 0.0).state

    assert_close(state, expected_state)


def test_ppo_update_with_separate_critic_program_matches_single_program(learner):
    class SingleProgramPPO(PPO):
        independent_outputs = ()

    single_program_learner = Learner(SingleProgramPPO(MINIBATCH_SETTINGS, *SPACES), seed=0)
    batch = make_random_batch(0.6)

    result = learner.update(learner.init(), batch, 0, 0.0)
    expected = single_program_learner.update(single_program_learner.init(), batch, 0, 0.0)

    assert result.is_finite
    assert expected.is_finite
    assert_close(result.state, expected.state)
    assert_close(result.metrics, expected.metrics)


@pytest.mark.slow
@pytest.mark.parametrize("normalize_returns", [True, False])
def test_ppo_value_with_truncated_episodes_converges_to_infinite_horizon_return(normalize_returns):
    env_factory = EnvFactory(ConstantObservationEnv, {"max_steps": 5})
    env_properties = probe_env(env_factory)
    settings = PPO.Settings(
        discount=0.9, minibatches=1, learning_rate=0.02, normalize_returns=normalize_returns
    )
    ppo = PPO(settings, *env_properties.spaces)
    runner = make_env_runner(env_factory, env_properties, ppo, chunk_size=2, rollout_steps=10, seed=0)
    schedule = TrainingSchedule(chunk_count=1, total_steps=3000)
    coordinator = make_coordinator(runner, Learner(ppo, seed=0), schedule)

    with coordinator.run(worker_count=0) as rounds:
        list(rounds)

    value = call_jitted(ppo.compute_value, coordinator.state, np.zeros((1, 1), np.float32))
    assert value == pytest.approx(10, abs=0.1)
