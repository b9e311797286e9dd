"""The workloads, and the protocol between the harness and the runner scripts.

The harness passes a workload and options to a runner as JSON, and the runner prints one `Measurement`.
Runners import this module in the peers' virtual environments, so it uses only the standard library, and must
run on Python 3.12.
"""

import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

LAUNCH_TIME_VARIABLE = "BENCHMARK_LAUNCH_TIME"  # the harness's `time.time()` when it starts a runner
RESULT_PREFIX = "RESULT "

# By default SB3 sets a render mode, in which LunarLander simulates its exhaust and is many times slower.
NO_RENDER_KWARGS = {"render_mode": None}


class Workload(NamedTuple):
    algorithm: str
    env: str
    steps: int
    settings: dict[str, Any]  # under Covey's names, which each runner translates for its library
    covey_options: dict[str, int]  # fixed for Covey, whereas each peer gets its fastest candidate options
    peers: tuple[str, ...] = ("RLlib", "SB3", "SBX")
    peer_steps: dict[str, int] | None = None  # shorter runs, for the peers that would take hours


class Measurement(NamedTuple):
    startup_seconds: float  # from the launch to the end of the first update
    steps_per_second: float  # after the first update
    mean_return: float | None
    peak_memory_mb: float


# The workloads of speed.py


def make_ppo_settings(
    num_envs: int, rollout_steps: int, epochs: int, minibatches: int, **overrides: Any
) -> dict[str, Any]:
    return {
        "num_envs": num_envs,
        "rollout_steps": rollout_steps,
        "epochs": epochs,
        "minibatches": minibatches,
        "lag": 0,
        "learning_rate": 3e-4,
        "discount": 0.99,
        "gae_lambda": 0.95,
        "clip_range": 0.2,
        "entropy_weight": 0.0,
        "hidden": (64, 64),
        "activation": "tanh",
        "initial_std": 1.0,
    } | overrides


def make_replay_workload(
    obs_type: str, sampled_rows: int, capacity: int, batch_size: int, priority_exponent: float = 0.0
) -> Workload:
    """Return a workload that only samples from a replay buffer. `obs_type` is "floats" or "pixels"."""
    settings = {
        "capacity": capacity,
        "batches_per_round": 32,
        "batch_size": batch_size,
        "priority_exponent": priority_exponent,
    }
    return Workload("replay", obs_type, sampled_rows, settings, covey_options={}, peers=("cpprb",))


_PPO_SETTINGS = make_ppo_settings(num_envs=64, rollout_steps=64, epochs=4, minibatches=4)
_SMALL_PPO_SETTINGS = make_ppo_settings(
    num_envs=8, rollout_steps=32, epochs=20, minibatches=1, learning_rate=1e-3, discount=0.98, gae_lambda=0.8
)
_MUJOCO_PPO_SETTINGS = make_ppo_settings(num_envs=16, rollout_steps=128, epochs=4, minibatches=8)
_ATARI_PPO_SETTINGS = make_ppo_settings(
    num_envs=8,
    rollout_steps=128,
    epochs=4,
    minibatches=4,
    learning_rate=2.5e-4,
    clip_range=0.1,
    entropy_weight=0.01,
    hidden=(),
)
_IMPALA_SETTINGS = {
    "num_envs": 64,
    "rollout_steps": 32,
    "minibatches": 2,
    "hidden": (64, 64),
    "activation": "tanh",
    "learning_rate": 2e-3,
    "discount": 0.99,
    "entropy_weight": 0.01,
}
_OFF_POLICY_SETTINGS = {
    "num_envs": 1,
    "hidden": (256, 256),
    "activation": "relu",
    "n_step": 1,
    "discount": 0.99,
}
_DQN_SETTINGS = _OFF_POLICY_SETTINGS | {
    "rollout_steps": 256,
    "updates_per_step": 0.5,
    "batch_size": 64,
    "warm_up": 1024,
    "replay_capacity": 100_000,
    "learning_rate": 2.3e-3,
    "target_period": 128,
    "epsilon": 0.04,
    "exploration_fraction": 0.16,
    # Stable-Baselines3 has neither double Q-learning nor a dueling network.
    "double_q": False,
    "duelling": False,
}
_SAC_SETTINGS = _OFF_POLICY_SETTINGS | {
    "rollout_steps": 32,
    "updates_per_step": 1.0,
    "batch_size": 256,
    "warm_up": 256,
    "replay_capacity": 1_000_000,
    "learning_rate": 1e-3,
}
# One update of 64 rows for each step of 16 envs, so that the overhead of a round dominates.
_SMALL_ROUND_SETTINGS = {
    "num_envs": 16,
    "rollout_steps": 1,
    "updates_per_step": 1 / 16,
    "batch_size": 64,
    "hidden": (64, 64),
    "warm_up": 1024,
    "replay_capacity": 100_000,
    "learning_rate": 1e-3,
}
_JAX_PEERS = ("Rejax", "bare JAX")

