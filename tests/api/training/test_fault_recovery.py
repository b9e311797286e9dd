"""Runs whose worker and driver processes are killed, suspended or blocked."""

import time
from pathlib import Path

import pytest

from covey.cli.commands import main
from endless_runs import (
    assert_matches_uninterrupted_run,
    interrupt_run,
    start_run,
    start_tracked_run,
    wait_for_rounds,
)
from fault_envs import FileTriggeredEnv, TrackedWallClockEnv
from processes import get_reference, is_alive, read_metrics, read_summary
from stateful_envs import make_plain_stack_env

pytestmark = pytest.mark.slow


def has_uncommitted_checkpoint():
    """Return whether the newest state file has no manifest yet."""
    state_file = max(Path("run/checkpoints").glob("state-*"))
    number = state_file.name.removeprefix("state-").partition(".")[0]
    return not state_file.with_name(f"checkpoint-{number}.json").exists()


def kill_during_checkpoint(driver):
    while True:
        driver.process.suspend()
        time.sleep(0.01)
        if has_uncommitted_checkpoint():
            driver.process.kill()
            return
        driver.process.resume()
        time.sleep(0.003)


def trigger_env(driver, trigger_name):
    """Create a trigger file of `FileTriggeredEnv`, and wait until the env has consumed it."""
    trigger_file = Path(trigger_name)
    trigger_file.touch()
    driver.wait_until(lambda: not trigger_file.exists())


@pytest.mark.parametrize(
    ("algorithm", "env", "lag"),
    [("ppo", "jax/CartPole", 1), pytest.param("dqn", get_reference(make_plain_stack_env), 2, id="stateful")],
)
def test_run_with_killed_workers_and_drivers_matches_uninterrupted_run(algorithm, env, lag, capsys):
    first_driver = start_run(algorithm, env, lag=lag, checkpoint_every=0.05)
    for kill_count in (1, 2):
        wait_for_rounds(first_driver)
        for worker in first_driver.find_actors()[:kill_count]:
            worker.kill()
    wait_for_rounds(first_driver, 50)
    kill_during_checkpoint(first_driver)
    messages = first_driver.wait().stderr.splitlines()
    assert [" ".join(message.split()[:2]) for message in messages] == ["Restarting worker"] * 3

    # A job scheduler retries with the same command, which has --resume.
    second_driver = start_run(algorithm, env, "--resume", lag=lag, checkpoint_every=0.05, workers=0)
    wait_for_rounds(second_driver, 50)
    second_driver.process.kill()
    assert "Resuming" in second_driver.wait().stdout

    total_steps = read_metrics()[-1]["env_steps"] + 200
    assert main(["resume", "run", f"--steps={total_steps}", "--log-every=0"]) == 0
    assert "Importing the env" in capsys.readouterr().err
    assert read_summary()["worker_restarts"] >= 1
    assert first_driver.find_leaked_processes() == []
    assert_matches_uninterrupted_run(algorithm, env, lag=lag)


def test_run_with_breakpoint_timeouts_and_transient_exception_matches_uninterrupted_run():
    env = get_reference(FileTriggeredEnv)
    driver = start_run("ppo", env, rollout_timeout=2, max_restarts=1, stdin_text="p local_value\nnext\n")
    wait_for_rounds(driver)

    trigger_env(driver, "print")
    trigger_env(driver, "breakpoint")
    time.sleep(6)  # longer than `rollout_timeout` and the driver's grace period of 3 s
    driver.write_stdin("p local_value + 1\ncontinue\n")
    wait_for_rounds(driver)
    console_output = driver.read_stderr()
    assert "[worker 0] from native code\n" in console_output
    assert "(Pdb, worker 0) 42\n" in console_output
    assert "(Pdb, worker 0) 43\n" in console_output
    assert "Restarting worker" not in console_output

    for trigger_name in ("hang", "raise"):
        trigger_env(driver, trigger_name)
        wait_for_rounds(driver)
    driver.find_actors()[0].suspend()
    wait_for_rounds(driver)
    summary = interrupt_run(driver)

    assert summary["worker_restarts"] == 3
    assert driver.find_leaked_processes() == []
    assert "[worker 0] hello\n" in driver.stdout
    messages = driver.stderr.removeprefix(console_output).splitlines()
    assert len(messages) == 4, driver.stderr
    hang_message, exception_message, suspension_message, _ = messages
    assert "env 1 (chunk 0) timed out at its step" in hang_message
    assert "ConnectionError" in exception_message
    assert "no response" in suspension_message
    assert_matches_uninterrupted_run("ppo", env)


def test_killed_worker_of_nondeterministic_env_loses_its_children_and_makes_run_inexact():
    driver = start_tracked_run("dqn", TrackedWallClockEnv)
    wait_for_rounds(driver)
    worker = driver.find_actors()[0]
    children = worker.children()
    assert len(children) == 2

    worker.kill()
    wait_for_rounds(driver)
    driver.wait_until(lambda: not any(map(is_alive, children)), timeout=20)
    summary = interrupt_run(driver)

    assert summary["exact"] is False
    assert summary["cut_episodes"] == 2
    assert summary["worker_restarts"] == 1
    assert f"no longer exact: {summary['inexact_because'][0]}" in driver.stderr
