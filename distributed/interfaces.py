"""The `TrainingLoop` and `BatchSource` Protocols, and the records that they exchange."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from covey.core.pytree import PyTree
from covey.core.schema import get_storage_keys, storage_keys, to_record
from covey.distributed.checkpoint_store import BufferDelta, SegmentLoader
from covey.distributed.cluster.resources import ResourceRequest
from covey.distributed.replay.replay_buffer import TransitionMemory
from covey.distributed.rollout.collection.rollout_collector import RolloutCollector
from covey.distributed.rollout.crash_replay import CrashReport
from covey.distributed.rollout.episode_stats import CompletedEpisodes
from covey.distributed.workers.fault_stats import FaultStats
from covey.envs.base.transition import Transition
from covey.learners.learner import HardwareInfo

# Returns a context manager that defers interrupts, so that a change of state inside it is atomic.
type CommitGuard = Callable[[], contextlib.AbstractContextManager[Any]]

# Maps a learner host's rank to the id of the first row of its replay buffer that no checkpoint holds.
type UnsavedIdGetter = Callable[[int], int]


class TrainingSchedule(NamedTuple):
    """The settings that determine a run's sequence of rounds."""

    chunk_count: int  # on all learner hosts together
    total_steps: int
    lag: int = 0  # round r acts with the weights of round r - lag
    anneal_steps: int | None = None  # None means `total_steps`
    clip_rewards: bool = False


@storage_keys(
    stepping="stepping_seconds",
    transfer="transfer_seconds",
    waiting="waiting_seconds",
    learning="learning_seconds",
    inference="inference_seconds",
    sampling="sampling_seconds",
)
class RoundTimings(NamedTuple):
    """The seconds that a round spent in each phase."""

    stepping: float  # of the slowest worker, in the envs and the policy
    transfer: float  # to send the weights, and to receive and concatenate the rollouts
    waiting: float  # of the learner, for its batch; with lag=0 this includes the two above
    learning: float
    inference: float = 0.0  # the part of `transfer` in which the policy ran on the learner's device
    sampling: float = 0.0  # to append the rollout to the replay buffer, and to sample the batch

    def to_metrics(self) -> dict[str, float]:
        """Return the timings under their metric names."""
        return to_record(self)


TIMING_METRICS = tuple((get_storage_keys(RoundTimings) or {}).values())


class DispatchLimit(NamedTuple):
    """When a loop that runs many rounds at once must next yield. By default that is after one round."""

    env_steps: int = 0  # at the latest after the round that reaches this total
    seconds: float = math.inf  # after about this time
    target_return: float | None = None  # after the round in which the last 100 episodes reach this mean
    recent_returns: Sequence[float] = ()  # of the last 100 episodes, oldest first


class DispatchStats(NamedTuple):
    """The statistics of several rounds that their `RoundResult` cannot hold."""

    episode_count: int  # of which `RoundResult.episodes` has the last 100
    metrics: dict[str, list[float]]  # of each round that had an update
    best_return: float | None  # the highest mean of 100 episodes after any of the rounds
    get_best_weights: Callable[[], PyTree]  # after the last round with that mean


class RoundResult(NamedTuple):
    """The outcome of one collect-and-update round, or with `dispatch`, of several."""

    episodes: CompletedEpisodes
    metrics: dict[str, float]  # of the algorithm's update; empty if the round had none
    timings: RoundTimings
    end_time: float  # by `time.perf_counter`
    info_totals: dict[str, np.ndarray]  # as from `compute_info_totals`
    transfer_bytes: dict[str, int]  # to and from the workers, by metric name
    dispatch: DispatchStats | None = None  # if set, `metrics` are those of the last round


class RoundPosition(NamedTuple):
    """Where a round lies in an uninterrupted run, for a source that can end a run inside a round.

    If such a run is extended, the next round repeats the partial one, from the state before it.
    """

    round_index: int
    start_steps: int
    is_partial: bool = False


class RoundBatch(NamedTuple):
    """The learner's input for one round."""

    batch: Transition | None  # on the learner's devices; None if no update is due
    update_count: int  # gradient steps to be taken on it
    env_steps: int  # by which the round advances the run, on all learner hosts together
    concurrent_task: Callable[[], None] | None = None  # for the calling thread, while the learner updates
    position: RoundPosition | None = None  # None if the round follows the loop's counts


class RolloutStats(NamedTuple):
    """What the envs did in one round."""

    episodes: CompletedEpisodes
    info_totals: dict[str, np.ndarray]  # as from `compute_info_totals`
    transfer_bytes: dict[str, int]  # to and from the workers, by metric name
    stepping_seconds: float = 0.0
    transfer_seconds: float = 0.0
    inference_seconds: float = 0.0
    sampling_seconds: float = 0.0


