import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from covey.envs import Transition
from covey.learners import DQN, Learner
from covey.learners.networks.feature_extractor import PreprocessedObservation
from jax_helpers import assert_trees_close, call_jitted, make_initial_state
from toy_envs import ConstantObservationEnv

SPACES = (Box(-9, 9, (1,)), Discrete(2))


def make_constant_params(*outputs):
    """Return the parameters of a linear network that gives `outputs` for every observation."""
    layer = {"w": np.zeros((1, len(outputs)), np.float32), "b": np.float32(outputs)}
    return {"encoder": [], "network": [layer]}


@pytest.mark.parametrize(("double_q", "next_q"), [(True, 4), (False, 8)])
def test_dqn_td_target_matches_manual_calculation(double_q, next_q):
    dqn = DQN(DQN.Settings(hidden=(), duelling=False, double_q=double_q, discount=0.5), *SPACES)
    state = make_initial_state(dqn)._replace(
        params=make_constant_params(1, 0), target_params=make_constant_params(4, 8)
    )
    obs = np.zeros((3, 1), np.float32)
    transitions = Transition(
        obs=obs,
        action=None,
        reward=np.ones(3),
        terminated=np.array([False, True, False]),
        truncated=np.array([False, False, True]),
        next_obs=obs,
        duration=np.array([2.0, 1, 1]),
    )

    td_targets = call_jitted(dqn.compute_td_target, state, transitions)

    assert td_targets.tolist() == [1 + next_q / 4, 1, 1 + next_q / 2]


def test_dqn_dueling_head_centers_advantages():
    dqn = DQN(DQN.Settings(hidden=()), *SPACES)
    inputs = PreprocessedObservation([np.zeros((1, 1))], [])
    q_values = call_jitted(dqn.compute_q_values, make_constant_params(10, 1, 3), inputs)
    assert q_values.tolist() == [[9, 11]]


@pytest.mark.parametrize("exponents", [[1], [1, 8], [1, 2, 3, 4, 5, 6, 7, 8]])
def test_dqn_act_explores_with_per_env_epsilon(exponents):
    env_count = len(exponents)
    dqn = DQN(DQN.Settings(hidden=(), duelling=False, num_envs=env_count), *SPACES)

    def select_actions(env_indices, obs):
        state = dqn.init(jax.random.key(0))._replace(params=make_constant_params(1, 0), epsilon_progress=1.0)
        noise = dqn.noise(jax.random.key(0), env_indices.shape)
        return dqn.act(dqn.weights(state), obs, noise, dqn.initial_carry(env_indices)).action

    actions = call_jitted(select_actions, np.arange(80_000), np.zeros((80_000, 1)))

    # The greedy action is 0, and half of the random actions are 1.
    epsilons = 2 * actions.reshape(-1, env_count).mean(0)
    np.testing.assert_allclose(epsilons, 0.4 ** np.array(exponents), atol=0.02)


@pytest.mark.slow
def test_dqn_update_on_four_devices_matches_one_device():
    rng = np.random.default_rng(0)
    obs, next_obs = rng.normal(size=(2, 3, 8, 1)).astype(np.float32)
    reward = rng.normal(size=(3, 8)).astype(np.float32)
    weight = rng.random((3, 8), np.float32)
    terminated, truncated = rng.random((2, 3, 8)) < 0.2
    action = rng.integers(2, size=(3, 8), dtype=np.int32)
    batch = Transition(obs, action, reward, terminated, truncated, next_obs, weight=weight)

    def run_update(device_count):
        dqn = DQN(DQN.Settings(hidden=(8,), target_period=2), *SPACES)
        learner = Learner(dqn, seed=0, device_count=device_count)
        return learner.update(learner.init(), batch, 0, 0.0)

    expected = run_update(device_count=1)
    result = run_update(device_count=4)

    assert_trees_close(result.state, expected.state, atol=1e-5)
    assert result.priorities.shape == (3, 8)
    assert_trees_close(result.priorities, expected.priorities, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("n_step", [1, 3])
def test_dqn_q_value_with_truncated_episodes_converges_to_infinite_horizon_return(train, n_step):
    settings = {"steps": 6400, "discount": 0.9, "target_period": 10, "learning_rate": 0.05, "log_every": 0}
    run = train(ConstantObservationEnv, "dqn", env_kwargs={"max_steps": 5}, n_step=n_step, **settings)
    assert run.metrics[-1]["mean_q"] == pytest.approx(10, abs=0.1)


@pytest.mark.slow
def test_dqn_with_clip_rewards_learns_clipped_and_logs_raw_rewards(train):
    class LargeRewardEnv(ConstantObservationEnv):
        def compute_reward(self, action):
            return 50.0

    settings = {"steps": 3200, "discount": 0.5, "target_period": 10, "learning_rate": 0.05, "log_every": 0}
    run = train(LargeRewardEnv, "dqn", clip_rewards=True, **settings)

    assert run.summary["mean_return"] == 150
    assert run.metrics[-1]["mean_q"] == pytest.approx(2, abs=0.05)
