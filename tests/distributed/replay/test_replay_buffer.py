import itertools

import numpy as np
import pytest

from covey import InputError
from covey.core.pytree import tree_index
from covey.distributed import TransitionMemory
from covey.envs import Transition


class RolloutGenerator:
    """Generates random rollouts with a unique integer for each observation, and records the valid steps."""

    def __init__(self, env_count, rng):
        self._rng = rng
        self._current_obs = list(range(env_count))
        self._unused_obs = itertools.count(env_count + 1)
        self.steps_by_obs = {}  # (reward, terminated, truncated, next_obs), in order of generation

    def generate_rollout(self, step_count):
        env_count = len(self._current_obs)
        rows = [self._generate_step(t, env_index) for t, env_index in np.ndindex(step_count, env_count)]
        obs, reward, terminated, truncated, next_obs, valid = np.array(rows).T.reshape(6, step_count, -1)
        return Transition(
            obs={"id": obs},
            action=-obs,
            reward=reward.astype(np.float32),
            terminated=terminated.astype(bool),
            truncated=truncated.astype(bool),
            next_obs={"id": next_obs},
            valid=valid.astype(bool),
        )

    def compute_n_step_transition(self, obs, n_step):
        """Return (reward, terminated, truncated, next_obs, duration), with a discount of 0.5."""
        discounted_reward = 0
        duration = 0
        while duration < n_step and obs in self.steps_by_obs:
            reward, terminated, truncated, obs = self.steps_by_obs[obs]
            discounted_reward += reward * 0.5**duration
            duration += 1
        return discounted_reward, terminated, truncated, obs, duration

    def _generate_step(self, t, env_index):
        if t == 0 and self._rng.random() < 0.1:  # the env was restarted between rollouts
            self._current_obs[env_index] = next(self._unused_obs)
        obs = self._current_obs[env_index]
        next_obs = next(self._unused_obs)
        reward = self._rng.integers(9)
        terminated, truncated, is_invalid = self._rng.random(3) < 0.12
        if not is_invalid:
            self.steps_by_obs[obs] = (reward, terminated, truncated, next_obs)
        is_reset = terminated or truncated or is_invalid
        self._current_obs[env_index] = next(self._unused_obs) if is_reset else next_obs
        return obs, reward, terminated, truncated, next_obs, not is_invalid


def make_counting_rollout(first_obs, step_count):
    """Return a [step_count, 1] rollout whose observation and action count up from `first_obs`."""
    obs = np.arange(first_obs, first_obs + step_count)[:, None]
    return Transition(
        obs=obs,
        action=obs,
        reward=np.zeros(obs.shape, np.float32),
        terminated=np.zeros(obs.shape, bool),
        truncated=np.zeros(obs.shape, bool),
        next_obs=obs + 1,
    )


