"""Compare the time from launch to a solved task with that of Stable-Baselines3 and SBX.

    python benchmarks/time_to_solve.py [TASK ...]

It needs the box2d extra. Run it on an otherwise idle machine.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

from harness import RUNNERS_DIRECTORY, SYSTEMS, get_python, install_peer, make_runner_environment
from runners.run_time_to_solve import TASKS
from tables import print_header, print_row

LIBRARIES = {"Covey": "covey", "SB3": "stable_baselines3", "SBX": "sbx"}  # the module of each system
SEEDS = range(3)


class Trial(NamedTuple):
    seconds: float
    is_solved: bool
    env_steps: int


def run_trial(system: str, env_id: str, seed: int) -> Trial:
    """Train in a new process, with an empty compilation cache."""
    python = get_python(SYSTEMS[system].runner)
    script = RUNNERS_DIRECTORY / "run_time_to_solve.py"
    with tempfile.TemporaryDirectory() as directory:
        environment = make_runner_environment(cache_directory=directory)
        start_time = time.perf_counter()
        stdout = subprocess.check_output(
            [python, script, LIBRARIES[system], env_id, str(seed)], cwd=directory, env=environment
        )
        seconds = time.perf_counter() - start_time
    is_solved, env_steps = json.loads(stdout.splitlines()[-1])
    return Trial(seconds, is_solved, env_steps)


def format_seconds(trial: Trial) -> str:
    return f"{trial.seconds:.1f}" if trial.is_solved else f"{trial.seconds:.1f} (not solved)"


def benchmark_task(env_id: str) -> None:
    trials_by_system: dict[str, list[Trial]] = {system: [] for system in LIBRARIES}
    for seed in SEEDS:
        for system, trials in trials_by_system.items():
            trials.append(run_trial(system, env_id, seed))

    covey_seconds = statistics.median(trial.seconds for trial in trials_by_system["Covey"])
    for system, trials in trials_by_system.items():
        ratio = covey_seconds / statistics.median(trial.seconds for trial in trials)
        print_row(
            f"{TASKS[env_id].algorithm}, {env_id}",
            system,
            ", ".join(map(format_seconds, trials)),
            ", ".join(f"{trial.env_steps / 1000:.0f}" for trial in trials),
            "" if system == "Covey" else f"{ratio:.2f}",
        )


def main() -> None:
    install_peer("sb3")
    print_header("task", "system", "seconds by seed", "env steps, thousands", "Covey's share of the median")
    for env_id in sys.argv[1:] or TASKS:
        benchmark_task(env_id)


if __name__ == "__main__":
    main()
