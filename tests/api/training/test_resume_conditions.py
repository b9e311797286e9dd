"""What changes between two launches of a run is noticed: it is refused, or makes the run inexact."""

import dataclasses
import json
import platform
import shutil
import sys
from pathlib import Path

import gymnasium
import jax
import numpy as np
import pytest

import covey
from covey import InputError
from covey.config.env_fingerprint import compute_env_fingerprint
from covey.core import process_conditions, serialization
from covey.distributed.rollout.env_runner import EnvRunner
from covey.distributed.workers.fault_stats import FaultStats
from covey.envs.code_dependencies import CodeDependencies
from covey.envs.factory import EnvFactory
from processes import REPOSITORY_ROOT, read_metrics, read_summary

FORMAT_1 = REPOSITORY_ROOT / "tests/stored_runs/format_1"
ENV_SOURCE = '''
import gymnasium


def make(table=None):
    """Make the env."""
    from reward_parameters import SCALE

    return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda reward: SCALE * reward)
'''
CODE_CHANGED = "the code of the env changed"


@dataclasses.dataclass
class Level:
    size: int
    api_key: str = "first"


@pytest.fixture(autouse=True)
def project(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("a.py").write_text(ENV_SOURCE)
    Path("reward_parameters.py").write_text("SCALE = 1.0")
    yield
    sys.modules.pop("reward_parameters", None)


def compute_fingerprint(env="a.py:make", **env_kwargs):
    return compute_env_fingerprint(EnvFactory(env, env_kwargs))


def replace_in_file(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*.*")}


def resume_run(env=None, **overrides):
    return covey.resume("run", env, workers=0, quiet=True, **overrides)


def test_env_fingerprint_ignores_comments_formatting_and_script_block():
    original = compute_fingerprint()
    replace_in_file("a.py", "Make the env.", "Construct it.")
    replace_in_file(
        "a.py", "SCALE * reward)", "(SCALE*reward),  # scaled\n)\nif __name__ == '__main__': make()"
    )

    assert compute_fingerprint() == original


def test_env_fingerprint_changes_with_another_file_that_defines_the_same_name():
    Path("b.py").write_text(ENV_SOURCE.replace("SCALE * reward", "-reward"))

    (change,) = process_conditions.describe_condition_changes(
        compute_fingerprint("a.py:make").conditions, compute_fingerprint("b.py:make").conditions
    )

    assert change == CODE_CHANGED


@pytest.mark.parametrize("file", ["a.py", "reward_parameters.py"])
def test_env_fingerprint_changes_with_file_or_imported_module(file):
    original = compute_fingerprint()
    replace_in_file(file, "SCALE", "FACTOR")

    assert compute_fingerprint().conditions != original.conditions


@pytest.mark.parametrize(
    "make_value",
    [
        lambda size: np.arange(5000) % size,
        lambda size: {"levels": [Level(size)]},
        lambda size: np.random.default_rng(size),
        lambda size: gymnasium.spaces.Discrete(size),
        lambda size: {"a", size},
        lambda size: lambda: size,
    ],
)
def test_env_fingerprint_depends_on_content_of_argument(make_value):
    assert compute_fingerprint(table=make_value(2)) == compute_fingerprint(table=make_value(2))
    assert compute_fingerprint(table=make_value(2)) != compute_fingerprint(table=make_value(3))


def test_env_fingerprint_depends_on_closure_and_not_on_credential():
    def make_factory(level):
        return lambda: gymnasium.make("CartPole-v1", max_episode_steps=level.size)

    assert compute_fingerprint(make_factory(Level(2))) == compute_fingerprint(
        make_factory(Level(2, "second"))
    )
    assert compute_fingerprint(make_factory(Level(2))) != compute_fingerprint(make_factory(Level(3)))


@pytest.mark.parametrize(("env", "package"), [("InvertedPendulum-v5", "mujoco"), ("ALE/Pong-v5", "ale_py")])
def test_code_dependencies_of_open_env_include_its_simulator(env, package):
    dependencies = CodeDependencies()

    dependencies.add_open_envs([EnvFactory(env).make_env()])

    assert f"version/{package}" in dependencies.get_conditions()


def test_resume_names_each_change_of_env_and_conditions(train, monkeypatch):
    run = train("a.py:make", out="run", env_kwargs={"table": np.zeros(3)})
    Path("moved").mkdir()
    Path("moved/a.py").write_text(f"{ENV_SOURCE}# A comment")

    moved = resume_run("moved/a.py:make", steps=320, env_kwargs={"table": np.zeros(3)})
    Path("moved/a.py").write_text(f"{ENV_SOURCE}\nGRAVITY = 9.8")
    monkeypatch.setattr(platform, "python_version", lambda: "3.99.0")
    with jax.default_matmul_precision("highest"):
        changed = resume_run(steps=384, env_kwargs={"table": np.ones(3)})

    assert run.summary["versions"].keys() >= {"Python", "jaxlib", "optax"}
    assert moved.summary["exact"]
    assert {reason.partition(" changed")[0] for reason in changed.summary["inexact_because"]} == {
        "env_kwargs",
        "the version of Python",
        "the JAX option jax_default_matmul_precision",
        "the code of the env",
    }


def test_resume_notices_changed_input_file_and_ignores_output_file(train):
    Path("a.py").write_text(
        ENV_SOURCE.replace("table=None", "table, log").replace(
            "    from", "    os.truncate(log, os.path.getsize(log) + 1)\n    from"
        )
        + "import os"
    )
    Path("table.csv").write_text("1")
    Path("log.txt").touch()
    train("a.py:make", out="run", env_kwargs={"table": "table.csv", "log": "log.txt"})

    unchanged = resume_run(steps=320)
    Path("table.csv").write_text("2")
    changed = resume_run(steps=384)

    assert unchanged.summary["exact"]
    assert changed.summary["inexact_because"] == ["the file that env_kwargs.table names changed"]


def test_fault_stats_of_hosts_with_different_processors_are_inexact(monkeypatch):
    first = FaultStats(conditions=process_conditions.get_process_conditions("workers"))
    monkeypatch.setattr(process_conditions, "get_cpu_features", lambda: "aarch64")
    second = FaultStats(conditions=process_conditions.get_process_conditions("workers"))

    (reason,) = (first + second).inexact_because

    assert reason.startswith("the workers' instruction set changed from")
    assert (first + first).inexact_because == []


@pytest.mark.slow
def test_replacement_worker_that_imports_edited_env_makes_run_inexact(train):
    Path("a.py").write_text(
        ENV_SOURCE.replace("SCALE * reward", "exit_once() or reward")
        + "import os\n"
        + f"def exit_once(path={str(Path('exit').absolute())!r}):\n"
        + "    if os.path.exists(path):\n"
        + "        os.remove(path)\n"
        + "        os._exit(1)\n"
    )

    def edit_env_and_kill_worker(moment):
        if moment.env_steps == 64:
            assert moment._runner.loop.fault_stats.inexact_because == []
            replace_in_file("reward_parameters.py", "1.0", "2.00")
            Path("exit").touch()

    summary = train("a.py:make", workers=1, callback=edit_env_and_kill_worker).summary

    assert summary["worker_restarts"] == 1
    assert set(summary["inexact_because"]) == {
        CODE_CHANGED,
        "a snapshot could not restore reward_parameters.SCALE",
    }


def test_resume_with_edited_or_cut_off_config_raises_and_leaves_run_unchanged(train):
    train("a.py:make", out="run", learning_rate=0.001)
    original_files = read_files("run")
    config_path = Path("run/config.toml")
    text = config_path.read_text()
    lines = text.splitlines(keepends=True)
    edits = {"num_envs": (4, 8), "seed": (0, 1), "learning_rate": (0.001, 0.1), "steps": (256, 512)}

    for name, (old, new) in edits.items():
        config_path.write_text(text.replace(f"\n{name} = {old}", f"\n{name} = {new}"))
        with pytest.raises(InputError, match=f"{name} is {new}, but was {old}"):
            resume_run(steps=1024)
    for line_count in range(1, len(lines)):
        config_path.write_text("".join(lines[:line_count]))
        for function in (covey.resume, covey.evaluate):
            with pytest.raises(InputError, match=r"config\.toml is cut off"):
                function("run")

    config_path.write_text(text)
    assert read_files("run") == original_files


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [("num_envs", 4, 8), ("chunks", 2, 4), ("rollout_steps", 8, 16), ("lag", 1, 0), ("epochs", 1, 2)],
)
def test_resume_of_format_1_with_edited_config_raises(name, old, new):
    shutil.copytree(FORMAT_1 / "ppo/run", "run")
    replace_in_file("run/config.toml", f"\n{name} = {old}", f"\n{name} = {new}")
    original_files = read_files("run")

    with pytest.raises(InputError, match=f"{name} is {new}, but was {old}"):
        resume_run()
    assert read_files("run") == original_files


def test_interrupt_during_validation_writes_no_crash_file(train, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(EnvRunner, "validate_rollout", interrupt)

    with pytest.raises(KeyboardInterrupt):
        train("a.py:make", out="run")

    assert read_summary()["status"] == "interrupted"
    assert not Path("run/crash.safetensors").exists()


@pytest.mark.slow
def test_private_run_stores_no_timings():
    data = FORMAT_1 / "transitions.jsonl"
    settings = {"steps": 200, "noise_multiplier": 1.0, "hidden": 4, "devices": 1, "eval_episodes": 1}

    covey.train("bc", "CartPole-v1", data=data, out="run", **settings)

    state_files = sorted(Path("run/checkpoints").glob("state-*"))
    logger_record = serialization.loads(state_files[-1].read_bytes())["recorder"]
    assert "second" not in json.dumps([read_metrics(), read_summary()])
    assert [row["env_steps"] for row in read_metrics()] == list(range(10, 201, 10))
    assert len(state_files) == 2
    assert logger_record["seconds"] == 0
    assert logger_record["time_spent"] == {}
    assert "Evaluation return, by env steps" in covey.report("run").read_text()
