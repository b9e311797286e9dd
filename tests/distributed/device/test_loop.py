"""The device loop against the host loop, which it must equal bit for bit on a CPU."""

import contextlib
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import covey
from covey.distributed.device import dispatcher
from covey.distributed.device.loop import DeviceLoop
from covey.envs.jax_envs.classic_control import CartPole
from covey.experiments.experiment import Experiment
from covey.learners.algorithms.dqn import DQN
from processes import read_summary

TIMINGS = ("seconds", "steps_per_second")
NO_TIME_LIMITS = {"log_every": 1e9, "checkpoint_every": 1e9}
PRIORITIZED = {"lag": 1, "priority_exponent": 0.6, "replay_capacity": 300, "updates_per_step": 0.1}


class CartPoleWithNaN(CartPole):
    """Its reward is NaN at the 40th step of an episode."""

    def reset(self, key):
        state, obs = super().reset(key)
        return (state, 0), obs

    def step(self, state, action, key):
        physics, step_count = state
        step = super().step(physics, action, key)
        return step._replace(
            state=(step.state, step_count + 1), reward=jnp.where(step_count == 39, jnp.nan, 1)
        )


class CartPoleWithCallback(CartPole):
    def step(self, state, action, key):
        reward = jax.pure_callback(np.float32, jnp.float32(0), action, vmap_method="sequential")
        return super().step(state, action, key)._replace(reward=reward)


def make_dqn_diverge():
    original_update = DQN.update

    def update(self, state, batch, key, progress):
        state, metrics = original_update(self, state, batch, key, progress)
        return state, metrics | {"penalty": jnp.where(progress < 0.503, 0.0, jnp.nan)}

    return mock.patch.object(DQN, "update", update)


def use_host_loop():
    return mock.patch.object(Experiment, "trains_on_device", False)


@contextlib.contextmanager
def spy_on_dispatches():
    """Count the dispatches. Only the explicit transfers at their start and end are allowed."""
    original_dispatch = dispatcher.Dispatcher._dispatch

    def dispatch(instance):
        with jax.transfer_guard("disallow"):
            original_dispatch(instance)

    with mock.patch.object(dispatcher.Dispatcher, "_dispatch", autospec=True, side_effect=dispatch) as spy:
        yield spy


@pytest.fixture(autouse=True)
def unlimited_dispatch_time(monkeypatch):
    monkeypatch.setattr(dispatcher, "_MAX_DISPATCH_SECONDS", 1e9)


def get_results(run):
    """Return everything that a run produced, except its timings."""
    rows = [{name: value for name, value in row.items() if not name.endswith(TIMINGS)} for row in run.metrics]
    best_policy = (run.path / "checkpoints/best.safetensors").read_bytes()
    return run.summary["params_sha256"], run.summary["best_return"], rows, best_policy


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("ppo", "jax/CartPole", {"steps": 50_000, "target_return": 60}),
        pytest.param("dqn", "jax/CartPole", PRIORITIZED, marks=pytest.mark.slow),
        pytest.param("impala", "jax/CartPole", {"lag": 2, "devices": 4}, marks=pytest.mark.slow),
        pytest.param("apg", "jax/Pendulum", {"devices": 2, "chunks": 4}, marks=pytest.mark.slow),
        pytest.param("sac", "jax/Pendulum", {"devices": 2, "updates_per_step": 0.01}, marks=pytest.mark.slow),
    ],
)
def test_device_loop_matches_host_loop(train, algorithm, env, settings):
    settings = {"steps": 24_000} | NO_TIME_LIMITS | settings

    with spy_on_dispatches() as spy:
        run = train(env, algorithm, **settings)
    with use_host_loop():
        expected = train(env, algorithm, **settings)

    assert 0 < spy.call_count < run.summary["env_steps"] / 64 / 3
    assert run.summary["reached_target"] == ("target_return" in settings)
    assert get_results(run) == get_results(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [("dqn", "jax/CartPole", PRIORITIZED), ("ppo", "jax/Pendulum", {"devices": 2})],
)
def test_device_loop_with_x64_completes_run(train, algorithm, env, settings):
    jax.config.update("jax_enable_x64", True)  # the context manager would not apply to other threads
    try:
        with spy_on_dispatches() as spy:
            run = train(env, algorithm, **settings)
    finally:
        jax.config.update("jax_enable_x64", False)

    assert spy.call_count > 0
    assert run.summary["env_steps"] == 256


def test_device_loop_reads_from_the_device_only_for_rows_and_result_ignores_dispatch_size(train):
    with spy_on_dispatches() as spy:
        run = train("jax/CartPole", steps=32_000, **NO_TIME_LIMITS)
    with spy_on_dispatches() as single_round_spy:
        single_round_run = train("jax/CartPole", steps=32_000, log_every=0)

    (instance,) = spy.call_args.args
    assert spy.call_count == len(run.metrics) == 101
    assert "callback" not in instance.compiled_program.executable.as_text().split("FileNames")[0]
    assert single_round_spy.call_count == len(single_round_run.metrics) == 500
    assert single_round_run.summary["params_sha256"] == run.summary["params_sha256"]
    assert single_round_run.summary["best_return"] == run.summary["best_return"]


