"""The driver of one training run, from restoring its checkpoint to writing its summary."""

import contextlib
import logging
import math
import shlex
import sys
from collections.abc import Generator, Iterator
from typing import Any

from covey.config.privacy_accountant import is_private
from covey.core.errors import ClusterLostError, InputError, LearnerLostError
from covey.core.signals import allow_signals, defer_signals
from covey.core.storage import StorageError
from covey.distributed.interfaces import DispatchLimit, RoundResult, TrainingLoop
from covey.experiments.experiment import Experiment
from covey.experiments.serialization import get_unstored_arguments, to_config
from covey.inference.policy import Policy
from covey.inference.run import Run
from covey.runs.metrics_logger import MetricsLogger
from covey.runs.progress_bar import ProgressBar
from covey.runs.run_directory import CRASH_FILE, SUMMARY_FILE, RunDirectory
from covey.runs.status import RunStatus
from covey.training.callbacks import CallbackRunner
from covey.training.checkpoint_manager import CheckpointManager
from covey.training.privacy_budget import PrivacyBudget
from covey.training.private_timings import remove_timings
from covey.training.summary import build_summary, format_returns, format_training_end, format_training_start

# Minimum rows in metrics.jsonl, regardless of `log_every`, so that a short run has a learning curve too.
_MIN_ROW_COUNT = 100

logger = logging.getLogger("covey")


