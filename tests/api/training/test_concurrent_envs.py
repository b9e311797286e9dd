"""The setting `concurrent_envs`, which steps each env on its own thread."""

import pytest

import covey
from fault_envs import BarrierEnv, FaultyEnv
from toy_envs import GlobalRngEnv


def test_concurrent_envs_step_simultaneously_across_chunks_with_same_result(train, monkeypatch):
    monkeypatch.setattr(BarrierEnv, "has_passed_barrier", False)
    sequential_run = train(BarrierEnv, env_kwargs={"party_count": 4}, concurrent_envs=False)
    concurrent_run = train(BarrierEnv, env_kwargs={"party_count": 4}, concurrent_envs=True)
    assert BarrierEnv.has_passed_barrier
    assert concurrent_run.summary["params_sha256"] == sequential_run.summary["params_sha256"]


def test_concurrent_envs_using_global_rng_raises(train):
    with pytest.raises(covey.EnvError, match="samples from the global random"):
        train(GlobalRngEnv, env_kwargs={"first_random_step": 20}, concurrent_envs=True)


def test_concurrent_envs_exception_is_reported_with_location(train):
    with pytest.raises(covey.EnvError, match=r"env 2 \(chunk 1\) raised ZeroDivisionError at its step 21"):
        train(FaultyEnv, env_kwargs={"fault": "raise"}, concurrent_envs=True)
