"""What runs between two rounds: periodic evaluation, the user's callback and early stopping."""

import functools
import logging
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from covey.config.user_code import is_object_placeholder, load_object
from covey.core.errors import EnvError, InputError
from covey.core.schema import storage_keys
from covey.core.signals import defer_signals
from covey.distributed.interfaces import TrainingLoop
from covey.envs.state.batch_snapshot import format_labels
from covey.experiments.experiment import Experiment
from covey.inference.evaluator import EvalSettings, Evaluation, Evaluator, make_eval_env_factory
from covey.inference.policy import Policy
from covey.runs.metrics_logger import MetricsLogger
from covey.training.shared_state_watch import SharedStateWatch

logger = logging.getLogger("covey")


@storage_keys(
    last_eval_step="evaluated_at",
    last_callback_step="called_at",
    last_eval_return="last_return",
    is_stop_requested="was_stopped",
    pending_metrics="owed",
    evaluation_changes="evaluation_changes",
)
@dataclass
class CallbackState:
    """The part of a checkpoint that restores a `CallbackRunner`."""

    last_eval_step: int = 0  # in env steps
    last_callback_step: int = 0
    last_eval_return: float | None = None  # of periodic evaluations, not of those that a callback runs
    is_stop_requested: bool = False
    pending_metrics: dict[str, float] | None = None  # of a round whose evaluation or callback is unfinished
    evaluation_changes: tuple[str, ...] = ()  # shared state of the training envs that evaluations changed


