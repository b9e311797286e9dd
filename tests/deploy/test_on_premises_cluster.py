"""Jobs on the cluster that `ray up` starts from deploy/on-premises.yaml, whose hosts and network fail."""

import re
import time
from contextlib import closing

import pytest

import covey
from endless_runs import SMALL_SETTINGS, drop_timing_metrics, make_flags
from launcher_cluster import REQUIRED_PROGRAMS, LauncherCluster
from namespace_hosts import find_missing_requirement
from processes import get_reference, read_metrics
from throttled_env import THROTTLE_FILE_NAME, ThrottledEnv

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ENV = get_reference(ThrottledEnv)
STEPS = 60 * 64
RAY_WORKER_PORTS = range(10002, 20000)  # Ray opens these on every interface, and requires its token


@pytest.fixture(scope="module")
def started_cluster():
    if reason := find_missing_requirement(*REQUIRED_PROGRAMS):
        pytest.skip(reason)
    with closing(LauncherCluster()) as cluster:
        cluster.launch_cluster()
        yield cluster


@pytest.fixture
def cluster(started_cluster):
    started_cluster.wait_for_nodes()
    yield started_cluster
    started_cluster.kill_drivers()


def start_throttled_job(cluster, run_name, **settings):
    for host in cluster.hosts.values():
        host.get_path(THROTTLE_FILE_NAME).touch()
    flags = make_flags("ppo", steps=STEPS, out=None, **settings)
    job = cluster.submit_job(ENV, *flags, run_name=run_name)
    job.wait_for_rounds()
    return job


def start_job_on_all_hosts(cluster, run_name, **settings):
    """Start a job with the learner on the first worker host, and a worker on each of the other hosts."""
    learner_address, worker_address = cluster.worker_addresses
    placement = {"learner_resources": f'{{"node:{learner_address}":0.01}}', "worker_cpus": 2}
    job = start_throttled_job(cluster, run_name, **placement, **settings)
    assert cluster.hosts[learner_address].find_processes("CoveyLearner")
    assert cluster.hosts[worker_address].find_processes("CoveyWorker")
    return job, cluster.hosts[worker_address]


def finish_job(cluster, job):
    for host in cluster.hosts.values():
        host.get_path(THROTTLE_FILE_NAME).unlink(missing_ok=True)
    return job.wait_for_summary()


def assert_matches_local_run(job, summary, **settings):
    reference = covey.train(
        "ppo", ENV, steps=STEPS, workers=0, quiet=True, **SMALL_SETTINGS["ppo"], **settings
    )
    assert summary["params_sha256"] == reference.summary["params_sha256"]
    assert summary["exact"]
    assert drop_timing_metrics(read_metrics(job.run_directory)) == drop_timing_metrics(reference.metrics)


def test_learner_hosts_listen_only_on_their_cluster_addresses(cluster):
    job = start_throttled_job(cluster, "learner-hosts", learner_hosts=2)

    learner_hosts = [host for host in cluster.hosts.values() if host.find_processes("CoveyLearner")]
    listings = [host.run_command("ss", "--listening", "--tcp", "--numeric", "-p") for host in learner_hosts]
    finish_job(cluster, job)

    port_counts = []
    for host, listing in zip(learner_hosts, listings):
        sockets = re.findall(r"(\S+):(\d+) .*CoveyLear", listing)
        addresses = [address for address, port in sockets if int(port) not in RAY_WORKER_PORTS]
        assert set(addresses) <= {host.address, f"[::ffff:{host.address}]"}
        port_counts.append(len(addresses))
    assert sorted(port_counts) == [1, 2]  # Gloo's on each host, and JAX's coordination service on one


def test_job_with_remote_learner_and_removed_node_matches_local_run(cluster):
    job, worker_host = start_job_on_all_hosts(cluster, "removed-node", chunks=4)

    worker_host.close()
    job.wait_for_rounds()
    cluster.boot_host(worker_host.address)  # it is empty, so the autoscaler must set it up again

    summary = finish_job(cluster, job)
    assert summary["worker_restarts"] >= 1
    assert_matches_local_run(job, summary, chunks=4)
    cluster.wait_for_nodes()
    assert cluster.hosts[worker_host.address].find_processes("raylet")


@pytest.mark.parametrize("inference", ["worker", "learner"])
def test_job_with_delay_and_partitions_matches_local_run(cluster, inference):
    settings = {"chunks": 4, "inference": inference}
    job, worker_host = start_job_on_all_hosts(cluster, f"{inference}-inference", **settings)
    workers = worker_host.find_processes("CoveyWorker")

    with cluster.network.delay_packets(0.02):
        job.wait_for_rounds()
    with cluster.network.partition_host(worker_host):
        time.sleep(2)
    job.wait_for_rounds()
    assert worker_host.find_processes("CoveyWorker") == workers
    with cluster.network.partition_host(worker_host):
        job.wait_for_rounds()
        summary = finish_job(cluster, job)

    assert summary["worker_restarts"] >= 1
    assert_matches_local_run(job, summary, **settings)
