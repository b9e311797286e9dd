"""Train Stable-Baselines3 with RL Zoo's PPO config for Acrobot, and print the mean return of 100 episodes.

Usage: python run_sb3_rl_zoo.py SEED
"""

import sys

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize


def main():
    torch.set_num_threads(1)
    seed = int(sys.argv[1])
    envs = VecNormalize(make_vec_env("Acrobot-v1", 16, seed=seed), gamma=0.99)
    model = PPO("MlpPolicy", envs, n_steps=256, gae_lambda=0.94, gamma=0.99, n_epochs=4, seed=seed)
    model.learn(1_000_000)
    envs.training = False  # freeze the normalization statistics
    mean_return, _ = evaluate_policy(model, envs, 100)
    print(mean_return)


if __name__ == "__main__":
    main()
