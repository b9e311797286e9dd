"""How a run reports an env that raises an exception or returns an invalid value."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import covey
from covey import EnvError, RunError
from covey.core.pytree import flatten_with_paths
from fault_envs import ResourceTrackingEnv
from processes import read_summary
from toy_envs import CounterEnv, JaxCounterEnv


def find_open_env_markers():
    return list(Path().glob("open-*"))


@pytest.mark.parametrize(
    ("fault", "error_type", "message"),
    [
        ("nan_reward", EnvError, r"reward is NaN in env 2 \(chunk 1\) at its step 21$"),
        ("infinite_obs", EnvError, r"observation is inf in env 2 \(chunk 1\) at its step 21$"),
        ("obs_shape", EnvError, r"observation has shape \(\), but its space requires \(1,\), in env 2 "),
        ("reward_shape", EnvError, r"reward has shape \(1,\), but must be a single number, in env 2 "),
        ("raise", EnvError, r"env 2 \(chunk 1\) raised ZeroDivisionError at its step 21: injected fault"),
        ("sys_exit", EnvError, r"env 2 \(chunk 1\) raised SystemExit at its step 21"),
        ("huge_reward", RunError, "update at env step 64 made params/.* NaN or infinite"),
    ],
)
def test_env_fault_raises_keeps_last_finite_policy_and_closes_envs(train, fault, error_type, message):
    env_kwargs = {"fault": fault, "directory": "."}
    settings = {"normalize_rewards": False} if fault == "huge_reward" else {}  # so that the update overflows

    with pytest.raises(error_type, match=message):
        train(ResourceTrackingEnv, env_kwargs=env_kwargs, out="run", lag=1, **settings)

    summary = read_summary("run")
    assert summary["status"] == "failed"
    assert summary["env_steps"] == 64
    assert find_open_env_markers() == []
    for path, leaf in flatten_with_paths(covey.load("run").weights).items():
        assert np.isfinite(leaf).all(), path


def test_env_constructor_error_closes_earlier_envs(train):
    message = r"env 3 \(chunk 1\) raised OSError while being constructed: no license"
    with pytest.raises(EnvError, match=message):
        train(ResourceTrackingEnv, env_kwargs={"fault": "constructor", "directory": "."})
    assert find_open_env_markers() == []


def test_env_close_error_is_printed_and_run_completes(train, capsys):
    class FailingCloseEnv(CounterEnv):
        def close(self):
            if self.total_steps > 10:  # the probe's instances close normally
                raise OSError("close failed")

    assert train(FailingCloseEnv).summary["status"] == "done"
    assert "close failed" in capsys.readouterr().err


@pytest.mark.slow
def test_discrete_observation_out_of_range_raises(train):
    class OutOfRangeEnv(CounterEnv):
        observation_space = Discrete(3)

        def get_observation(self):
            return self.t

    with pytest.raises(EnvError, match=r"observation is 3, outside Discrete\(3\), in env 0 .* step 3$"):
        train(OutOfRangeEnv)


def test_fractional_values_in_integer_image_raise(train):
    class ScaledImageEnv(CounterEnv):
        observation_space = Box(0, 255, (2, 2), np.uint8)

        def get_observation(self):
            return np.full((2, 2), 0.9)

    with pytest.raises(EnvError, match="observation has non-integer values"):
        train(ScaledImageEnv)


@pytest.mark.slow
def test_jax_env_nan_reward_raises_with_location(train):
    with pytest.raises(EnvError, match=r"reward is NaN in env 0 \(chunk 0\) at its step 2$"):
        train(JaxCounterEnv(nan_step=2))


def test_jax_env_non_scalar_reward_raises(train):
    with pytest.raises(EnvError, match=r"reward has shape \(2,\), but must be a single value"):
        train(JaxCounterEnv(nan_step=np.array([1, 2])))


def test_jax_env_state_dtype_change_raises(train):
    class DtypeChangingEnv(JaxCounterEnv):
        def step(self, state, action, key):
            return super().step(state | {"t": state["t"] + 0.5}, action, key)

    with pytest.raises(EnvError, match=r"'state/t' is float32\[\], not int32\[\]"):
        train(DtypeChangingEnv())
