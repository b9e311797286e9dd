"""The state from which chunks are recovered: a recent snapshot, and the weights that have acted since.

Worker recovery, resuming and `covey debug` all restore the snapshot and then replay those rollouts.
"""

import dataclasses
import math
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from covey.core import serialization
from covey.core.pytree import (
    Array,
    PyTree,
    flatten_with_paths,
    to_host,
    tree_equal,
    tree_nbytes,
    unflatten_from_paths,
)
from covey.core.schema import from_record, storage_keys, to_record
from covey.distributed.rollout.env_runner import Chunk
from covey.envs.base.transition import Transition
from covey.envs.state.snapshot import RestoreFailure

_MIN_SNAPSHOT_INTERVAL_SECONDS = 1.0
_MAX_SNAPSHOT_TIME_FRACTION = 0.01
_TARGET_LOGGED_WEIGHT_BYTES = 32 * 2**20
_MAX_LOGGED_WEIGHT_BYTES = 512 * 2**20  # the only limit that takes precedence over the time fraction
_NOT_REPRODUCED = "the env did not reproduce its last steps"


class RecordedActions(NamedTuple):
    """The actions of a received rollout. With learner inference they replace its weights in the log."""

    leaves_by_chunk: list[list[np.ndarray]]  # [T, B, ...] in the policy's representation


class RecoveryPlan(NamedTuple):
    """One chunk's part of a `RecoveryLog`."""

    snapshot: bytes | None
    rollout_inputs: list[PyTree]  # of each rollout to replay
    verification_arrays: list[Array]
    rollout_count: int  # since the start of the run
    previous_plan: RecoveryPlan | None = None  # from `RecoveryLog.previous_log`


@storage_keys(
    "snapshots",
    "policy_carry",
    "previous_log",
    rollout_inputs="weights",
    first_index="first",
    received_count="received",
    verification_arrays="ending",
)
@dataclass
class RecoveryLog:
    """The chunks' last snapshots and the input of every later rollout. Rollouts are indexed from 0."""

    # Each chunk's snapshot before rollout `first_index`. None means the chunks' initial state.
    snapshots: list[bytes] | None = None
    first_index: int = 0
    received_count: int = 0
    # The weights or the `GradientRequest` of each rollout, from `first_index` to the last one planned.
    rollout_inputs: dict[int, PyTree] = field(default_factory=dict)
    verification_arrays: list[Array] = field(default_factory=list)  # to verify a replay
    # With learner inference, the policy's [B, ...] carry after the last received rollout, by path.
    policy_carry: dict[str, np.ndarray] = field(default_factory=dict)
    # Until a rollout follows the snapshots: the earlier ones and the rollouts since, to verify a restore.
    previous_log: RecoveryLog | None = None

    @property
    def planned_count(self) -> int:
        """The number of rollouts since the start of the run whose input is assigned."""
        return self.first_index + len(self.rollout_inputs)

    def append_rollout_input(self, rollout_input: PyTree) -> None:
        """Assign `rollout_input` to rollout `planned_count`."""
        self.rollout_inputs[self.planned_count] = rollout_input

    def record_rollout(self, rollout: Transition, snapshots: list[bytes], needs_verification: bool) -> None:
        """Record the next rollout as received.

        If `snapshots` is not empty, store it and drop the inputs of this rollout and all earlier ones.
        `needs_verification` is whether the envs may have state that a snapshot cannot see.
        """
        self.verification_arrays = _get_verification_arrays(to_host(rollout))
        self.received_count += 1
        self.previous_log = None
        if snapshots:
            indices = range(self.first_index, self.received_count)
            dropped_inputs = {index: self.rollout_inputs.pop(index) for index in indices}
            if needs_verification and self.snapshots:
                self.previous_log = dataclasses.replace(self, rollout_inputs=dropped_inputs, policy_carry={})
            self.snapshots = snapshots
            self.first_index = self.received_count

    def make_recovery_plan(self, chunk_index: int, chunk_size: int) -> RecoveryPlan:
        """Return what brings a new chunk to its state after the last received rollout."""
        columns = slice(chunk_index * chunk_size, (chunk_index + 1) * chunk_size)
        previous_log = self.previous_log
        return RecoveryPlan(
            snapshot=self.snapshots[chunk_index] if self.snapshots else None,
            rollout_inputs=[
                to_host(self.rollout_inputs[index]) for index in range(self.first_index, self.received_count)
            ],
            verification_arrays=[leaf[:, columns] for leaf in self.verification_arrays],
            rollout_count=self.received_count,
            previous_plan=previous_log.make_recovery_plan(chunk_index, chunk_size) if previous_log else None,
        )

    def snapshot(self) -> dict[str, Any]:
        """Return the log as serializable data."""
        flat_inputs = {
            index: tree.leaves_by_chunk if isinstance(tree, RecordedActions) else flatten_with_paths(tree)
            for index, tree in self.rollout_inputs.items()
        }
        previous_record: Any = self.previous_log.snapshot() if self.previous_log else None
        return to_record(dataclasses.replace(self, rollout_inputs=flat_inputs, previous_log=previous_record))

    @classmethod
    def from_snapshot(cls, record: dict[str, Any], input_shapes: PyTree) -> RecoveryLog:
        """Invert `snapshot`. `input_shapes` has the structure and the shapes of each chunk input."""
        recovery_log = from_record(cls, record)
        recovery_log.rollout_inputs = {
            index: RecordedActions(flat) if type(flat) is list else unflatten_from_paths(input_shapes, flat)
            for index, flat in recovery_log.rollout_inputs.items()
        }
        if previous_record := record.get("previous_log"):
            recovery_log.previous_log = cls.from_snapshot(previous_record, input_shapes)
        return recovery_log


