"""The exchange of state between an `OnlineBatchSource`, while it is not open, and the device loop."""

from typing import NamedTuple

import numpy as np

from covey.core.pytree import PyTree
from covey.distributed.online_source import OnlineBatchSource
from covey.distributed.replay.batch_sampler import PriorityUpdate
from covey.distributed.rollout.gradient_env_runner import GradientRequest
from covey.distributed.rollout.recovery_log import RecoveryLog


class RoundBoundary(NamedTuple):
    """The state of a source, except its sampler, while no rollout is in flight or must be replayed."""

    chunk_snapshots: list[bytes] | None  # None means the chunks' initial state
    rollout_weights: list[PyTree]  # of the next `lag` + 1 rounds
    priority_updates: list[PriorityUpdate | None]  # of the same rounds
    running_totals: np.ndarray  # [2, B] of the `EpisodeTracker`


def count_rounds_to_boundary(source: OnlineBatchSource) -> int:
    """Return the length of the shortest run after which `source` is at a `RoundBoundary`."""
    recovery_log = source.collector.recovery_log
    received_count = recovery_log.received_count - source.round_index
    if received_count == 0 and recovery_log.first_index == source.round_index:
        return 0
    return received_count + 1  # the chunks snapshot after a run's last rollout


def get_boundary(source: OnlineBatchSource, weights: PyTree) -> RoundBoundary:
    """Return the state of `source`. `weights` are those with which a new run starts."""
    source.plan_initial_rounds(weights)
    recovery_log = source.collector.recovery_log
    return RoundBoundary(
        chunk_snapshots=recovery_log.snapshots,
        rollout_weights=[
            entry.weights if isinstance(entry, GradientRequest) else entry
            for entry in recovery_log.rollout_inputs.values()
        ],
        priority_updates=[pending.priority_update for pending in source.pending_rounds.values()],
        running_totals=source.episode_tracker.running_totals,
    )


def set_boundary(source: OnlineBatchSource, round_index: int, boundary: RoundBoundary) -> None:
    """Replace the state of `source` by that before round `round_index`."""
    source.collector.recovery_log = RecoveryLog(boundary.chunk_snapshots, round_index, round_index)
    source.episode_tracker.running_totals = boundary.running_totals
    source.round_index = round_index
    source.pending_rounds = {}
    for weights, priority_update in zip(boundary.rollout_weights, boundary.priority_updates, strict=True):
        source.plan_round(weights, priority_update)
