"""Ray jobs and resource requests, on one real cluster of several nodes."""

import inspect
import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest

import fault_envs
import toy_envs
from endless_runs import assert_matches_uninterrupted_run, make_flags
from local_clusters import LocalCluster
from processes import get_reference, read_metrics, read_summary, start_cli

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A head without resources, two nodes for workers, and one with a logical GPU."""
    nodes = ["CPU=2,licence=1", "CPU=1", "CPU=1,GPU=1"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_PLATFORMS", "cpu")  # or a learner would refuse the logical GPU
        cluster = LocalCluster(tmp_path_factory.mktemp("home"), *nodes)
    with closing(cluster):
        yield cluster


@pytest.fixture
def submit_job(cluster):
    """A function that submits a `covey` command, with a working directory that has the envs in my_env.py."""
    Path("project").mkdir()
    shutil.copy(inspect.getfile(fault_envs), "project/my_env.py")
    shutil.copy(inspect.getfile(toy_envs), "project")

    def submit_covey_command(submission_id, *arguments):
        job_options = ["--working-dir", "project", "--submission-id", submission_id]
        return cluster.start_ray_cli("job", "submit", *job_options, "--", "covey", *arguments)

    return submit_covey_command


def test_job_stopped_and_resumed_from_new_working_directory_matches_local_run(cluster, submit_job):
    def find_run_directories():
        return list(cluster.home.glob("runs/dqn-my_env*"))

    flags = make_flags("dqn", workers=None, out=None, lag=1, checkpoint_every=1000)
    job = submit_job("first", "train", "dqn", "my_env.py:PrintingEnv", *flags)
    job.wait_until(lambda: job.has_exited() or find_run_directories())
    assert not job.has_exited(), job.wait().stdout
    (run_directory,) = find_run_directories()
    job.wait_until(lambda: job.has_exited() or len(read_metrics(run_directory)) > 20)
    assert cluster.start_ray_cli("job", "stop", "first").wait().exit_status == 0
    job.wait()
    assert "2 Ray workers and 1 learner host" in job.stdout, job.stdout + job.stderr
    assert f"covey resume {run_directory}" in job.stdout
    assert read_summary(run_directory)["status"] == "interrupted"

    Path("project/notes.txt").touch()  # Ray names its copy of the directory after a hash of the contents
    steps = read_summary(run_directory)["env_steps"] + 500
    relative_path = run_directory.relative_to(cluster.home)
    job = submit_job("second", "resume", relative_path, "--steps", steps, "--log-every", 0).wait()
    assert job.exit_status == 0, job.stdout + job.stderr
    assert "Importing the env my_env.py:PrintingEnv," in job.stdout
    training_output = job.stdout.partition("Running entrypoint")[2].partition("Done")[0]
    assert "hello from an env" in job.stdout
    assert "\x1b" not in training_output

    assert_matches_uninterrupted_run("dqn", "project/my_env.py:PrintingEnv", run_directory, lag=1)
    (reference_directory,) = Path("runs").iterdir()
    assert read_summary(run_directory)["best_return"] == read_summary(reference_directory)["best_return"]


@pytest.mark.extended
def test_job_with_env_error_fails_with_traceback_and_can_be_debugged(cluster, submit_job):
    flags = [*make_flags("ppo", out="failed", max_restarts=0), "--env-kwargs", "fault=raise"]
    job = submit_job("failing", "train", "ppo", "my_env.py:FaultyEnv", *flags).wait()
    assert job.exit_status == 1
    assert "exit code 1" in job.stdout
    assert "ZeroDivisionError: injected fault" in job.stdout

    env = get_reference(fault_envs.FaultyEnv)
    debugger = start_cli("debug", cluster.home / "failed", "--env", env, stdin_text="p self.env_index\n")
    debugger.process.stdin.close()
    assert "(Pdb) 2\n" in debugger.wait().stdout, debugger.stderr


@pytest.mark.parametrize(
    ("resource_flags", "expected_resources", "expected_visible_devices"),
    [
        (["--worker-cpus", 2, "--worker-resources", "licence=1"], {"CPU": 2, "licence": 1}, ""),
        (["--worker-gpus", 0.5], {"CPU": 1, "GPU": 0.5}, "0"),
    ],
    ids=["custom_resource", "gpu"],
)
def test_worker_reserves_requested_resources_and_sees_only_reserved_gpus(
    cluster, resource_flags, expected_resources, expected_visible_devices
):
    env = get_reference(fault_envs.ResourceReportingEnv)
    flags = make_flags("ppo", steps=64, workers=1, out=None, learner_gpus=0)
    driver = cluster.start_cli("train", "ppo", env, *flags, *resource_flags).wait()
    assert driver.exit_status == 0, driver.stderr
    last_report = driver.stdout.rpartition("resources: ")[2]
    (resources, visible_devices), _ = json.JSONDecoder().raw_decode(last_report)
    assert resources == expected_resources
    assert visible_devices == expected_visible_devices


def test_infeasible_request_fails_with_demand_and_cluster_resources(cluster):
    flags_by_demand = {
        "4 workers with 1 CPU each, in addition to the learner's 1 CPU, 1 GPU": (
            "--workers 4 --chunks 4 --out a"
        ),
        "a learner host with 1 CPU, 2 GPU": "--learner-gpus 2 --out b",
    }
    # The drivers run concurrently, since each spends most of its time waiting for an autoscaler.
    drivers = {
        demand: cluster.start_cli("train", "ppo", "CartPole-v1", *flags.split())
        for demand, flags in flags_by_demand.items()
    }
    for demand, driver in drivers.items():
        assert driver.wait().exit_status == 2, driver.stderr
        assert f"the run needs {demand}, but the cluster has" in driver.stderr
        assert "1 node with 2 CPU, 1 licence" in driver.stderr