class TrainingLoop(Protocol):
    """A loop that runs rounds. Metrics, callbacks and checkpoints are written against this interface.

    Attributes:
        state: The learner's state, or None if it is in another process and has not been fetched.
        weights: The policy's weights in that state, or None likewise.
        round_count: The number of completed rounds.
        env_steps: The env steps of those rounds. For an offline algorithm, a step is an update.
        update_count: The gradient steps of those rounds.
    """

    state: PyTree
    weights: PyTree
    round_count: int
    env_steps: int
    update_count: int

    @property
    def fault_stats(self) -> FaultStats:
        """The faults from which the loop has recovered."""

    @property
    def hardware(self) -> HardwareInfo:
        """The hardware on which the rounding of an update depends."""

    @property
    def unsaved_bytes(self) -> float:
        """The size of the rows added to the replay buffer since the last snapshot."""

    def run(
        self,
        worker_count: int,
        address: str | None = None,
        resource_request: ResourceRequest | None = None,
        commit_guard: CommitGuard = contextlib.nullcontext,
        get_dispatch_limit: Callable[[], DispatchLimit] = DispatchLimit,
    ) -> contextlib.AbstractContextManager[Iterator[RoundResult]]:
        """Start the workers, and provide an iterator over the remaining rounds.

        Args:
            worker_count: The number of Ray workers. With 0, the envs run in the learner's process.
            address: The Ray cluster on which to start the workers.
            resource_request: The resources that each worker reserves.
            commit_guard: Entered while a round is committed, and until the caller asks for the next one.
            get_dispatch_limit: Called between results by a loop that can run many rounds for one result.
        """

    def fetch_weights(self) -> PyTree:
        """Return the weights after the last round that was yielded."""

    def drain_pending_rounds(self) -> Iterator[RoundResult]:
        """Yield the rounds that are committed but were not yielded yet. Exhaust this before `snapshot`."""

    def snapshot(
        self, get_first_unsaved_id: UnsavedIdGetter | None
    ) -> tuple[dict[str, Any], list[BufferDelta]]:
        """Capture the loop between two rounds.

        Args:
            get_first_unsaved_id: Gives the first row to capture. None leaves the replay buffer out.

        Returns:
            Serializable data that later rounds do not modify, and the new rows of each host's replay buffer.
        """

    def restore(self, record: dict[str, Any], load_segments: SegmentLoader | None) -> bool:
        """Restore a snapshot, before `run`. Return False if a replay buffer exists but was not restored."""

    def get_crash_report(self) -> CrashReport | None:
        """Return what is needed to replay the chunks that caused the run's error, or None if none did."""


class BatchSource(Protocol):
    """The producer of a `Coordinator`'s batches.

    Inside `open`, each round calls `wait_for_batch` and then `complete_round`.
    """

    @property
    def batch_shapes(self) -> Transition:
        """The shapes and dtypes of this host's batches."""

    @property
    def replay_buffer(self) -> TransitionMemory | None:
        """The replay buffer, if the algorithm reads from one."""

    @property
    def collector(self) -> RolloutCollector | None:
        """The rollout collector, if the batches come from envs."""

    @property
    def fault_stats(self) -> FaultStats:
        """The faults from which the source has recovered."""

    @property
    def unsaved_bytes(self) -> float:
        """The size of the rows added to the replay buffer since the last snapshot."""

    def open(
        self,
        wait_for_learner: Callable[[], PyTree],
        worker_count: int,
        address: str | None,
        resource_request: ResourceRequest | None,
        commit_guard: CommitGuard,
    ) -> contextlib.AbstractContextManager[None]:
        """Start the workers, if any, and then the prefetching. Both stop when the context exits.

        Args:
            wait_for_learner: Blocks until the learner has compiled, and returns its weights. The source must
                call it before it produces a batch, and may start its workers first.
            worker_count: See `TrainingLoop.run`, as for the remaining arguments.
        """

    def wait_for_batch(self, remaining_steps: int) -> RoundBatch:
        """Wait for the next round's batch. Snapshots include the round until `complete_round`."""

    def complete_round(self, weights: PyTree, priorities: np.ndarray | None) -> RolloutStats:
        """Finish the round, given the weights and the replay priorities that its update produced."""

    def snapshot(
        self, get_first_unsaved_id: UnsavedIdGetter | None
    ) -> tuple[dict[str, Any], list[BufferDelta]]:
        """Capture the source, as `TrainingLoop.snapshot` describes."""

    def restore(self, record: dict[str, Any], load_segments: SegmentLoader | None) -> bool:
        """Restore the source, as `TrainingLoop.restore` describes."""
