"""Measure dataset reading against RLlib, the returns of BC and IQL, and the return at each privacy ε.

    python benchmarks/offline.py [reading] [returns] [privacy]

It needs the data and privacy extras.
"""

import json
import statistics
import subprocess
import tempfile
from typing import NamedTuple

from harness import RUNNERS_DIRECTORY, get_python, install_peer
from tables import print_header, print_row, run_sections

import covey


class DatasetSpec(NamedTuple):
    obs_shape: list[int]
    line_count: int
    is_compressed: bool  # RLlib compresses observations by default


DATASETS = {
    "4 floats": DatasetSpec([4], 500, is_compressed=True),
    "4 floats, ten times as many": DatasetSpec([4], 5000, is_compressed=True),
    "17 floats as text": DatasetSpec([17], 200, is_compressed=False),
    "376 floats": DatasetSpec([376], 100, is_compressed=True),
    "84×84×4 bytes": DatasetSpec([84, 84, 4], 40, is_compressed=True),
}
REPEAT_COUNT = 3
PRIVACY_EPSILONS = (0.1, 0.3, 1, 3, 8, None)


def run_dataset_command(runner, command, directory, spec):
    """Run a command of `run_dataset_io.py` with the runner's Python, and return its stdout."""
    arguments = [RUNNERS_DIRECTORY / "run_dataset_io.py", command, directory, json.dumps(spec._asdict())]
    return subprocess.check_output([get_python(runner), *arguments], stderr=subprocess.DEVNULL)


def benchmark_reading():
    print_header("observations", "rows", "Covey, rows/s", "RLlib", "lead")
    install_peer("rllib")
    for label, spec in DATASETS.items():
        row_counts = set()
        speeds = {"covey": [], "rllib": []}
        with tempfile.TemporaryDirectory() as directory:
            run_dataset_command("rllib", "write", directory, spec)
            for _ in range(REPEAT_COUNT):
                for runner in speeds:
                    stdout = run_dataset_command(runner, f"read-{runner}", directory, spec)
                    row_count, seconds = json.loads(stdout)
                    row_counts.add(row_count)
                    speeds[runner].append(row_count / seconds)
        (row_count,) = row_counts  # both readers must return every row
        covey_speed = statistics.median(speeds["covey"])
        rllib_speed = statistics.median(speeds["rllib"])
        print_row(
            label,
            f"{row_count:,}",
            f"{covey_speed:,.0f}",
            f"{rllib_speed:,.0f}",
            f"{covey_speed / rllib_speed:.2f}×",
        )


def train_quietly(algorithm, env, data_directory, **settings):
    """Train in a hidden subdirectory of `data_directory`, which dataset discovery skips."""
    output_directory = tempfile.mkdtemp(dir=data_directory, prefix=".")
    return covey.train(algorithm, env, out=output_directory, quiet=True, **settings)


def measure_offline_returns(algorithm, env, data_directory, seed_count=5, **settings):
    """Train on the datasets in `data_directory` with each seed, and return a cell with the mean returns."""
    returns = []
    for seed in range(seed_count):
        run = train_quietly(algorithm, env, data_directory, data=data_directory, seed=seed, **settings)
        returns.append(covey.evaluate(run, seed=seed).mean_return)
    return ", ".join(f"{mean_return:.0f}" for mean_return in returns)


def benchmark_expert_data():
    """Clone a trained policy from its own episodes."""
    env = "CartPole-v1"
    with tempfile.TemporaryDirectory() as directory:
        expert_run = train_quietly("ppo", env, directory)
        covey.record(expert_run, episodes=20, sample=True, out=f"{directory}/logs")
        data_return = covey.evaluate(expert_run, episodes=20, sample=True).mean_return
        returns = measure_offline_returns("bc", env, directory)
        print_row(f"{env}: 20 episodes of PPO", f"{data_return:.0f}", "bc", returns)


def benchmark_mixed_data():
    """Learn from episodes of mixed quality, recorded throughout a training run."""
    env = "Pendulum-v1"
    with tempfile.TemporaryDirectory() as directory:
        data_returns = []

        def record_episodes(moment):
            settings = {"env": env, "episodes": 20, "sample": True, "seed": moment.env_steps}
            covey.record(moment.policy, out=f"{directory}/{moment.env_steps}", **settings)
            data_returns.append(covey.evaluate(moment.policy, **settings).mean_return)

        train_quietly("ppo", env, directory, steps=100_000, callback=record_episodes, callback_every=10_000)
        label = f"{env}: 20 episodes from each of {len(data_returns)} moments of a PPO run"
        for algorithm in ("bc", "iql"):
            returns = measure_offline_returns(algorithm, env, directory)
            print_row(label, f"{statistics.mean(data_returns):.0f}", algorithm, returns)


def benchmark_returns():
    print_header("data", "its mean return", "algorithm", "return by seed")
    benchmark_expert_data()
    benchmark_mixed_data()


def benchmark_privacy():
    env = "jax/Acrobot"
    print_header("ε", "200 episodes: return by run", "2,000 episodes")
    with tempfile.TemporaryDirectory() as small_directory, tempfile.TemporaryDirectory() as large_directory:
        episode_counts = {small_directory: 200, large_directory: 2000}
        expert_run = train_quietly("ppo", env, small_directory)
        for directory, episode_count in episode_counts.items():
            covey.record(expert_run, episodes=episode_count, sample=True, out=f"{directory}/logs")
        for epsilon in PRIVACY_EPSILONS:
            cells = [
                measure_offline_returns(
                    "bc", env, directory, seed_count=3, privacy_epsilon=epsilon, eval_every=10**6
                )
                for directory in episode_counts
            ]
            print_row("not private" if epsilon is None else epsilon, *cells)


if __name__ == "__main__":
    run_sections(__doc__, reading=benchmark_reading, returns=benchmark_returns, privacy=benchmark_privacy)
