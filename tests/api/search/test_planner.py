"""`covey.plan` in this process: its results, its step accounting and its output files."""

import functools
import signal
from pathlib import Path

import gymnasium
import jax
import numpy as np
import pytest

import covey
from covey.envs.jax_envs.classic_control import MountainCar
from processes import read_summary, start_cli
from search_envs import CorridorEnv, DelayedDeathEnv
from trajectories import read_trajectory, replay_trajectory, run_search


class UnavoidableLifeLossEnv(CorridorEnv):
    """Loses a life at every 10th step."""

    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"lives": 9 - self.t // 10}


def count_env_steps(**settings):
    """Return the steps that `CorridorEnv` takes during a search, except for the replay of the best path."""
    initial_count = CorridorEnv.process_step_count
    plan = run_search(CorridorEnv, **settings)
    return CorridorEnv.process_step_count - initial_count - len(plan.actions)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env_id", "settings", "min_return"),
    [
        ("CartPole-v1", {"steps": 30_000}, 500),
        ("MountainCar-v0", {"steps": 40_000}, -150),
        ("MountainCarContinuous-v0", {"steps": 40_000, "repeat": (4, 15)}, 80),
        ("Pendulum-v1", {"steps": 8000, "env_kwargs": {"g": 5.0}, "seed": 3}, -800),
        ("Acrobot-v1", {"steps": 10_000, "islands": 3, "walkers": 8, "exchange_every": 4}, -250),
        ("FrozenLake-v1", {"steps": 5000, "repeat": 1}, 1),
        ("Hopper-v5", {"steps": 5000}, 150),
        ("Ant-v5", {"steps": 1500, "walkers": 8}, 5),  # 7 to 104, depending on the seed and MuJoCo's version
        ("CartPole-v1", {"steps": 30_000, "mode": "planner", "walkers": 16, "horizon": 8, "repeat": 2}, 150),
        ("Pendulum-v1", {"steps": 3000, "mode": "planner", "choice": "best", "horizon": 4}, -200),
        ("ALE/Qbert-v5", {"steps": 4000, "walkers": 4}, 25),
        ("ALE/Pong-v5", {"steps": 2000, "walkers": 4, "env_kwargs": {"frameskip": 3}, "repeat": 2}, -21),
    ],
)
def test_plan_replays_to_best_return_in_gymnasium_env(env_id, settings, min_return):
    plan = run_search(env_id, out="run", **settings)

    summary = read_summary()
    assert plan.best_return >= min_return
    assert summary["best_return"] == plan.best_return
    assert replay_trajectory(functools.partial(gymnasium.make, env_id)) == plan.best_return
    assert np.array(plan.actions).tolist() == read_trajectory()["actions"]
    may_stop_early = settings.get("mode") == "planner" and summary["finished"]
    if not may_stop_early:
        assert summary["env_steps"] == settings["steps"]


@pytest.mark.slow
def test_plan_in_jax_env_replays_from_its_seed():
    plan = run_search("jax/MountainCar", steps=60_000, seed=2)

    env = MountainCar()
    key = jax.random.key(2)
    step_env = jax.jit(lambda state, action, t: env.step(state, action, jax.random.fold_in(key, t)))
    state, _ = jax.jit(env.reset)(key)
    total_reward = 0.0
    for t, action in enumerate(plan.actions):
        step = step_env(state, action, t)
        state = step.state
        total_reward += float(step.reward)
    assert step.terminated
    assert total_reward == plan.best_return
    assert plan.best_return > -150


def test_plan_takes_exactly_its_step_budget():
    count_env_steps(steps=1)  # fills any cache of the env's probes
    probe_step_count = count_env_steps(steps=1) - 1

    step_count = count_env_steps(steps=3001, islands=2, repeat=(1, 5), walkers=7)

    assert step_count - probe_step_count == 3001


def test_plan_ends_with_terminal_step_during_action_repeat():
    plan = run_search(CorridorEnv, steps=2000, repeat=4, env_kwargs={"goal_position": 6, "max_steps": 12})

    assert plan.best_return == 6
    assert sum(plan.actions) == 6
    assert plan.actions[-1] == 1


@pytest.mark.slow
@pytest.mark.parametrize(("islands", "walkers"), [(1, 5), (2, 3)])
def test_plan_backtracks_when_all_walkers_lose_a_life(islands, walkers):
    plan = run_search(DelayedDeathEnv, steps=10_000, repeat=1, walkers=walkers, islands=islands, out="run")

    assert plan.summary["finished"]
    assert plan.best_return > 100
    assert replay_trajectory(DelayedDeathEnv) == plan.best_return


@pytest.mark.parametrize(("mind_lives", "expected_length"), [(True, 10), (False, 30)])
def test_plan_continues_after_life_loss_only_without_mind_lives(mind_lives, expected_length):
    plan = run_search(UnavoidableLifeLossEnv, steps=2000, repeat=1, mind_lives=mind_lives)

    assert len(plan.actions) == expected_length


def test_plan_uses_custom_distance_and_stays_in_allowed_region():
    batch_shapes = set()

    def compute_distance(first_obs, second_obs):
        batch_shapes.add(first_obs.shape)
        return np.abs(first_obs[:, 0] - second_obs[:, 0])

    plan = run_search(
        CorridorEnv, steps=5000, repeat=1, allowed=lambda obs: obs[:, 0] <= 7, distance=compute_distance
    )

    assert plan.best_return == 7
    assert np.cumsum(plan.actions).max() == 7
    assert batch_shapes == {(32, 2)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signal_number", "exit_status", "status"),
    [(signal.SIGINT, 130, "interrupted"), (signal.SIGKILL, -signal.SIGKILL, "running")],
)
def test_plan_command_after_signal_keeps_best_trajectory(signal_number, exit_status, status):
    flags = ["--steps", 10**9, "--workers", 0, "--checkpoint-every", 0.2, "--out", "run"]
    driver = start_cli("plan", "Pendulum-v1", *flags)
    driver.wait_until(lambda: Path("run/summary.json").exists() and read_summary()["finished"])

    driver.process.send_signal(signal_number)

    assert driver.wait().exit_status == exit_status
    assert read_summary()["status"] == status
    stored_return = read_trajectory()["return"]
    assert stored_return >= read_summary()["best_return"]
    assert replay_trajectory(functools.partial(gymnasium.make, "Pendulum-v1")) == stored_return


def test_plan_from_stored_config_repeats_search():
    original = run_search("Pendulum-v1", steps=2000, seed=5, walkers=9, env_kwargs={"g": 3.0})

    repeated = run_search(original.path / "config.toml")

    assert read_trajectory(repeated.path) == read_trajectory(original.path)


def test_plan_from_config_of_search_with_user_function_raises():
    plan = run_search("Pendulum-v1", steps=100, allowed=lambda obs: obs[:, 0] < 2)

    with pytest.raises(covey.InputError, match="must set env"):
        run_search(plan.path / "config.toml")


def test_resume_of_search_directory_raises():
    plan = run_search("Pendulum-v1", steps=100)

    with pytest.raises(covey.InputError, match="holds a search"):
        covey.resume(plan.path)
