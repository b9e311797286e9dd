"""The status of a training run or a search, and the messages that it prints when it starts and ends."""

from collections.abc import Mapping
from enum import StrEnum
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # `covey status` imports this module, and must not import JAX
    from covey.config.deployment import Deployment

RECENT_ROW_COUNT = 60  # rows of metrics from which `covey status` takes a run's speed and bottleneck


class RunStatus(StrEnum):
    """The values of `status` in summary.json."""

    RUNNING = "running"  # only a search writes a summary before it ends
    DONE = "done"
    STOPPED = "stopped"  # by a callback
    INTERRUPTED = "interrupted"
    FAILED = "failed"


def format_start_message(headline: str, workload: str, deployment: Deployment, directory: object) -> str:
    """Format the message that a run prints before its first round.

    Args:
        headline: The first line, which names the task.
        workload: The size of the run, such as its steps and envs.
        deployment: Where it runs. Any hint about that follows on a line of its own.
        directory: Where it writes its results.
    """
    return f"{headline}\n{workload} {deployment}, writing to {directory}\n{deployment.hint}".strip()


def format_end_message(summary: Mapping[str, Any], details: str) -> str:
    """Format the outcome, step count and duration in a run's `summary`, followed by `details`."""
    outcome = "Reached the target" if summary.get("reached_target") else summary["status"].capitalize()
    return f"{outcome} after {summary['env_steps']:,} steps in {summary['seconds']:.1f} s: {details}"
