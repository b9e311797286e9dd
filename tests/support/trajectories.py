"""Running `covey.plan` in this process, and reading and replaying its trajectory."""

import json
from pathlib import Path

import numpy as np

import covey
from processes import read_summary


def run_search(env, **overrides):
    return covey.plan(env, **{"workers": 0, "quiet": True} | overrides)


def read_trajectory(run_directory="run"):
    return json.loads(Path(run_directory, "trajectory.json").read_text())


def replay_trajectory(make_env, run_directory="run"):
    """Replay as the manual describes, and return the return. The episode must end as the summary says."""
    trajectory = read_trajectory(run_directory)
    env = make_env(**trajectory["env_kwargs"])
    env.reset(seed=trajectory["seed"])
    total_reward = 0.0
    done = False
    for action in trajectory["actions"]:
        assert not done, "the trajectory continues after the end of its episode"
        _, reward, terminated, truncated, _ = env.step(np.array(action, env.action_space.dtype)[()])
        total_reward += float(reward)
        done = terminated or truncated
    assert done == read_summary(run_directory)["finished"]
    return total_reward
