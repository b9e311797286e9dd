"""`covey status`, on stored runs, on live and killed ones, and on runs that one stage limits."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest

import covey
from covey.cli.commands import main
from covey.core.storage import Directory
from covey.runs import directory_lock
from covey.runs.bottleneck import find_bottleneck
from endless_runs import start_run, wait_for_rounds
from processes import REPOSITORY_ROOT, get_reference
from status_envs import SlowEnv

STORED_RUNS = REPOSITORY_ROOT / "tests/stored_runs/format_1"
CONFIG = {"num_envs": 8, "chunks": 4, "rollout_steps": 125, "epochs": 10, "lag": 0}


@pytest.fixture
def unfinished_run():
    """A run of release 0.1.0 with no summary."""
    shutil.copytree(STORED_RUNS / "ppo/run", "run")
    Path("run/summary.json").unlink()
    return Path("run")


def test_status_of_stored_runs_matches_their_summaries():
    reports = {Path(report.path).parent.name: report for report in covey.get_status(STORED_RUNS)}
    assert reports.keys() == {path.parent.name for path in STORED_RUNS.glob("*/run")}
    for report in reports.values():
        summary = json.loads(Path(report.path, "summary.json").read_text())
        assert not report.is_alive
        assert report.state == summary["status"]
        assert report.env_steps == summary["env_steps"]
        assert report.worker_restarts == summary["worker_restarts"]
        assert report.steps_per_second == summary.get("steps_per_second")
        assert report.state in str(report)
    assert reports["crash"].state == "failed"
    assert reports["bc"].step_unit == "updates"
    assert reports["search"].task.startswith("search on ")
    assert reports["ppo"].bottleneck.stage == "learner"


@pytest.mark.parametrize("file_name", ["config.toml", "metrics.jsonl", "summary.json", "writer.json"])
@pytest.mark.parametrize(
    "content", [b"", b'{"env_steps": "a", "pid": []}\n[1]\n{"env', b"\xff", b"chunks=''"]
)
def test_status_with_corrupt_file_shows_the_rest(unfinished_run, file_name, content, capsys):
    (unfinished_run / file_name).write_bytes(content)
    assert main(["status", "run", "--json"]) == 0
    record = json.loads(capsys.readouterr().out)
    assert record["state"] == "killed"
    assert record["env_steps"] == (0 if file_name == "metrics.jsonl" else 96)


def test_status_of_project_with_config_file_lists_its_runs(unfinished_run):
    Path("config.toml").write_text('algorithm = "ppo"\nsteps = 100\nseeds = [0, 1]')
    assert [report.path for report in covey.get_status(".")] == ["run"]


@pytest.mark.parametrize("arguments", [["missing"], ["."], [], ["run", "--steps=1"]])
def test_status_without_run_exits_with_one_line(arguments, capsys):
    assert main(["status", *arguments]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


@pytest.mark.parametrize(("age", "expected_state"), [(0, "running"), (3600, "killed")])
def test_status_of_run_on_other_machine_follows_heartbeat_age(unfinished_run, age, expected_state):
    timestamp = time.time() - age
    holder = {"token": "a", "machine": ["other-host", 0], "pid": 1, "time": timestamp}
    Path("run/writer.json").write_text(json.dumps(holder))
    os.utime("run/writer.json", (timestamp, timestamp))
    assert covey.get_status(unfinished_run).state == expected_state


def test_status_of_stalled_run_with_skewed_clock_is_running_and_idle(unfinished_run, monkeypatch):
    encode_heartbeat = directory_lock.DirectoryLock._encode_heartbeat

    def encode_skewed_heartbeat(lock):
        record = json.loads(encode_heartbeat(lock))
        record |= {"machine": ["other-host", 0], "time": record["time"] - 3600}
        return json.dumps(record | {"progress": {"time": record["time"] - 120}}).encode()

    monkeypatch.setattr(directory_lock, "_HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(directory_lock.DirectoryLock, "_encode_heartbeat", encode_skewed_heartbeat)
    lock = directory_lock.DirectoryLock(Directory(unfinished_run))
    report = covey.get_status(unfinished_run)
    Path("run/config.toml").write_text("steps = 192\nlog_every = 300")
    rarely_logging_report = covey.get_status(unfinished_run)
    lock.release()
    assert rarely_logging_report.idle_seconds is None
    assert "running, with no progress for 0:02:00" in str(report)


@pytest.mark.parametrize(
    ("seconds", "sizes", "settings", "worker_count", "expected"),
    [
        ((8, 1, 9, 1), {}, {}, 2, ("envs", "workers")),
        ((8, 1, 9, 1), {}, {}, 4, ("envs", "chunks")),
        ((8, 1, 9, 1), {}, {"chunks": 8}, 8, ("envs", "num_envs")),
        ((8, 0, 0, 10), {}, {"lag": 1}, 0, ("envs", "workers")),
        ((6, 0, 0, 10), {}, {"lag": 1}, 0, ("learner", "epochs")),
        ((9.9, 0, 0.2, 9.6), {}, {"lag": 1}, 2, ("learner", "epochs")),
        ((1, 8, 9, 1), {"rollout_bytes": 1e4}, {}, 2, ("transfer", "rollout_steps")),
        ((3, 1, 9, 1), {"weight_bytes": 1e9}, {}, 2, ("transfer", "compress")),
        ((1, 8, 9, 1), {}, {"inference": "learner"}, 2, ("transfer", "inference")),
        ((1, 8, 9, 1), {"inference_seconds": 7}, {"inference": "learner"}, 2, ("learner", "inference")),
        ((1, 0, 9, 1), {"sampling_seconds": 8}, {}, 2, ("learner", "learner_hosts")),
        ((0, 0, 8, 2), {"sampling_seconds": 0}, {}, 0, ("learner", "learner_hosts")),
        ((0, 0, 0, 10), {}, {}, 0, ("learner", "num_envs")),
        ((1, 0, 1, 1), {}, {"eval_every": 100}, 0, ("driver", "eval_every")),
    ],
)
def test_find_bottleneck_names_stage_and_setting(seconds, sizes, settings, worker_count, expected):
    names = [f"{phase}_seconds" for phase in ("stepping", "transfer", "waiting", "learning")]
    totals = {"seconds": 10, "env_steps": 10_000} | dict(zip(names, seconds)) | sizes
    bottleneck = find_bottleneck(totals, CONFIG | settings, worker_count)
    assert (bottleneck.stage, bottleneck.setting) == expected
    assert bottleneck.setting in bottleneck.advice


@pytest.mark.slow
def test_status_of_seeds_lists_each_and_those_not_started(train):
    train("jax/CartPole", seeds=[0, 1], out="run")
    shutil.rmtree("run/seed-1")
    finished, pending = covey.get_status("run")
    assert (finished.state, finished.env_steps) == ("done", 256)
    assert finished.bottleneck.shares["envs"] == 0
    assert (pending.state, pending.env_steps, pending.total_steps) == ("pending", 0, 256)


@pytest.mark.slow
def test_status_follows_env_bound_run_through_restart_suspension_and_kill():
    driver = start_run("ppo", get_reference(SlowEnv), chunks=4, rollout_steps=4)
    wait_for_rounds(driver)
    driver.find_actors()[0].kill()
    driver.wait_until(lambda: covey.get_status("run").worker_restarts == 1)
    wait_for_rounds(driver, 20)

    report = covey.get_status("run")
    assert (report.state, report.is_alive, report.worker_count) == ("running", True, 2)
    assert (report.bottleneck.stage, report.bottleneck.setting) == ("envs", "workers")
    assert 0 < report.steps_per_second <= 2 / SlowEnv.step_seconds

    driver.process.send_signal(signal.SIGSTOP)
    driver.wait_until(lambda: covey.get_status("run").state == "suspended")
    driver.process.kill()
    driver.wait()
    killed_report = covey.get_status("run")
    assert (killed_report.state, killed_report.is_alive, killed_report.worker_restarts) == (
        "killed",
        False,
        1,
    )
    assert killed_report.env_steps >= report.env_steps
