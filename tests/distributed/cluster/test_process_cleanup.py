"""However a run ends, it closes its envs, and leaves none of its own or its envs' processes running."""

import os
import signal
import time
from pathlib import Path

import psutil
import pytest

from endless_runs import assert_no_leaked_resources, start_tracked_run, wait_for_rounds
from processes import read_metrics, read_summary

pytestmark = pytest.mark.slow


def test_env_exception_in_driver_shows_traceback_and_leaks_nothing():
    driver = start_tracked_run(env_kwargs={"fault": "raise"}, workers=0).wait()

    assert driver.exit_status == 1
    assert 'fault_envs.py", line' in driver.stderr
    assert 'raise ZeroDivisionError("injected fault")' in driver.stderr
    assert driver.stderr.splitlines()[-1].startswith("covey: env 2 (chunk 1) raised ZeroDivisionError")
    assert_no_leaked_resources(driver)


def test_learner_failure_with_rollouts_in_flight_leaks_nothing():
    settings = {"workers": 1, "lag": 2, "normalize-rewards": False}  # so that the update overflows
    driver = start_tracked_run(env_kwargs={"fault": "huge_reward"}, **settings).wait()

    assert driver.exit_status == 1
    assert "NaN or infinite" in driver.stderr
    assert_no_leaked_resources(driver)


def test_repeated_worker_death_ends_run_and_leaks_no_process():
    driver = start_tracked_run(env_kwargs={"fault": "process_exit"}, max_restarts=1).wait()

    assert driver.exit_status == 1
    assert "covey: worker 1 died (consecutive failure 2;" in driver.stderr
    assert read_summary()["worker_restarts"] == 1
    assert driver.find_leaked_processes() == []
    # The second worker dies in a probe, before its envs' children are recorded as the driver's descendants.
    for process in psutil.process_iter(["cmdline", "cwd"]):
        if process.info["cwd"] == str(Path.cwd()):
            assert "sleep" not in str(process.info["cmdline"])


@pytest.mark.parametrize(
    ("worker_count", "lag", "signal_name"), [(0, 0, "SIGHUP"), (1, 0, "SIGTERM"), (2, 1, "SIGINT")]
)
def test_repeated_signal_during_blocked_step_saves_policy_and_leaks_nothing(worker_count, lag, signal_name):
    driver = start_tracked_run(env_kwargs={"sleep_seconds": 200}, workers=worker_count, lag=lag)
    driver.wait_until(lambda: Path("sleeping").exists() and read_metrics())

    for _ in range(3):
        driver.process.send_signal(signal.Signals[signal_name])
        time.sleep(0.003)

    assert driver.wait(timeout=30).exit_status == 130
    assert driver.stderr == "covey: interrupted\n"
    assert read_summary()["status"] == "interrupted"
    assert Path("run/checkpoints/policy.safetensors").exists()
    assert driver.stdout.endswith("To continue: covey resume run\n")
    assert_no_leaked_resources(driver)


def test_sigint_during_ray_startup_leaks_nothing():
    driver = start_tracked_run(env_kwargs={"parent_indices": []})
    driver.wait_until(lambda: len(driver.descendants) > 1)

    os.killpg(driver.process.pid, signal.SIGINT)  # as Ctrl-C does

    assert driver.wait(timeout=30).exit_status == 130
    assert_no_leaked_resources(driver)


@pytest.mark.parametrize("worker_count", [0, 1])
def test_killed_driver_leaks_neither_cluster_nor_env_children(worker_count):
    driver = start_tracked_run(workers=worker_count)
    wait_for_rounds(driver, 1)

    driver.process.kill()

    driver.wait().wait_until(lambda: not driver.find_leaked_processes(), timeout=20)
    assert len(driver.descendants) > 3 * (1 + worker_count)
