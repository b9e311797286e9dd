"""A learner in two processes that communicate through Gloo."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import covey
from endless_runs import (
    assert_matches_uninterrupted_run,
    interrupt_run,
    start_run,
    wait_for_checkpoint,
    wait_for_rounds,
)
from fault_envs import RandomFailureEnv
from processes import get_reference, read_metrics, read_summary, start_cli
from toy_datasets import CARTPOLE_SPACES, write_cartpole_dataset
from toy_envs import make_counter_vector_env

pytestmark = pytest.mark.slow


def assert_weights_close(run, reference, **tolerances):
    leaves = jax.tree.leaves(run.policy.weights)
    expected_leaves = jax.tree.leaves(reference.policy.weights)
    for leaf, expected_leaf in zip(leaves, expected_leaves, strict=True):
        np.testing.assert_allclose(leaf, expected_leaf, **tolerances)


@pytest.mark.parametrize(
    ("env", "env_kwargs"),
    [("jax/CartPole", {}), (make_counter_vector_env, {"autoreset_mode": AutoresetMode.NEXT_STEP})],
)
def test_ppo_on_two_hosts_matches_one_process(train, env, env_kwargs):
    settings = {"env_kwargs": env_kwargs, "chunks": 2, "minibatches": 1}  # so that shuffling has no effect

    reference = train(env, **settings)
    run = train(env, learner_hosts=2, **settings)

    assert run.summary["env_steps"] == reference.summary["env_steps"]
    assert run.summary["episodes"] == reference.summary["episodes"]
    assert_weights_close(run, reference, rtol=1e-3, atol=1e-5)


@pytest.mark.extended
def test_apg_on_two_hosts_matches_one_process(train):
    reference = train("jax/Pendulum", "apg", chunks=2)
    run = train("jax/Pendulum", "apg", chunks=2, learner_hosts=2)

    assert_weights_close(run, reference, rtol=1e-2, atol=1e-4)


@pytest.mark.extended
def test_iql_on_two_hosts_matches_one_process(train):
    settings = {"data": write_cartpole_dataset(), "steps": 20, **CARTPOLE_SPACES}

    reference = train(None, "iql", **settings)
    run = train(None, "iql", learner_hosts=2, **settings)

    assert_weights_close(run, reference, rtol=1e-2, atol=1e-4)


@pytest.mark.extended
def test_ppo_on_two_hosts_solves_cartpole_using_only_loopback():
    arguments = ["train", "ppo", "CartPole-v1", "--learner-hosts=2", "--out=run"]

    driver = start_cli(*arguments, track_sockets=True).wait(240)

    assert driver.stderr == ""
    assert driver.exit_status == 0
    assert "2 Ray workers and 2 learner hosts" in driver.stdout
    assert covey.evaluate("run", quiet=True).mean_return >= 475
    addresses = {address.ip.removeprefix("::ffff:") for pair in driver.sockets for address in pair if address}
    assert addresses <= {"127.0.0.1", "::1"}
    assert driver.find_leaked_processes() == []


def test_run_with_killed_worker_and_host_matches_uninterrupted_run():
    driver = start_run("dqn", "CartPole-v1", learner_hosts=2, lag=1, checkpoint_every=0.2)
    wait_for_rounds(driver, 30)
    driver.find_actors()[1].kill()
    wait_for_rounds(driver, 12)
    wait_for_checkpoint(driver)  # which records the worker's restart
    driver.find_actors("CoveyLearner")[1].kill()
    driver.wait_until(lambda: "Restarting the learner" in driver.read_stderr())
    wait_for_rounds(driver, 9)

    summary = interrupt_run(driver)

    assert summary["learner_restarts"] == 1
    assert summary["worker_restarts"] == 1
    assert driver.find_leaked_processes() == []
    assert re.search(r"Resuming .* at step [1-9]", driver.stdout)
    assert list(Path("run/checkpoints").glob("memory-*-*-1.safetensors"))  # the replay segments of host 1
    assert_matches_uninterrupted_run("dqn", "CartPole-v1", learner_hosts=2, lag=1)


@pytest.mark.extended
def test_env_exception_on_second_host_is_checkpointed_and_replays_under_debugger():
    env = get_reference(RandomFailureEnv)

    driver = start_run("ppo", env, "--env-kwargs", "max_steps=40", learner_hosts=2, max_restarts=0).wait()

    assert driver.exit_status == 1
    assert "env 3 (chunk 1) raised ValueError" in driver.stderr.splitlines()[-1]
    assert read_summary()["env_steps"] == read_metrics()[-1]["env_steps"]
    assert read_summary()["params_sha256"]
    debugger = start_cli("debug", "run", stdin_text="p self.env_index\nquit\n").wait()
    assert "Replaying chunk 1" in debugger.stderr
    assert "(Pdb) 3\n" in debugger.stdout
