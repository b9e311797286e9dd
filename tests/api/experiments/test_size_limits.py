"""Oversized experiments are refused before anything of that size is allocated."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import covey
from covey import InputError
from covey.cli.commands import main
from covey.core import memory
from covey.distributed.device import dispatcher
from covey.search import planner
from dataset_files import make_rows, write_jsonl
from processes import PythonProcess

LARGE_UPDATE_SETTINGS = {"num_envs": 64, "rollout_steps": 4096, "hidden": (512,), "minibatches": 1}
OVERSIZED_SETTINGS = {
    "hidden": (
        {"hidden": (400_000, 400_000)},
        r"networks with 320,0\d\d,\d+,\d+ parameters needs 7,680\.\d GB",
    ),
    "prime_num_envs": (
        {"num_envs": 1_000_000_007},
        "num_envs × rollout_steps is 16,000,000,112, but the limit",
    ),
    "num_envs": (
        {"num_envs": 10**30},
        "num_envs is 1,000,000,000,000,000,000,000,000,000,000, but the limit",
    ),
    "python_envs": ({"num_envs": 2**30, "rollout_steps": 1}, "num_envs=1,073,741,824, rollout_steps=1 and"),
    "rollout_steps": ({"rollout_steps": 10**9}, "num_envs × rollout_steps is 4,000,000,000, but the limit"),
    "epochs": ({"epochs": 10**23}, "epochs cannot be 100,000,000,000,000,000,000,000: the limit is 100,000"),
    "hidden_overflow": ({"hidden": (8, 10**30)}, "hidden cannot be 1,000,"),
    "seeds": ({"seeds": range(10**12)}, "seeds cannot range from 0 to 999,"),
    "learner_hosts": ({"learner_hosts": 10**9}, "learner_hosts cannot be 1,000,000,000"),
    "eval_episodes": ({"eval_episodes": 10**9}, "eval_episodes cannot be 1,000,000,000"),
    "envs_on_workers": ({"num_envs": 2**29, "rollout_steps": 1, "workers": 2}, r"needs 1,\d\d\d\.\d GB"),
    "lag": ({"lag": 10**9}, "lag=1,000,000,000 needs"),
}

# Trains a network that needs 5 GB, with the address space capped at 3 GB above its current size.
CAPPED_SCRIPT = """
import resource, sys

import jax, psutil

from covey.cli.commands import main

jax.devices()
limit = psutil.Process().memory_info().vms + 3 * 10**9
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
sys.exit(main(["train", "ppo", "CartPole-v1", "--hidden", "10000", "10000"]))
"""


@pytest.mark.parametrize("name", OVERSIZED_SETTINGS)
def test_train_oversized_setting_raises_before_writing(train, name):
    settings, message = OVERSIZED_SETTINGS[name]

    with pytest.raises(InputError, match=message):
        train("CartPole-v1", out="run", **settings)

    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train ppo CartPole-v1 --seeds 0-1000000000", "seeds cannot range from 0 to 1,000,000,000"),
        ("train dqn CartPole-v1 --n-step 1000000000", "n_step cannot be 1,000,000,000"),
        ("train dqn CartPole-v1 --explore swarm --walkers 10000000", "10,000,000 walkers needs"),
        ("train bc CartPole-v1 --data log.jsonl --batch-size 1000000000", "batch_size=1,000,000,000 needs"),
        ("plan CartPole-v1 --islands 1000000000", "islands cannot be 1,000,000,000"),
        ("plan CartPole-v1 --islands 10000 --walkers 10000", "10,000 × 10,000 walkers needs"),
        ("plan CartPole-v1 --mode planner --horizon 1000000", "1,000,000 epochs at a time"),
    ],
)
def test_cli_oversized_setting_exits_with_one_line(monkeypatch, capsys, command, message):
    monkeypatch.setattr(memory, "get_available_memory", lambda: 10**9)
    write_jsonl(make_rows())

    assert main([*command.split(), "--out", "run", "--workers", "0"]) == 2

    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("run").exists()


def test_cli_failed_allocation_exits_with_one_line(monkeypatch, capsys):
    monkeypatch.setattr(planner, "make_search", lambda *_: np.zeros(2**59, np.uint8))

    assert main(["plan", "CartPole-v1", "--workers", "0", "--quiet"]) == 2

    assert capsys.readouterr().err.startswith("covey: out of memory. Unable to allocate 512. PiB")


def test_minimize_oversized_swarm_raises():
    with pytest.raises(InputError, match="100,000 × 10,000,000 walkers needs"):
        covey.minimize(sum, [(0, 1)], walkers=10**7, islands=10**5)


def test_train_oversized_action_space_raises(train):
    class HugeActionEnv(gymnasium.Env):
        observation_space = spaces.Discrete(2)
        action_space = spaces.Discrete(10**9)

        def reset(self, *, seed=None, options=None):
            return 0, {}

        def step(self, action):
            return 0, 0.0, True, False, {}

    with pytest.raises(InputError, match="needs 1,000,000,000 network outputs, but the limit is 16,777,216"):
        train(HugeActionEnv)


@pytest.mark.slow
def test_train_update_larger_than_memory_raises(train, monkeypatch):
    monkeypatch.setattr(memory, "get_available_memory", lambda: 10**8)

    with pytest.raises(InputError, match=r"one round's update needs \d\.\d GB, but only 0\.1 GB of RAM"):
        train("CartPole-v1", **LARGE_UPDATE_SETTINGS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("subject", "settings"),
    [
        ("training on the device", {}),
        ("training on the device", {"seeds": [0, 1]}),
        ("one round's update", {}),
    ],
)
def test_train_jax_env_larger_than_memory_raises_before_creating_directory(
    train, monkeypatch, subject, settings
):
    monkeypatch.setattr(memory, "get_available_memory", lambda: 10**8)
    monkeypatch.setattr(dispatcher, "is_faster_in_host_loop", lambda *_: subject == "one round's update")

    with pytest.raises(InputError, match=rf"{subject} needs \d\.\d GB, but only 0\.1 GB of RAM"):
        train("jax/CartPole", out="run", **LARGE_UPDATE_SETTINGS, **settings)

    assert not Path("run").exists()


@pytest.mark.slow
def test_cli_oversized_network_under_ulimit_exits_with_one_line():
    process = PythonProcess("-c", CAPPED_SCRIPT).wait()

    assert process.exit_status == 2
    assert process.stderr.count("\n") == 1
    assert "needs 4.8 GB" in process.stderr
