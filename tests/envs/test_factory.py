import sys
from pathlib import Path

import gymnasium
import pytest

from covey import InputError
from covey.envs import EnvFactory
from toy_envs import CounterEnv

ENV_FILE_SOURCE = """
import gymnasium
from sibling_module import MAX_STEPS

gymnasium.register("FromFile-v0", "toy_envs:CounterEnv")

def make_env(env_index, extra_steps: ImportedOnlyForTypeChecking = 0):
    return gymnasium.make("FromFile-v0", max_steps=MAX_STEPS + env_index + extra_steps)
"""


@pytest.fixture
def env_file(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    directory = Path("path with spaces")
    directory.mkdir()
    (directory / "sibling_module.py").write_text("MAX_STEPS = 100")
    (directory / "user_envs.py").write_text(ENV_FILE_SOURCE)
    yield directory / "user_envs.py"
    gymnasium.registry.pop("FromFile-v0", None)
    sys.modules.pop("sibling_module", None)


def test_make_env_from_file_passes_kwargs_and_env_index(env_file):
    env = EnvFactory(f"{env_file}:make_env", {"extra_steps": 20}).make_env(env_index=3)

    assert env.unwrapped.max_steps == 123


def test_make_env_from_file_finds_registered_id(env_file):
    assert EnvFactory(f"{env_file}:FromFile-v0").make_env().unwrapped.max_steps == 3


def test_make_env_from_edited_file_uses_new_code(env_file):
    assert EnvFactory(f"{env_file}:make_env").make_env().unwrapped.max_steps == 100

    env_file.write_text(ENV_FILE_SOURCE.replace("MAX_STEPS +", "2 * MAX_STEPS +"))

    assert EnvFactory(f"{env_file}:make_env").make_env().unwrapped.max_steps == 200


def test_make_env_from_id_passes_kwargs():
    assert EnvFactory("Pendulum-v1", {"g": 2.0}).make_env().unwrapped.g == 2.0
    assert EnvFactory("Pendulum-v1", {"max_episode_steps": 7}).make_env().spec.max_episode_steps == 7
    assert EnvFactory("jax/Pendulum", {"g": 2.0}).make_env().g == 2.0


def test_make_env_from_module_passes_env_index():
    assert EnvFactory("toy_envs:CounterEnv").make_env(env_index=5).env_index == 5


def test_make_env_from_callable_passes_num_envs():
    env_factory = EnvFactory(lambda num_envs: gymnasium.make_vec("CartPole-v1", num_envs))

    assert env_factory.make_env(num_envs=6).num_envs == 6


@pytest.mark.parametrize(
    ("env", "kwargs", "message"),
    [
        ("cartpole-v1", {}, "unknown env 'cartpole-v1'. Did you mean 'CartPole-v1'"),
        ("jax/Pendlum", {}, "Did you mean 'jax/Pendulum'"),
        ("toy_envs:CountrEnv", {}, "Did you mean 'CounterEnv'"),
        ("no_such_module:Env-v0", {}, "there is no module 'no_such_module'"),
        ("missing.py:make_env", {}, "there is no file .*missing.py"),
        ("user_envs.py", {}, "user_envs.py:make_env"),
        ("toy_envs:CounterEnv", {"max_step": 1}, "env_kwargs are invalid for .* Did you mean 'max_steps'"),
        ("Pendulum-v1", {"gravity": 1}, "env_kwargs are invalid for Pendulum-v1"),
        (lambda: 3, {}, "returned an object of type int, but an env must be"),
        (CounterEnv(), {}, "a callable that constructs the env"),
    ],
)
def test_make_env_with_invalid_arguments_raises_input_error(env, kwargs, message):
    with pytest.raises(InputError, match=message):
        EnvFactory(env, kwargs).make_env()