@pytest.mark.parametrize("priority_exponent", [0, 0.6])
@pytest.mark.parametrize(("capacity", "n_step"), [(6, 1), (7, 3), (50, 1), (50, 4), (10_000, 3)])
def test_sampled_transitions_match_reference(capacity, n_step, priority_exponent):
    rng = np.random.default_rng(capacity)
    generator = RolloutGenerator(env_count=3, rng=rng)
    buffer = TransitionMemory(capacity, n_step=n_step, discount=0.5, priority_exponent=priority_exponent)
    retains_all_steps = capacity == 10_000

    for step_count in rng.integers(1, 12, 40):
        buffer.append(generator.generate_rollout(step_count))
        sample, ids = buffer.sample(30, rng)
        np.testing.assert_array_equal(sample.action, -sample.obs["id"])
        durations = np.ones(30) if sample.duration is None else sample.duration
        actual = zip(sample.reward, sample.terminated, sample.truncated, sample.next_obs["id"], durations)
        # A buffer that is smaller than a rollout may sum fewer rewards, and reports that in the duration.
        horizons = [n_step] * 30 if retains_all_steps else durations
        expected = map(generator.compute_n_step_transition, sample.obs["id"].tolist(), horizons)
        assert list(actual) == list(expected)
        if priority_exponent:
            buffer.set_priorities(ids, 0.5 + rng.random(30))

    retained_obs = set(buffer.sample(30_000, rng).transitions.obs["id"].tolist())
    generated_obs = list(generator.steps_by_obs)
    assert len(retained_obs) >= min(capacity // 3, len(generated_obs))
    if retains_all_steps:
        assert retained_obs == set(generated_obs)


def test_buffer_stores_each_observation_once_and_keeps_final_one_after_wraparound():
    episode = make_counting_rollout(0, 3)
    episode.truncated[-1] = True
    buffer = TransitionMemory(5)

    for t in range(12):
        buffer.append(tree_index(episode, [t % 3]))

    assert buffer.appended_count == 12 + 4  # a row for each step, and one for each episode's final obs
    sample = buffer.sample(100, np.random.default_rng(0)).transitions
    assert set(zip(sample.obs, sample.next_obs, sample.truncated)) == {(0, 1, 0), (1, 2, 0), (2, 3, 1)}


def test_sample_without_priorities_is_uniform():
    buffer = TransitionMemory(9, priority_exponent=0, importance_exponent=1)
    buffer.append(make_counting_rollout(0, 4))

    sample = buffer.sample(100_000, np.random.default_rng(0)).transitions

    np.testing.assert_allclose(np.bincount(sample.obs) / 100_000, [0.25] * 4, atol=0.005)


def test_sample_with_priorities_is_proportional_and_has_inverse_importance_weights():
    buffer = TransitionMemory(9, priority_exponent=0.5, importance_exponent=1)
    buffer.append(make_counting_rollout(0, 4))
    buffer.set_priorities(np.arange(4), np.array([1.0, 4, 9, 16]))

    sample = buffer.sample(100_000, np.random.default_rng(0)).transitions

    np.testing.assert_allclose(np.bincount(sample.obs) / 100_000, [0.1, 0.2, 0.3, 0.4], atol=0.005)
    np.testing.assert_allclose(sample.weight, 1 / (sample.obs + 1), rtol=1e-6)


def test_set_priorities_ignores_overwritten_steps():
    buffer = TransitionMemory(4, priority_exponent=1)
    rng = np.random.default_rng(0)
    buffer.append(make_counting_rollout(0, 1))
    stale_ids = buffer.sample(8, rng).ids
    buffer.append(make_counting_rollout(1, 4))

    buffer.set_priorities(stale_ids, np.full(8, 1e9))

    np.testing.assert_array_equal(buffer.sample(100, rng).transitions.weight, 1)


@pytest.mark.parametrize("priorities", [np.full(8, np.nan), np.full(8, -1.0), np.ones((8, 1))])
def test_set_priorities_rejects_invalid_values(priorities):
    buffer = TransitionMemory(4, priority_exponent=1)
    buffer.append(make_counting_rollout(0, 1))
    ids = buffer.sample(8, np.random.default_rng(0)).ids

    with pytest.raises(InputError, match="priorities must be"):
        buffer.set_priorities(ids, priorities)


@pytest.mark.parametrize(
    "invalid_fields", [{"next_obs": np.zeros((2, 1, 1), int)}, {"action": np.zeros((1, 1), int)}]
)
def test_append_of_invalid_rollout_leaves_buffer_unchanged(invalid_fields):
    buffer = TransitionMemory(20)
    buffer.append(make_counting_rollout(0, 2))

    with pytest.raises(InputError):
        buffer.append(make_counting_rollout(2, 2)._replace(**invalid_fields))

    assert buffer.appended_count == 3


def test_append_accepts_shuffled_steps_with_numeric_flags():
    rollout = make_counting_rollout(0, 6)
    rollout = rollout._replace(terminated=(rollout.obs == 4).astype(int), truncated=np.zeros((6, 1)))
    buffer = TransitionMemory(20)

    buffer.append(tree_index(rollout, [3, 0, 5, 1, 2, 4]))

    sample = buffer.sample(200, np.random.default_rng(0)).transitions
    actual = set(zip(sample.obs, sample.action, sample.next_obs, sample.terminated))
    assert actual == {(obs, obs, obs + 1, obs == 4) for obs in range(6)}
