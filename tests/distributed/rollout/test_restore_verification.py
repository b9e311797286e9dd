"""A replay verifies every restore, also when no rollout has followed the last snapshot."""

import os

import pytest

import covey
from stateful_envs import MemoryWrapper, WalkEnv, make_stack


class EnvironmentBonus(MemoryWrapper):
    """Reads a value that no snapshot holds, and that is constant within a probe."""

    def update_memory(self, reward):
        return int(os.environ["STEP_BONUS"])


@pytest.mark.slow
def test_resume_of_finished_run_notices_state_that_snapshots_cannot_see(train, monkeypatch):
    env = make_stack(WalkEnv, EnvironmentBonus)
    monkeypatch.setenv("STEP_BONUS", "1000")
    expected = train(env, steps=384, anneal_steps=384).summary
    train(env, steps=256, anneal_steps=384, out="run")

    unchanged = covey.resume("run", env, steps=384, workers=0, quiet=True).summary
    monkeypatch.setenv("STEP_BONUS", "2000")
    changed = covey.resume("run", env, steps=512, workers=0, quiet=True).summary

    assert unchanged["inexact_because"] == []
    assert unchanged["params_sha256"] == expected["params_sha256"]
    assert changed["inexact_because"] == ["the env did not reproduce its last steps"]
    assert changed["cut_episodes"] == 0
