"""Runs whose envs keep state outside an episode, or share it with a callback."""

import random

import gymnasium
import pytest

import covey
import stateful_envs
from covey.distributed.replay.batch_sampler import ReplaySampler
from covey.distributed.workers import pool
from covey.distributed.workers.worker import Worker
from fake_backend import FakeBackend
from stateful_envs import ClassCounter, GlobalCounter, WalkEnv, make_stack

pytestmark = pytest.mark.slow

difficulty = 0
callback_rounds = []


class DifficultyEnv(WalkEnv):
    def step(self, action):
        obs, reward, *flags_and_info = super().step(action)
        return obs, reward - difficulty, *flags_and_info


def raise_difficulty(moment):
    global difficulty
    difficulty += 1


def stop_after_1024_steps(moment):
    if moment.env_steps == 1024:
        moment.stop()


@pytest.mark.parametrize("seed", range(4))
def test_train_of_random_stack_with_killed_worker_is_exact_or_says_why_not(train, monkeypatch, seed):
    rng = random.Random(seed)
    candidates = [
        entry for entry in stateful_envs.PLAIN_WRAPPERS if entry not in (ClassCounter, GlobalCounter)
    ]
    wrappers = rng.sample(candidates, 3) + [stateful_envs.IteratorCounter] * (seed == 0)
    env = make_stack(rng.choice([WalkEnv, stateful_envs.SimulatorEnv]), *wrappers)
    expected = train(env, steps=1280, chunks=2).summary
    backend = FakeBackend(node_count=2)
    backend.schedule_fault(backend.kill_worker, 0, Worker.broadcast_task, skip_count=rng.randint(1, 17))
    monkeypatch.setattr(pool, "_make_backend", lambda *_: backend)

    summary = train(env, steps=1280, chunks=2, workers=2).summary

    assert summary["worker_restarts"] == 1
    assert summary["exact"] is (seed != 0)
    assert summary["params_sha256"] == expected["params_sha256"] or not summary["exact"]


def test_resume_in_new_process_state_carries_class_counter(train):
    env = make_stack(WalkEnv, ClassCounter)
    stateful_envs.reset_shared_state()
    expected = train(env, steps=1280, chunks=2).summary
    stateful_envs.reset_shared_state()
    train(env, steps=1280, chunks=2, callback=stop_after_1024_steps, callback_every=64, out="run")
    stateful_envs.reset_shared_state()

    summary = covey.resume("run", env, callback=stop_after_1024_steps, workers=0, quiet=True).summary

    assert summary["inexact_because"] == []
    assert summary["params_sha256"] == expected["params_sha256"]


@pytest.mark.parametrize("worker_count", [0, 1])
def test_callback_that_changes_global_of_env_makes_run_inexact(train, monkeypatch, worker_count):
    if worker_count:
        monkeypatch.setattr(pool, "_make_backend", lambda *_: FakeBackend(node_count=1))

    summary = train(DifficultyEnv, callback=raise_difficulty, chunks=2, workers=worker_count).summary

    assert summary["exact"] is False
    assert f"the callback changed {__name__}.difficulty" in summary["inexact_because"][0]


def test_callback_that_changes_unrelated_global_keeps_run_exact(train):
    def record_round(moment):
        callback_rounds.append(moment.evaluate())

    env = make_stack(DifficultyEnv, ClassCounter)
    assert train(env, callback=record_round, chunks=2, eval_episodes=1).summary["exact"]


def test_resume_after_sampling_raised_matches_uninterrupted_run(train, monkeypatch):
    settings = {"steps": 512, "chunks": 2, "lag": 1}
    expected = train(WalkEnv, "dqn", **settings).summary
    original_sample = ReplaySampler._sample_updates
    calls = []

    def sample_or_raise(*arguments):
        calls.append(original_sample(*arguments))
        if len(calls) == 4:
            raise MemoryError
        return calls[-1]

    monkeypatch.setattr(ReplaySampler, "_sample_updates", sample_or_raise)
    with pytest.raises(MemoryError):
        train(WalkEnv, "dqn", out="run", **settings)

    summary = covey.resume("run", WalkEnv, workers=0, quiet=True).summary

    assert summary["exact"]
    assert summary["params_sha256"] == expected["params_sha256"]


class ResetCounter(gymnasium.Wrapper):
    """Scales rewards by the number of resets, which the inner env's `get_state` does not cover."""

    reset_count = 0

    def reset(self, **kwargs):
        self.reset_count += 1
        return super().reset(**kwargs)

    def step(self, action):
        obs, reward, *flags_and_info = super().step(action)
        return obs, reward * max(self.reset_count, 3), *flags_and_info


def test_resume_of_swarm_exploration_carries_state_outside_walkers(train):
    env = make_stack(stateful_envs.StateMethodsEnv, ResetCounter)
    settings = {"steps": 1280, "chunks": 2, "explore": "swarm", "search_depth": 6}
    expected = train(env, "dqn", **settings).summary
    train(env, "dqn", callback=stop_after_1024_steps, callback_every=64, out="run", **settings)

    summary = covey.resume("run", env, callback=stop_after_1024_steps, workers=0, quiet=True).summary

    assert summary["inexact_because"] == []
    assert summary["params_sha256"] == expected["params_sha256"]
