"""The training loop that every algorithm, env type and deployment shares."""

import contextlib
import functools
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from covey.core.concurrency import run_concurrently
from covey.core.errors import RunError
from covey.core.pytree import PyTree, flatten_with_paths, to_host, unflatten_from_paths
from covey.core.schema import from_record, storage_keys, to_record
from covey.distributed.checkpoint_store import BufferDelta, SegmentLoader
from covey.distributed.cluster.resources import ResourceRequest
from covey.distributed.interfaces import (
    BatchSource,
    CommitGuard,
    DispatchLimit,
    RoundPosition,
    RoundResult,
    RoundTimings,
    TrainingSchedule,
    UnsavedIdGetter,
)
from covey.distributed.rollout.crash_replay import CrashReport
from covey.distributed.rollout.env_runner import EnvRunner
from covey.distributed.workers.fault_stats import FaultStats
from covey.envs.base.transition import Transition
from covey.learners.learner import HardwareInfo, Learner, UpdateResult, get_state_shapes
from covey.learners.parallel import device_put


class LoopCounts(NamedTuple):
    """A loop's progress. It is stored as a list in this order."""

    round_count: int
    env_steps: int
    update_count: int


@storage_keys("counts", learner_state="learner", round_start_state="round_start_learner")
class CoordinatorRecord(NamedTuple):
    """The coordinator's entries in a snapshot. The batch source's entries are in the same dict."""

    learner_state: dict[str, np.ndarray]  # by path
    counts: list[int]  # a `LoopCounts`
    round_start_state: dict[str, np.ndarray] | None = None  # the learner state before a partial last round


