"""Reproducing an env's exception with `covey debug`."""

import re
import traceback

import pytest

import covey
from endless_runs import assert_no_leaked_resources, start_tracked_run
from fault_envs import TrackedRandomFailureEnv
from processes import start_cli
from toy_envs import CounterEnv


@pytest.mark.slow
def test_debug_of_error_that_depends_on_earlier_episodes_repeats_run(train, monkeypatch, capsys):
    class LateFailureEnv(CounterEnv):
        def __init__(self):
            super().__init__()
            self.step_numbers = iter(range(1, 10**9))  # which a snapshot cannot carry

        def compute_reward(self, action):
            return 1 / (40 - next(self.step_numbers))

    with pytest.raises(covey.EnvError):
        train(LateFailureEnv, out="run")
    tracebacks = []
    monkeypatch.setattr("pdb.post_mortem", tracebacks.append)

    covey.debug("run", LateFailureEnv)

    assert traceback.extract_tb(tracebacks[0])[-1].name == "compute_reward"
    assert "from its start" in capsys.readouterr().err


@pytest.mark.slow
def test_env_exception_on_worker_shows_traceback_and_replays_under_debugger():
    driver = start_tracked_run(env_class=TrackedRandomFailureEnv, lag=1).wait()

    assert driver.exit_status == 1
    assert 'fault_envs.py", line' in driver.stderr
    assert 'raise ValueError(f"failed at sample {sample}")' in driver.stderr
    error_line = driver.stderr.splitlines()[-1]
    assert error_line.startswith("covey: env 3 (chunk 1) raised ValueError")
    assert "covey debug run\n" in driver.stdout
    assert_no_leaked_resources(driver)

    debugger = start_cli("debug", "run", stdin_text="p 'sample is', sample\nquit\n").wait()

    assert debugger.exit_status == 0
    assert debugger.stderr.splitlines()[-1] == error_line.removeprefix("covey: ")
    assert re.search(r"Replaying chunk 1 from step [1-9]", debugger.stderr)
    assert "from its start" not in debugger.stderr
    assert f"'sample is', {error_line.split()[-1]})" in debugger.stdout
