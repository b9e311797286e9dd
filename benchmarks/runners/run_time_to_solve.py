"""Train until an evaluation reaches the task's target return, and print [is solved, env steps].

Usage: python run_time_to_solve.py covey|stable_baselines3|sbx ENV_ID SEED

Covey uses its preset, and the peers use RL Zoo's settings. Each function imports its own library, since they
are in different virtual environments.
"""

import importlib
import json
import sys
import tempfile
from typing import Any, NamedTuple

EVAL_EPISODES = 10


class Task(NamedTuple):
    algorithm: str
    target_return: float
    eval_every: int  # in env steps
    peer_max_steps: int  # also the length of the peers' schedules
    peer_num_envs: int
    peer_kwargs: dict[str, Any]


TASKS = {
    "LunarLander-v3": Task(
        algorithm="ppo",
        target_return=200,
        eval_every=65_536,
        peer_max_steps=1_000_000,
        peer_num_envs=16,
        peer_kwargs={
            "n_steps": 1024,
            "batch_size": 64,
            "gae_lambda": 0.98,
            "gamma": 0.999,
            "n_epochs": 4,
            "ent_coef": 0.01,
        },
    ),
    "Acrobot-v1": Task(
        algorithm="dqn",
        target_return=-100,
        eval_every=4_096,
        peer_max_steps=100_000,
        peer_num_envs=1,
        peer_kwargs={
            "learning_rate": 6.3e-4,
            "batch_size": 128,
            "buffer_size": 50_000,
            "learning_starts": 0,
            "gamma": 0.99,
            "target_update_interval": 250,
            "train_freq": 4,
            "gradient_steps": -1,
            "policy_kwargs": {"net_arch": [256, 256]},
            "exploration_fraction": 0.12,
            "exploration_final_eps": 0.1,
        },
    ),
    "Pendulum-v1": Task(
        algorithm="sac",
        target_return=-200,
        eval_every=1_024,
        peer_max_steps=20_000,
        peer_num_envs=1,
        peer_kwargs={"learning_rate": 1e-3},
    ),
}


def solve_with_covey(env_id, seed):
    import covey

    task = TASKS[env_id]
    with tempfile.TemporaryDirectory() as output_directory:
        run = covey.train(
            task.algorithm,
            env_id,
            seed=seed,
            target_return=task.target_return,
            eval_every=task.eval_every,
            eval_episodes=EVAL_EPISODES,
            out=output_directory,
            quiet=True,
        )
    return run.summary["reached_target"], run.summary["env_steps"]


def solve_with_peer(library_name, env_id, seed):
    import torch
    from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
    from stable_baselines3.common.env_util import make_vec_env

    from workloads import NO_RENDER_KWARGS

    task = TASKS[env_id]
    torch.set_num_threads(1 if task.algorithm == "ppo" else 2)
    algorithm_class = getattr(importlib.import_module(library_name), task.algorithm.upper())
    training_envs = make_vec_env(env_id, task.peer_num_envs, seed=seed, env_kwargs=NO_RENDER_KWARGS)
    model = algorithm_class("MlpPolicy", training_envs, seed=seed, device="cpu", **task.peer_kwargs)
    eval_callback = EvalCallback(
        make_vec_env(env_id, EVAL_EPISODES, seed=1000, env_kwargs=NO_RENDER_KWARGS),
        StopTrainingOnRewardThreshold(task.target_return),
        n_eval_episodes=EVAL_EPISODES,
        eval_freq=task.eval_every // task.peer_num_envs,
        verbose=0,
    )
    model.learn(task.peer_max_steps, eval_callback)
    return bool(eval_callback.best_mean_reward >= task.target_return), model.num_timesteps


def main():
    library_name, env_id, seed = sys.argv[1:]
    if library_name == "covey":
        result = solve_with_covey(env_id, int(seed))
    else:
        result = solve_with_peer(library_name, env_id, int(seed))
    print(json.dumps(result))


if __name__ == "__main__":
    main()
