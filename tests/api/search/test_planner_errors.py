"""`covey.plan` with invalid settings, and in envs that cannot be searched."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest

import covey
from covey.envs.jax_envs.classic_control import MountainCar
from processes import read_summary
from search_envs import CorridorEnv, IncompleteStateEnv
from toy_envs import RandomObservationEnv
from trajectories import replay_trajectory, run_search


class GlobalRngCorridorEnv(CorridorEnv):
    """Adds noise from NumPy's global generator to every observation except the first."""

    def get_observation(self):
        noise = np.random.random() if self.t else 0
        return super().get_observation() + np.float32(noise)


class NanObservationEnv(CorridorEnv):
    def get_observation(self):
        return super().get_observation() * (np.nan if self.position > 25 else 1)


class JaxNonFiniteObservationEnv(MountainCar):
    def step(self, state, action, key):
        step = super().step(state, action, key)
        return step._replace(obs=step.obs / (state[0] < 0))


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (RandomObservationEnv, {}, r"cannot save its state\. Add get_state\(\) and set_state\(state\)"),
        (GlobalRngCorridorEnv, {}, r"draw random numbers only from self\.np_random"),
        (lambda: IncompleteStateEnv(20), {}, "behaved differently after its state was restored"),
        (
            lambda: gymnasium.wrappers.FrameStackObservation(CorridorEnv(), 4),
            {"repeat": 1},
            "the env and its wrappers",
        ),
        (lambda: gymnasium.make_vec("CartPole-v1", 2), {}, "needs a single env"),
        ("ALE/Pong-v5", {"env_kwargs": {"repeat_action_probability": 0.25}}, "sticky actions"),
        ("CartPole-v1", {"walkers": 1}, "walkers must be at least 2"),
        ("CartPole-v1", {"repeat": (5, 2)}, "a minimum followed by a maximum"),
        ("CartPole-v1", {"walker": 3}, "Did you mean 'walkers'"),
    ],
)
def test_plan_with_invalid_input_raises_before_writing_files(env, settings, message):
    with pytest.raises(covey.InputError, match=message):
        run_search(env, out="run", **settings)

    assert not Path("run").exists()


def test_plan_with_incomplete_state_that_passes_probe_fails_at_replay():
    with pytest.raises(covey.EnvError, match="the env's saved state is incomplete"):
        run_search(IncompleteStateEnv, env_kwargs={"step_threshold": 1000}, steps=5000, out="run")

    assert read_summary()["status"] == "failed"
    assert replay_trajectory(IncompleteStateEnv) == read_summary()["best_return"]


@pytest.mark.parametrize(
    "env", [NanObservationEnv, pytest.param(JaxNonFiniteObservationEnv, marks=pytest.mark.slow)]
)
def test_plan_with_non_finite_observation_fails(env):
    with pytest.raises(covey.EnvError, match=r"observation is NaN.* at or before step \d+ of the search"):
        run_search(env, steps=50_000, out="run")

    assert read_summary()["status"] == "failed"
