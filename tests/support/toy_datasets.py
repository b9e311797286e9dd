"""CartPole datasets from a linear expert policy."""

import json
from pathlib import Path

import gymnasium
import numpy as np

CARTPOLE_SPACES = {"observation_space": "Box(-inf, inf, (4,), float32)", "action_space": "Discrete(2)"}


def select_expert_action(obs):
    return int(obs @ [0.1, 0.3, 3, 1] > 0)


def write_cartpole_dataset(path="log.jsonl", episode_count=20, max_steps=30, flip_probability=0.2, offset=0):
    """Write JSON lines of the expert's actions, with `offset` added to the observations, and return the path.

    The env executes the opposite action with `flip_probability`, so that the dataset contains recoveries.
    """
    env = gymnasium.make("CartPole-v1", max_episode_steps=max_steps)
    rng = np.random.default_rng(0)
    lines = []
    for episode in range(episode_count):
        obs, _ = env.reset(seed=episode)
        done = False
        while not done:
            action = select_expert_action(obs)
            executed_action = 1 - action if rng.random() < flip_probability else action
            next_obs, reward, terminated, truncated, _ = env.step(executed_action)
            row = {
                "obs": (obs + offset).tolist(),
                "action": action,
                "reward": reward,
                "eps_id": episode,
                "next_obs": (next_obs + offset).tolist(),
                "terminated": terminated,
                "truncated": truncated,
            }
            lines.append(json.dumps(row) + "\n")
            obs = next_obs
            done = terminated or truncated
    Path(path).write_text("".join(lines))
    return str(path)
