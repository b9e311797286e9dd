import runpy
from unittest.mock import Mock

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import covey
from covey.cli.commands import main
from covey.distributed.rollout.gradient_env_runner import GradientRequest
from covey.envs import Transition
from covey.experiments.factory import make_experiment_runner
from covey.experiments.resolver import resolve_experiment
from covey.learners import APG
from covey.learners.batch_specs import get_gradients
from endless_runs import (
    ENDLESS_STEPS,
    assert_matches_uninterrupted_run,
    make_flags,
    start_run,
    wait_for_checkpoint,
    wait_for_rounds,
)
from jax_helpers import assert_trees_close, call_jitted, make_initial_state
from processes import REPOSITORY_ROOT, get_reference, read_metrics, read_summary
from toy_tasks import PointMassEnv

LINEAR_QUADRATIC_EXAMPLE = str(REPOSITORY_ROOT / "examples/linear_quadratic.py")
POINT_MASS_REFERENCE = get_reference(PointMassEnv)


def test_apg_loss_restarts_discount_at_episode_start():
    apg = APG(APG.Settings(discount=0.5), PointMassEnv.observation_space, PointMassEnv.action_space)
    terminated = np.array([[False], [True], [False], [False]])
    rollout = Transition((), (), np.ones((4, 1)), terminated, np.zeros_like(terminated), ())
    assert call_jitted(apg.loss, rollout) == -3


@pytest.mark.slow
def test_apg_gradient_across_resets_matches_finite_differences():
    settings = {"hidden": (4,), "activation": "tanh", "rollout_steps": 25, "discount": 0.9, "devices": 1}
    experiment = resolve_experiment("apg", PointMassEnv, settings)
    runner = make_experiment_runner(experiment)
    weights = experiment.algorithm.weights(make_initial_state(experiment.algorithm))
    initial_params, unravel = ravel_pytree(weights["params"])
    flat_params = np.random.default_rng(1).normal(0, 0.5, initial_params.shape).astype(np.float32)

    def collect_rollout(flat_params):
        request = GradientRequest(weights | {"params": unravel(flat_params)}, codec_params={})
        (rollout,) = runner.collect_rollouts([runner.open_chunk(0)], request)
        return rollout

    def compute_loss(flat_params):
        discounts = 0.9 ** (np.arange(25) % PointMassEnv.max_episode_steps)
        return -(discounts @ collect_rollout(flat_params).reward.astype(float)).sum()

    step_size = 0.003
    expected_gradient = [
        (compute_loss(flat_params + offset) - compute_loss(flat_params - offset)) / (2 * step_size)
        for offset in step_size * np.eye(len(flat_params), dtype=np.float32)
    ]
    gradient = np.concatenate(jax.tree.leaves(get_gradients(collect_rollout(flat_params))), axis=None)
    np.testing.assert_allclose(gradient, expected_gradient, atol=2e-3 * np.abs(gradient).max())


@pytest.mark.slow
def test_apg_episodes_continue_across_updates(train):
    run = train(PointMassEnv, "apg", rollout_steps=4, steps=160)
    assert run.summary["updates"] == 10
    assert run.summary["episodes"] == 16
    assert run.metrics[-1]["mean_length"] == 10


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("Pendulum-v1", "not written in JAX"),
        ("jax/CartPole", "needs Box actions"),
        ("jax/MountainCarContinuous", "only through discontinuous operations"),
        (PointMassEnv("stop_gradient"), "stop_gradient"),
        (PointMassEnv("sparse_reward"), "only through discontinuous operations"),
        (PointMassEnv("constant_reward"), "does not change smoothly"),
        (PointMassEnv("while_loop"), "cannot differentiate.*while_loop"),
    ],
)
def test_apg_with_non_differentiable_env_raises(train, env, message):
    with pytest.raises(covey.InputError, match=message):
        train(env, "apg")


@pytest.mark.slow
def test_apg_on_linear_quadratic_env_is_within_two_percent_of_riccati_optimum():
    run = covey.train("apg", f"{LINEAR_QUADRATIC_EXAMPLE}:Cart", devices=1, quiet=True)
    compute_excess_cost = runpy.run_path(LINEAR_QUADRATIC_EXAMPLE)["excess_cost"]
    assert 0 < compute_excess_cost(run.policy) < 0.02


@pytest.mark.slow
def test_apg_with_rare_nan_gradient_skips_and_counts_updates(train):
    settings = {"steps": 12_800, "compress": {"gradients": "top_k+quantize"}}
    run = train(PointMassEnv, "apg", env_kwargs={"fault": "rare_nan_gradient"}, **settings)

    assert 10 < run.summary["skipped_so_far"] < 40  # 12% of 200 rounds
    assert run.metrics[-1]["skipped_so_far"] == run.summary["skipped_so_far"]
    assert covey.evaluate(run, PointMassEnv).mean_return > -4  # the zero action gives −5.3


@pytest.mark.slow
def test_apg_with_persistent_nan_gradient_raises_after_max_skips(train):
    with pytest.raises(covey.RunError, match="NaN or infinite"):
        train(PointMassEnv, "apg", env_kwargs={"fault": "nan_gradient"}, max_skips=3, steps=1000, out="run")
    assert read_summary()["skipped_so_far"] == 3
    assert read_summary()["updates"] == 3


@pytest.mark.slow
def test_apg_with_nan_reward_raises_error_that_debug_reproduces(train, monkeypatch, capsys):
    with pytest.raises(covey.EnvError, match=r"reward is NaN in env \d \(chunk \d\) at its step"):
        train(PointMassEnv, "apg", env_kwargs={"fault": "nan_reward"}, steps=5000, out="run")

    post_mortem = Mock()
    monkeypatch.setattr("pdb.post_mortem", post_mortem)
    monkeypatch.setattr("faulthandler.enable", Mock())  # keeps pytest's own handler
    main(["debug", "run", "--env", POINT_MASS_REFERENCE])

    post_mortem.assert_called_once()
    assert "reward is NaN" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.slow
def test_apg_on_four_devices_matches_one_device(train):
    one_device_run = train(PointMassEnv, "apg", chunks=4, devices=1)
    four_device_run = train(PointMassEnv, "apg", chunks=4, devices=4)
    assert_trees_close(four_device_run.policy.weights, one_device_run.policy.weights, rtol=1e-3, atol=1e-5)


@pytest.mark.slow
@pytest.mark.extended
def test_apg_with_compression_after_worker_and_driver_kills_matches_uninterrupted_run():
    compress = {"gradients": "top_k:0.2+quantize:6", "weights": "quantize"}
    flags = ["--compress", *(f"{path}={codec}" for path, codec in compress.items())]
    settings = {"lag": 2, "anneal_steps": ENDLESS_STEPS}
    driver = start_run("apg", POINT_MASS_REFERENCE, *flags, checkpoint_every=0.05, **settings)
    wait_for_rounds(driver)
    driver.find_actors()[0].kill()
    wait_for_rounds(driver, 12)
    wait_for_checkpoint(driver)  # which records the worker's restart
    driver.process.kill()
    driver.wait()

    total_steps = read_metrics()[-1]["env_steps"] + 20 * 64
    flags += make_flags("apg", workers=0, steps=total_steps, **settings)
    assert main(["train", "apg", POINT_MASS_REFERENCE, *flags, "--resume"]) == 0

    assert read_summary()["worker_restarts"] == 1
    assert_matches_uninterrupted_run("apg", POINT_MASS_REFERENCE, lag=2, compress=compress)
