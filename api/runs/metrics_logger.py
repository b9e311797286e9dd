"""Aggregation of round results into the rows of metrics.jsonl."""

import statistics
import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from covey.core.errors import InputError
from covey.core.schema import from_record, storage_keys, to_record
from covey.distributed.interfaces import TIMING_METRICS, RoundResult, TrainingLoop
from covey.distributed.rollout.episode_stats import EPISODE_WINDOW

_CUMULATIVE_SUFFIX = "_so_far"  # marks an algorithm's metric as a running total, which is not averaged
_RESERVED_METRICS = {
    "env_steps",
    "seconds",
    "updates",
    "episodes",
    "mean_return",
    "mean_length",
    "steps_per_second",
    *TIMING_METRICS,
    "weight_bytes",
    "rollout_bytes",
    "gradient_bytes",
}


@storage_keys(
    episode_count="episodes",
    start_timestamp="started_at",
    elapsed_seconds="seconds",
    cost_totals="time_spent",
    cumulative_metrics="so_far",
    recent_returns="returns",
    recent_lengths="lengths",
)
@dataclass(frozen=True, kw_only=True)
class _LoggerSnapshot:
    """The part of a checkpoint that restores a `MetricsLogger`."""

    episode_count: int
    start_timestamp: float
    elapsed_seconds: float
    cost_totals: dict[str, float]
    cumulative_metrics: dict[str, float] = field(default_factory=dict)
    recent_returns: deque[float]
    recent_lengths: deque[int]


