"""The units of rewards do not affect what an algorithm learns."""

import functools

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import covey
from covey.core.pytree import flatten_with_paths, to_host
from covey.envs import Transition
from covey.learners import APG, DQN, IMPALA, IQL, PPO, SAC, Learner
from covey.learners.algorithms import glitch_filter
from covey.learners.algorithms.value_scaling import compute_squared_errors, scale_statistics
from covey.learners.learner import get_weight_shapes
from covey.learners.networks.feature_extractor import PreprocessedObservation
from covey.learners.running_statistics import RunningMeanVariance
from jax_helpers import assert_trees_close, call_jitted, make_initial_state
from trajectories import run_search

BATCH_SHAPE = (4, 128)
OBSERVATION_SPACE = Box(-9, 9, (2,))
CONTINUOUS_SPACE = Box(-1, 1, (1,))
CARRY_SIZE = 4
ALGORITHMS = {
    "ppo": (PPO, {"epochs": 1, "minibatches": 2}),
    "recurrent_impala": (IMPALA, {"recurrent": True, "carry_size": CARRY_SIZE}),
    "prioritized_dqn": (DQN, {"priority_exponent": 0.5, "target_period": 3}),
    "prioritized_sac": (SAC, {"priority_exponent": 0.5}),
    "iql": (IQL, {}),
    "apg": (APG, {}),
}


class ReachOriginEnv(gymnasium.Env):
    """Costs the distance from the origin for 20 steps. The best return is −1.5, and a random one is −11."""

    observation_space = Box(-1, 1, (1,))
    action_space = Discrete(3)

    def __init__(self, reward_scale=1.0, reward_offset=0.0):
        self.reward_scale = reward_scale
        self.reward_offset = reward_offset

    def get_velocity(self, action):
        return int(action) - 1

    def get_state(self):
        return {"position": self.position, "step_count": self.step_count}

    def set_state(self, state):
        self.position = state["position"]
        self.step_count = state["step_count"]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1)
        self.step_count = 0
        return np.float32([self.position]), {}

    def step(self, action):
        self.position = min(max(self.position + 0.2 * self.get_velocity(action), -1), 1)
        self.step_count += 1
        reward = self.reward_scale * (self.reward_offset - abs(self.position))
        return np.float32([self.position]), reward, False, self.step_count >= 20, {}


class ContinuousReachOriginEnv(ReachOriginEnv):
    """The best return is −0.7."""

    action_space = CONTINUOUS_SPACE

    def get_velocity(self, action):
        return float(action[0])


class LinearBody:
    def init(self, key, x):
        return jax.random.normal(key, (x.shape[1], 3))

    def apply(self, params, x):
        return x @ params


@functools.cache
def get_learner(name):
    algorithm_class, overrides = ALGORITHMS[name]
    action_space = Discrete(2) if algorithm_class is DQN else CONTINUOUS_SPACE
    settings = algorithm_class.Settings(hidden=(8,), **overrides)
    return Learner(algorithm_class(settings, OBSERVATION_SPACE, action_space), seed=0)


def sample_batch(algorithm, rng, reward_factors):
    """Sample a batch whose rewards, and any gradients, are standard normal times `reward_factors`."""

    def sample_normal(*shape):
        return rng.normal(size=(*BATCH_SHAPE, *shape)).astype(np.float32)

    def sample_gradient(leaf):
        return np.float32(rng.normal(size=(1, 1, *leaf.shape)) * np.max(reward_factors))

    is_discrete = isinstance(algorithm, DQN)
    action = rng.integers(2, size=BATCH_SHAPE, dtype=np.int32) if is_discrete else np.tanh(sample_normal(1))
    reward = np.float32(reward_factors) * sample_normal()
    terminated, truncated = rng.random((2, *BATCH_SHAPE)) < 0.05
    batch = Transition(sample_normal(2), action, reward, terminated, truncated, sample_normal(2))
    if isinstance(algorithm, PPO):
        carry = sample_normal(CARRY_SIZE) if algorithm.settings.recurrent else ()
        return batch._replace(extras={"log_prob": 0.2 * sample_normal() - 1, "carry": carry})
    if isinstance(algorithm, APG):
        return batch._replace(extras=jax.tree.map(sample_gradient, get_weight_shapes(algorithm)["params"]))
    if isinstance(algorithm, DQN | SAC):
        return batch._replace(weight=rng.uniform(0.5, 1, BATCH_SHAPE).astype(np.float32))
    return batch


