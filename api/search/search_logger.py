"""The logger that writes a search's progress and result to the console and the run directory."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import msgspec

from covey.core.credentials import redact_text, redact_value
from covey.core.errors import EnvError, RunError
from covey.core.schema import to_record
from covey.core.signals import defer_signals
from covey.distributed.swarm.search import Search
from covey.distributed.workers.stateless_pool import StatelessTaskPool
from covey.runs.progress_bar import ProgressBar, format_number
from covey.runs.run_directory import TRAJECTORY_FILE, RunDirectory
from covey.runs.status import RunStatus, format_end_message
from covey.search.search_result import Plan, SearchMetricsRow, SearchSummary, Trajectory

_LOG_INTERVAL_SECONDS = 1.0


class SearchLogger:
    """Reports a search's progress, and saves its best path.

    Args:
        search: The search, which the caller advances.
        task_pool: The pool that runs the search.
        run_directory: The output directory.
        progress_bar: The console output.
        seed: The seed with which the env was reset.
        env_kwargs: The keyword arguments with which the env was created.
        start_time: The `time.perf_counter()` at which the search started.
    """

    _summary: SearchSummary  # as last saved

    def __init__(
        self,
        search: Search,
        task_pool: StatelessTaskPool,
        run_directory: RunDirectory,
        progress_bar: ProgressBar,
        seed: int,
        env_kwargs: dict[str, Any],
        start_time: float,
    ) -> None:
        self._search = search
        self._task_pool = task_pool
        self._run_directory = run_directory
        self._progress_bar = progress_bar
        self._seed = seed
        self._env_kwargs = redact_value(env_kwargs)
        self._start_time = start_time
        # The time and step count after the first round. Throughput excludes it, because it may compile.
        self._throughput_baseline: tuple[float, int] | None = None
        self._steps_per_second: float | None = None
        self._last_log_time = 0.0
        self._last_save_time = 0.0
        self._replayed_return: float | None = None

    @contextlib.contextmanager
    def save_on_exit(self) -> Iterator[None]:
        """Save the best path and print the end message when the block exits, even by an exception."""
        status = RunStatus.FAILED
        try:
            yield
            status = RunStatus.DONE
        except KeyboardInterrupt:
            status = RunStatus.INTERRUPTED
            raise
        finally:
            with defer_signals():
                self._save_results(status)
                self._progress_bar.print_message(self._format_end_message())

    def record_progress(self, save_interval_seconds: float) -> None:
        """Update the throughput after a round, then log and save if either is due or the search is done."""
        now = time.perf_counter()
        env_steps = self._search.env_steps
        if self._throughput_baseline is None:
            self._throughput_baseline = (now, env_steps)
            self._last_log_time = now
        else:
            baseline_time, baseline_steps = self._throughput_baseline
            self._steps_per_second = (env_steps - baseline_steps) / (now - baseline_time)

        if now - self._last_log_time >= _LOG_INTERVAL_SECONDS or self._search.is_done:
            self._last_log_time = now
            row = self._make_metrics_row()
            self._run_directory.append_metrics_row(to_record(row))
            metric_text = f"best return {format_number(row.best_return)}"
            self._progress_bar.update(env_steps, metric_text, self._steps_per_second)
        if now - self._last_save_time >= save_interval_seconds or self._search.is_done:
            self._last_save_time = now
            self._save_results(RunStatus.RUNNING)

    def validate_best_path(self, replay: bool) -> None:
        """Check that the search found a path, and with `replay`, that a new env gives it the same return.

        The short probe before the search cannot detect every omission from an env's saved state.

        Raises:
            RunError: The best path is empty.
            EnvError: The replayed return differs. It then replaces the search's return in the saved files.
        """
        best = self._search.best
        if best.step_count == 0:
            raise RunError("the search found no path: `allowed` was False after every first action")
        if replay:
            self._replayed_return = self._search.replay_best_path()
        if self._replayed_return not in (None, best.episode_return):
            raise EnvError(
                f"the best path had the return {best.episode_return} in the search, but "
                f"{self._replayed_return} when replayed in a new env. Either the env's saved state is "
                "incomplete, or the env uses a global random number generator."
            )

    def make_plan(self) -> Plan:
        """Return the result, after the block of `save_on_exit`."""
        layout = self._search.action_transform.layout
        return Plan(
            path=self._run_directory.public_path,
            best_return=self._summary.best_return,
            summary=to_record(self._summary),
            seed=self._seed,
            env_kwargs=self._env_kwargs,
            actions=list(layout.iterate_rows(self._search.get_best_actions())),
        )

    def _make_metrics_row(self) -> SearchMetricsRow:
        best = self._search.best
        return SearchMetricsRow(
            env_steps=self._search.env_steps,
            seconds=time.perf_counter() - self._start_time,
            best_return=best.episode_return if self._replayed_return is None else self._replayed_return,
            best_length=best.step_count,
        )

    def _save_results(self, status: RunStatus) -> None:
        """Write the trajectory and the summary, and flush the metrics."""
        row = self._make_metrics_row()
        self._summary = SearchSummary(
            status=status.value,
            env_steps=row.env_steps,
            seconds=row.seconds,
            best_return=row.best_return,
            best_length=row.best_length,
            finished=self._search.best.is_episode_complete,
            steps_per_second=self._steps_per_second,
            workers=self._task_pool.worker_count,
            worker_restarts=self._task_pool.restart_count,
        )
        layout = self._search.action_transform.layout
        action_columns = [leaf.tolist() for leaf in self._search.get_best_actions()]
        actions = [layout.unflatten(leaves) for leaves in zip(*action_columns)]
        trajectory = Trajectory(self._seed, self._env_kwargs, row.best_return, actions)
        with defer_signals():
            content = msgspec.json.encode(to_record(trajectory), enc_hook=_to_json_value)
            self._run_directory.write(TRAJECTORY_FILE, content + b"\n")
            self._run_directory.write_summary(to_record(self._summary))
            if self._run_directory.metrics_rows:
                self._run_directory.flush_metrics()

    def _format_end_message(self) -> str:
        summary = self._summary
        episode = "a complete episode" if summary.finished else "an unfinished episode"
        details = (
            f"best return {format_number(summary.best_return)}, in {summary.best_length:,} steps of "
            f"{episode}. The actions are in {self._run_directory}/{TRAJECTORY_FILE}"
        )
        return format_end_message(to_record(summary), details)


def _to_json_value(value: Any) -> Any:
    """Convert an array to a list, and any other env argument that JSON cannot represent to its `repr`."""
    return value.tolist() if hasattr(value, "tolist") else redact_text(repr(value))
