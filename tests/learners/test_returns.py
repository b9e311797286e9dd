import numpy as np
import pytest

from counting_algorithm import collect_rollout
from covey import InputError
from covey.envs import Transition
from covey.learners.returns import compute_next_values, compute_truncated_ratio, gae
from jax_helpers import call_jitted
from toy_envs import CounterEnv


def compute_advantages(reward, terminated, truncated, next_values, values=None, lambda_=1.0, duration=None):
    """Return the advantages of one env, with a discount of 0.5."""

    def make_column(items, dtype=np.float32):
        return None if items is None else np.array(items, dtype)[:, None]

    batch = Transition(
        obs=None,
        action=None,
        reward=make_column(reward),
        terminated=make_column(terminated, bool),
        truncated=make_column(truncated, bool),
        next_obs=None,
        duration=make_column(duration),
    )
    values = make_column(values or [0] * len(reward))
    advantages = call_jitted(gae, batch, values, make_column(next_values), 0.5, lambda_)
    return advantages[:, 0].tolist()


def test_gae_matches_manual_calculation():
    # The TD errors are 1 + 0.5·2 − 1 = 1, 2 + 0.5·4 − 2 = 2 and 3 + 0.5·8 − 4 = 3. The trace decays by 0.25.
    advantages = compute_advantages(
        [1, 2, 3], terminated=[0] * 3, truncated=[0] * 3, next_values=[2, 4, 8], values=[1, 2, 4], lambda_=0.5
    )
    assert advantages == [1.6875, 2.75, 3]


@pytest.mark.parametrize(("terminated", "truncated"), [([0, 1, 0, 1], [0] * 4), ([0] * 4, [0, 1, 0, 1])])
def test_gae_at_termination_or_truncation_stops_trace(terminated, truncated):
    advantages = compute_advantages([0, 0, 100, 100], terminated, truncated, next_values=[0] * 4)
    assert advantages == [0, 0, 150, 100]


def test_gae_at_truncation_bootstraps_unless_also_terminated():
    advantages = compute_advantages([1] * 3, terminated=[0, 1, 1], truncated=[1, 0, 1], next_values=[10] * 3)
    assert advantages == [6, 1, 1]


def test_gae_with_duration_discounts_each_step():
    advantages = compute_advantages([1], terminated=[0], truncated=[0], next_values=[16], duration=[3])
    assert advantages == [3]


def test_gae_with_broadcastable_shapes_raises():
    flags = np.zeros((3, 3), bool)
    batch = Transition(0, 0, np.zeros((3, 3)), flags, flags, 0)
    with pytest.raises(InputError, match="one shape"):
        gae(batch, np.zeros((3, 3, 1)), np.zeros((3, 3)), 0.9, 1)


def test_gae_and_vtrace_match_rlax():
    """From RLax 0.1.9: `truncated_generalized_advantage_estimation` and `vtrace_td_error_and_advantage`."""
    values = np.float32([0.5, 1, -1, 2, 0.25, 1.5])
    done = np.arange(5) == 2
    batch = Transition(None, None, np.float32([1, -2, 0.5, 3, 0]), done, done, None)
    ratios = call_jitted(compute_truncated_ratio, np.log(np.float32([0.5, 1.7, 0.9, 0.2, 1.1])), 0)

    advantages = call_jitted(gae, batch, values[:-1], values[1:], 0.9, 0.8)
    vtrace_advantages = call_jitted(gae, batch, values[:-1], values[1:], 0.9, 0.8, ratios)

    np.testing.assert_allclose(advantages, [-0.6304, -2.82, 1.5, 2.017, 1.1], rtol=1e-5)
    np.testing.assert_allclose(ratios * vtrace_advantages, [-0.35408, -2.928, 1.35, 0.4034, 1.1], rtol=1e-5)


def test_compute_next_values_at_truncation_evaluates_final_observation():
    def compute_value(obs):
        return obs[..., 0]

    def compute(batch):
        return compute_next_values(batch, compute_value(batch.obs), compute_value, batch.next_obs)

    next_values = call_jitted(compute, collect_rollout(CounterEnv, chunk_size=2, rollout_steps=8))
    assert next_values[:, 0].tolist() == [1, 2, 3, 1, 2, 3, 1, 2]
