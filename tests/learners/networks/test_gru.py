"""Recurrent policies."""

import jax
import numpy as np
import pytest

import covey
from covey.distributed.rollout.rollout_tasks import make_env_runner
from covey.envs import EnvFactory
from covey.envs.probing import probe_env
from covey.experiments.resolver import resolve_experiment
from covey.learners import PPO
from covey.learners.networks.gru import get_episode_starts
from jax_helpers import call_jitted, make_initial_state
from toy_tasks import JaxRecallEnv, RecallEnv, VariableAgentsEnv

RECALL_SETTINGS = {"num_envs": 16, "rollout_steps": 16, "hidden": 32, "carry_size": 16}


def run_episode(policy, env, seed):
    """Return the episode's last reward."""
    obs, _ = env.reset(seed=seed)
    policy.reset()
    terminated = False
    while not terminated:
        obs, reward, terminated, _, _ = env.step(policy(obs))
    return reward


def test_recurrent_policy_keeps_carry_per_row_and_resets_selected_rows():
    settings = PPO.Settings(recurrent=True, carry_size=8, hidden=(16,))
    ppo = PPO(settings, RecallEnv.observation_space, RecallEnv.action_space)
    policy = covey.Policy(ppo, ppo.weights(make_initial_state(ppo)), code={})
    obs = np.float32([[1, 0], [1, 0], [-1, 0]])
    policy(obs)
    first_carry = policy.carry

    policy.reset([1, 0, 0])
    policy(obs)

    assert (policy.carry == first_carry).all(1).tolist() == [True, False, False]
    with pytest.raises(covey.InputError, match=r"holds 3 episodes, but obs has 1 .* policy.reset"):
        policy(obs[0])


def test_recurrent_minibatches_that_do_not_divide_envs_raise(train):
    with pytest.raises(covey.InputError, match="minibatches is 8, which does not divide the envs"):
        train(JaxRecallEnv, recurrent=True, minibatches=8)


def test_recurrent_default_minibatches_are_reduced_to_divide_envs():
    settings = {"recurrent": True, "num_envs": 8, "rollout_steps": 3, "devices": 1}
    experiment = resolve_experiment("ppo", JaxRecallEnv, settings)
    assert experiment.algorithm.settings.minibatches == 4


@pytest.mark.parametrize(
    ("env", "chunk_size"),
    [
        (RecallEnv, 4),
        pytest.param(JaxRecallEnv, 4, marks=pytest.mark.slow),
        pytest.param(VariableAgentsEnv, 6, marks=pytest.mark.slow),
    ],
)
def test_gru_unroll_in_learner_matches_carries_recorded_in_rollout(env, chunk_size):
    env_factory = EnvFactory(env, {})
    env_properties = probe_env(env_factory)
    settings = PPO.Settings(recurrent=True, carry_size=8, normalize_obs=False, hidden=(16,))
    ppo = PPO(settings, *env_properties.spaces)
    state = make_initial_state(ppo)
    runner = make_env_runner(
        env_factory, env_properties, ppo, chunk_size=chunk_size, rollout_steps=13, seed=0
    )
    chunks = [runner.open_chunk(0)]
    runner.collect_rollouts(chunks, ppo.weights(state))  # so that the next rollout starts in mid-episode
    (batch,) = jax.device_get(runner.collect_rollouts(chunks, ppo.weights(state)))

    def unroll_carries(state, batch):
        _, rows = ppo.compute_advantages(state, batch)
        return ppo.inputs.get_carry(ppo.inputs.encode(state.params["actor"]["encoder"], rows.inputs))

    next_carries = call_jitted(unroll_carries, state, batch)

    episode_starts = call_jitted(get_episode_starts, batch)
    recorded_carries = batch.extras["carry"]
    assert episode_starts.any()
    assert recorded_carries[0].any()
    assert not recorded_carries[episode_starts].any()
    is_continued = ~episode_starts[1:]
    np.testing.assert_allclose(next_carries[:-1][is_continued], recorded_carries[1:][is_continued], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env", "steps"), [("ppo", RecallEnv, 15_000), ("impala", JaxRecallEnv, 60_000)]
)
def test_recurrent_policy_solves_recall_task(train, algorithm, env, steps):
    run = train(env, algorithm, recurrent=True, steps=steps, **RECALL_SETTINGS)

    assert covey.evaluate(run).mean_return == 1
    policy = covey.load(run.path)
    assert [run_episode(policy, RecallEnv(), seed) for seed in range(20)] == [1] * 20


@pytest.mark.slow
def test_feedforward_policy_on_recall_task_stays_at_chance(train):
    run = train(RecallEnv, "ppo", recurrent=False, steps=15_000, **RECALL_SETTINGS)
    assert abs(covey.evaluate(run).mean_return) < 0.35
