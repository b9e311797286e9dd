"""Console output: a line that updates in place on a terminal, and plain lines anywhere else."""

import datetime
import os
import sys
import time
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.text import Text

_LIVE_INTERVAL_SECONDS = 0.5
_PLAIN_INTERVAL_SECONDS = 5.0


class ProgressBar:
    """Prints a run's progress and messages, unless `quiet`. The live line shows inside its `with` block."""

    def __init__(self, total_steps: int, quiet: bool) -> None:
        self._total_steps = total_steps
        self._quiet = quiet
        self._next_update_time = 0.0
        self._live_display: Live | None = None
        console = Console(quiet=quiet, soft_wrap=True)
        if not quiet and sys.stdout.isatty() and console.is_interactive:
            self._live_display = Live(console=console, auto_refresh=False, transient=True)

    def __enter__(self) -> Self:
        if self._live_display:
            self._live_display.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live_display:
            self._live_display.stop()

    @property
    def is_update_due(self) -> bool:
        """Whether the refresh interval has passed. A caller that could update very often checks it first."""
        return time.monotonic() >= self._next_update_time

    def update(self, steps: int, metric_text: str, steps_per_second: float | None) -> None:
        """Show the fraction done, the step count, `metric_text`, the speed and the time left."""
        columns = [f"{min(steps / self._total_steps, 1):4.0%}", f"{steps:,} steps", metric_text]
        if steps_per_second:
            remaining_steps = max(self._total_steps - steps, 0)
            remaining_time = datetime.timedelta(seconds=round(remaining_steps / steps_per_second))
            columns += [f"{steps_per_second:,.0f} steps/s", f"{remaining_time} left"]
        line = "  ".join(columns)
        if self._live_display:
            self._next_update_time = time.monotonic() + _LIVE_INTERVAL_SECONDS
            self._live_display.update(Text(line, no_wrap=True, overflow="ellipsis"), refresh=True)
        elif self.is_update_due:
            self._next_update_time = time.monotonic() + _PLAIN_INTERVAL_SECONDS
            self.print_message(line)

    def print_message(self, message: str) -> None:
        if not self._quiet:
            print_line(message)


def print_line(line: str) -> None:
    """Print to stdout. If that is closed, as by `head` or a lost terminal, discard this and later output."""
    try:
        print(line, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def format_number(value: float | None) -> str:
    """Format a metric with one decimal, or with three significant digits below 10. None is a dash."""
    if value is None:
        return "-"
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"
