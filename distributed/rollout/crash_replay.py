"""The record of a fault that ended a run, and the replay that reproduces it for a debugger."""

import dataclasses
from typing import Any, NamedTuple

from covey.core.pytree import PyTree, to_host
from covey.core.schema import storage_keys
from covey.distributed.rollout.codec_state import TransferCodecs
from covey.distributed.rollout.env_runner import Chunk, EnvRunner
from covey.distributed.rollout.recovery_log import RecoveryLog, RecoveryPlan, restore_snapshots
from covey.distributed.workers.pool import Pool, gather_results
from covey.distributed.workers.retry_policy import RetryPolicy


@storage_keys("first_chunk", "error", chunk_indices="chunks", recovery_record="history")
class CrashReport(NamedTuple):
    """What is needed to replay the chunks that caused a run's error."""

    first_chunk: int  # the global index of chunk 0 of the learner host that failed
    chunk_indices: list[int]  # relative to `first_chunk`
    recovery_record: dict[str, Any]  # from `RecoveryLog.snapshot`
    error: str = ""


def load_recovery_log(report: CrashReport, runner: EnvRunner, weight_shapes: PyTree) -> RecoveryLog:
    """Rebuild the recovery log in `report`, for the run's env runner and the shapes of its weights."""
    input_shapes = TransferCodecs(runner).get_input_shapes(weight_shapes)
    return RecoveryLog.from_snapshot(report.recovery_record, input_shapes)


def replay_failed_chunks(
    pool: Pool, runner: EnvRunner, report: CrashReport, recovery_log: RecoveryLog, retry_policy: RetryPolicy
) -> None:
    """Replay the failed chunks from their last snapshot, up to and including the rollout that failed.

    Args:
        pool: An in-process pool with no open chunks. The chunks stay open in it, for inspection.
        runner: The run's env runner.
        report: The crash report.
        recovery_log: The result of `load_recovery_log`.
        retry_policy: The source of the timeouts.

    Raises:
        EnvError: The fault happened again.
    """
    runner = dataclasses.replace(runner, first_chunk=report.first_chunk)
    recovery_log = dataclasses.replace(recovery_log, received_count=recovery_log.received_count + 1)
    has_snapshots = recovery_log.snapshots is not None
    plans_by_local_index = {
        local_index: recovery_log.make_recovery_plan(chunk_index, runner.chunk_size)
        for local_index, chunk_index in enumerate(report.chunk_indices)
    }

    def open_chunk(local_index: int) -> Chunk:
        return runner.open_chunk(report.chunk_indices[local_index], restoring=has_snapshots)

    def replay_and_validate(chunks: list[Chunk], plans: list[RecoveryPlan]) -> list[None]:
        if has_snapshots:
            restore_snapshots(chunks, plans)
        for rollout_index, rollout_input in enumerate(plans[0].rollout_inputs, recovery_log.first_index):
            rollouts = to_host(runner.collect_rollouts(chunks, rollout_input))
            for chunk_index, rollout in zip(report.chunk_indices, rollouts):
                runner.validate_rollout(rollout, rollout_index * runner.rollout_steps, chunk_index)
        return [None] * len(chunks)

    local_indices = list(plans_by_local_index)
    pool.open_chunks(0, local_indices, open_chunk, retry_policy.get_timeout(is_startup=True)).result()
    timeout = retry_policy.get_timeout(is_startup=False)
    gather_results(
        pool.submit(
            replay_and_validate, plans_by_local_index, assignments={0: local_indices}, timeout=timeout
        )
    )
