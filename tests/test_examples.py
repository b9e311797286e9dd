"""The examples, each run as a script in a temporary working directory, as a user would run it."""

import contextlib
import json
import re
from pathlib import Path

import pytest

import covey
from local_clusters import LocalCluster
from processes import PythonProcess

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
TIMEOUT_SECONDS = 240
MIN_RETURNS = {
    "flax_network": 475,
    "equinox_network": 475,
    "penalised_ppo": 475,
    "reinforce": 200,  # a random policy gets 22
    "two_doors": 1,
}

# Like a Tune trial that reserves a bundle for its learner, but none for a worker.
SINGLE_BUNDLE_TRIAL_SCRIPT = """
import os

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import covey

output_directory = os.getcwd()

@ray.remote
def run_trial(workers):
    try:
        run = covey.train("ppo", "CartPole-v1", steps=1, workers=workers, out=f"{output_directory}/{workers}")
    except covey.InputError as error:
        return str(error)
    return run.summary["workers"]

placement_group = ray.util.placement_group([{"CPU": 1}])
strategy = PlacementGroupSchedulingStrategy(placement_group, placement_group_capture_child_tasks=True)
for workers in (None, 1):
    result = ray.get(run_trial.options(scheduling_strategy=strategy).remote(workers))
    print(f"{workers=}: {result}")
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.closing(LocalCluster(tmp_path_factory.mktemp("cluster") / "home", "CPU=4")) as cluster:
        yield cluster


def run_python(*arguments, environment=None):
    """Run Python to a successful exit, and return its stdout."""
    process = PythonProcess(*arguments, environment=environment).wait(TIMEOUT_SECONDS)
    assert process.exit_status == 0, process.stderr
    return process.stdout


def test_every_example_has_a_test():
    # The tests of APG train on linear_quadratic.
    expected_names = {*MIN_RETURNS, "compare", "linear_quadratic", "tune", "rl_zoo_acrobot"}
    assert {path.stem for path in EXAMPLES_DIRECTORY.glob("*.*")} == expected_names


@pytest.mark.slow
@pytest.mark.parametrize("name", MIN_RETURNS)
def test_example_reaches_min_return(name):
    stdout = run_python(EXAMPLES_DIRECTORY / f"{name}.py")
    final_return = float(re.findall(r"return ([\d.-]+)", stdout)[-1])
    assert final_return >= MIN_RETURNS[name]


@pytest.mark.slow
@pytest.mark.extended
def test_compare_example_reports_runs_of_both_learning_rates():
    run_python(EXAMPLES_DIRECTORY / "compare.py")
    assert "<h1>10 runs</h1>" in Path("sweep/report.html").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.extended
def test_rl_zoo_config_learns_acrobot():
    config_path = EXAMPLES_DIRECTORY / "rl_zoo_acrobot.toml"
    run = covey.train(config_path, "jax/Acrobot", steps=200_000, devices=1, quiet=True)
    assert covey.evaluate(run, "Acrobot-v1", episodes=20).mean_return > -110


@pytest.mark.slow
@pytest.mark.extended
def test_tune_example_shares_cluster_and_stops_weak_trials_early(cluster):
    stdout = run_python(EXAMPLES_DIRECTORY / "tune.py", environment=cluster.environment)

    results = re.findall(r"'learning_rate': (\S+)}: return (\S+) at (\d+)", stdout)
    returns = {float(learning_rate): float(mean_return) for learning_rate, mean_return, _ in results}
    env_steps = {float(learning_rate): int(step_count) for learning_rate, _, step_count in results}
    assert returns[1e-3] > 300
    assert env_steps[1e-3] >= 40_000
    assert min(env_steps.values()) < 40_000

    summary_path = next(Path("sweep").glob("*/summary.json"))
    assert json.loads(summary_path.read_text())["workers"] == 1
    assert len(list(Path("sweep").glob("*/metrics.jsonl"))) == 3


@pytest.mark.slow
def test_trial_without_worker_bundle_defaults_to_no_workers_and_rejects_one(cluster):
    stdout = run_python("-c", SINGLE_BUNDLE_TRIAL_SCRIPT, environment=cluster.environment)

    assert "workers=None: 0\n" in stdout
    assert "workers=1: the run needs a worker with 1 CPU, but its placement group has only" in stdout
