"""Keeping timings out of a private run's files, since they grow with the number of sampled episodes."""

from typing import Any

# A schedule by the clock would reveal timings too, so a private run counts this many rounds as a second.
ROUNDS_PER_SECOND = 10


def remove_timings(record: dict[str, Any]) -> dict[str, Any]:
    """Return a row of metrics, or a summary, without its durations and rates."""
    return {name: value for name, value in record.items() if not name.endswith(("seconds", "_per_second"))}


def clear_logger_timings(logger_record: dict[str, Any]) -> dict[str, Any]:
    """Return a snapshot of a `MetricsLogger` in which no time has passed."""
    return logger_record | {"seconds": 0.0, "time_spent": remove_timings(logger_record["time_spent"])}
