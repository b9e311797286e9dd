import functools
from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers.utils import RunningMeanStd

from covey import InputError
from covey.envs import EnvFactory
from covey.envs.factory import EnvOptions
from covey.envs.instantiation import make_env_batch
from covey.envs.probing import probe_env, run_random_rollout
from guessing_envs import GuessEnv


class ClippedNormalizeObservation(wrappers.NormalizeObservation):
    def observation(self, observation):
        return super().observation(observation).clip(-5, 5)


class ClippedNormalizeReward(wrappers.NormalizeReward):
    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, np.clip(reward, -5, 5), *rest


class WelfordNormalizer(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.count, self.mean, self.m2 = 0, 0.0, 0.0

    def observation(self, obs):
        self.count += 1
        delta = obs - self.mean
        self.mean = self.mean + delta / self.count
        self.m2 = self.m2 + delta * (obs - self.mean)
        obs -= self.mean
        return obs / np.sqrt(self.m2 / self.count + 1e-8)


class RewardScaler(gymnasium.RewardWrapper):
    variance = 1.0

    def reward(self, reward):
        self.variance = 0.9 * self.variance + 0.1 * reward**2
        return reward / np.sqrt(self.variance)


class MinMaxScaler(gymnasium.ObservationWrapper):
    low, high = np.inf, -np.inf

    def observation(self, obs):
        self.low, self.high = np.minimum(self.low, obs), np.maximum(self.high, obs)
        return (obs - self.low) / (self.high - self.low + 1e-8)


class RewardCenterer(gymnasium.RewardWrapper):
    count, mean = 0, 0.0

    def reward(self, reward):
        self.count += 1
        self.mean += (reward - self.mean) / self.count
        return reward - self.mean


class SharpeRatio(gymnasium.RewardWrapper):
    """Replaces the reward by a statistic of the current episode."""

    def reset(self, **kwargs):
        self.rewards, self.std = [], 1.0
        return self.env.reset(**kwargs)

    def reward(self, reward):
        self.rewards.append(reward)
        self.std = np.std(self.rewards)
        return np.mean(self.rewards) / self.std if self.std else 0.0


class FixedStandardizer(gymnasium.ObservationWrapper):
    mean, std = 100.0, 2.0

    def observation(self, obs):
        return (obs - self.mean) / self.std


class StepCounter(gymnasium.Wrapper):
    step_count = 0

    def step(self, action):
        self.step_count += 1
        return self.env.step(action)


class TerminalPenalty(gymnasium.Wrapper):
    def step(self, action):
        obs, reward, terminated, *rest = self.env.step(action)
        return obs, reward - terminated, terminated, *rest


class DelegatingEnv(gymnasium.Env):
    """Holds another env without being a `Wrapper`."""

    def __init__(self, inner, reward_factor=1):
        self.inner = inner
        self.reward_factor = reward_factor
        self.observation_space = inner.observation_space
        self.action_space = inner.action_space

    def reset(self, **kwargs):
        return self.inner.reset(**kwargs)

    def step(self, action):
        obs, reward, *rest = self.inner.step(action)
        return obs, self.reward_factor * reward, *rest


def stack(*wrapper_constructors, base=lambda: GuessEnv(prize=3.0, offset=100.0)):
    """Return a factory that applies the wrappers, from the innermost to the outermost."""

    def make_env():
        env = base()
        for wrap in wrapper_constructors:
            env = wrap(env)
        return env

    return make_env


def vectorize(make_env, vector_class=SyncVectorEnv):
    return lambda: vector_class([make_env] * 2)


def collect_buffer(make_env, **options):
    env_factory = EnvFactory(make_env, options=EnvOptions(**options))
    properties = probe_env(env_factory)
    with closing(make_env_batch(env_factory, properties.make_probe_chunk_spec(), properties.spaces)) as batch:
        return run_random_rollout(batch, 12, seed=0).buffer


def stack_frames(env):
    return wrappers.FrameStackObservation(env, 3, padding_type="zero")


def clip_observations(env):
    return wrappers.TransformObservation(env, lambda obs: obs.clip(-10, 10), env.observation_space)


def clip_rewards(env):
    return wrappers.TransformReward(env, lambda reward: np.clip(reward, -10, 10))


def standardize_values(statistics, values):
    statistics.update(np.asarray(values)[None])
    return (values - statistics.mean) / np.sqrt(statistics.var + 1e-8)


def normalize_in_closure(env):
    tracker = RunningMeanStd()
    return wrappers.TransformObservation(
        env, lambda obs: standardize_values(tracker, obs), env.observation_space
    )


def normalize_in_partial(env):
    return wrappers.TransformReward(env, functools.partial(standardize_values, RunningMeanStd()))


def center_in_nonlocal_variables(env):
    n = s = 0

    def center_reward(r):
        nonlocal n, s
        n, s = n + 1, s + r
        return r - s / n

    is_vector = isinstance(env, gymnasium.vector.VectorEnv)
    return (wrappers.vector.TransformReward if is_vector else wrappers.TransformReward)(env, center_reward)


shared_tracker = RunningMeanStd()
method_tracker = RunningMeanStd()


def normalize_in_global(env):
    return wrappers.TransformReward(env, lambda reward: standardize_values(shared_tracker, reward))


class GlobalScaler(gymnasium.RewardWrapper):
    def reward(self, reward):
        return standardize_values(method_tracker, reward)


BOTH = (wrappers.NormalizeObservation, wrappers.NormalizeReward)
VECTOR_BOTH = (wrappers.vector.NormalizeObservation, wrappers.vector.NormalizeReward)
PASSING = (StepCounter, wrappers.RecordEpisodeStatistics, stack_frames, wrappers.FlattenObservation)


@pytest.mark.parametrize(
    ("make_env", "make_raw_env"),
    [
        (stack(*BOTH), stack()),
        (stack(*BOTH, *BOTH), stack()),
        (stack(*BOTH, DelegatingEnv), stack()),
        (stack(ClippedNormalizeObservation, ClippedNormalizeReward), stack()),
        (stack(WelfordNormalizer, RewardScaler), stack()),
        (stack(MinMaxScaler, RewardCenterer), stack()),
        (stack(normalize_in_closure, normalize_in_partial), stack()),
        (stack(center_in_nonlocal_variables), stack()),
        (stack(normalize_in_global), stack()),
        (stack(GlobalScaler), stack()),
        (stack(center_in_nonlocal_variables, base=vectorize(stack())), vectorize(stack())),
        (vectorize(stack(normalize_in_closure, RewardScaler), AsyncVectorEnv), vectorize(stack())),
        (stack(*BOTH, *PASSING), stack(*PASSING)),
        (stack(clip_rewards, *BOTH), stack(clip_rewards)),
        (stack(wrappers.NormalizeObservation, TerminalPenalty), stack(TerminalPenalty)),
        (stack(*VECTOR_BOTH, base=vectorize(stack())), vectorize(stack())),
        (vectorize(stack(*BOTH)), vectorize(stack())),
        (vectorize(stack(*BOTH), AsyncVectorEnv), vectorize(stack())),
    ],
)
def test_normalizers_at_any_depth_return_raw_values(make_env, make_raw_env):
    np.testing.assert_equal(collect_buffer(make_env), collect_buffer(make_raw_env))


def test_keep_normalizers_returns_normalized_values():
    buffer = collect_buffer(stack(*BOTH, clip_rewards), keep_normalizers=True)

    assert np.abs(buffer.obs[0]).max() < 10


def test_wrapper_with_statistics_of_one_episode_stays_active():
    expected = collect_buffer(stack(SharpeRatio), keep_normalizers=True)

    np.testing.assert_equal(collect_buffer(stack(SharpeRatio)), expected)


def test_function_with_fixed_statistics_stays_active_and_sees_only_real_steps():
    std = 2.0
    rewards = []

    def scale_reward(reward):
        rewards.append(reward)
        return reward / std

    buffer = collect_buffer(stack(lambda env: wrappers.TransformReward(env, scale_reward)))

    assert buffer.reward.max() == max(rewards) / std == 1.5


def test_wrapper_with_fixed_statistics_stays_active():
    buffer = collect_buffer(stack(FixedStandardizer))

    assert set(buffer.obs[0][..., 0].flat) == {-0.5, 0.5}


@pytest.mark.parametrize(
    ("make_env", "message"),
    [
        (stack(*BOTH, clip_observations), "TransformObservation .* observations that NormalizeObservation"),
        (stack(*BOTH, *PASSING, clip_rewards), "TransformReward transforms the rewards that NormalizeReward"),
        (stack(*BOTH, lambda env: DelegatingEnv(env, 2)), "DelegatingEnv .* NormalizeReward"),
        (stack(*BOTH, TerminalPenalty), "TerminalPenalty .* NormalizeReward"),
        (stack(WelfordNormalizer, FixedStandardizer), "FixedStandardizer .* WelfordNormalizer"),
        (vectorize(stack(*BOTH, clip_rewards)), "TransformReward .* NormalizeReward"),
        (vectorize(stack(*BOTH, clip_observations), AsyncVectorEnv), "TransformObservation .* NormalizeObs"),
        (
            stack(lambda env: wrappers.vector.ClipReward(env, -10, 10), base=vectorize(stack(*BOTH))),
            "ClipReward .* NormalizeReward",
        ),
    ],
)
def test_outer_wrapper_that_transforms_normalized_values_raises(make_env, message):
    with pytest.raises(InputError, match=message):
        probe_env(EnvFactory(make_env))