def run_updates(name, reward_factors_by_round):
    learner = get_learner(name)
    rng = np.random.default_rng(0)
    state = learner.init()
    for round_index, reward_factors in enumerate(reward_factors_by_round):
        result = learner.update(state, sample_batch(learner.algorithm, rng, reward_factors), round_index, 0.0)
        assert result.is_finite
        state = result.state
    return result


def make_outlier_factors(outlier):
    factors = np.ones(BATCH_SHAPE)
    factors[-1, 0] = outlier
    return factors


@pytest.mark.slow
@pytest.mark.parametrize("name", ALGORITHMS)
def test_update_with_sparse_growing_and_outlying_rewards_is_identical_at_any_scale(name):
    factors_by_round = [0, 0, 1, 1, make_outlier_factors(2.0**20), 1, 4, 2.0**10]
    # SAC leaves rewards of ordinary size unchanged, so none of these scales makes them ordinary.
    scales = 2.0 ** np.array([27, -27, *np.random.default_rng(0).integers(20, 80, 2) * [-1, 1]])

    expected, *results = (
        run_updates(name, [scale * factors for factors in factors_by_round]) for scale in scales
    )

    for scale, result in zip(scales[1:], results):
        assert_trees_close(result.state.params, expected.state.params, rtol=0)
        np.testing.assert_array_equal(result.priorities, expected.priorities)
        for metric_name, value in result.metrics.items():
            unit = scale / scales[0] if metric_name in ("mean_q", "mean_reward") else 1
            assert value == pytest.approx(unit * float(expected.metrics[metric_name]), rel=1e-6, abs=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "recurrent_impala"])
def test_return_statistics_after_outlier_stay_near_ordinary_returns(name):
    def compute_return_std(outlier):
        state = run_updates(name, [*[1] * 20, make_outlier_factors(outlier)]).state
        return state.return_stats.std * state.reward_scaling.units.scale

    assert compute_return_std(1e12) < 2 * compute_return_std(1)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "expected"), [("prioritized_dqn", 16), ("prioritized_sac", 128)])
def test_priority_of_outlier_is_limited(name, expected):
    assert run_updates(name, [1, *[make_outlier_factors(1e12)] * 4]).priorities.max() == expected


def test_clip_glitches_clips_resampled_extreme_reward_but_not_a_recurring_one():
    sac = get_learner("prioritized_sac").algorithm
    rng = np.random.default_rng(0)
    clip_glitches = jax.jit(functools.partial(glitch_filter.clip_glitches, n_step=1))
    batches = [sample_batch(sac, rng, make_outlier_factors(1e9)) for _ in range(4)]
    resampled_batches = [
        jax.tree.map(functools.partial(np.roll, shift=shift, axis=1), batches[0]) for shift in range(8)
    ]
    buckets = glitch_filter.init_buckets()

    for batch in resampled_batches:
        buckets, result = clip_glitches(buckets, batch)
        np.testing.assert_array_equal(result.reward, batch.reward.clip(-16, 16))
    for batch in batches:
        buckets, result = clip_glitches(buckets, batch)

    np.testing.assert_array_equal(result.reward, batches[-1].reward)


def test_squared_error_gradient_is_exact_for_small_errors_and_bounded_for_outliers():
    compute_gradient = jax.grad(lambda errors: compute_squared_errors(errors, is_normalized=True).sum())
    gradient = call_jitted(compute_gradient, np.float32([1e-7, -3, 1e9]))
    np.testing.assert_array_equal(gradient, np.float32([2e-7, -6, 2048]))


@pytest.mark.parametrize(("factor", "expected_std"), [(0.5, 1), (8, 16), (1024, 128)])
def test_scale_statistics_limits_growth_of_std(factor, expected_std):
    def compute_scaled_std():
        statistics = RunningMeanVariance.create().update(np.float32([-2, 2]))
        return scale_statistics(statistics, factor).std

    assert call_jitted(compute_scaled_std) == pytest.approx(expected_std)


