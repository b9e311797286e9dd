"""Runs and pools that lose Ray's own processes, or whose workers Ray's memory monitor kills."""

import importlib.metadata
import sys
import sysconfig
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from covey.cli.commands import main
from endless_runs import assert_matches_uninterrupted_run, interrupt_run, start_run, wait_for_rounds
from local_clusters import LocalCluster
from processes import PythonProcess, read_metrics, read_summary

pytestmark = pytest.mark.slow

# Each task is larger than Ray's default limit for values outside its object store, in both directions.
STATELESS_POOL_SCRIPT = """
import numpy as np
import psutil

from covey.distributed.workers.stateless_pool import StatelessTaskPool

def add_offset(offset, array):
    return array + offset

with StatelessTaskPool(lambda: 1, worker_count=1) as pool:
    results = pool.map(add_offset, [(np.zeros(10**6),)])
    children = psutil.Process().children(recursive=True)
    (raylet,) = [process for process in children if process.name() == "raylet"]
    raylet.kill()
    array = results[0]
    while not pool.restart_count:  # the worker answers until the driver has noticed the loss
        results = pool.map(add_offset, [(array,)])
    print(results[0].sum(), pool.restart_count)
"""

MEMORY_MONITOR_SCRIPT = """
import time

from covey.distributed.workers.retry_policy import RetryPolicy
from covey.distributed.workers.stateless_pool import StatelessTaskPool

with StatelessTaskPool(lambda: 100, worker_count=1, retry_policy=RetryPolicy(max_restarts=1)) as pool:
    pool.map(time.sleep, [()])
"""

REFUSED_POOLS_SCRIPT = """
import ray

import covey
from covey.distributed.cluster import resources

resources._AUTOSCALER_TIMEOUT_SECONDS = 0.5

def print_pool_error(**options):
    try:
        covey.Pool(chunks=2, **options)
    except covey.RunError as error:
        print("RunError:", " ".join(str(error).split()))

print_pool_error(workers=2)
print_pool_error(workers=1, resource_request=resources.ResourceRequest({"GPU": 1}, act_on_gpu=True))
ray.init(runtime_env={"working_dir": "file:///missing/project.zip"}, logging_level="ERROR")
print_pool_error(workers=1)
"""


def find_ray_service(ancestor, name):
    (service,) = [process for process in ancestor.children(recursive=True) if process.name() == name]
    return service


def wait_for_message(driver, message, count=1):
    driver.wait_until(lambda: driver.read_stderr().count(message) >= count)


def test_run_with_killed_and_stopped_ray_services_matches_uninterrupted_run():
    driver = start_run("ppo", "CartPole-v1", lag=1)
    wait_for_rounds(driver)
    for name in ("raylet", "gcs_server"):
        find_ray_service(driver.process, name).kill()
        wait_for_message(driver, f"Restarting the local Ray cluster: Ray's {name} process exited.")
        wait_for_rounds(driver)
    services = [find_ray_service(driver.process, name) for name in ("raylet", "gcs_server")]
    for service in services:
        service.suspend()
    driver.wait_until(lambda: all(service.status() != psutil.STATUS_STOPPED for service in services))
    wait_for_rounds(driver)
    summary = interrupt_run(driver)

    assert summary["worker_restarts"] == 4
    assert "Traceback" not in driver.stderr
    assert "raylet" not in driver.stdout
    assert driver.find_leaked_processes() == []
    assert_matches_uninterrupted_run("ppo", "CartPole-v1", lag=1)


def test_stateless_pool_installed_in_user_site_survives_killed_raylet(tmp_path, monkeypatch):
    # As after `pip install --user`: outside any virtual environment, the packages are found through HOME.
    user_site = Path(sysconfig.get_path("purelib", "posix_user", {"userbase": tmp_path / ".local"}))
    user_site.mkdir(parents=True)
    (user_site / "packages.pth").write_text("\n".join(sys.path))
    monkeypatch.setattr(sys, "executable", sys._base_executable)
    for name in ("PYTHONPATH", "PYTHONUSERBASE", "PYTHONNOUSERSITE"):
        monkeypatch.delenv(name, raising=False)

    driver = PythonProcess("-c", STATELESS_POOL_SCRIPT, environment={"HOME": str(tmp_path)}).wait()

    assert driver.stdout == "2000000.0 1\n", driver.stderr
    assert driver.exit_status == 0