@pytest.mark.slow
def test_checkpoints_resume_in_either_loop(train):
    def stop(moment):
        moment.stop()

    settings = PRIORITIZED | {"steps": 24_000, "callback_every": 5_000}
    expected = train("jax/CartPole", "dqn", **settings)

    train("jax/CartPole", "dqn", **settings, callback=stop, out="run")
    with use_host_loop():  # its checkpoint has a rollout in flight
        covey.resume("run", callback=stop, quiet=True)
    assert covey.resume("run", callback=stop, quiet=True).summary["env_steps"] == 15_040
    run = covey.resume("run", callback=lambda moment: None, quiet=True)

    assert run.summary["exact"]
    for name in ("params_sha256", "mean_return", "best_return", "episodes", "updates"):
        assert run.summary[name] == expected.summary[name]


def train_until_error(train, error_type, out, *arguments, **settings):
    """Return the error's message, and what the failed run has left."""
    with pytest.raises(error_type) as error:
        train(*arguments, steps=24_000, out=out, **settings)
    summary = read_summary(out)
    has_crash_file = Path(out, "crash.safetensors").exists()
    return str(error.value), summary["env_steps"], summary["params_sha256"], has_crash_file


@pytest.mark.slow
def test_nan_reward_fails_as_in_host_loop(train):
    outcome = train_until_error(train, covey.EnvError, "device", CartPoleWithNaN)
    with use_host_loop():
        expected = train_until_error(train, covey.EnvError, "host", CartPoleWithNaN)

    assert "reward is NaN in env" in outcome[0]
    assert outcome == expected


@pytest.mark.slow
def test_nan_update_fails_as_in_host_loop_and_resumes_from_the_rejected_round(train):
    with make_dqn_diverge():
        outcome = train_until_error(train, covey.RunError, "device", "jax/CartPole", "dqn", **PRIORITIZED)
        with use_host_loop():
            expected = train_until_error(train, covey.RunError, "host", "jax/CartPole", "dqn", **PRIORITIZED)

    resumed_run = covey.resume("device", quiet=True)
    uninterrupted_run = train("jax/CartPole", "dqn", steps=24_000, **PRIORITIZED)

    assert "at env step 12,096 made penalty NaN" in outcome[0]
    assert outcome == expected
    assert resumed_run.summary["params_sha256"] == uninterrupted_run.summary["params_sha256"]


@pytest.mark.slow
def test_run_interrupted_after_a_rejected_round_appends_its_rollout_only_once(train):
    interrupt = mock.patch.object(DeviceLoop, "_move_state_to_host", side_effect=KeyboardInterrupt)
    with make_dqn_diverge(), interrupt, pytest.raises(KeyboardInterrupt):
        train("jax/CartPole", "dqn", steps=24_000, out="run", **PRIORITIZED)

    resumed_run = covey.resume("run", quiet=True)

    uninterrupted_run = train("jax/CartPole", "dqn", steps=24_000, **PRIORITIZED)
    assert resumed_run.summary["params_sha256"] == uninterrupted_run.summary["params_sha256"]


@pytest.mark.slow
def test_failed_dispatch_raises_its_own_error_and_writes_no_checkpoint(train, caplog):
    original_dispatch = dispatcher.Dispatcher._dispatch

    def fail_second_dispatch(instance):
        original_dispatch(instance)
        executable = instance.compiled_program.executable

        def run_and_fail(*arguments):
            executable(*arguments)
            raise MemoryError("injected failure")

        instance.compiled_program.executable = run_and_fail

    with (
        mock.patch.object(dispatcher.Dispatcher, "_dispatch", fail_second_dispatch),
        pytest.raises(MemoryError, match="injected failure"),
    ):
        train("jax/CartPole", out="run")

    assert "no further checkpoint is written" in caplog.text
    assert read_summary("run")["env_steps"] == 64
    assert not Path("run/checkpoints/policy.safetensors").exists()


@pytest.mark.slow
def test_env_with_python_callback_trains_in_host_loop_even_with_vectorized_seeds(train):
    with spy_on_dispatches() as spy:
        run = train(CartPoleWithCallback, seed=1)
        seed_runs = train(CartPoleWithCallback, seeds=[0, 1], vectorize_seeds=True)

    assert spy.call_count == 0
    assert run.summary["env_steps"] == 256
    assert seed_runs[1].summary["params_sha256"] == run.summary["params_sha256"]


@pytest.mark.slow
def test_learner_host_runs_device_loop_with_the_same_results(train):
    settings = NO_TIME_LIMITS | {"steps": 50_000, "target_return": 60}
    expected = train("jax/CartPole", **settings)

    with mock.patch("covey.config.deployment.make_learner_bundle", return_value={"CPU": 1}):
        run = train("jax/CartPole", **settings)

    assert run.summary["stepping_seconds"] == 0
    assert get_results(run) == get_results(expected)