class CallbackRunner:
    """Runs the periodic evaluation and the user's callback, and checks `target_return`.

    Its schedule depends only on env steps, so a run stops at the same round whatever its workers and timing.

    Args:
        experiment: The run's experiment.
        loop: The loop whose weights are evaluated.
        metrics_logger: Receives evaluation results and the values that the callback logs.
        on_inexact: Receives the reason if the callback makes the run inexact.
        shares_compilation_with: The runner of another seed, whose compiled evaluator is reused.
    """

    def __init__(
        self,
        experiment: Experiment,
        loop: TrainingLoop,
        metrics_logger: MetricsLogger,
        on_inexact: Callable[[str], None],
        shares_compilation_with: CallbackRunner | None = None,
    ) -> None:
        self.experiment = experiment
        self.loop = loop
        self.metrics_logger = metrics_logger
        self.state = CallbackState()
        self._settings = experiment.run_settings
        self._shares_compilation_with = shares_compilation_with
        self._callback = _load_callback(self._settings.callback)
        self._on_inexact = on_inexact
        self._shared_state_watch = SharedStateWatch(experiment)
        self._last_policy: Policy | None = None
        self._has_reported_cut_off = False
        if self._settings.eval_every:
            _ = self._evaluator  # fails before the run starts if the env cannot be made in this process

    @property
    def has_reached_target(self) -> bool:
        if self._settings.eval_every:
            score = self.state.last_eval_return
        else:
            score = self.metrics_logger.full_window_mean_return
        target_return = self._settings.target_return
        return score is not None and target_return is not None and score >= target_return

    @property
    def next_due_step(self) -> int:
        """The env step by which the next evaluation or callback is due, or else the run ends."""
        schedules = [
            (self._settings.eval_every, self.state.last_eval_step),
            (self._settings.callback_every if self._callback else None, self.state.last_callback_step),
        ]
        due_steps = [(last_step // interval + 1) * interval for interval, last_step in schedules if interval]
        return min(due_steps, default=self._settings.steps)

    def run_pending(self, on_eval_return: Callable[[float], None]) -> bool:
        """Run the evaluation and then the callback, each if it is due, for the round in `pending_metrics`.

        Args:
            on_eval_return: Receives the evaluation's mean return, while signals are deferred.

        Returns:
            Whether an evaluation ran.
        """
        state = self.state
        env_steps = self.loop.env_steps
        is_eval_due = self._is_due(self._settings.eval_every, state.last_eval_step)
        if is_eval_due:
            evaluation = self.evaluate()
            eval_metrics = {"eval_return": evaluation.mean_return, "eval_length": evaluation.mean_length}
            with defer_signals():
                state.last_eval_step = env_steps
                state.last_eval_return = evaluation.mean_return
                state.pending_metrics = (state.pending_metrics or {}) | eval_metrics
                self.metrics_logger.extra_metrics |= eval_metrics
                on_eval_return(evaluation.mean_return)
        if self._callback and self._is_due(self._settings.callback_every, state.last_callback_step):
            self._run_callback(self._callback, Moment(self, dict(state.pending_metrics or {})))
            state.last_callback_step = env_steps
        state.pending_metrics = None
        return is_eval_due

    def evaluate(self) -> Evaluation:
        """Evaluate the current weights."""
        # Until a training episode has ended, the steps so far are a lower bound on its length.
        training_length = (
            self.metrics_logger.max_recent_length or self.loop.env_steps / self._settings.num_envs
        )
        changed_labels = set(self.state.evaluation_changes)
        try:
            with self._shared_state_watch.record_changes(changed_labels):
                evaluation = self._evaluator.evaluate(self.loop.fetch_weights(), training_length)
        except EnvError as error:
            raise EnvError(f"during evaluation, {error}") from error.__cause__
        if self._has_training_envs and not self.experiment.deployment.max_worker_count:
            self.state.evaluation_changes = tuple(sorted(changed_labels))
        if evaluation.unfinished and not self._has_reported_cut_off:
            self._has_reported_cut_off = True
            logger.warning("Evaluation episodes did not end: %s. The env may need a time limit.", evaluation)
        return evaluation

    def make_policy(self) -> Policy:
        """Return a new policy with the current weights. It shares the previous one's compiled code."""
        weights = self.loop.fetch_weights()
        if self._last_policy is None:
            self._last_policy = Policy.from_experiment(self.experiment, weights)
        else:
            self._last_policy = self._last_policy.with_weights(weights)
        return self._last_policy

    @property
    def _has_training_envs(self) -> bool:
        return not self.experiment.algorithm.is_offline

    def _run_callback(self, callback: Callable[[Moment], object], moment: Moment) -> None:
        changed_labels: set[str] = set()
        try:
            with self._shared_state_watch.record_changes(changed_labels):
                callback(moment)
        finally:
            if changed_labels and self._has_training_envs:
                self._on_inexact(
                    f"the callback changed {format_labels(changed_labels)}, which the env's code uses. Envs "
                    "on workers never see such a change, and a recovery does not repeat it"
                )

    def _is_due(self, interval_steps: int | None, last_step: int) -> bool:
        """Return whether the run has ended or crossed a multiple of `interval_steps` since `last_step`."""
        env_steps = self.loop.env_steps
        if interval_steps is None or env_steps <= last_step:
            return False
        return env_steps // interval_steps > last_step // interval_steps or env_steps >= self._settings.steps

    @functools.cached_property
    def _evaluator(self) -> Evaluator:
        if self._shares_compilation_with is not None:
            return self._shares_compilation_with._evaluator
        settings = self._settings
        algorithm = self.experiment.algorithm
        training_env_factory = self.experiment.env_factory
        env_kwargs = {**training_env_factory.kwargs, **settings.eval_env_kwargs}
        return Evaluator(
            algorithm,
            make_eval_env_factory(
                algorithm, training_env_factory.env, env_kwargs, training_env_factory.options
            ),
            EvalSettings(episodes=settings.eval_episodes),
            training_env_count=settings.num_envs,
            timeout=settings.make_retry_policy().get_timeout(is_startup=True),
        )


@dataclass(init=False)
class Moment:
    """The state of a training run after a round, which the run passes to its `callback`.

    Its methods, and the first access to `policy`, are valid only until the callback returns.

    Attributes:
        seed: The run's seed.
        env_steps: The number of env steps so far.
        episodes: The number of training episodes that have ended.
        mean_return: The mean return of the last 100 training episodes, or None until one has ended.
        metrics: The algorithm's metrics for this round, with `eval_return` and `eval_length` if a periodic
            evaluation followed it.
    """

    seed: int
    env_steps: int
    episodes: int
    mean_return: float | None
    metrics: dict[str, float]

    def __init__(self, runner: CallbackRunner, metrics: dict[str, float]) -> None:
        self._runner = runner
        self.seed = runner.experiment.run_settings.seed
        self.env_steps = runner.loop.env_steps
        self.episodes = runner.metrics_logger.episode_count
        self.mean_return = runner.metrics_logger.mean_return
        self.metrics = metrics

    @functools.cached_property
    def policy(self) -> Policy:
        """The policy with the current weights. Later rounds do not change it, so it may be kept."""
        return self._runner.make_policy()

    def evaluate(self) -> Evaluation:
        """Run `eval_episodes` greedy episodes on separate envs, as a periodic evaluation does.

        Returns:
            The statistics of those episodes.

        Raises:
            EnvError: An evaluation env raised an exception or returned an invalid value.
        """
        return self._runner.evaluate()

    def log(self, **values: float) -> None:
        """Add values to the next row of metrics.

        Args:
            **values: A number, or an array with one element, for each metric name.

        Raises:
            InputError: A value is not a single real number, or the run already logs a metric of that name.
        """
        for name, value in values.items():
            self._runner.metrics_logger.add_user_metric(name, _convert_to_float(name, value))

    def stop(self) -> None:
        """End the run after this round, with the status `stopped`. `covey.resume` can continue it."""
        self._runner.state.is_stop_requested = True


def _convert_to_float(name: str, value: Any) -> float:
    scalar = value.item() if getattr(value, "size", 0) == 1 else value
    if not isinstance(scalar, numbers.Real):
        raise InputError(f"a logged value must be a single real number, but {name} is {value!r}")
    return float(scalar)


def _load_callback(reference: Any) -> Callable[[Moment], object] | None:
    """Return the function that the setting `callback` is or names."""
    if is_object_placeholder(reference):
        logger.warning(
            "The run had the callback %s, and continues without it, because it was not passed again.",
            reference,
        )
        return None
    if reference is None:
        return None
    callback = load_object("callback", reference)
    if not callable(callback):
        raise InputError(f"callback must be a function of one argument, not {callback!r}")
    return callback