class Trainer:
    """Iterates over a `TrainingLoop`, and between rounds logs metrics, runs callbacks and checkpoints.

    Args:
        experiment: What to train.
        loop: The loop that was built for the experiment.
        directory: The run's directory, already locked.
        launch_time: The value of `time.perf_counter` from which this launch is timed.
        shares_compilation_with: The trainer of another seed, whose compiled evaluator is reused.
    """

    def __init__(
        self,
        experiment: Experiment,
        loop: TrainingLoop,
        directory: RunDirectory,
        launch_time: float,
        shares_compilation_with: Trainer | None = None,
    ) -> None:
        self.experiment = experiment
        self.loop = loop
        self.directory = directory
        self.metrics_logger = MetricsLogger(loop, launch_time)
        self.callback_runner: CallbackRunner = CallbackRunner(
            experiment,
            loop,
            self.metrics_logger,
            lambda reason: self.checkpoint_manager.fault_stats.record_inexact_reason(reason),
            shares_compilation_with.callback_runner if shares_compilation_with else None,
        )
        self.checkpoint_manager = CheckpointManager(
            experiment, loop, self.metrics_logger, self.callback_runner, directory
        )
        self._settings = experiment.run_settings
        self._progress_bar = ProgressBar(self._settings.steps, self._settings.quiet)
        self._privacy_budget: PrivacyBudget | None = None
        self._summary: dict[str, Any] = {}

    def train(self, is_resumed: bool, learner_restarts: int = 0) -> Run:
        """Run to the end. `learner_restarts` counts those since the checkpoint that is resumed."""
        with contextlib.closing(self.iterate_rounds(is_resumed, learner_restarts)) as rounds:
            for _ in rounds:
                pass
        return self.get_result()

    def iterate_rounds(self, is_resumed: bool, learner_restarts: int = 0) -> Generator[RoundResult]:
        """Run to the end, yielding after each round. Closing the generator early interrupts the run."""
        is_restored = is_resumed and self.checkpoint_manager.restore()
        self.checkpoint_manager.fault_stats.learner_restarts += learner_restarts
        self._load_privacy_budget(is_restored)
        self._resume_callbacks()
        if self._is_finished:
            self._finish_completed_run()
            return

        self._prepare_directory(is_restored)
        resumed_step = self.loop.env_steps if is_resumed else None
        self._progress_bar.print_message(format_training_start(self.experiment, self.directory, resumed_step))
        try:
            yield from self._iterate_rounds()
        except LearnerLostError:  # the caller restarts the learner, or else calls `report_failure`
            self.checkpoint_manager.wait_for_write()
            raise
        except BaseException as error:
            self.report_failure(error)
            raise
        with defer_signals():
            self.directory.remove(CRASH_FILE)
            self._write_summary()
        self._warn_of_missing_info_keys()

    def get_result(self) -> Run:
        """Return the result of a run that has finished."""
        return Run(
            path=self.directory.public_path,
            summary=self._summary,
            policy=Policy.from_experiment(self.experiment, self.loop.weights),
            metrics=self.directory.metrics_rows,
            config=to_config(self.experiment),
            unstored_arguments=get_unstored_arguments(self.experiment),
        )

    def report_failure(self, error: BaseException) -> None:
        """Write the summary and any crash file of a run that `error` has ended, and print how to continue."""
        status = RunStatus.FAILED if isinstance(error, Exception) else RunStatus.INTERRUPTED
        quoted_path = shlex.quote(str(self.directory))
        with defer_signals():
            with _log_secondary_errors():
                self._write_summary(status)
                if not isinstance(error, LearnerLostError) and self.checkpoint_manager.save_crash_report(
                    error
                ):
                    self._progress_bar.print_message(
                        f"To reproduce the error in a debugger: covey debug {quoted_path}"
                    )
            self._progress_bar.print_message(f"To continue: covey resume {quoted_path}")

    @property
    def _is_finished(self) -> bool:
        return (
            self.loop.env_steps >= self._settings.steps
            or self.callback_runner.state.is_stop_requested
            or self.callback_runner.has_reached_target
            or self._is_privacy_budget_exhausted
        )

    # Before the first round

    def _resume_callbacks(self) -> None:
        """Repeat the evaluation or callback that was interrupted, if the checkpoint has one pending."""
        state = self.callback_runner.state
        if state.evaluation_changes:
            self.checkpoint_manager.fault_stats.record_inexact_reason(
                f"evaluations changed {', '.join(state.evaluation_changes)}, which the training envs share, "
                "and a resumed run does not repeat those changes"
            )
        # A retried job, which has the setting `resume`, stays stopped. `covey resume` asks for more rounds.
        if not self._settings.resume:
            state.is_stop_requested = False
        if state.pending_metrics is not None:
            self._run_callbacks(state.pending_metrics)
            self.directory.update_last_metrics_row(self.metrics_logger.extra_metrics)
            self.metrics_logger.extra_metrics = {}

    def _prepare_directory(self, is_restored: bool) -> None:
        self.directory.write_config(to_config(self.experiment))
        self.directory.remove(SUMMARY_FILE)
        if not is_restored:
            self.directory.truncate_metrics(0)
        if self._settings.tensorboard:
            self.directory.start_event_file(self.metrics_logger.elapsed_seconds)

    # Rounds

    def _iterate_rounds(self) -> Iterator[RoundResult]:
        deployment = self.experiment.deployment
        running_loop = self.loop.run(
            deployment.max_worker_count,
            self._settings.address,
            deployment.resource_request,
            defer_signals,
            self._get_dispatch_limit,
        )
        with running_loop as rounds, self._progress_bar:
            try:
                for result in rounds:
                    self._process_round(result)
                    if self.experiment.has_round_hooks and self._is_finished:
                        break
                    if self.checkpoint_manager.is_checkpoint_due:
                        self._start_checkpoint()
                    yield result
            except LearnerLostError:
                raise
            except BaseException:
                with _log_secondary_errors():
                    self._save_final_checkpoint()  # before the workers shut down, since SIGKILL may follow
                raise
            self._save_final_checkpoint()

    def _process_round(self, result: RoundResult) -> None:
        settings = self._settings
        self._charge_privacy_budget()
        self.metrics_logger.add_round(result)
        if not settings.eval_every:
            self._update_best_weights(result)
        has_evaluated = self.experiment.has_round_hooks and self._run_callbacks(result.metrics)
        if (
            has_evaluated
            or self._privacy_budget
            or self.metrics_logger.steps_since_last_row >= settings.steps / _MIN_ROW_COUNT
        ):
            self._log_metrics(min_interval_seconds=0)
        else:
            self._log_metrics(settings.log_every)
        self.checkpoint_manager.raise_write_error()

    def _update_best_weights(self, result: RoundResult) -> None:
        if result.dispatch is None:
            self.checkpoint_manager.update_best_weights(self.metrics_logger.full_window_mean_return)
        else:
            self.checkpoint_manager.update_best_weights(
                result.dispatch.best_return, result.dispatch.get_best_weights
            )

    def _get_dispatch_limit(self) -> DispatchLimit:
        """Return when the next row of metrics, evaluation, callback or checkpoint is due."""
        settings = self._settings
        metrics_logger = self.metrics_logger
        last_row_steps = self.loop.env_steps - metrics_logger.steps_since_last_row
        row_steps = last_row_steps + math.ceil(settings.steps / _MIN_ROW_COUNT)
        return DispatchLimit(
            env_steps=min(row_steps, self.callback_runner.next_due_step),
            seconds=min(
                settings.log_every - metrics_logger.seconds_since_last_row, settings.checkpoint_every
            ),
            target_return=None if settings.eval_every else settings.target_return,
            recent_returns=metrics_logger.recent_returns,
        )

    def _run_callbacks(self, metrics: dict[str, float]) -> bool:
        """Run the evaluation and the callback, if due, interruptibly. Return whether an evaluation ran."""
        # Set before a signal can arrive, so that the final checkpoint records the unfinished call.
        self.callback_runner.state.pending_metrics = metrics
        with allow_signals():
            return self.callback_runner.run_pending(self.checkpoint_manager.update_best_weights)

    def _log_metrics(self, min_interval_seconds: float) -> None:
        if row := self.metrics_logger.pop_row(min_interval_seconds):
            self.directory.append_metrics_row(remove_timings(row) if self._privacy_budget else row)
            if not self._privacy_budget:
                self.directory.publish_progress(
                    self.experiment.deployment.worker_count,
                    self.loop.fault_stats,
                    self.checkpoint_manager.fault_stats,
                )
            returns = format_returns(row["mean_return"], self.callback_runner.state.last_eval_return)
            self._progress_bar.update(row["env_steps"], returns, self.metrics_logger.steps_per_second)

    # Checkpoints

    def _start_checkpoint(self) -> None:
        for result in self.loop.drain_pending_rounds():
            self._process_round(result)
        self._charge_privacy_budget()
        self._log_metrics(min_interval_seconds=0)
        self.checkpoint_manager.start_write()

    def _save_final_checkpoint(self) -> None:
        with defer_signals():
            self._start_checkpoint()
            self.checkpoint_manager.wait_for_write()

    # Privacy

    @property
    def _is_privacy_budget_exhausted(self) -> bool:
        if self._privacy_budget is None:
            return False
        return self._privacy_budget.is_exhausted(self._settings.steps - self.loop.env_steps)

    def _load_privacy_budget(self, is_restored: bool) -> None:
        algorithm_settings = self.experiment.algorithm.settings
        if not is_private(algorithm_settings):
            return
        self._privacy_budget = PrivacyBudget(algorithm_settings, self.directory, self.loop.update_count)
        self._charge_privacy_budget()
        if self._is_privacy_budget_exhausted and not is_restored:
            raise InputError(
                f"the run in {self.directory} has spent its privacy_epsilon, and ended before it wrote a "
                "checkpoint, so it cannot be resumed"
            )

    def _charge_privacy_budget(self) -> None:
        if self._privacy_budget is not None:
            self._privacy_budget.charge_updates(self.loop.update_count)
            self.metrics_logger.cumulative_metrics |= self._privacy_budget.get_metrics()

    # After the last round

    def _write_summary(self, status: RunStatus | None = None) -> None:
        """Write summary.json and print the end message. By default the status is `done` or `stopped`."""
        if status is None:
            status = RunStatus.STOPPED if self.callback_runner.state.is_stop_requested else RunStatus.DONE
        summary = build_summary(
            status,
            self.experiment,
            self.loop,
            self.metrics_logger,
            self.callback_runner,
            self.checkpoint_manager,
        )
        self._summary = remove_timings(summary) if self._privacy_budget else summary
        self.directory.write_summary(self._summary)
        if self._is_privacy_budget_exhausted:
            self._progress_bar.print_message(
                "The run ends here, because another round would exceed privacy_epsilon."
            )
        self._progress_bar.print_message(format_training_end(summary, self.directory))

    def _finish_completed_run(self) -> None:
        """Finish a resumed run that has no rounds left."""
        if summary := self.directory.read_finished_summary():
            self._progress_bar.print_message(
                f"Already done, at {summary['env_steps']:,} steps. {self._format_extension_hint()}"
            )
            self._summary = summary
            return
        # The run was killed between its last round and its summary.
        with defer_signals():
            self._save_final_checkpoint()
            self.checkpoint_manager.write_policies()
            if self._settings.tensorboard:
                self.directory.start_event_file(self.metrics_logger.elapsed_seconds)
            self._write_summary()

    def _format_extension_hint(self) -> str:
        if self._is_privacy_budget_exhausted:
            return "Its privacy_epsilon is spent."
        if self.callback_runner.state.is_stop_requested:
            return "Use covey resume to extend the run."
        if self.callback_runner.has_reached_target:
            return "Raise target_return to extend the run."
        return "Increase `steps` to extend the run."

    def _warn_of_missing_info_keys(self) -> None:
        for name in self._settings.log_info:
            if not any(f"info/{name}" in row for row in self.directory.metrics_rows):
                logger.warning("log_info names %r, but no step's info had that key.", name)


@contextlib.contextmanager
def _log_secondary_errors() -> Iterator[None]:
    """Log storage and cluster errors during cleanup, so that they do not mask the error being handled."""
    primary_error = sys.exception()
    try:
        yield
    except (StorageError, LearnerLostError, ClusterLostError) as error:
        if type(error) is not type(primary_error):
            logger.warning("%s", error)