class MetricsLogger:
    """Builds rows of metrics, each from the rounds since the previous row and the last 100 episodes.

    Args:
        loop: The loop whose rounds are added.
        launch_time: The value of `time.perf_counter` when this process started or resumed the run.

    Attributes:
        episode_count: The number of training episodes that have ended.
        start_timestamp: The Unix time at which the run first started.
        startup_seconds: The time from `launch_time` to the end of the first round after it.
        cost_totals: The `*_seconds` and `*_bytes` metrics, summed over all rows.
        cumulative_metrics: The latest values of running totals, which every row repeats.
        extra_metrics: Evaluation results and values that a callback has logged, for the next row.
    """

    def __init__(self, loop: TrainingLoop, launch_time: float) -> None:
        self.episode_count = 0
        self.start_timestamp = time.time() - (time.perf_counter() - launch_time)
        self.startup_seconds: float | None = None
        self.cost_totals: Counter[str] = Counter()
        self.cumulative_metrics: dict[str, float] = {}
        self.extra_metrics: dict[str, float] = {}

        self._loop = loop
        self._launch_time = launch_time
        self._seconds_before_launch = 0.0  # nonzero in a resumed run
        self._first_round_time = launch_time
        self._first_round_steps = 0
        self._last_round_time = launch_time
        self._last_row_time = launch_time
        self._last_row_steps = 0
        self._unreported_rounds: list[RoundResult] = []
        self._recent_returns: deque[float] = deque(maxlen=EPISODE_WINDOW)
        self._recent_lengths: deque[int] = deque(maxlen=EPISODE_WINDOW)

    @property
    def elapsed_seconds(self) -> float:
        """The duration of the run, including the time before it was resumed."""
        return self._seconds_before_launch + time.perf_counter() - self._launch_time

    @property
    def mean_return(self) -> float | None:
        """The mean return of the last 100 episodes, or None until an episode has ended."""
        return statistics.fmean(self._recent_returns) if self._recent_returns else None

    @property
    def full_window_mean_return(self) -> float | None:
        """`mean_return`, or None until 100 episodes have ended: the first to end are biased to be short."""
        return self.mean_return if len(self._recent_returns) == EPISODE_WINDOW else None

    @property
    def steps_per_second(self) -> float | None:
        """The throughput since this launch, excluding start-up and the first round."""
        seconds = self._last_round_time - self._first_round_time
        return (self._loop.env_steps - self._first_round_steps) / seconds if seconds else None

    @property
    def steps_since_last_row(self) -> int:
        return self._loop.env_steps - self._last_row_steps

    @property
    def seconds_since_last_row(self) -> float:
        return time.perf_counter() - self._last_row_time

    @property
    def recent_returns(self) -> list[float]:
        """The returns of the last 100 episodes, oldest first."""
        return list(self._recent_returns)

    @property
    def max_recent_length(self) -> int | None:
        """The length of the longest of the last 100 episodes, or None until one has ended."""
        return max(self._recent_lengths, default=None)

    def add_round(self, result: RoundResult) -> None:
        self._last_round_time = result.end_time
        if self.startup_seconds is None:
            self.startup_seconds = result.end_time - self._launch_time
            self._first_round_time = result.end_time
            self._first_round_steps = self._loop.env_steps
        self._unreported_rounds.append(result)
        for name, values in _get_metric_values(result).items():
            if name.endswith(_CUMULATIVE_SUFFIX):
                self.cumulative_metrics[name] = values[-1]
        self.episode_count += (
            result.dispatch.episode_count if result.dispatch else len(result.episodes.returns)
        )
        self._recent_returns.extend(result.episodes.returns[-EPISODE_WINDOW:].tolist())
        self._recent_lengths.extend(result.episodes.lengths[-EPISODE_WINDOW:].tolist())

    def add_user_metric(self, name: str, value: float) -> None:
        """Add a value to the next row, unless Covey or the algorithm logs a metric of that name."""
        algorithm_metrics = self._unreported_rounds[-1].metrics if self._unreported_rounds else {}
        if name in _RESERVED_METRICS or name in algorithm_metrics:
            raise InputError(f"the run already logs a metric named {name}. Choose another name.")
        self.extra_metrics[name] = value

    def pop_row(self, min_interval_seconds: float) -> dict[str, Any] | None:
        """Aggregate the unreported rounds into a row.

        Returns:
            The row, or None if there are no such rounds, or they end less than `min_interval_seconds` after
            the previous row. The run's first row does not wait for the interval.
        """
        rounds = self._unreported_rounds
        interval_seconds = self._last_round_time - self._last_row_time
        is_first_row = not self._last_row_steps
        if not rounds or (interval_seconds < min_interval_seconds and not is_first_row):
            return None
        costs = _sum_costs(rounds)
        self.cost_totals.update(costs)
        row = {
            "env_steps": self._loop.env_steps,
            "seconds": self._seconds_before_launch + self._last_round_time - self._launch_time,
            "updates": self._loop.update_count,
            "episodes": self.episode_count,
            "mean_return": self.mean_return,
            "mean_length": statistics.fmean(self._recent_lengths) if self._recent_lengths else None,
            "steps_per_second": self.steps_since_last_row / interval_seconds,
            **costs,
            **_average_algorithm_metrics(rounds),
            **self.cumulative_metrics,
            **_average_info_fields(rounds),
            **self.extra_metrics,
        }
        self.extra_metrics = {}
        self._unreported_rounds = []
        self._last_row_time = self._last_round_time
        self._last_row_steps = self._loop.env_steps
        return row

    def snapshot(self) -> dict[str, Any]:
        """Return the state for a checkpoint. Call it just after `pop_row`, since it holds no rounds."""
        state = _LoggerSnapshot(
            episode_count=self.episode_count,
            start_timestamp=self.start_timestamp,
            elapsed_seconds=self.elapsed_seconds,
            cost_totals=dict(self.cost_totals),
            cumulative_metrics=dict(self.cumulative_metrics),
            recent_returns=self._recent_returns.copy(),
            recent_lengths=self._recent_lengths.copy(),
        )
        return to_record(state)

    def restore(self, record: dict[str, Any]) -> None:
        """Invert `snapshot`. The loop must have been restored first."""
        state = from_record(_LoggerSnapshot, record)
        self.episode_count = state.episode_count
        self.start_timestamp = state.start_timestamp
        self.cost_totals = Counter(state.cost_totals)
        self.cumulative_metrics = state.cumulative_metrics
        self._seconds_before_launch = state.elapsed_seconds
        self._recent_returns = state.recent_returns
        self._recent_lengths = state.recent_lengths
        self._last_row_steps = self._loop.env_steps


def _sum_costs(rounds: list[RoundResult]) -> Counter[str]:
    costs = Counter[str]()
    for result in rounds:
        costs.update(result.timings.to_metrics() | result.transfer_bytes)
    return costs


def _get_metric_values(result: RoundResult) -> dict[str, list[float]]:
    """Return each of the algorithm's metrics for the rounds of `result` that made an update."""
    if result.dispatch is not None:
        return result.dispatch.metrics
    return {name: [value] for name, value in result.metrics.items()}


def _average_algorithm_metrics(rounds: list[RoundResult]) -> dict[str, float]:
    """Average each metric over the rounds that made an update."""
    values_by_name = defaultdict[str, list[float]](list)
    for result in rounds:
        for name, values in _get_metric_values(result).items():
            values_by_name[name] += values
    means = {}
    for name, values in values_by_name.items():
        key = f"learner/{name}" if name in _RESERVED_METRICS else name  # a user's algorithm may use any name
        means[key] = statistics.fmean(values)
    return means


def _average_info_fields(rounds: list[RoundResult]) -> dict[str, float]:
    """Average each field of `log_info` over the steps that reported it."""
    means = {}
    for name in rounds[0].info_totals:
        total, count = np.sum([result.info_totals[name] for result in rounds], axis=0)
        if count:
            means[name] = float(total / count)
    return means
