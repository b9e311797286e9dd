"""The result of `covey.plan` depends neither on the number of workers nor on their failures."""

import functools
from pathlib import Path

import gymnasium
import pytest

from in_process_workers import use_in_process_workers
from processes import get_reference, read_summary, start_cli
from search_envs import CorridorEnv
from trajectories import read_trajectory, replay_trajectory, run_search


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("Pendulum-v1", {"steps": 6000, "repeat": (1, 6)}),
        ("FrozenLake-v1", {"steps": 4000, "mode": "planner", "horizon": 3, "repeat": 1}),
        pytest.param(
            "jax/Pendulum", {"steps": 20_000, "islands": 3, "exchange_every": 4}, marks=pytest.mark.slow
        ),
    ],
)
def test_plan_is_independent_of_worker_count(env, settings, monkeypatch):
    use_in_process_workers(monkeypatch)
    expected = read_trajectory(run_search(env, **settings).path)

    for worker_count in (1, 2):
        plan = run_search(env, workers=worker_count, **settings)
        assert plan.summary["workers"] == worker_count
        assert read_trajectory(plan.path) == expected


@pytest.mark.parametrize("islands", [1, 2])
def test_plan_after_worker_failures_matches_undisturbed_search(islands, monkeypatch):
    settings = {"steps": 4000, "islands": islands, "exchange_every": 4, "repeat": 2}
    expected = run_search(CorridorEnv, env_kwargs={"max_steps": 999}, **settings)
    use_in_process_workers(monkeypatch, tasks_before_failure={0: [3, 2], 1: [5]})

    plan = run_search(CorridorEnv, env_kwargs={"max_steps": 999}, workers=2, **settings)

    assert plan.summary["worker_restarts"] == 3
    assert plan.actions == expected.actions


@pytest.mark.slow
def test_plan_command_after_ray_workers_are_killed_matches_undisturbed_search():
    settings = {"steps": 12_000, "repeat": 2}
    flags = [f"--{name}={value}" for name, value in settings.items()]
    flags += ["--checkpoint-every=0", "--workers=2", "--out=run"]
    env_kwargs = ["max_steps=999", "sleep_seconds=3e-4"]
    driver = start_cli("plan", get_reference(CorridorEnv), *flags, "--env-kwargs", *env_kwargs)

    def kill_workers(count, after_restart_count):
        driver.wait_until(Path("run/summary.json").exists)
        driver.wait_until(lambda: read_summary()["worker_restarts"] == after_restart_count)
        driver.wait_until(lambda: len(driver.find_actors()) == 2)
        for worker in driver.find_actors()[:count]:
            worker.kill()

    kill_workers(1, after_restart_count=0)
    kill_workers(2, after_restart_count=1)

    assert driver.wait().exit_status == 0, driver.stderr
    assert read_summary()["worker_restarts"] == 3
    expected = run_search(CorridorEnv, env_kwargs={"max_steps": 999}, **settings)
    assert read_trajectory()["actions"] == read_trajectory(expected.path)["actions"]
    assert not driver.find_leaked_processes()


@pytest.mark.slow
@pytest.mark.extended
def test_plan_command_on_ray_workers_wins_boxing_within_100k_frames():
    flags = ["--steps", 100_000, "--target", 100, "--workers", 2, "--out", "run"]

    driver = start_cli("plan", "ALE/Boxing-v5", *flags).wait(timeout=240)

    assert driver.stderr == ""
    assert driver.exit_status == 0
    assert "best return 100" in driver.stdout
    assert read_summary()["env_steps"] < 100_000
    assert read_trajectory()["env_kwargs"]["frameskip"] == 1
    assert replay_trajectory(functools.partial(gymnasium.make, "ale_py:ALE/Boxing-v5")) == 100
