"""Training on the private Ray cluster that Covey starts, and on one that the user has started."""

import ipaddress
import json
import re

import pytest

from covey.cli.commands import main
from covey.distributed.cluster.private_cluster import start_private_cluster
from endless_runs import assert_no_leaked_resources, start_run
from processes import PythonProcess, start_cli

pytestmark = pytest.mark.slow

USER_SCRIPT = """
import dataclasses
import os
import signal
import sys

import gymnasium

import covey

type Seed = int | None

@dataclasses.dataclass
class ScriptEnv(gymnasium.Env):
    level: TypeCheckingOnlyName = None
    observation_space = gymnasium.spaces.Discrete(1)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed: Seed = None, options=None):
        return 0, {}

    def step(self, action: TypeCheckingOnlyName):
        return 0, 7.0, True, False, {}

def train(env, **settings):
    sizes = dict(steps=64, num_envs=4, rollout_steps=16, hidden=16)
    return covey.train("ppo", env, quiet=True, **sizes, **settings).summary

def get_process_state():
    auth_variables = [name for name in os.environ if "AUTH" in name]
    return auth_variables, os.environ["HOME"], signal.getsignal(signal.SIGTERM)

gymnasium.register("ByClass-v0", ScriptEnv)
gymnasium.register("ByName-v0", "__main__:ScriptEnv")
train("ByClass-v0", workers=0)
assert "ray" not in sys.modules

import ray

initial_state = get_process_state()
print(train("ByName-v0", workers=1)["mean_return"])
assert get_process_state() == initial_state

ray.init(address="local", num_cpus=1, include_dashboard=False, logging_level="ERROR")
summary = train("ByClass-v0")
print(summary["mean_return"], summary["workers"], ray.is_initialized())
ray.shutdown()

print(train(lambda: gymnasium.make("ByClass-v0"), workers=1)["mean_return"])
"""


def test_ppo_preset_on_private_cluster_solves_cartpole_using_only_loopback(tmp_path, capsys):
    home_directory = tmp_path / "home"
    home_directory.mkdir()
    arguments = ["train", "ppo", "CartPole-v1", "--workers=2", "--out=run"]

    driver = start_cli(*arguments, environment={"HOME": str(home_directory)}, track_sockets=True).wait(240)

    assert driver.stderr == ""
    assert driver.exit_status == 0
    headline, workload_line, device_line, *progress_lines, end_line = driver.stdout.splitlines()
    assert "CartPole-v1 preset" in headline
    assert "2 Ray workers" in workload_line
    assert device_line == "Devices: updates, policy, envs on the CPU"
    assert end_line.startswith("Done")
    for line in progress_lines:
        assert re.fullmatch(r" *\d+%  [\d,]+ steps  return [\d.]+(  .* left)?", line)
    addresses = {address.ip for pair in driver.sockets for address in pair if address}
    assert addresses
    for address in addresses:
        assert ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
    assert list(home_directory.iterdir()) == []
    assert_no_leaked_resources(driver)
    assert main(["eval", "run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean_return"] >= 475


def test_envs_registered_in_script_reach_private_and_user_clusters_in_turn(tmp_path):
    # With this file in the home directory, the script's own `ray.init` queries no cloud metadata address.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {"HOME": str(tmp_path), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

    script = PythonProcess("-c", USER_SCRIPT, environment=environment).wait(240)

    assert script.stdout == "7.0\n7.0 1 True\n7.0\n", script.stderr


def test_env_importable_only_on_cluster_nodes_is_resolved_by_workers(tmp_path, monkeypatch):
    node_directory = tmp_path / "nodes"
    node_directory.mkdir()
    (node_directory / "simulator.py").write_text(
        "import gymnasium\ngymnasium.register('Remote-v0', 'gymnasium.envs.classic_control:CartPoleEnv')"
    )
    monkeypatch.setenv("PYTHONPATH", str(node_directory))

    with start_private_cluster(cpu_count=2) as cluster:
        environment = {
            "PYTHONPATH": "",
            "RAY_ADDRESS": cluster.address,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        options = {"environment": environment, "steps": 1, "workers": None}
        driver = start_run("ppo", "simulator:Remote-v0", **options).wait()
        misspelled_driver = start_run("ppo", "simulator:Remoet-v0", out=None, **options).wait()

    assert driver.stderr == ""
    assert driver.exit_status == 0
    assert "2 Ray workers" in driver.stdout
    assert misspelled_driver.exit_status == 2
    assert "Did you mean 'Remote-v0'?" in misspelled_driver.stderr
