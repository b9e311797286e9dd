"""Corrupt and missing checkpoints, failed writes, and the best policy."""

import json
import shutil
from pathlib import Path

import pytest

import covey
from covey import InputError
from endless_runs import SMALL_SETTINGS
from processes import REPOSITORY_ROOT, PythonProcess, read_metrics, read_summary
from toy_envs import CounterEnv

FULL_DISK_SCRIPT = """
import resource
import sys

from covey.cli.commands import main

_, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, hard_limit))
sys.exit(main("resume run --steps 512 --workers 0".split()))
"""


@pytest.fixture(scope="module")
def original_run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("original") / "run"
    settings = SMALL_SETTINGS["dqn"] | {"steps": 256, "checkpoint_every": 0, "workers": 0, "quiet": True}
    covey.train("dqn", "CartPole-v1", out=directory, **settings)
    return directory


@pytest.fixture
def finished_run(original_run_directory):
    """Put a DQN run in `run`, which wrote a checkpoint after each of its four rounds."""
    shutil.copytree(original_run_directory, "run")


def resume_run(**overrides):
    return covey.resume("run", quiet=True, workers=0, **overrides)


def list_checkpoint_files(pattern="*"):
    return sorted(Path("run/checkpoints").glob(pattern))


def flip_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def truncate_file(file):
    file.write_bytes(file.read_bytes()[:99])


@pytest.mark.parametrize("corrupt_file", [flip_bit, truncate_file, Path.unlink])
@pytest.mark.parametrize("pattern", ["state-*", "memory-*", "checkpoint-*"])
def test_resume_with_corrupt_checkpoint_falls_back_to_previous(finished_run, caplog, pattern, corrupt_file):
    expected_hash = read_summary()["params_sha256"]
    file = list_checkpoint_files(pattern)[-1]
    corrupt_file(file)
    Path("run/summary.json").unlink()

    run = resume_run()

    assert run.summary["params_sha256"] == expected_hash
    assert [row["env_steps"] for row in read_metrics()] == [64, 128, 192, 256]
    # Without its manifest a checkpoint was never committed, so there is nothing to report.
    is_manifest_missing = pattern == "checkpoint-*" and corrupt_file is Path.unlink
    if not is_manifest_missing:
        assert file.name in caplog.text
        assert "Falling back to checkpoint 3" in caplog.text


def test_resume_with_corrupt_shared_segment_requires_checkpoint_memory_off(finished_run):
    file = list_checkpoint_files("memory-*")[0]
    flip_bit(file)

    with pytest.raises(InputError, match=f"{file.name} does not match its checksum.*checkpoint_memory"):
        resume_run(steps=512)
    assert resume_run(steps=512, checkpoint_memory=False).summary["status"] == "done"


def test_resume_with_newer_checkpoint_format_raises(finished_run):
    list_checkpoint_files("checkpoint-*")[-1].write_text(json.dumps({"format_version": 3}))

    with pytest.raises(InputError, match="has format 3, so it needs a newer Covey"):
        resume_run(steps=512)


def test_resume_without_checkpoints_overwrites_neither_results_nor_user_config(finished_run):
    shutil.rmtree("run/checkpoints")
    with pytest.raises(InputError, match="no checkpoint to resume from"):
        resume_run(steps=512)

    user_config = 'algorithm = "ppo"  # a comment\nenv = "CartPole-v1"'
    Path("run/config.toml").write_text(user_config)
    with pytest.raises(InputError, match="already exists"):
        covey.train("run/config.toml", out="run", resume=True)

    assert Path("run/config.toml").read_text() == user_config
    assert len(read_metrics()) == 4


def test_resume_of_policy_without_checkpoint_raises():
    shutil.copytree(REPOSITORY_ROOT / "tests/stored_runs/format_1/policy_only/run", "run")

    with pytest.raises(InputError, match="no checkpoint to resume from"):
        resume_run(steps=10**6)


@pytest.mark.slow
def test_checkpoint_on_full_disk_names_file_and_keeps_earlier_checkpoints(finished_run):
    earlier_files = set(list_checkpoint_files())
    read_only_cache = {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "1e9"}  # the limit would cut its entries

    driver = PythonProcess("-c", FULL_DISK_SCRIPT, environment=read_only_cache).wait()

    assert driver.exit_status == 1
    assert "cannot write run/checkpoints/state-000005" in driver.stderr
    assert earlier_files <= set(list_checkpoint_files())
    assert not list(Path("run").glob("**/*.partial"))
    assert [row["env_steps"] for row in resume_run().metrics] == list(range(64, 513, 64))


@pytest.mark.slow
def test_best_policy_with_declining_return_has_weights_of_peak(train):
    class PeakedRewardEnv(CounterEnv):
        def compute_reward(self, action):
            return -abs(self.total_steps - 100.0)

    run = train(PeakedRewardEnv, steps=1024, out="run", log_every=0)

    full_window_rows = [row for row in run.metrics if row["episodes"] >= 100]
    peak_row = max(full_window_rows, key=lambda row: row["mean_return"])
    run_until_peak = train(PeakedRewardEnv, steps=peak_row["env_steps"], anneal_steps=1024)
    assert run.summary["best_return"] == peak_row["mean_return"]
    assert run.summary["best_return"] > run.summary["mean_return"]
    assert covey.load("run/checkpoints/best.safetensors").to_bytes() == run_until_peak.policy.to_bytes()
