"""The files that a run writes, and where it writes them."""

from pathlib import Path

import pytest

import covey
from processes import read_metrics, read_summary
from toy_envs import CounterEnv


@pytest.mark.slow
def test_run_directory_matches_result_and_its_config_reproduces_it(train):
    run = train("Pendulum-v1", env_kwargs={"g": 3.0, "max_episode_steps": 9}, log_every=0, minibatches=4)

    rows = read_metrics(run.path)
    assert rows == run.metrics
    assert [row["env_steps"] for row in rows] == [64, 128, 192, 256]
    for name in ("stepping_seconds", "transfer_seconds", "waiting_seconds", "learning_seconds"):
        assert min(row[name] for row in rows) > 0, name
    assert rows[-1]["mean_length"] == 9
    assert rows[-1]["episodes"] == 4 * (64 // 9)

    assert read_summary(run.path) == run.summary
    assert run.summary["status"] == "done"
    assert run.summary["updates"] == 32
    assert run.summary["worker_restarts"] == 0

    repeated_run = covey.train(run.path / "config.toml", quiet=True)
    assert repeated_run.summary["params_sha256"] == run.summary["params_sha256"]
    assert repeated_run.path.parent.name == "runs"


def test_train_non_empty_output_directory_raises_and_is_untouched(train):
    Path("output").mkdir()
    Path("output/notes.txt").write_text("user data")
    with pytest.raises(covey.InputError, match="already exists"):
        train(CounterEnv, out="output")
    assert [file.name for file in Path("output").iterdir()] == ["notes.txt"]


@pytest.mark.slow
def test_train_default_output_directories_are_distinct(train):
    assert train(CounterEnv, out=None).path != train(CounterEnv, out=None).path


@pytest.mark.slow
def test_metrics_run_shorter_than_log_interval_has_a_row_per_percent(train):
    run = train("jax/CartPole", steps=12_800, log_every=1000)
    assert len(run.metrics) == 101
