"""Training several seeds of one experiment, each in a run directory of its own."""

import contextlib
import functools
import itertools
import logging
import shlex
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from threadpoolctl import threadpool_limits

from covey.core.concurrency import count_usable_cores, run_concurrently
from covey.core.devices import get_local_devices
from covey.core.errors import InputError
from covey.core.memory import check_available_memory
from covey.core.signals import defer_signals, deliver_pending_signals
from covey.distributed.coordinator import Coordinator
from covey.distributed.interfaces import RoundResult
from covey.experiments.experiment import Experiment
from covey.experiments.factory import make_local_loops
from covey.experiments.serialization import to_config
from covey.inference.run import Run
from covey.runs.progress_bar import ProgressBar, format_number
from covey.runs.run_directory import SEED_DIRECTORY_PREFIX, RunDirectory
from covey.training.summary import format_training_end, format_training_start
from covey.training.trainer import Trainer

type RunExperiment = Callable[[Experiment, bool], Run]  # takes an experiment, and whether it is resumed

logger = logging.getLogger("covey")


class _ActiveSeed(NamedTuple):
    seed: int
    rounds: Iterator[RoundResult]  # from `Trainer.iterate_rounds`


class MultiSeedTrainer:
    """Trains each seed in a subdirectory `seed-N`.

    Seeds of a JAX env that run in this process share compiled code, and are interleaved. With
    `vectorize_seeds` they also share each dispatch. Any others run sequentially.

    Args:
        experiment: An experiment with the setting `seeds`.
        local_loop: The experiment's loop, or None if its learner is remote. It is used only to measure the
            replay buffer that each seed needs.

    Attributes:
        loops: The loop of each seed if they are interleaved, and otherwise empty.

    Raises:
        InputError: The replay buffers of interleaved seeds do not fit in memory together.
    """

    def __init__(self, experiment: Experiment, local_loop: Coordinator | None) -> None:
        settings = experiment.run_settings
        self._experiment = experiment
        self._settings = settings
        self._progress_bar = ProgressBar(settings.steps * len(settings.seeds), settings.quiet)
        self._errors: list[Exception] = []
        self._is_interleaved = bool(settings.vectorize_seeds) or (
            local_loop is not None
            and experiment.env_properties.is_jax
            and not experiment.deployment.worker_count
            and not settings.data
        )
        if self._is_interleaved and local_loop is not None:
            replay_buffer = local_loop.source.replay_buffer
            if replay_buffer is not None:
                check_available_memory(
                    replay_buffer.nbytes * len(settings.seeds),
                    "a replay buffer for each seed",
                    "Lower replay_capacity, or train fewer seeds at once.",
                    get_local_devices()[0] if experiment.has_device_replay else None,
                )
        self._launch_time = time.perf_counter()
        self._experiments = [experiment.replace_run_settings(seed=seed, seeds=()) for seed in settings.seeds]
        self.loops = make_local_loops(self._experiments) if self._is_interleaved else ()

    def train(self, directory: RunDirectory, is_resumed: bool, run_experiment: RunExperiment) -> list[Run]:
        """Train all seeds. If one fails, the others still finish, and then the first error is raised.

        Args:
            directory: The parent of the seeds' directories.
            is_resumed: Whether the seeds continue from their checkpoints.
            run_experiment: Trains a single seed, when the seeds run sequentially.
        """
        print_message = self._progress_bar.print_message
        quoted_path = shlex.quote(str(directory))
        experiments = [
            experiment.replace_run_settings(
                out=f"{directory.public_path}/{SEED_DIRECTORY_PREFIX}{seed}",
                resume=is_resumed,
                quiet=self._is_interleaved or self._settings.quiet,
            )
            for seed, experiment in zip(self._settings.seeds, self._experiments)
        ]
        directory.write_config(to_config(self._experiment))
        print_message(format_training_start(self._experiment, directory, resumed_step=None))
        try:
            if self._is_interleaved:
                runs = self._train_interleaved(experiments, is_resumed)
            else:
                runs = self._train_sequentially(experiments, is_resumed, run_experiment)
            if self._errors:
                raise self._errors[0]
        except BaseException:
            print_message(f"To continue all the seeds: covey resume {quoted_path}")
            raise
        if self._is_interleaved:
            for seed, run in zip(self._settings.seeds, runs):
                run_path = f"{directory}/{SEED_DIRECTORY_PREFIX}{seed}"
                print_message(f"Seed {seed}: {format_training_end(run.summary, run_path)}")
        print_message(f"To compare them: covey report {quoted_path}")
        return runs

    def _train_sequentially(
        self, experiments: list[Experiment], is_resumed: bool, run_experiment: RunExperiment
    ) -> list[Run]:
        runs = []
        for experiment in experiments:
            with self._record_failure(experiment.run_settings.seed):
                runs.append(run_experiment(experiment, is_resumed))
        return runs

    def _train_interleaved(self, experiments: list[Experiment], is_resumed: bool) -> list[Run]:
        settings = self._settings
        with contextlib.ExitStack() as stack:
            trainers = self._make_trainers(stack, experiments, is_resumed)
            # Trainers yield inside `defer_signals` blocks, which overlap, so an outer one must outlast them.
            stack.enter_context(defer_signals())
            active_seeds = []
            for trainer in trainers:
                rounds = stack.enter_context(contextlib.closing(trainer.iterate_rounds(is_resumed)))
                active_seeds.append(_ActiveSeed(trainer.experiment.run_settings.seed, rounds))

            # The BLAS thread limit is global. If each thread set and restored it, they would undo each other.
            with self._progress_bar, threadpool_limits(1):
                thread_count = 1  # for the first round, which compiles
                while active_seeds:
                    active_seeds = self._advance_concurrently(active_seeds, thread_count)
                    if not (settings.callback or settings.eval_every or settings.vectorize_seeds):
                        thread_count = count_usable_cores()
                    self._update_progress_bar(trainers)
                    deliver_pending_signals()
            if self._errors:
                return []
            return [trainer.get_result() for trainer in trainers]

    def _make_trainers(
        self, stack: contextlib.ExitStack, experiments: list[Experiment], is_resumed: bool
    ) -> list[Trainer]:
        """Build a trainer for each seed, with shared compiled code. `stack` holds the directory locks."""
        trainers: list[Trainer] = []
        for experiment, loop in zip(experiments, self.loops):
            path = str(experiment.run_settings.out)
            directory = stack.enter_context(RunDirectory(path, must_be_empty=not is_resumed))
            shares_compilation_with = trainers[0] if trainers else None
            trainers.append(Trainer(experiment, loop, directory, self._launch_time, shares_compilation_with))
        return trainers

    def _advance_concurrently(self, active_seeds: list[_ActiveSeed], thread_count: int) -> list[_ActiveSeed]:
        """Run one round of each seed, and return the seeds that are still active.

        A thread for each group of seeds uses the cores better than parallelism within one seed's round.
        """
        tasks = [
            functools.partial(self._advance_sequentially, active_seeds[thread_index::thread_count])
            for thread_index in range(min(thread_count, len(active_seeds)))
        ]
        return list(itertools.chain.from_iterable(run_concurrently(tasks)))

    def _advance_sequentially(self, active_seeds: list[_ActiveSeed]) -> list[_ActiveSeed]:
        remaining_seeds = []
        for active_seed in active_seeds:
            with self._record_failure(active_seed.seed):
                if next(active_seed.rounds, None) is not None:
                    remaining_seeds.append(active_seed)
        return remaining_seeds

    @contextlib.contextmanager
    def _record_failure(self, seed: int) -> Iterator[None]:
        """Log and keep a seed's error, so that the others continue. An `InputError` ends them all."""
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            logger.warning("Seed %d failed: %s", seed, error)
            self._errors.append(error)

    def _update_progress_bar(self, trainers: list[Trainer]) -> None:
        if not self._progress_bar.is_update_due:
            return
        seed_returns = [trainer.metrics_logger.mean_return for trainer in trainers]
        known_returns = [value for value in seed_returns if value is not None]
        mean_return = statistics.fmean(known_returns) if known_returns else None
        total_steps = sum(trainer.loop.env_steps for trainer in trainers)
        steps_per_second = sum(trainer.metrics_logger.steps_per_second or 0 for trainer in trainers)
        self._progress_bar.update(total_steps, f"return {format_number(mean_return)}", steps_per_second)
