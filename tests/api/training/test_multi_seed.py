import functools
import logging
import signal
from pathlib import Path

import jax
import numpy as np
import pytest

import covey
from covey.cli.commands import main
from endless_runs import assert_matches_uninterrupted_run, start_run
from processes import read_metrics, read_summary
from toy_envs import RandomObservationEnv


@pytest.mark.parametrize(
    ("env", "algorithm"),
    [
        ("jax/CartPole", "ppo"),
        pytest.param("jax/CartPole", "dqn", marks=pytest.mark.slow),
        pytest.param(RandomObservationEnv, "ppo", marks=pytest.mark.slow),
    ],
)
def test_seeds_each_run_matches_single_seed_run(train, env, algorithm):
    runs = train(env, algorithm, seeds=range(3, 6), out="sweep")
    single_run = train(env, algorithm, seed=5)

    assert [run.path for run in runs] == [Path.cwd() / f"sweep/seed-{seed}" for seed in (3, 4, 5)]
    assert len({run.summary["params_sha256"] for run in runs}) == 3
    assert runs[-1].summary["params_sha256"] == single_run.summary["params_sha256"]
    assert covey.load("sweep/seed-4").to_bytes() == runs[1].policy.to_bytes()
    with pytest.raises(covey.InputError, match="The directory holds several runs, such as sweep/seed-3"):
        covey.load("sweep")


@pytest.mark.slow
def test_seeds_compilation_count_is_independent_of_seed_count(train, caplog):
    def count_compilations(seed_count):
        caplog.clear()
        with caplog.at_level(logging.WARNING), jax.log_compiles():
            train("jax/CartPole", seeds=range(seed_count), eval_every=128)
        return sum("Compiling" in message for message in caplog.messages)

    count_compilations(1)  # warms up the functions that a process compiles only once
    single_seed_count = count_compilations(1)
    assert single_seed_count > 0
    assert count_compilations(4) == single_seed_count


@pytest.mark.slow
def test_seeds_reach_target_return_independently(train):
    runs = train("jax/CartPole", seeds=range(3), steps=10**6, target_return=30)
    assert [run.summary["reached_target"] for run in runs] == [True] * 3
    assert len({run.summary["env_steps"] for run in runs}) > 1


@pytest.mark.slow
def test_seeds_failed_or_stopped_seed_does_not_affect_others(train, caplog):
    def callback(moment):
        if moment.seed == 0:
            raise covey.RunError("injected failure")
        if moment.seed == 1:
            moment.stop()

    with pytest.raises(covey.RunError, match="injected failure"):
        train("jax/CartPole", seeds=range(3), callback=callback, out="sweep")
    statuses = [read_summary(f"sweep/seed-{seed}")["status"] for seed in range(3)]
    assert statuses == ["failed", "stopped", "done"]
    assert "Seed 0 failed: injected failure" in caplog.text

    assert [run.summary["env_steps"] for run in covey.resume("sweep")] == [256, 64, 256]
    assert "had the callback <callback>" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL], ids=["SIGINT", "SIGKILL"])
def test_seeds_resume_after_signal_matches_uninterrupted_run(signal_number):
    driver = start_run("ppo", "jax/CartPole", "--seeds", "0-1", "7", workers=0, checkpoint_every=0.1)
    driver.wait_until(lambda: driver.has_exited() or len(read_metrics("run/seed-7")) > 200)
    assert not driver.has_exited(), driver.wait().stderr
    driver.process.send_signal(signal_number)
    driver.wait()
    if signal_number == signal.SIGINT:
        assert driver.exit_status == 130
        assert "covey resume run\n" in driver.stdout
        assert [read_summary(f"run/seed-{seed}")["status"] for seed in (0, 1, 7)] == ["interrupted"] * 3

    steps = read_metrics("run/seed-0")[-1]["env_steps"] + 200
    assert main(["resume", "run", "--steps", str(steps)]) == 0
    assert_matches_uninterrupted_run("ppo", "jax/CartPole", "run/seed-7", seed=7)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seeds": [1, 1]}, "seeds must be distinct"),
        ({"seeds": []}, "seeds is empty"),
        ({"seeds": [1], "seed": 2}, "either seed or seeds, not both"),
    ],
)
def test_seeds_invalid_value_raises(train, settings, message):
    with pytest.raises(covey.InputError, match=message):
        train("jax/CartPole", **settings)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_vectorized_seeds_match_single_seed_run_up_to_rounding(train, algorithm):
    runs = train("jax/CartPole", algorithm, seeds=range(3, 6), vectorize_seeds=True, out="sweep")
    single_run = train("jax/CartPole", algorithm, seed=5)

    assert len({run.summary["params_sha256"] for run in runs}) == 3
    assert [row["episodes"] for row in runs[-1].metrics] == [row["episodes"] for row in single_run.metrics]
    saved_weights = covey.load("sweep/seed-5").weights
    assert_close = functools.partial(np.testing.assert_allclose, atol=1e-3)
    jax.tree.map(assert_close, saved_weights, single_run.policy.weights)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_vectorized_seeds_stop_independently_and_resume_exactly(train, algorithm):
    def callback(moment):
        if moment.seed == 3 and moment.env_steps == 128:
            moment.stop()
        if moment.seed == 4 and moment.env_steps == 320:
            raise KeyboardInterrupt  # before seed 5 has seen its result of the same dispatch

    settings = {"seeds": range(3, 6), "vectorize_seeds": True, "steps": 512}
    expected = train("jax/CartPole", algorithm, **settings)
    with pytest.raises(KeyboardInterrupt):
        train("jax/CartPole", algorithm, **settings, callback=callback, out="sweep")
    summaries = [read_summary(f"sweep/seed-{seed}") for seed in (3, 4, 5)]

    runs = covey.resume("sweep", quiet=True)

    assert [summary["status"] for summary in summaries] == ["stopped", "interrupted", "interrupted"]
    assert [run.summary["env_steps"] for run in runs] == [128, 512, 512]
    for run, expected_run in zip(runs[1:], expected[1:]):
        assert run.summary["params_sha256"] == expected_run.summary["params_sha256"]
    assert all(run.summary["exact"] for run in runs)
    (reason,) = covey.resume("sweep/seed-5", steps=576, quiet=True).summary["inexact_because"]
    assert "a batch of 3 seeds" in reason


@pytest.mark.slow
def test_vectorized_seeds_each_log_their_first_round_and_then_the_same_rows(train):
    runs = train("jax/CartPole", seeds=range(3, 6), vectorize_seeds=True, steps=12_800, log_every=1e9)

    for run in runs:
        assert [row["env_steps"] for row in run.metrics] == [*range(64, 12_800, 128), 12_800]


def test_vectorize_seeds_with_python_env_raises(train):
    with pytest.raises(covey.InputError, match="vectorize_seeds is true, but needs an online algorithm"):
        train("CartPole-v1", seeds=[0, 1], vectorize_seeds=True)