def test_worker_killed_by_memory_monitor_is_replaced_until_error_names_the_cause():
    driver = PythonProcess(
        "-c", MEMORY_MONITOR_SCRIPT, environment={"RAY_memory_usage_threshold": "0.001"}
    ).wait()

    first_message, *_, last_message = driver.stderr.splitlines()
    assert first_message.startswith("Restarting worker 0: worker 0 was killed by Ray's memory monitor")
    assert "WorkerLostError: worker 0 was killed by Ray's memory monitor" in last_message
    assert "GB limit)" in last_message
    assert "consecutive failure 2" in last_message


def test_shared_cluster_refuses_bad_nodes_and_resumes_exactly_after_losing_its_head(tmp_path):
    metadata_file = tmp_path / "packages/jaxlib-0.0.1.dist-info/METADATA"
    metadata_file.parent.mkdir(parents=True)
    metadata_file.write_text("Name: jaxlib\nVersion: 0.0.1\n")
    difference = f"has jaxlib 0.0.1 where the driver has {importlib.metadata.version('jaxlib')}."
    with closing(LocalCluster(tmp_path / "home", "CPU=1,GPU=1")) as cluster:
        cluster.run_command(f"add CPU=1 PYTHONPATH={tmp_path / 'packages'}")
        script = PythonProcess("-c", REFUSED_POOLS_SCRIPT, environment=cluster.environment).wait()
        errors = [line for line in script.stdout.splitlines() if line.startswith("RunError:")]
        assert len(errors) == 3, script.stdout + script.stderr
        assert difference in errors[0]
        assert "but JAX cannot use it" in errors[1]
        assert "RuntimeEnvSetupError" in errors[2]

        environment = cluster.environment | {"RAY_gcs_rpc_server_reconnect_timeout_s": "20"}
        driver = start_run("ppo", "CartPole-v1", environment=environment, workers=None, learner_gpus=0, lag=1)
        wait_for_rounds(driver)
        for worker in cluster.find_actors():  # which may include an unused one on the refused node
            with suppress(psutil.NoSuchProcess):
                worker.kill()
        wait_for_message(driver, "Restarting worker")
        wait_for_rounds(driver)

        find_ray_service(cluster.process, "gcs_server").kill()
        driver.wait()

    assert driver.exit_status == 1
    assert driver.stderr.splitlines()[-1].startswith(
        "covey: the Ray cluster was lost: its head at 127.0.0.1:"
    )
    assert driver.stderr.startswith("The node 127.0.0.1 (ID ")
    assert driver.stderr.count(difference) == 1
    assert "Waiting for" not in driver.stderr
    assert "infeasible" not in driver.stdout
    assert driver.stdout.endswith("To continue: covey resume run\n")
    steps = read_summary()["env_steps"] + 200
    assert main(["resume", "run", f"--steps={steps}", "--log-every=0", "--workers=0"]) == 0
    assert_matches_uninterrupted_run("ppo", "CartPole-v1", lag=1)


@pytest.mark.extended
def test_run_on_learner_hosts_restarts_with_private_cluster():
    driver = start_run("ppo", "jax/CartPole", workers=0, learner_hosts=2, checkpoint_every=0.2)
    wait_for_rounds(driver)
    find_ray_service(driver.process, "gcs_server").kill()
    wait_for_message(driver, "Restarting the local Ray cluster")
    row_count = len(read_metrics())
    driver.wait_until(lambda: driver.has_exited() or len(read_metrics()) > row_count)
    summary = interrupt_run(driver)

    assert summary["learner_restarts"] == 1
    assert summary["exact"]
    assert driver.find_leaked_processes() == []
