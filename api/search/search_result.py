"""The result of a search, and the records that its run directory stores."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from covey.core.pytree import PyTree
from covey.core.schema import storage_keys


@dataclass(frozen=True)
class Plan:
    """The best trajectory that `covey.plan` found.

    Attributes:
        path: The output directory. It is a string if it is a URL.
        best_return: The trajectory's return.
        summary: The content of summary.json.
        seed: The seed with which to reset the env before replaying `actions`.
        env_kwargs: The keyword arguments with which the env was created.
        actions: One action for each env step, in the form that `env.step` takes.
    """

    path: Path | str
    best_return: float
    summary: dict[str, Any] = field(repr=False)
    seed: int = field(repr=False)
    env_kwargs: dict[str, Any] = field(repr=False)
    actions: list[PyTree] = field(repr=False)


@storage_keys("env_steps", "seconds", "best_return", "best_length")
class SearchMetricsRow(NamedTuple):
    """A row of metrics.jsonl."""

    env_steps: int
    seconds: float
    best_return: float
    best_length: int  # in env steps


@storage_keys(
    "status",
    "env_steps",
    "seconds",
    "best_return",
    "best_length",
    "finished",
    "steps_per_second",
    "workers",
    "worker_restarts",
)
class SearchSummary(NamedTuple):
    """The content of summary.json."""

    status: str  # the value of a `RunStatus`
    env_steps: int
    seconds: float
    best_return: float
    best_length: int
    finished: bool  # whether the best path reaches the end of its episode
    steps_per_second: float | None
    workers: int
    worker_restarts: int


@storage_keys("seed", "env_kwargs", "actions", episode_return="return")
class Trajectory(NamedTuple):
    """The content of trajectory.json."""

    seed: int
    env_kwargs: dict[str, Any]
    episode_return: float
    actions: list[PyTree]
