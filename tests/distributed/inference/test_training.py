"""Whole runs with learner inference, on real processes and nodes."""

import traceback
from contextlib import closing
from pathlib import Path

import jax
import numpy as np
import pytest

import covey
from endless_runs import assert_matches_uninterrupted_run, interrupt_run, start_run, wait_for_rounds
from fault_envs import FileTriggeredEnv
from local_clusters import LocalCluster
from processes import get_reference, read_metrics
from toy_envs import CounterEnv
from toy_tasks import make_taxi_env

pytestmark = pytest.mark.slow


class LateFailureEnv(CounterEnv):
    """Raises at step 11 of an episode."""

    keeps_total_steps = False

    def compute_reward(self, action):
        return 1 / (11 - self.t)


def trigger_env(driver, trigger_name):
    """Create a trigger file of `FileTriggeredEnv`, and wait until the run has recovered from it."""
    trigger_file = Path(trigger_name)
    trigger_file.touch()
    driver.wait_until(lambda: not trigger_file.exists())
    wait_for_rounds(driver)


def test_masked_ppo_on_two_devices_matches_worker_inference_up_to_rounding(train):
    settings = {"env_kwargs": {"max_episode_steps": 20}, "devices": 2, "steps": 128}
    reference = train(make_taxi_env, inference="worker", **settings)
    run = train(make_taxi_env, inference="learner", **settings)
    assert run.config["inference_groups"] == 2
    assert run.summary["inference_seconds"] > 0
    assert run.summary["sampling_seconds"] > 0
    assert reference.summary["inference_seconds"] == 0
    assert run.summary["mean_return"] == reference.summary["mean_return"]
    for leaf, expected in zip(jax.tree.leaves(run.policy.weights), jax.tree.leaves(reference.policy.weights)):
        np.testing.assert_allclose(leaf, expected, rtol=1e-3, atol=1e-5)


def test_debug_replays_the_recorded_actions_up_to_the_error(train, monkeypatch, capsys):
    with pytest.raises(covey.EnvError):
        train(LateFailureEnv, env_kwargs={"max_steps": 50}, inference="learner", lag=1, out="run")
    tracebacks = []
    monkeypatch.setattr("pdb.post_mortem", tracebacks.append)

    covey.debug("run", LateFailureEnv)

    assert traceback.extract_tb(tracebacks[0])[-1].name == "compute_reward"
    assert "from its start" not in capsys.readouterr().err


def test_recurrent_run_with_killed_and_hung_workers_and_killed_driver_matches_uninterrupted_run():
    env = get_reference(FileTriggeredEnv)
    settings = {"inference": "learner", "recurrent": True, "chunks": 4, "lag": 1}
    driver = start_run("ppo", env, rollout_timeout=3, checkpoint_every=0.05, **settings)
    wait_for_rounds(driver)
    assert not [entry for entry in driver.process.net_connections("tcp") if not _is_loopback(entry.laddr.ip)]

    driver.find_actors()[0].kill()
    wait_for_rounds(driver)
    trigger_env(driver, "hang")
    driver.find_actors()[0].suspend()
    wait_for_rounds(driver)
    driver.process.kill()
    death_message, hang_message, suspension_message = driver.wait().stderr.splitlines()
    assert "died" in death_message
    assert "env 1 (chunk 1) timed out at its step" in hang_message
    assert "no response" in suspension_message

    covey.resume("run", steps=read_metrics()[-1]["env_steps"] + 200, workers=0, quiet=True)
    assert_matches_uninterrupted_run("ppo", env, **settings)


def test_replay_run_with_learner_host_and_lost_node_matches_run_in_process(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_health_check_period_ms", "300")  # by default, Ray takes 15 s to detect the loss
    settings = {"inference": "learner", "chunks": 4}
    # One worker shares the learner's node, and the other connects through TCP.
    with closing(LocalCluster(tmp_path / "home", "CPU=1", "CPU=2,learner=1")) as cluster:
        driver = start_run(
            "dqn",
            "CartPole-v1",
            "--learner-resources=learner=1",
            environment=cluster.environment,
            workers=None,
            **settings,
        )
        wait_for_rounds(driver)
        cluster.run_command("remove 1")
        driver.wait_until(lambda: "lacks the resources to replace their worker" in driver.read_stderr())
        wait_for_rounds(driver)
        summary = interrupt_run(driver)
    assert "2 Ray workers and 1 learner host" in driver.stdout
    assert summary["chunks_moved"] >= 2
    assert_matches_uninterrupted_run("dqn", "CartPole-v1", **settings)


def test_two_learner_hosts_match_one_process_up_to_rounding(train):
    settings = {"inference": "learner", "chunks": 4, "minibatches": 1}  # so that shuffling has no effect
    reference = train("CartPole-v1", **settings)
    run = train("CartPole-v1", learner_hosts=2, **settings)
    assert run.summary["mean_return"] == pytest.approx(reference.summary["mean_return"])
    for leaf, expected in zip(jax.tree.leaves(run.policy.weights), jax.tree.leaves(reference.policy.weights)):
        np.testing.assert_allclose(leaf, expected, rtol=1e-3, atol=1e-5)


def _is_loopback(ip_address):
    return ip_address.removeprefix("::ffff:") in ("127.0.0.1", "::1")
