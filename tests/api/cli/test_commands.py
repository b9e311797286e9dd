"""The commands' exit statuses and output, with `main` called in this process."""

import json
import sys
import tomllib
from pathlib import Path

import pytest

from covey.cli.commands import main
from fault_envs import FaultyEnv
from processes import get_reference
from toy_envs import make_counter_vector_env

SMALL_RUN_FLAGS = [
    "--steps=64",
    "--num-envs=4",
    "--rollout-steps=16",
    "--hidden=16",
    "--devices=1",
    "--workers=0",
    "--out=run",
]
VECTOR_ENV = get_reference(make_counter_vector_env)

INVALID_NAMES = [
    ("train pop CartPole-v1", "unknown algorithm 'pop'. Did you mean 'ppo'?"),
    ("train ppo CartPol-v1", "Did you mean 'CartPole-v1'?"),
    ("train CartPole-v1", "unknown algorithm 'CartPole-v1'"),
    ("train ppo", "name the env"),
    ("train ppo CartPole-v1 extra", "unexpected extra"),
    ("train ppo CartPole-v1 --lr 1", "Did you mean 'learning_rate'?"),
    ("train ppo CartPole-v1 --learning-rat 1", "no setting 'learning_rat'. Did you mean 'learning_rate'?"),
    ("train ppo CartPole-v1 --replay-capacity 9", "no setting 'replay_capacity'"),
    ("train dqn CartPole-v1 --epochs 2", "dqn has no setting 'epochs'"),
    ("check CartPole-v7", "unknown env"),
]
INVALID_VALUES = [
    ("train ppo CartPole-v1 --steps 0", "steps cannot be '0': expected int >= 1"),
    ("train ppo CartPole-v1 --steps 1.5", "steps cannot be '1.5'"),
    ("train ppo CartPole-v1 --discount nan", "discount cannot be 'nan'"),
    ("train ppo CartPole-v1 --activation soft", "one of: tanh, relu"),
    ("train ppo CartPole-v1 --env-kwargs oops", "takes key=value pairs"),
]
UNSUPPORTED_ACTION_SPACES = [
    ("train dqn Pendulum-v1", "dqn needs one Discrete action, but the action space is Box"),
    ("train sac CartPole-v1", "These algorithms support it: ppo, impala, dqn."),
]
INVALID_SIZES = [
    ("train dqn CartPole-v1 --replay-capacity 1e12", "rows needs"),
    ("train dqn CartPole-v1 --replay-capacity 3", "capacity of at least 4 rows"),
    ("train dqn CartPole-v1 --batch-size 1e9", "16 batches per round needs"),
    ("train impala CartPole-v1 --minibatches 16 --num-envs 8", "does not divide"),
    ("train sac Pendulum-v1 --steps 1000", "would end before its first update"),
    ("train ppo CartPole-v1 --num-envs 10 --chunks 4", "does not divide num_envs (10). Try 2 or 5."),
    ("train ppo CartPole-v1 --minibatches 7", "minibatches is 7, which does not divide"),
    ("train ppo CartPole-v1 --num-envs 6 --devices 4", "devices is 4, which does not divide"),
    ("train ppo CartPole-v1 --minibatches 1024", "a minibatch needs at least 2 rows"),
    ("train ppo CartPole-v1 --devices 8", "the learner has only 4"),
    pytest.param(
        f"train ppo {VECTOR_ENV} --env-kwargs autoreset_mode=NextStep --num-envs 5",
        "one vector env of size 2",
        id="num_envs_does_not_fit_vector_env",
    ),
]
INVALID_PATHS = [
    ("train ppo CartPole-v1 --out nowhere://bucket/run", "cannot use nowhere://bucket/run"),
    ("train ppo CartPole-v1 --out ray/runtime_resources/working_dir_files/x/run", "temporary copy"),
    ("train missing.toml", "cannot read missing.toml"),
    ("eval nowhere", "there is no policy"),
]


@pytest.mark.parametrize(
    ("command", "message"),
    [*INVALID_NAMES, *INVALID_VALUES, *UNSUPPORTED_ACTION_SPACES, *INVALID_SIZES, *INVALID_PATHS],
)
def test_main_invalid_input_exits_2_without_side_effects(command, message, capsys, monkeypatch):
    # Any attempt to start a worker now raises ImportError.
    monkeypatch.setitem(sys.modules, "covey.distributed.workers.ray_backend", None)
    arguments = command.split()
    if arguments[0] == "train":
        arguments += ["--workers", "2"]

    assert main(arguments) == 2

    output = capsys.readouterr()
    assert message in output.err
    assert output.err.count("\n") == 1
    assert output.out == ""
    assert list(Path().iterdir()) == []


def test_train_missing_extra_prints_install_command(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "Box2D", None)
    assert main(["train", "ppo", "LunarLander-v3"]) == 2
    assert 'pip install "gymnasium[box2d]" (which needs the system\'s swig' in capsys.readouterr().err


TEXT_ENV_SOURCE = """
from gymnasium.spaces import Discrete, Text
from toy_envs import AnySpaceEnv

def make_env():
    return AnySpaceEnv(Text(3), Discrete(2))
"""


def test_train_unsupported_space_exits_2(capsys):
    Path("text_env.py").write_text(TEXT_ENV_SOURCE)
    assert main(["train", "ppo", "text_env.py:make_env"]) == 2
    assert "observation has an unsupported space, Text" in capsys.readouterr().err


@pytest.mark.slow
def test_train_flags_override_file_which_overrides_preset(capsys):
    lines = ['algorithm = "ppo"', 'env = "CartPole-v1"', "seed = 4", "epochs = 2", ""]
    # Windows editors write a byte order mark and CRLF.
    Path("experiment.toml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))

    assert main(["train", "experiment.toml", "--seed", "5", *SMALL_RUN_FLAGS]) == 0

    config = tomllib.loads(Path("run/config.toml").read_text())
    assert config["seed"] == 5
    assert config["epochs"] == 2
    assert config["minibatches"] == 4
    assert "with the CartPole-v1 preset" in capsys.readouterr().out


RELATIVE_ENV_TOML = """
algorithm = "ppo"
env = "user_env.py:CounterEnv"
epochs = 2

[env_kwargs]
max_steps = 5
"""


@pytest.mark.slow
def test_env_relative_to_toml_file_is_found_by_train_and_by_eval_in_another_directory(capsys, monkeypatch):
    Path("project").mkdir()
    Path("project/user_env.py").write_text("from toy_envs import CounterEnv\nprint('not JSON')")
    Path("project/experiment.toml").write_text(RELATIVE_ENV_TOML)
    assert main(["train", "project/experiment.toml", *SMALL_RUN_FLAGS]) == 0
    assert "no preset" in capsys.readouterr().out

    monkeypatch.chdir("run")
    assert main(["eval", "--json", ".", "--episodes", "3"]) == 0
    output = capsys.readouterr()
    assert json.loads(output.out)["mean_return"] == 5
    assert "Importing the env" in output.err


def test_check_env_error_exits_1_with_traceback(capsys):
    assert main(["check", get_reference(FaultyEnv), "--env-kwargs", "fault=raise", "env_index=2"]) == 1
    output = capsys.readouterr()
    assert 'raise ZeroDivisionError("injected fault")' in output.err
    assert "problem " in output.out
