"""Resuming and extending a run, and when the result is exact."""

import io
import signal
from pathlib import Path

import gymnasium
import pytest
from gymnasium.vector import AutoresetMode

import covey
from covey import InputError
from processes import read_summary
from toy_envs import CounterEnv, RandomObservationEnv, make_counter_vector_env

PRIORITIZED_REPLAY = {"priority_exponent": 0.6, "replay_capacity": 150}


def resume_run(run="run", env=None, **overrides):
    return covey.resume(run, env, quiet=True, workers=0, **overrides)


class SignalingEnv(gymnasium.Wrapper):
    """Pendulum, which raises SIGTERM inside step `signal_step`."""

    signal_step = None

    def __init__(self):
        super().__init__(gymnasium.make("Pendulum-v1"))
        self.step_count = 0

    def step(self, action):
        self.step_count += 1
        if self.step_count == self.signal_step:
            signal.raise_signal(signal.SIGTERM)
        return self.env.step(action)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"), [("impala", {"lag": 2}), ("sac", PRIORITIZED_REPLAY | {"lag": 1})]
)
def test_resume_after_sigterm_in_env_step_matches_uninterrupted_run(train, monkeypatch, algorithm, settings):
    reference = train(SignalingEnv, algorithm, steps=640, **settings)
    monkeypatch.setattr(SignalingEnv, "signal_step", 90)

    with pytest.raises(KeyboardInterrupt):
        train(SignalingEnv, algorithm, steps=640, out="run", **settings)

    assert 0 < read_summary()["env_steps"] < 640
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    monkeypatch.setattr(SignalingEnv, "signal_step", None)
    with pytest.raises(InputError, match="Pass the env again"):
        resume_run()
    assert resume_run(env=SignalingEnv).summary["params_sha256"] == reference.summary["params_sha256"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "env", ["toy_envs:RestorableCurriculumEnv", "toy_envs:make_stacked_dot_env", "jax/CartPole"]
)
def test_resume_with_more_steps_matches_run_of_its_config(train, env):
    original = train(env, "dqn", out="run", lag=1, checkpoint_every=0, **PRIORITIZED_REPLAY)

    extended = resume_run(steps=512)
    repeated = covey.train("run/config.toml", quiet=True, workers=0)

    assert extended.metrics[:4] == original.metrics
    assert extended.summary["exact"]
    assert extended.summary["params_sha256"] != original.summary["params_sha256"]
    assert extended.summary["params_sha256"] == repeated.summary["params_sha256"]
    assert resume_run().summary == extended.summary
    assert len(list(Path("run/checkpoints").glob("*.json"))) == 3


@pytest.mark.slow
def test_resume_of_nondeterministic_env_keeps_state_from_get_state(train):
    train("toy_envs:RestorableWallClockEnv", out="run")

    run = resume_run(steps=512)

    assert not run.summary["exact"]
    assert run.summary["cut_episodes"] == 4
    # The observations are the envs' total steps, from 0 to 128.
    assert run.policy.weights["obs"][""].mean.high == pytest.approx(64, abs=1)


def test_resume_with_unserializable_env_state_warns_and_replays(train):
    class UnserializableStateEnv(RandomObservationEnv):
        def get_state(self):
            return {"log_file": io.StringIO()}

        def set_state(self, state):
            pass

    with pytest.warns(UserWarning, match="log_file is a StringIO"):
        train(UnserializableStateEnv, out="run")
        run = resume_run(env=UnserializableStateEnv, steps=320)

    assert run.summary["exact"]


@pytest.mark.slow
def test_resume_by_replay_names_unrestored_attribute_before_it_has_an_effect(train):
    class HiddenStateEnv(CounterEnv):
        def __init__(self):
            super().__init__()
            self.step_numbers = iter(range(10**9))  # which a snapshot cannot carry

        def compute_reward(self, action):
            return float(next(self.step_numbers) < 1000)

    train(HiddenStateEnv, out="run")

    summary = resume_run(env=HiddenStateEnv, steps=512).summary

    assert "could not restore HiddenStateEnv.step_numbers" in summary["inexact_because"][0]
    assert summary["exact"] is False
    assert summary["cut_episodes"] == 0


@pytest.mark.slow
def test_resume_of_vector_env_without_state_methods_is_exact(train):
    def make_env():
        return make_counter_vector_env(AutoresetMode.NEXT_STEP)

    train(make_env, "dqn", out="run")

    assert resume_run(env=make_env, steps=600).summary["exact"]


@pytest.mark.slow
def test_resume_without_replay_buffer_on_other_devices_reports_both_reasons(train, caplog):
    train("CartPole-v1", "dqn", out="run", checkpoint_memory=False, lag=1, **PRIORITIZED_REPLAY)
    assert not list(Path("run/checkpoints").glob("memory-*"))

    reasons = resume_run(steps=512, devices=2).summary["inexact_because"]

    assert reasons == [
        "it was resumed without its replay buffer",
        "the learner's devices changed from 1 × cpu to 2 × cpu",
    ]
    for reason in reasons:
        assert reason in caplog.text


def test_resume_setting_continues_only_the_same_experiment(train):
    env = "toy_envs:RandomObservationEnv"
    first_run = train(env, out="run", resume=True)

    assert train(env, out="run", resume=True, checkpoint_every=5).summary == first_run.summary
    with pytest.raises(InputError, match="another experiment: its seed is 0, not 1"):
        train(env, out="run", resume=True, seed=1)
    with pytest.raises(InputError, match="use covey resume"):
        train(env, out="run")
    with pytest.raises(InputError, match="seed cannot change"):
        resume_run(seed=1)


def test_resume_of_missing_directory_raises():
    with pytest.raises(InputError, match="no run at"):
        resume_run("missing")
