"""Real clusters whose nodes come and go. The tests in rollout/collection cover the variants on a fake one."""

from contextlib import closing

import pytest

from endless_runs import assert_matches_uninterrupted_run, interrupt_run, start_run, wait_for_rounds
from fault_envs import StragglerEnv
from local_clusters import LocalCluster, start_autoscaling_cluster
from processes import get_reference

pytestmark = pytest.mark.slow


def test_run_with_lost_node_and_new_node_matches_uninterrupted_run(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_health_check_period_ms", "300")  # by default, Ray takes 15 s to detect the loss
    env = get_reference(StragglerEnv)
    with closing(LocalCluster(tmp_path / "home", "CPU=1", "CPU=1")) as cluster:
        driver = start_run("dqn", env, environment=cluster.environment, workers=None, chunks=4, lag=2)
        wait_for_rounds(driver)
        for worker in cluster.find_actors():  # slow workers leave fewer rounds for the reference run
            (cluster.home / f"slow-{worker.pid}").touch()

        cluster.run_command("remove 1")
        loss_message = "the cluster lacks the resources to replace their worker"
        driver.wait_until(lambda: loss_message in driver.read_stderr())
        wait_for_rounds(driver, 4)

        cluster.run_command("add CPU=1")
        driver.wait_until(lambda: "to shorten the rounds" in driver.read_stderr().partition(loss_message)[2])
        wait_for_rounds(driver, 4)
        summary = interrupt_run(driver)
    # On a busy machine, a worker may also be measured as slow, or be restarted on the node that is dying.
    assert summary["chunks_moved"] >= 2
    assert summary["worker_restarts"] >= 1
    assert_matches_uninterrupted_run("dqn", env, chunks=4, lag=2)


def test_run_waits_for_autoscaler_only_while_it_adds_nodes(tmp_path, monkeypatch):
    with closing(start_autoscaling_cluster(tmp_path / "home", {"CPU": 2}, monkeypatch)) as cluster:
        feasible_run = start_run("ppo", "CartPole-v1", environment=cluster.environment, steps=64).wait()
        infeasible_run = start_run(
            "ppo", "CartPole-v1", environment=cluster.environment, workers=4, chunks=4, out="other"
        ).wait()
    assert feasible_run.exit_status == 0, feasible_run.stderr
    assert "Waiting for 2 workers with 1 CPU each" in feasible_run.stderr
    assert "The autoscaler is adding nodes" in feasible_run.stderr
    assert infeasible_run.exit_status == 2, infeasible_run.stderr
    assert "no autoscaler is adding the missing resources" in infeasible_run.stderr