class SnapshotSchedule:
    """Spaces snapshots so that the recovery log stays short, and they take a small fraction of the time."""

    def __init__(self) -> None:
        self._last_snapshot_time = -math.inf
        self._start_time = time.perf_counter()
        self._snapshot_seconds = 0.0
        self._total_snapshot_seconds = 0.0
        self._logged_weight_bytes = 0

    def record_rollout(self, rollout_input: PyTree) -> None:
        """Count the bytes that a rollout's input adds to the recovery log."""
        self._logged_weight_bytes += tree_nbytes(rollout_input)

    def is_snapshot_due(self) -> bool:
        """Return whether the chunks should snapshot after the last recorded rollout."""
        now = time.perf_counter()
        elapsed_seconds = now - self._last_snapshot_time
        # The chunks also read their envs when they are opened, and snapshot after the last rollout.
        total_seconds = self._total_snapshot_seconds + 2 * self._snapshot_seconds
        time_fraction = max(
            self._snapshot_seconds / elapsed_seconds, total_seconds / (now - self._start_time)
        )
        if time_fraction > _MAX_SNAPSHOT_TIME_FRACTION:
            return self._logged_weight_bytes >= _MAX_LOGGED_WEIGHT_BYTES
        is_log_large = self._logged_weight_bytes >= _TARGET_LOGGED_WEIGHT_BYTES
        return is_log_large or elapsed_seconds >= _MIN_SNAPSHOT_INTERVAL_SECONDS

    def record_snapshot(self) -> None:
        """Start the next interval, because a snapshot has been requested."""
        self._last_snapshot_time = time.perf_counter()
        self._logged_weight_bytes = 0

    def record_duration(self, seconds: float) -> None:
        """Record the mean time that a worker took to snapshot its chunks."""
        self._snapshot_seconds = seconds
        self._total_snapshot_seconds += seconds


# Tasks, which run on the workers


def restore_snapshots(chunks: list[Chunk], plans: list[RecoveryPlan]) -> list[RestoreFailure | None]:
    """Restore each chunk to the snapshot of its plan, and return its failure, if any."""
    failures = []
    for chunk, plan in zip(chunks, plans):
        snapshot = None if plan.snapshot is None else serialization.loads(plan.snapshot)
        failures.append(chunk.restore(snapshot))
    return failures


def recover_chunks(chunks: list[Chunk], plans: list[RecoveryPlan]) -> list[RestoreFailure | None]:
    """Restore chunks that were opened with `restoring`, and replay their rollouts since the snapshot.

    A chunk that cannot continue its episodes begins new ones.

    Returns:
        For each chunk, the reason why its recovery is inexact, or None if it is exact.
    """
    previous_plans = [plan.previous_plan for plan in plans if plan.previous_plan]
    mismatches: list[RestoreFailure | None] = [None] * len(chunks)
    # Only a replay reveals state that snapshots cannot see, and no rollout follows the latest ones.
    if previous_plans and not any(restore_snapshots(chunks, previous_plans)):
        mismatches = _replay_rollouts(chunks, previous_plans, mismatches)
        if not any(mismatches):
            return mismatches

    failures = _replay_rollouts(chunks, plans, restore_snapshots(chunks, plans))
    for k, chunk in enumerate(chunks):
        if requires_reset(failures[k]):
            chunk.reset_episodes(plans[0].rollout_count * chunk.runner.rollout_steps)
        elif mismatches[k]:
            failures[k] = failures[k] or RestoreFailure(_NOT_REPRODUCED, requires_reset=False)
    return failures


def _replay_rollouts(
    chunks: list[Chunk], plans: list[RecoveryPlan], restore_failures: list[RestoreFailure | None]
) -> list[RestoreFailure | None]:
    """Replay the plans on restored chunks. Return `restore_failures`, with those of the replay added."""
    failures = list(restore_failures)
    restored_indices = [k for k, failure in enumerate(failures) if not requires_reset(failure)]
    if not (plans[0].rollout_inputs and restored_indices):
        return failures
    restored_chunks = [chunks[k] for k in restored_indices]
    for rollout_input in plans[0].rollout_inputs:
        rollouts = chunks[0].runner.collect_rollouts(restored_chunks, rollout_input)
    for k, last_rollout in zip(restored_indices, to_host(rollouts)):
        if not tree_equal(_get_verification_arrays(last_rollout), plans[k].verification_arrays):
            restore_failure = failures[k]
            cause = f"; {restore_failure.reason}" if restore_failure else ""
            failures[k] = RestoreFailure(_NOT_REPRODUCED + cause)
    return failures


def requires_reset(failure: RestoreFailure | None) -> bool:
    """Return whether a chunk with this outcome of its recovery must begin new episodes."""
    return failure is not None and failure.requires_reset


def _get_verification_arrays(rollout: Transition) -> list[Array]:
    """Return the arrays that verify a replay: the rewards, the done flags and the last observation."""
    last_obs_leaves = [leaf[-1:].copy() for leaf in jax.tree.leaves(rollout.next_obs)]
    return [rollout.reward, rollout.done, *last_obs_leaves]
