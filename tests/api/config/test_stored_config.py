"""A run directory from someone else runs no code of its author's choosing, and holds no credentials."""

import os
import shutil
import sys
import tomllib
from pathlib import Path

import fsspec
import pytest
import tomli_w
from gymnasium.envs.classic_control import CartPoleEnv

import covey
from covey import InputError
from covey.cli.commands import main
from covey.config.stored_config import check_reference, is_stored_env
from covey.core import imports
from covey.runs.run_directory import read_config
from processes import REPOSITORY_ROOT, PythonProcess

FORMAT_1 = REPOSITORY_ROOT / "tests/stored_runs/format_1"
MARKER_SOURCE = "open({marker!r}, 'w').close()\nmake = None\n"
OWN_SOURCE = """
from os import makedirs

import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv


def make(**kwargs):
    return gymnasium.make("CartPole-v1")


def make_with_login(api_key, server, num_keys):
    if api_key.startswith("expired"):
        raise PermissionError(f"{api_key} was rejected")
    assert server["password"] != "<redacted>" and server["port"] == 80
    return gymnasium.make("CartPole-v1")
"""
COMMANDS = ["resume run", "eval run", "record run", "debug run", "train run/config.toml"]


@pytest.fixture(autouse=True)
def foreign_run(monkeypatch):
    """Put a run that this user did not train in `run`, with a module in it, and the user's own beside it."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    shutil.copytree(FORMAT_1 / "crash/run", "run")
    edit_config(env="CartPole-v1", env_kwargs={})
    Path("run/planted.py").write_text(MARKER_SOURCE.format(marker=str(Path("marker").absolute())))
    Path("own.py").write_text(OWN_SOURCE)


def edit_config(run="run", **values):
    path = Path(run, "config.toml")
    path.write_text(tomli_w.dumps(tomllib.loads(path.read_text()) | values))


def assert_refused(command, capsys, message="pass it again"):
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err
    assert not Path("marker").exists()


@pytest.mark.parametrize("command", COMMANDS)
def test_command_refuses_stored_library_function(command, capsys):
    edit_config(env="os:makedirs", env_kwargs={"name": "marker"})

    assert_refused(command, capsys, "pass it again: --env os:makedirs")


@pytest.mark.parametrize("command", ["plan search/config.toml", "record search"])
def test_command_refuses_library_function_in_search(command, capsys):
    shutil.copytree(FORMAT_1 / "search/run", "search")
    edit_config("search", env="os:makedirs", env_kwargs={"name": "marker"})

    assert_refused(command, capsys)


@pytest.mark.parametrize("command", ["resume", "eval", "debug"])
@pytest.mark.parametrize("env", ["os:makedirs", "{cwd}/run/planted.py:make"])
def test_command_refuses_unsafe_env_at_url(command, env, capsys, tmp_path):
    edit_config(env=env.format(cwd=tmp_path), env_kwargs={"name": "marker"})
    fsspec.filesystem("memory").put("run", f"/{tmp_path.name}", recursive=True)

    assert_refused(f"{command} memory://{tmp_path.name}", capsys)


@pytest.mark.parametrize(
    "env",
    [
        "planted.py:make",
        "../own.py:make",
        "{cwd}/run/planted.py:CartPole-v1",
        "{cwd}/link.py:make",
        "{cwd}/own.py:makedirs",
        f"{os.__file__}:makedirs",
        f"{Path(imports.__file__).resolve()}:import_user_module",
        "covey.core.imports:import_user_module",
        "subprocess:Popen",
        "posix:mkdir",
        "this:CartPole-v1",
        "pytest.__main__:CartPole-v1",
        "gymnasium:make",
    ],
)
def test_evaluate_refuses_unsafe_env_without_importing_it(env, capsys):
    Path("link.py").symlink_to("run/planted.py")
    edit_config(env=env.format(cwd=Path.cwd()))

    assert_refused("eval run", capsys)
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    ("role", "reference"),
    [
        ("env", "jax/CartPole"),
        ("env", "ale_py:ALE/Boxing-v5"),
        ("env", "gymnasium.envs.classic_control:CartPoleEnv"),
        ("env", "pettingzoo.classic.rps.rps:parallel_env"),
        ("env", "toy_envs:make_stacked_dot_env"),
        ("env", "{cwd}/own.py:make"),
        ("env", "{cwd}/own.py:CartPoleEnv"),
        ("network", "jax.nn:relu"),
    ],
)
def test_check_reference_accepts_safe_code(role, reference):
    imports.import_user_module("own.py")  # which is as new as the run
    edit_config(**{role: reference.format(cwd=Path.cwd())})

    assert check_reference(read_config("run"), role) is None


@pytest.mark.parametrize("command", ["resume run", "train run/config.toml"])
@pytest.mark.parametrize(
    "values",
    [
        {"algorithm": "planted.py:make"},
        {"callback": "builtins:eval"},
        {"network": "planted.py:make"},
        {"encoder": "os:abort"},
        {"preprocess": {"*": "planted.py:make"}},
        {"optimizers": {"actor": "os:abort"}},
        {"env_kwargs": {"wrappers": [{"_target_": "os.system"}]}},
        {"env_kwargs": {"env_id": "this:CartPole-v1"}},
        {"env_kwargs": {"reward": "__import__('os').abort()"}},
        {"env_kwargs": {"model": "run/crash.safetensors"}},
        {"eval_env_kwargs": {"reward": "run/planted.py:make"}},
        {"data": "simplecache::s3://bucket/logs"},
        {"data": "reference://logs"},
        {"address": "127.0.0.1:1"},
    ],
    ids=str,
)
def test_command_refuses_unsafe_setting(command, values, capsys):
    edit_config(**values)

    assert_refused(command, capsys)


def test_resume_without_policy_refuses_init_from_of_other_protocol(capsys):
    shutil.rmtree("run/checkpoints")
    edit_config(init_from="dask://policy")

    assert_refused("resume run", capsys, "--init-from dask://policy")


def test_export_refuses_network_in_run_directory(capsys):
    shutil.copytree(FORMAT_1 / "user_subclass/run", "run", dirs_exist_ok=True)
    edit_config(network="planted.py:make")

    assert_refused("export run", capsys)


def test_resume_of_one_seed_refuses_file_in_parent_run(capsys):
    shutil.copytree("run", "seeds/seed-0")
    shutil.copy("run/config.toml", "seeds")
    shutil.copy("run/planted.py", "seeds")
    edit_config("seeds/seed-0", env=f"{Path.cwd()}/seeds/planted.py:make")

    assert_refused("resume seeds/seed-0", capsys)


def test_evaluate_inside_run_directory_does_not_import_its_modules(monkeypatch, tmp_path):
    edit_config(env="planted:make")
    monkeypatch.chdir("run")
    sys.path.insert(0, "")

    with pytest.raises(InputError, match="there is no module planted"):
        covey.evaluate(".")
    assert not (tmp_path / "marker").exists()


@pytest.mark.slow
def test_command_inside_run_directory_does_not_import_its_modules_on_workers(monkeypatch, tmp_path):
    shutil.copytree(FORMAT_1 / "impala/run", "run", dirs_exist_ok=True)
    for name in ("argparse", "jax", "optax", "torch"):
        shutil.copy("run/planted.py", f"run/{name}.py")
    monkeypatch.chdir("run")

    process = PythonProcess("-m", "covey", "eval", ".", "--episodes=1", "--workers=1").wait()

    assert process.exit_status == 0, process.stderr
    assert not (tmp_path / "marker").exists()


def test_debug_inside_run_directory_refuses_its_pdbrc(monkeypatch):
    Path("run/.pdbrc").write_text("continue")
    monkeypatch.chdir("run")

    with pytest.raises(InputError, match=r"\.pdbrc"):
        covey.debug(".")


def test_own_run_needs_no_extra_step_until_it_is_copied(train):
    train("gymnasium:make", env_kwargs={"id": "CartPole-v1"}, out="own_run")
    shutil.copytree("own_run", "copy")

    assert covey.resume("own_run", workers=0).summary["status"] == "done"
    with pytest.raises(InputError, match="--env gymnasium:make"):
        covey.resume("copy", workers=0)
    assert covey.resume("copy", "gymnasium:make", workers=0).summary["status"] == "done"
    edit_config("own_run", env_kwargs={"id": "this:CartPole-v1"})
    with pytest.raises(InputError, match="pass it again"):
        covey.resume("own_run", workers=0)


@pytest.mark.parametrize("command", COMMANDS)
def test_command_on_moved_project_mentions_env_flag(command, capsys):
    edit_config(env="/moved/project/own.py:make")

    assert_refused(command, capsys, "If it has moved, pass --env FILE:NAME")


def test_is_stored_env_accepts_moved_file_and_rejects_another():
    shutil.copy("own.py", "other.py")

    assert is_stored_env({"env": "/moved/own.py:make"}, "own.py:make")
    assert is_stored_env({"env": f"{Path.cwd()}/own.py:make"}, "own.py:make")
    assert not is_stored_env({"env": f"{Path.cwd()}/own.py:make"}, "other.py:make")


def test_is_stored_env_accepts_other_names_of_the_same_env():
    Path("copy").mkdir()
    shutil.copy("own.py", "copy")

    assert is_stored_env({"env": "own.py:make"}, "copy/own.py:make")
    assert is_stored_env({"env": "own.py:make"}, imports.import_user_module("own.py").make)
    assert is_stored_env({"env": "gymnasium.envs.classic_control:CartPoleEnv"}, CartPoleEnv)
    assert is_stored_env({"env": "gymnasium:CartPole-v1"}, "CartPole-v1")
    assert not is_stored_env({"env": "CartPole-v1"}, "CartPole-v0")
    assert not is_stored_env({"env_kwargs": {"size": 3}}, lambda: CartPoleEnv())


def test_evaluate_does_not_expand_home_directory_in_stored_reference(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copy("run/planted.py", "unpacked.py")
    edit_config(env="~/unpacked.py:make")

    assert_refused("eval run", capsys, "there is no file")


def test_resume_checks_stored_argument_inside_tuple(capsys):
    edit_config(env_kwargs={"rewards": ["os.system"]}, argument_types={"env_kwargs.rewards": "tuple"})

    assert_refused("resume run", capsys)


def test_format_1_run_without_stored_env_kwargs_requests_them():
    config = tomllib.loads(Path("run/config.toml").read_text())
    del config["env"], config["env_kwargs"]
    Path("run/config.toml").write_text(tomli_w.dumps(config))

    for function in (covey.resume, covey.evaluate):
        with pytest.raises(InputError, match="Pass env_kwargs again"):
            function("run", CartPoleEnv)


def test_credentials_are_not_stored_or_shown_and_are_requested_again(train, capsys):
    server = {"password": "hidden-password", "port": 80}
    env_kwargs = {"api_key": "hidden-key", "server": server, "num_keys": 3}
    run = train("own.py:make_with_login", env_kwargs=env_kwargs, out="login")
    rotated = {"api_key": "hidden-key-2", "server": {"password": "hidden-password-2"}}

    for function in (covey.resume, covey.evaluate):
        with pytest.raises(InputError, match=r"env_kwargs\.api_key, env_kwargs\.server\.password"):
            function("login")
    assert covey.evaluate(run, episodes=1).episodes == 1
    resumed = covey.resume("login", steps=320, workers=0, env_kwargs=rotated)
    status = main(["resume", "login", "--env-kwargs", str(rotated | {"api_key": "expired-hidden-key"})])

    assert resumed.summary["exact"]
    assert status == 1
    assert "hidden-" not in "".join(capsys.readouterr())
    assert "hidden-" not in str(run.config)
    assert run.config["env_kwargs"]["num_keys"] == 3
    assert [path for path in Path("login").rglob("*.*") if b"hidden-" in path.read_bytes()] == []


def test_plan_merges_tables_of_its_file_and_stores_no_credentials():
    Path("search.toml").write_text('env = "own.py:make"\nenv_kwargs = {size = 3}')

    plan = covey.plan(
        "search.toml", env_kwargs={"token": "hidden-token"}, steps=40, walkers=4, workers=0, out="search"
    )

    assert plan.env_kwargs == {"size": 3, "token": "<redacted>"}
    assert [path for path in Path("search").iterdir() if b"hidden-" in path.read_bytes()] == []