class Coordinator:
    """The `TrainingLoop` that runs the learner in this process.

    Round r acts with the weights of round r - `lag`, so the result does not depend on timing. Between rounds,
    and after any error, `state` is the last finite state and a `snapshot` can be resumed. If the learner
    spans several hosts, each runs this loop on its shard of the chunks.
    """

    def __init__(self, source: BatchSource, learner: Learner, schedule: TrainingSchedule) -> None:
        self.source = source
        self.learner = learner
        self.schedule = schedule
        self.state: PyTree = None
        self.weights: PyTree = None
        self.round_count = 0
        self.env_steps = 0
        self.update_count = 0
        self._round_start_state: PyTree = None  # while the last round is partial

    @property
    def fault_stats(self) -> FaultStats:
        return self.source.fault_stats

    @property
    def hardware(self) -> HardwareInfo:
        return self.learner.get_hardware_info()

    @property
    def unsaved_bytes(self) -> float:
        return self.source.unsaved_bytes

    @property
    def env_runner(self) -> EnvRunner | None:
        """The runner that collects the rollouts, or None for an offline algorithm."""
        collector = self.source.collector
        return None if collector is None else collector.runner

    # Running

    @contextlib.contextmanager
    def run(
        self,
        worker_count: int,
        address: str | None = None,
        resource_request: ResourceRequest | None = None,
        commit_guard: CommitGuard = contextlib.nullcontext,
        get_dispatch_limit: Callable[[], DispatchLimit] = DispatchLimit,
    ) -> Iterator[Iterator[RoundResult]]:
        """Start the workers, provide an iterator over the rounds, and stop everything on exit."""
        with contextlib.ExitStack() as stack:
            with ThreadPoolExecutor(1) as executor:
                preparation = executor.submit(self._prepare_learner)  # compiles while Ray starts

                def wait_for_learner() -> PyTree:
                    preparation.result()
                    return self.weights

                if not worker_count:
                    wait_for_learner()  # otherwise the learner and the envs would race to limit BLAS threads
                stack.enter_context(
                    self.source.open(wait_for_learner, worker_count, address, resource_request, commit_guard)
                )
            yield stack.enter_context(contextlib.closing(self._iterate_rounds(commit_guard)))

    def fetch_weights(self) -> PyTree:
        return self.weights

    def drain_pending_rounds(self) -> Iterator[RoundResult]:
        """Yield nothing, since this loop yields each round as it commits it."""
        return iter(())

    def close_workers(self) -> None:
        """Stop the workers, if there are any. Any thread may call this."""
        if self.source.collector is not None:
            self.source.collector.close()

    def _prepare_learner(self) -> None:
        """Initialize the state unless it was restored, and compile the update."""
        if self.state is None:
            self._set_state(self.learner.init())
        self.learner.compile(self.state, self.source.batch_shapes)

    def _iterate_rounds(self, commit_guard: CommitGuard) -> Generator[RoundResult]:
        while self.env_steps < self.schedule.total_steps:
            start_time = time.perf_counter()
            round_batch = self.source.wait_for_batch(self.schedule.total_steps - self.env_steps)
            batch_time = time.perf_counter()

            position = round_batch.position or RoundPosition(self.round_count, self.env_steps)
            state = self.state if self._round_start_state is None else self._round_start_state
            update_learner = functools.partial(self._update_learner, state, round_batch.batch, position)
            if round_batch.concurrent_task is None:
                update = update_learner()
            else:
                tasks: list[Callable[[], Any]] = [round_batch.concurrent_task, update_learner]
                _, update = run_concurrently(tasks)  # the first task keeps this thread

            with commit_guard():
                self._set_state(update.state)
                self._round_start_state = state if position.is_partial else None
                self.round_count += 1
                self.env_steps += round_batch.env_steps
                self.update_count += round_batch.update_count
                stats = self.source.complete_round(self.weights, update.priorities)
                end_time = time.perf_counter()
                yield RoundResult(
                    episodes=stats.episodes,
                    metrics={name: value.item() for name, value in update.metrics.items()},
                    timings=RoundTimings(
                        stepping=stats.stepping_seconds,
                        transfer=stats.transfer_seconds,
                        waiting=batch_time - start_time,
                        learning=end_time - batch_time,
                        inference=stats.inference_seconds,
                        sampling=stats.sampling_seconds,
                    ),
                    end_time=end_time,
                    info_totals=stats.info_totals,
                    transfer_bytes=stats.transfer_bytes,
                )

    def _update_learner(
        self, state: PyTree, batch: Transition | None, position: RoundPosition
    ) -> UpdateResult:
        """Compute the round's update without committing it."""
        if batch is None:
            return UpdateResult(state, metrics={}, priorities=None, is_finite=True)
        anneal_steps = self.schedule.anneal_steps or self.schedule.total_steps
        progress = min(position.start_steps / anneal_steps, 1)
        update = self.learner.update(state, batch, position.round_index, progress)
        if not update.is_finite:
            raise _make_divergence_error(update, self.env_steps)
        return update

    def _set_state(self, state: PyTree) -> None:
        weights = self.learner.get_weights(state)
        self.state = state
        self.weights = weights

    # Checkpointing

    def snapshot(
        self, get_first_unsaved_id: UnsavedIdGetter | None
    ) -> tuple[dict[str, Any], list[BufferDelta]]:
        source_record, buffer_deltas = self.source.snapshot(get_first_unsaved_id)
        counts = LoopCounts(self.round_count, self.env_steps, self.update_count)
        stored = CoordinatorRecord(flatten_with_paths(to_host(self.state)), list(counts))
        if self._round_start_state is not None:
            stored = stored._replace(round_start_state=flatten_with_paths(to_host(self._round_start_state)))
        return to_record(stored) | source_record, buffer_deltas

    def restore(self, record: dict[str, Any], load_segments: SegmentLoader | None) -> bool:
        stored = from_record(CoordinatorRecord, record)
        state = unflatten_from_paths(get_state_shapes(self.learner.algorithm), stored.learner_state)
        is_buffer_restored = self.source.restore(record, load_segments)
        self._set_state(device_put(state, self.learner.mesh.replicated_sharding))
        self._round_start_state = None
        if stored.round_start_state is not None:
            state = unflatten_from_paths(state, stored.round_start_state)
            self._round_start_state = device_put(state, self.learner.mesh.replicated_sharding)
        self.round_count, self.env_steps, self.update_count = LoopCounts(*stored.counts)
        return is_buffer_restored

    def get_crash_report(self) -> CrashReport | None:
        collector = self.source.collector
        return None if collector is None else collector.get_crash_report()


def _make_divergence_error(update: UpdateResult, env_steps: int) -> RunError:
    """Build the error that names the first non-finite output of `update`."""
    metrics = dict(update.metrics)
    if update.priorities is not None:
        metrics["priorities"] = update.priorities
    outputs = flatten_with_paths(update.state) | dict(sorted(metrics.items()))
    non_finite_outputs = [name for name, value in outputs.items() if not np.isfinite(value).all()]
    non_finite_metrics = [name for name in non_finite_outputs if name in metrics]
    if non_finite_metrics:
        diagnosis = f"These metrics are not finite either: {', '.join(non_finite_metrics)}"
    else:
        diagnosis = "The losses were finite, but their gradient was not"
    return RunError(
        f"the learner's update at env step {env_steps:,} made {non_finite_outputs[0]} NaN or infinite, "
        f"although the observations and rewards were finite. {diagnosis}. The update was discarded. Lower "
        "learning_rate, or look for a NaN in any custom preprocessor or network."
    )
