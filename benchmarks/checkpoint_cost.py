"""Measure the cost of a checkpoint with a full prioritized replay buffer of 1M rows.

    python benchmarks/checkpoint_cost.py

At the default interval the cost is below the noise. So runs that write a checkpoint every second alternate
with runs that write no periodic checkpoints. Run it on an otherwise idle machine.
"""

import statistics
import tempfile
from pathlib import Path

import covey
from covey.config.settings import RunSettings

REPLAY_CAPACITY = 1_000_000
REPEAT_COUNT = 3


def measure_run(checkpoint_every: float) -> tuple[float, int]:
    """Return the seconds that a run takes after its buffer is full, and the checkpoints in that time."""
    with tempfile.TemporaryDirectory() as output_directory:
        run = covey.train(
            "dqn",
            "jax/CartPole",
            steps=6 * REPLAY_CAPACITY,
            num_envs=256,
            rollout_steps=32,
            updates_per_step=0.004,
            priority_exponent=0.6,
            replay_capacity=REPLAY_CAPACITY,
            checkpoint_every=checkpoint_every,
            workers=0,
            log_every=0,
            out=output_directory,
            quiet=True,
        )
        last_manifest = max(Path(run.path, "checkpoints").glob("*.json"))
    checkpoint_count = int(last_manifest.stem.removeprefix("checkpoint-")) - 1  # without the final one
    fill_seconds = next(row["seconds"] for row in run.metrics if row["env_steps"] > REPLAY_CAPACITY)
    total_seconds = run.metrics[-1]["seconds"]
    return total_seconds - fill_seconds, round(checkpoint_count * (1 - fill_seconds / total_seconds))


def main() -> None:
    costs = []
    for _ in range(REPEAT_COUNT):
        seconds, checkpoint_count = measure_run(checkpoint_every=1)
        baseline_seconds, _ = measure_run(checkpoint_every=1e9)
        costs.append((seconds - baseline_seconds) / checkpoint_count)
    median_cost = statistics.median(costs)
    default_interval = RunSettings().checkpoint_every
    print(
        f"{median_cost:.3f} s a checkpoint ({min(costs):.3f} to {max(costs):.3f}): "
        f"{median_cost / default_interval:.2%} of {default_interval:g} s"
    )


if __name__ == "__main__":
    main()
