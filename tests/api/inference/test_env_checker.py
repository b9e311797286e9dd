import functools

import numpy as np
import pytest
from gymnasium.spaces import Box

import covey
import stateful_envs
import toy_envs
from fault_envs import FaultyEnv


@pytest.mark.parametrize(
    ("env", "is_repeatable", "restore_method"),
    [
        ("CartPole-v1", True, "state"),
        ("jax/Acrobot", True, "state"),
        (toy_envs.RestorableCurriculumEnv, True, "state"),
        (toy_envs.CurriculumEnv, True, "state"),
        (stateful_envs.SimulatorEnv, True, "replay"),
        (toy_envs.WallClockEnv, False, "reset"),
        (functools.partial(toy_envs.make_counter_vector_env, "NextStep"), True, "state"),
    ],
)
def test_check_reports_repeatability_and_restore_method(env, is_repeatable, restore_method):
    report = covey.check(env)
    assert report.repeatable == is_repeatable
    assert report.restore_method == restore_method
    assert report.problems == []
    assert report.episodes >= 6
    assert report.steps_per_second > 0


def test_check_names_the_state_that_a_recovery_names():
    env = stateful_envs.make_stack(stateful_envs.WalkEnv, stateful_envs.IteratorCounter)
    report = covey.check(env)
    assert report.inexact_because == stateful_envs.recover_env(env).failure.reason
    assert "restorable   no; " in str(report)
    assert "IteratorCounter.counter" in str(report)


def test_check_warns_of_state_that_envs_share():
    report = covey.check(stateful_envs.make_stack(stateful_envs.WalkEnv, stateful_envs.ClassCounter))
    assert "the env changes ClassCounter.step_count, which all envs of a process share" in str(report)


def test_check_warns_of_bound_violation_and_unfinished_episodes():
    class OutOfBoundsEnv(toy_envs.CounterEnv):
        observation_space = Box(0, 10, (1,), np.float32)

    report = covey.check(OutOfBoundsEnv, env_kwargs={"max_steps": 10**9}, seconds=0.05)
    assert "observation reached 11, outside the bounds" in str(report)
    assert "no episode ended" in str(report)


def test_check_env_error_is_reported_instead_of_raised():
    report = covey.check(lambda: FaultyEnv("nan_reward", env_index=2))
    assert "problem      reward is NaN in env 0 (chunk 0) at its step 21" in str(report)


def test_check_jax_env_that_ignores_reset_key_warns():
    class TraceTimeRandomEnv(toy_envs.JaxCounterEnv):
        def reset(self, key):
            state = {"t": 0, "start": np.random.rand()}
            return state, state

    assert "every episode has the same first observation" in str(covey.check(TraceTimeRandomEnv))


@pytest.mark.slow
def test_check_valid_jax_env_has_no_warnings():
    assert covey.check("jax/CartPole").warnings == []
