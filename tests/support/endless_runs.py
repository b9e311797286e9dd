"""Small training runs with no end, in subprocesses, for tests that inject failures."""

import json
import re
from pathlib import Path

import covey
from fault_envs import ResourceTrackingEnv
from processes import get_reference, read_metrics, read_summary, start_cli

ENDLESS_STEPS = 10**9
_COMMON_SETTINGS = {"num_envs": 4, "rollout_steps": 16, "hidden": 16, "log_every": 0, "devices": 1}
SMALL_SETTINGS = {
    "apg": _COMMON_SETTINGS,
    "ppo": _COMMON_SETTINGS | {"epochs": 2, "minibatches": 2},
    "dqn": _COMMON_SETTINGS
    | {"warm_up": 64, "batch_size": 16, "priority_exponent": 0.6, "replay_capacity": 300},
}


def make_flags(algorithm, **overrides):
    """Return the command-line flags of a small endless run on 2 workers. An override of None drops a flag."""
    settings = SMALL_SETTINGS[algorithm] | {"steps": ENDLESS_STEPS, "workers": 2, "out": "run"} | overrides
    return [f"--{name}={value}" for name, value in settings.items() if value is not None]


def start_run(algorithm, env, *arguments, stdin_text=None, environment=None, **overrides):
    flags = make_flags(algorithm, **overrides)
    return start_cli(
        "train", algorithm, env, *arguments, *flags, stdin_text=stdin_text, environment=environment
    )


def start_tracked_run(algorithm="ppo", env_class=ResourceTrackingEnv, env_kwargs=None, **overrides):
    """Start a run of a `ResourceTrackingEnv`. By default, envs 0 and 3 start two child processes each."""
    env_kwargs = {"directory": str(Path.cwd()), "parent_indices": [0, 3]} | (env_kwargs or {})
    return start_run(algorithm, get_reference(env_class), "--env-kwargs", json.dumps(env_kwargs), **overrides)


def assert_no_leaked_resources(driver):
    """Assert that a driver that has exited left no process running and no `ResourceTrackingEnv` open."""
    assert driver.descendants
    assert driver.find_leaked_processes() == []
    assert list(Path().glob("open-*")) == []


def wait_for_rounds(driver, round_count=8):
    """Wait for further rounds. The default exceeds the number that can already be in flight."""
    target_row_count = len(read_metrics()) + round_count
    driver.wait_until(lambda: driver.has_exited() or len(read_metrics()) >= target_row_count)
    assert not driver.has_exited(), driver.wait().stderr


def wait_for_checkpoint(driver):
    """Wait until a checkpoint that begins after this call is complete."""

    def get_latest_checkpoint_number():
        manifests = Path("run/checkpoints").glob("checkpoint-*.json")
        return max((int(manifest.stem.removeprefix("checkpoint-")) for manifest in manifests), default=0)

    target_number = get_latest_checkpoint_number() + 2  # the next one may have begun already
    driver.wait_until(lambda: driver.has_exited() or get_latest_checkpoint_number() >= target_number)
    assert not driver.has_exited(), driver.wait().stderr


def interrupt_run(driver):
    """Send SIGTERM, wait for the exit, and return the run's summary."""
    driver.process.terminate()
    assert driver.wait().exit_status == 130, driver.stderr
    return read_summary()


def assert_matches_uninterrupted_run(algorithm, env, run_directory="run", **overrides):
    """Assert that a run is exact, with the parameters and metrics of an in-process run with no faults."""
    summary = read_summary(run_directory)
    overrides |= {"steps": summary["env_steps"], "anneal_steps": ENDLESS_STEPS, "workers": 0, "quiet": True}
    reference = covey.train(algorithm, env, **SMALL_SETTINGS[algorithm] | overrides)
    assert summary["params_sha256"] == reference.summary["params_sha256"]
    assert summary["exact"]
    assert drop_timing_metrics(read_metrics(run_directory)) == drop_timing_metrics(reference.metrics)


def drop_timing_metrics(rows):
    """Remove the timings, and the byte counts that only runs with workers have."""
    return [{name: row[name] for name in row if not re.search("second|_bytes", name)} for row in rows]