WORKLOADS = {
    "ppo-gym": Workload("ppo", "CartPole-v1", 409_600, _PPO_SETTINGS, {"workers": 2}),
    "ppo-jax": Workload("ppo", "jax/CartPole-v1", 2_048_000, _PPO_SETTINGS, {"workers": 0}, peers=("Rejax",)),
    "ppo-seeds": Workload(
        "ppo",
        "jax/CartPole-v1",
        512_000,
        _PPO_SETTINGS | {"seeds": list(range(10))},
        {"workers": 0},
        peers=("Rejax",),
    ),
    "ppo-small": Workload("ppo", "CartPole-v1", 51_200, _SMALL_PPO_SETTINGS, {"workers": 0}),
    "ppo-mujoco": Workload(
        "ppo", "HalfCheetah-v5", 163_840, _MUJOCO_PPO_SETTINGS, {"workers": 2, "chunks": 2}
    ),
    "ppo-pixels": Workload(
        "ppo",
        "PongNoFrameskip-v4",
        8_192,
        _ATARI_PPO_SETTINGS,
        {"workers": 2},
        peers=("SB3", "SBX"),
        peer_steps={"SBX": 3_072},
    ),
    "impala": Workload(
        "impala",
        "CartPole-v1",
        819_200,
        _IMPALA_SETTINGS,
        {"workers": 2, "chunks": 2},
        peers=("RLlib",),
        peer_steps={"RLlib": 204_800},
    ),
    "dqn": Workload(
        "dqn",
        "CartPole-v1",
        25_600,
        _DQN_SETTINGS,
        {"workers": 0, "lag": 1},
        peers=("Covey without lag", "RLlib", "SB3", "SBX"),
        peer_steps={"RLlib": 2_560},
    ),
    "sac": Workload(
        "sac",
        "Pendulum-v1",
        4_096,
        _SAC_SETTINGS,
        {"workers": 0},
        peers=("RLlib", "SB3", "SBX", "SBX stepwise"),
        peer_steps={"RLlib": 384, "SB3": 1_536},
    ),
    "small-rounds-dqn": Workload(
        "dqn", "jax/CartPole-v1", 640_000, _DQN_SETTINGS | _SMALL_ROUND_SETTINGS, {"workers": 0}, _JAX_PEERS
    ),
    "small-rounds-sac": Workload(
        "sac", "jax/Pendulum-v1", 320_000, _SAC_SETTINGS | _SMALL_ROUND_SETTINGS, {"workers": 0}, _JAX_PEERS
    ),
    "replay": make_replay_workload("floats", 20_000_000, capacity=1_000_000, batch_size=256),
    "replay-priorities": make_replay_workload(
        "floats", 4_000_000, capacity=1_000_000, batch_size=256, priority_exponent=0.6
    ),
    "replay-10M": make_replay_workload("floats", 20_000_000, capacity=10_000_000, batch_size=256),
    "replay-100k": make_replay_workload("floats", 20_000_000, capacity=100_000, batch_size=256),
    "replay-pixels": make_replay_workload("pixels", 500_000, capacity=100_000, batch_size=32),
}


# The workloads of features.py


