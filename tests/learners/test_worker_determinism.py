"""Runs on Ray workers give the same parameters as in-process runs, for each kind of learner input."""

from pathlib import Path

import numpy as np
import pytest

import covey
from covey.cli.commands import main
from covey.core.pytree import tree_equal
from covey.distributed.cluster.connection import connect
from toy_envs import make_stacked_dot_env
from toy_tasks import PointMassEnv

pytestmark = pytest.mark.slow

USER_CODE = """\
import optax

square = lambda x: x**2
momentum_sgd = optax.sgd(1e-3, momentum=0.9)
"""


@pytest.fixture(scope="module", autouse=True)
def shared_ray_cluster():
    with connect(address=None, cpu_count=2):
        yield


def test_recurrent_impala_on_images_resumed_on_workers_matches_uninterrupted_run(train):
    """The checkpoint is in mid-episode, so it must hold the carry and the stacked frames."""
    settings = {"recurrent": True, "carry_size": 8, "lag": 1, "anneal_steps": 384, "devices": 2}
    uninterrupted_run = train(make_stacked_dot_env, "impala", steps=384, **settings)
    partial_run = train(make_stacked_dot_env, "impala", steps=128, **settings)

    resumed_run = covey.resume(partial_run, make_stacked_dot_env, steps=384, workers=2, quiet=True)

    assert resumed_run.summary["params_sha256"] == uninterrupted_run.summary["params_sha256"]
    assert resumed_run.summary["exact"]


def test_prioritized_dqn_on_images_with_workers_matches_in_process_run(train):
    local_run = train(make_stacked_dot_env, "dqn", workers=0, lag=1, priority_exponent=0.6)
    remote_run = train(make_stacked_dot_env, "dqn", workers=2, lag=1, priority_exponent=0.6)
    assert remote_run.summary["params_sha256"] == local_run.summary["params_sha256"]


def test_apg_on_workers_matches_in_process_run_and_quantization_reduces_gradient_bytes(train):
    round_count = 100
    settings = {"hidden": (64, 64), "steps": 64 * round_count, "chunks": 4}
    quantized_settings = settings | {"compress": {"gradients": "quantize:8"}}

    local = train(PointMassEnv, "apg", workers=0, **settings).summary
    remote = train(PointMassEnv, "apg", workers=2, **settings).summary
    quantized_local = train(PointMassEnv, "apg", workers=0, **quantized_settings).summary
    quantized_remote = train(PointMassEnv, "apg", workers=1, **quantized_settings).summary

    assert remote["params_sha256"] == local["params_sha256"]
    assert quantized_remote["params_sha256"] == quantized_local["params_sha256"]
    float32_gradient_bytes = 4 * (3 * 64 + 65 * 64 + 65 * 2)
    assert remote["gradient_bytes"] == round_count * settings["chunks"] * float32_gradient_bytes
    assert remote["gradient_bytes"] / quantized_remote["gradient_bytes"] > 3.5
    assert "gradient_bytes" not in local


def test_user_preprocessor_and_optimizer_from_file_work_on_worker_and_after_resume():
    Path("user_code.py").write_text(USER_CODE)
    command = ["train", "ppo", "jax/Pendulum", "--devices=1", "--anneal-steps=4096"]
    command += ["--preprocess", "*=user_code.py:square"]
    command += ["--optimizers", "critic=user_code.py:momentum_sgd", 'actor/log_std={"freeze": true}']
    assert main([*command, "--out=uninterrupted", "--steps=4096", "--workers=1"]) == 0
    assert main([*command, "--out=resumed", "--steps=2048"]) == 0

    resumed_run = covey.resume("resumed", steps=4096, quiet=True)

    expected_policy = covey.load("uninterrupted", preprocess={"*": "user_code.py:square"})
    assert tree_equal(resumed_run.policy.weights, expected_policy.weights)
    assert resumed_run.policy.weights["actor"]["log_std"] == np.float32(np.log(0.6))
    assert main(["eval", "uninterrupted", "--episodes=1"]) == 0
    assert main([*command, "--out=resumed", "--steps=4096", "--resume"]) == 0
