"""Measure the return that each algorithm reaches with its presets or defaults.

    python benchmarks/returns.py [NAME ...] [--seeds N]

Each figure is the mean return of 100 greedy episodes, for one seed.
"""

import tempfile
from typing import NamedTuple

from tables import make_parser, print_header, print_row

import covey


class Task(NamedTuple):
    algorithm: str
    env: str
    steps: int
    target_return: float | None = None  # None for an env without a preset, which tests the defaults
    lag: int | None = None
    seed_count: int = 5  # fewer if a run takes minutes, or has no target


TASKS = [
    Task("ppo", "CartPole-v1", 100_000, 475),
    Task("ppo", "jax/CartPole", 100_000, 475),
    Task("ppo", "Acrobot-v1", 500_000, -90),
    Task("ppo", "Pendulum-v1", 300_000, -200),
    Task("ppo", "LunarLander-v3", 1_000_000, 220),
    Task("ppo", "Hopper-v5", 1_000_000, 2_000, seed_count=1),
    Task("ppo", "InvertedDoublePendulum-v5", 300_000, seed_count=2),
    Task("ppo", "FrozenLake-v1", 300_000, seed_count=2),
    Task("ppo", "gymnax/Breakout-MinAtar", 10_000_000, 25, seed_count=1),
    Task("impala", "CartPole-v1", 500_000, 475, lag=1),
    Task("impala", "CartPole-v1", 500_000, 475, lag=4),
    Task("impala", "jax/Acrobot", 1_000_000, seed_count=2),
    Task("impala", "FrozenLake-v1", 300_000, seed_count=2),
    Task("dqn", "CartPole-v1", 100_000, 475),
    Task("dqn", "Acrobot-v1", 100_000, -90),
    Task("dqn", "MountainCar-v0", 150_000, -120),
    Task("dqn", "FrozenLake-v1", 100_000, seed_count=2),
    Task("dqn", "LunarLander-v3", 200_000, seed_count=2),
    Task("sac", "Pendulum-v1", 20_000, -175),
    Task("sac", "HalfCheetah-v5", 1_000_000, 8_500, seed_count=1),
    Task("sac", "InvertedPendulum-v5", 20_000, seed_count=2),
    Task("sac", "Reacher-v5", 20_000, seed_count=2),
]


def measure_return(task: Task, seed: int) -> float:
    with tempfile.TemporaryDirectory() as output_directory:
        run = covey.train(
            task.algorithm,
            task.env,
            steps=task.steps,
            lag=task.lag,
            seed=seed,
            out=output_directory,
            quiet=True,
        )
    return covey.evaluate(run, seed=seed).mean_return


def format_return(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 10 else f"{value:.2f}"


def benchmark_task(task: Task, seed_count: int) -> None:
    returns = [measure_return(task, seed) for seed in range(seed_count)]
    target_cells = ("", "")
    if task.target_return is not None:
        success_count = sum(value >= task.target_return for value in returns)
        target_cells = (str(task.target_return), f"{success_count} of {seed_count}")
    label = task.algorithm if task.lag is None else f"{task.algorithm}, lag {task.lag}"
    print_row(label, task.env, f"{task.steps:,}", ", ".join(map(format_return, returns)), *target_cells)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="run only these algorithms, envs or algorithm:env pairs"
    )
    parser.add_argument("--seeds", type=int, help="the number of seeds, instead of each task's own")
    args = parser.parse_args()
    print_header("algorithm", "env", "steps", "return by seed", "target", "reached")
    for task in TASKS:
        task_names = {task.algorithm, task.env, f"{task.algorithm}:{task.env}"}
        if not args.names or task_names.intersection(args.names):
            benchmark_task(task, args.seeds or task.seed_count)


if __name__ == "__main__":
    main()