def make_variant(base_name: str, env: str, steps: int, **overrides: Any) -> Workload:
    """Return `WORKLOADS[base_name]` with another env, length and settings, and without workers."""
    base = WORKLOADS[base_name]
    return base._replace(
        env=env, steps=steps, settings=base.settings | overrides, covey_options={"workers": 0}
    )


_MANY_ENVS_WORKLOAD = make_variant("ppo-gym", "MountainCar-v0", 393_216, num_envs=4096, rollout_steps=32)
UNTUNED_WORKLOADS = {
    "ppo, 8 envs": make_variant("ppo-gym", "MountainCar-v0", 30_720, num_envs=8),
    "ppo, 400 envs": make_variant("ppo-gym", "MountainCar-v0", 128_000, num_envs=400, rollout_steps=32),
    "ppo, 4,096 envs": _MANY_ENVS_WORKLOAD,
    "ppo, 4,096 envs, 2 workers": _MANY_ENVS_WORKLOAD._replace(covey_options={"workers": 2}),
    "ppo, 1,024 wide": make_variant("ppo-gym", "MountainCar-v0", 12_288, hidden=(1024, 1024)),
    "ppo, 8 leaves": make_variant("ppo-gym", "constant_envs:Leaves8-v0", 61_440),
    "ppo, 64 leaves": make_variant("ppo-gym", "constant_envs:Leaves64-v0", 20_480),
    "ppo, episodes of 1 step": make_variant("ppo-gym", "constant_envs:Episodes1-v0", 81_920),
    "ppo, episodes of 1M steps": make_variant("ppo-gym", "constant_envs:Episodes1000000-v0", 163_840),
    "dqn, 64 wide": make_variant("dqn", "LunarLander-v3", 8_192, hidden=(64, 64)),
    "dqn, 1,024 wide": make_variant("dqn", "LunarLander-v3", 2_048, hidden=(1024, 1024)),
    "sac, 64 wide": make_variant("sac", "Reacher-v5", 1_536, hidden=(64, 64)),
    "sac, 1,024 wide": make_variant("sac", "Reacher-v5", 384, hidden=(1024, 1024)),
}


# The runner's side of the protocol


def parse_runner_arguments() -> tuple[SimpleNamespace, dict[str, Any]]:
    """Return the workload and the options that the harness passed to this process.

    The workload has an attribute for each field of `Workload`, for each setting, and for `steps_per_round`.
    """
    fields, options = json.loads(sys.argv[1])
    workload = Workload(*fields)
    steps_per_round = workload.settings.get("num_envs", 0) * workload.settings.get("rollout_steps", 0)
    return SimpleNamespace(
        **workload._asdict(), **workload.settings, steps_per_round=steps_per_round
    ), options


def read_peak_memory_mb() -> float:
    # `getrusage` would return the parent process's peak if that was higher.
    status = Path("/proc/self/status").read_text()
    kilobytes = int(status.split("VmHWM:")[1].split()[0])
    return kilobytes / 1000


def report_measurement(
    first_update_time: float, step_count: int, seconds: float, mean_return: float | None
) -> None:
    """Print the result for the harness.

    Args:
        first_update_time: The `time.time()` at the end of the first update.
        step_count: The number of steps after the first update.
        seconds: The time that those steps took.
        mean_return: The mean return at the end of the run, if there is one.
    """
    measurement = Measurement(
        startup_seconds=first_update_time - float(os.environ[LAUNCH_TIME_VARIABLE]),
        steps_per_second=step_count / seconds,
        mean_return=mean_return,
        peak_memory_mb=read_peak_memory_mb(),
    )
    print(RESULT_PREFIX + json.dumps(measurement._asdict()), flush=True)


class UpdateTimer:
    """A log of when each update ended, which gives the throughput between the first and the last."""

    def __init__(self) -> None:
        self.updates: list[tuple[float, int]] = []  # the time, and the env steps so far

    def record_update(self, env_steps: int) -> None:
        self.updates.append((time.time(), env_steps))

    def report_measurement(self, mean_return: float | None) -> None:
        first_time, first_env_steps = self.updates[0]
        last_time, last_env_steps = self.updates[-1]
        report_measurement(first_time, last_env_steps - first_env_steps, last_time - first_time, mean_return)
