"""Stable-Baselines3's counterparts of Covey's inference and resume commands, for features.py.

Usage:
    python run_sb3_command.py time-policy DIRECTORY WIDTH
    python run_sb3_command.py evaluate DIRECTORY
    python run_sb3_command.py save-checkpoint DIRECTORY REPLAY_CAPACITY
    python run_sb3_command.py resume DIRECTORY
"""

import json
import sys
import timeit

import numpy as np
import torch
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

ENV_ID = "MountainCar-v0"


def measure_seconds(function, call_count):
    """Return the median time of one call, with the faster of one and two threads."""
    medians = []
    for thread_count in (1, 2):
        torch.set_num_threads(thread_count)
        medians.append(np.median(timeit.repeat(function, number=call_count, repeat=3)))
    return min(medians) / call_count


def evaluate_model(model):
    evaluate_policy(model, make_vec_env(ENV_ID, n_envs=10), n_eval_episodes=100)


def time_policy(directory, width):
    """Save an untrained PPO model, and print the seconds for one action and for one evaluation."""
    model = PPO("MlpPolicy", ENV_ID, policy_kwargs={"net_arch": [width, width]})
    model.save(f"{directory}/ppo")
    obs = np.zeros(2, np.float32)
    call_seconds = measure_seconds(lambda: model.predict(obs, deterministic=True), call_count=1000)
    eval_seconds = measure_seconds(lambda: evaluate_model(model), call_count=1)
    print(json.dumps([call_seconds, eval_seconds]))


def evaluate_saved_model(directory):
    evaluate_model(PPO.load(f"{directory}/ppo"))


def save_checkpoint(directory, replay_capacity):
    """Save an untrained DQN model, with a replay buffer that is marked as full."""
    model = DQN("MlpPolicy", ENV_ID, buffer_size=replay_capacity, policy_kwargs={"net_arch": [256, 256]})
    model.replay_buffer.full = True
    model.save(f"{directory}/dqn")
    model.save_replay_buffer(f"{directory}/replay_buffer")


def resume_training(directory):
    model = DQN.load(f"{directory}/dqn", make_vec_env(ENV_ID))
    model.load_replay_buffer(f"{directory}/replay_buffer")
    model.learn(128, reset_num_timesteps=False)


def main():
    match sys.argv[1:]:
        case ["time-policy", directory, width]:
            time_policy(directory, int(width))
        case ["evaluate", directory]:
            evaluate_saved_model(directory)
        case ["save-checkpoint", directory, replay_capacity]:
            save_checkpoint(directory, int(replay_capacity))
        case ["resume", directory]:
            resume_training(directory)
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
