"""Train with RL Zoo's PPO config for Acrobot, in Covey and in Stable-Baselines3.

    python benchmarks/rl_zoo.py

It also writes Covey's learning curve to docs/curve.svg.
"""

import subprocess
import tempfile

from harness import REPOSITORY_ROOT, RUNNERS_DIRECTORY, get_python, install_peer
from tables import print_header, print_row

import covey
from covey.reporting.charts import render_svg
from covey.reporting.run_groups import group_runs
from covey.reporting.run_loader import load_runs

CONFIG_PATH = REPOSITORY_ROOT / "examples/rl_zoo_acrobot.toml"
CURVE_PATH = REPOSITORY_ROOT / "docs/curve.svg"
COVEY_SEED_COUNT = 2
SB3_SEED_COUNT = 1


def measure_covey_returns() -> list[float]:
    """Train all seeds, write their learning curve, and return each seed's evaluation return."""
    with tempfile.TemporaryDirectory() as output_directory:
        runs = covey.train(
            CONFIG_PATH, seeds=range(COVEY_SEED_COUNT), log_every=0, out=output_directory, quiet=True
        )
        groups = group_runs(load_runs([output_directory]))
    CURVE_PATH.write_bytes(render_svg(groups, "env_steps", "mean_return", inches=(6, 2.6)))
    return [covey.evaluate(run, seed=seed).mean_return for seed, run in enumerate(runs)]


def measure_sb3_return(seed: int) -> float:
    script = RUNNERS_DIRECTORY / "run_sb3_rl_zoo.py"
    return float(subprocess.check_output([get_python("sb3"), script, str(seed)]))


def main() -> None:
    install_peer("sb3")
    returns_by_system = {
        "Covey": measure_covey_returns(),
        "Stable-Baselines3": [measure_sb3_return(seed) for seed in range(SB3_SEED_COUNT)],
    }
    print_header("system", "return by seed")
    for system, returns in returns_by_system.items():
        print_row(system, ", ".join(f"{value:.1f}" for value in returns))


if __name__ == "__main__":
    main()
