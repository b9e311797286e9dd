"""The runs in format_1/, which release 0.1.0 wrote with: python stored_cases.py DIRECTORY

Each case has the directory of a run that stopped halfway, and `expected.safetensors`, the final policy of the
same run without a stop. This file uses only the public interface, so that it runs on any release. The runs
policy_only, prioritized_dqn and recurrent were written separately, with the settings in their config.toml.
"""

import contextlib
import json
import os
import shutil
import sys
from pathlib import Path

import gymnasium
import numpy as np

import covey
from stored_code import HALFWAY_STEPS

TOTAL_STEPS = 2 * HALFWAY_STEPS
OFFLINE_STEPS = 200  # two rounds of updates
DATA_FILE = "transitions.jsonl"

COMMON = {"steps": TOTAL_STEPS, "hidden": 4, "devices": 1, "log_every": 0, "tensorboard": False}
ONLINE = {"num_envs": 4, "chunks": 2, "rollout_steps": 8, "lag": 1}
ON_POLICY = ONLINE | {"epochs": 1, "minibatches": 2}
OFF_POLICY = ONLINE | {"warm_up": 32, "batch_size": 8, "replay_capacity": 80, "updates_per_step": 0.25}
PRIORITIZED = OFF_POLICY | {"priority_exponent": 0.6, "n_step": 3}
SWARM = OFF_POLICY | {"explore": "swarm", "search_depth": 12}
OFFLINE = {"steps": OFFLINE_STEPS, "data": DATA_FILE, "batch_size": 8, "eval_episodes": 1}

# By name: the algorithm, the env and the settings.
CASES = {
    "ppo": (
        "ppo",
        "stored_code:StatefulRandomWalkEnv",
        ON_POLICY | {"compress": {"weights": "quantize:8"}, "log_info": "cost", "tensorboard": True},
    ),
    "impala": ("impala", "jax/CartPole", ONLINE),
    "dqn_frames": ("dqn", "stored_code:make_frame_stack_env", PRIORITIZED | {"preprocess": {"*": "scale"}}),
    "dqn_vector_env": ("dqn", "stored_code:make_vector_env", PRIORITIZED),
    "sac": ("sac", "Pendulum-v1", OFF_POLICY),
    "apg": ("apg", "jax/Pendulum", ONLINE | {"compress": {"gradients": "top_k:0.5+quantize:8"}}),
    "bc": ("bc", "CartPole-v1", OFFLINE),
    "iql": ("iql", "CartPole-v1", OFFLINE),
    "private_bc": ("bc", "CartPole-v1", OFFLINE | {"noise_multiplier": 1.0}),
    "swarm_python": ("dqn", "CartPole-v1", SWARM),
    "swarm_jax": ("sac", "jax/MountainCarContinuous", SWARM),
    "learner_hosts": ("dqn", "CartPole-v1", PRIORITIZED | {"learner_hosts": 2}),
    "multi_agent": ("ppo", "stored_code:TwoAgentEnv", ON_POLICY),
    "user_subclass": (
        "stored_code:PenalizedPPO",
        "stored_code:RandomWalkEnv",
        ON_POLICY | {"network": "stored_code:TanhLayer", "optimizers": {"critic": {"weight_decay": 0.1}}},
    ),
    "user_algorithm": ("stored_code:Reinforce", "CartPole-v1", ONLINE),
}


def train_case(name, output_directory, stop_halfway):
    algorithm, env, settings = CASES[name]
    settings = COMMON | settings
    if stop_halfway and "data" in settings:
        settings |= {"steps": OFFLINE_STEPS // 2, "anneal_steps": OFFLINE_STEPS}
    elif stop_halfway:
        settings["callback"] = "stored_code:stop_halfway"  # so that rounds are in flight in the checkpoint
    return covey.train(algorithm, env, out=output_directory, workers=0, quiet=True, **settings)


def run_search(output_directory):
    return covey.plan("CartPole-v1", steps=400, walkers=4, out=output_directory, workers=0, quiet=True)


def write_crashed_run(output_directory):
    settings = COMMON | ON_POLICY | {"env_kwargs": {"failure_step": 20}, "workers": 0, "quiet": True}
    with contextlib.suppress(covey.EnvError):
        covey.train("ppo", "stored_code:RandomWalkEnv", out=output_directory, **settings)


def write_transitions():
    env = gymnasium.make("CartPole-v1", max_episode_steps=5)
    rng = np.random.default_rng(0)
    lines = []
    for episode in range(12):
        obs, _ = env.reset(seed=episode)
        for _ in range(5):
            action = int(rng.integers(2))
            next_obs, reward, terminated, truncated, _ = env.step(action)
            row = {"obs": obs.tolist(), "action": action, "reward": reward, "next_obs": next_obs.tolist()}
            row |= {"terminated": terminated, "truncated": truncated, "eps_id": episode}
            lines.append(json.dumps(row) + "\n")
            obs = next_obs
    Path(DATA_FILE).write_text("".join(lines))


def write_all_cases():
    write_transitions()
    for name in CASES:
        train_case(name, f"{name}/run", stop_halfway=True)
        train_case(name, "uninterrupted", stop_halfway=False)
        shutil.copy("uninterrupted/checkpoints/policy.safetensors", f"{name}/expected.safetensors")
        shutil.rmtree("uninterrupted")
    run_search("search/run")
    write_crashed_run("crash/run")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    write_all_cases()