@pytest.mark.parametrize(("algorithm_class", "network"), [(PPO, None), (DQN, LinearBody), (SAC, None)])
def test_values_in_env_units_are_preserved_when_scale_changes(algorithm_class, network):
    action_space = Discrete(2) if algorithm_class is DQN else CONTINUOUS_SPACE
    settings = algorithm_class.Settings(hidden=(8,), network=network)
    algorithm = algorithm_class(settings, OBSERVATION_SPACE, action_space)
    small_batch, large_batch = (sample_batch(algorithm, np.random.default_rng(0), size) for size in (1, 100))
    obs = small_batch.obs[0]

    def compute_values(state):
        if algorithm_class is PPO:
            return algorithm.compute_value(state, obs)
        inputs = PreprocessedObservation([obs], [])
        if algorithm_class is DQN:
            q_values = [
                algorithm.compute_q_values(params, inputs) for params in (state.params, state.target_params)
            ]
        else:
            critics = [*state.params["critics"], *state.target_params]
            q_values = algorithm.compute_q_values(critics, inputs, obs, small_batch.action[0])
        return state.reward_scaling.units.scale * jax.numpy.asarray(q_values)

    def change_scale():
        state, _ = algorithm.normalize_rewards(algorithm.init(jax.random.key(0)), small_batch)
        new_state, _ = algorithm.normalize_rewards(state, large_batch)
        return compute_values(state), compute_values(new_state), new_state.reward_scaling.units.scale

    expected, values, new_scale = call_jitted(change_scale)

    assert new_scale >= 32
    np.testing.assert_allclose(values, expected, rtol=1e-3)


@pytest.mark.parametrize(("saved_scale", "expected_scale"), [(None, 1), (64, 64)])
def test_dqn_warm_start_keeps_units_of_saved_q(saved_scale, expected_scale):
    dqn = get_learner("prioritized_dqn").algorithm
    saved_weights = flatten_with_paths({"q": make_initial_state(dqn).params})
    if saved_scale is not None:
        saved_weights["reward_units/scale"] = np.float32(saved_scale)

    state = to_host(Learner(dqn, seed=0, initial_weights=saved_weights).init())

    assert state.reward_scaling.units.scale == expected_scale


@pytest.mark.slow
@pytest.mark.parametrize(("reward_scale", "reward_offset"), [(1e-8, 0), (1e8, 0), (1e-3, 1000)])
@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "min_return"),
    [
        ("ppo", ReachOriginEnv, {"steps": 8000, "learning_rate": 5e-3, "minibatches": 2}, -2.6),
        (
            "dqn",
            ReachOriginEnv,
            {"steps": 5000, "learning_rate": 1e-2, "batch_size": 64, "target_period": 20},
            -2.2,
        ),
        ("sac", ContinuousReachOriginEnv, {"steps": 3000, "learning_rate": 5e-3}, -1.5),
    ],
)
def test_training_at_any_reward_scale_reaches_origin(
    train, algorithm, env, settings, min_return, reward_scale, reward_offset
):
    env_kwargs = {"reward_scale": reward_scale, "reward_offset": reward_offset}

    run = train(env, algorithm, env_kwargs=env_kwargs, discount=0.9, **settings)

    unscaled_return = covey.evaluate(run, episodes=40).mean_return / reward_scale - 20 * reward_offset
    assert min_return < unscaled_return < 0
    if algorithm != "ppo":
        unscaled_q = run.metrics[-1]["mean_q"] / reward_scale - 10 * reward_offset
        assert -5 < unscaled_q < 1


def test_plan_at_any_reward_scale_finds_same_actions():
    def search(reward_scale):
        return run_search(ReachOriginEnv, env_kwargs={"reward_scale": reward_scale}, steps=2000, repeat=1)

    expected = search(1.0)

    for reward_scale in (2.0**-27, 2.0**27):
        assert list(search(reward_scale).actions) == list(expected.actions)


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_minimize_at_any_scale_finds_minimum(scale):
    def compute_scaled_rastrigin(x):
        return scale * (x**2 + 10 - 10 * np.cos(2 * np.pi * x)).sum(-1)

    result = covey.minimize(compute_scaled_rastrigin, [(-5, 5)] * 3, batched=True, evaluations=6000)

    assert result.fun / scale < 1e-6
