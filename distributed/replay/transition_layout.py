"""The row layout and the stored state of the transition replay buffer.

Each row holds one observation and the step that was taken from it. A step refers to its next observation by
a row offset, so consecutive steps share an observation. With frame stacking, a row holds only the oldest
frame of its observation, and refers to the following frame in the same way. Offsets always point to newer
rows, which are overwritten later, so they never dangle.
"""

from typing import NamedTuple

import numpy as np

from covey.core.pytree import PyTree
from covey.core.schema import storage_keys


@storage_keys(
    "action", "reward", "terminated", "truncated", next_obs_offset="onward", next_frame_offset="next_frame"
)
class StepRecord(NamedTuple):
    """The step that was taken from a row's observation."""

    action: PyTree  # [N, ...]
    reward: np.ndarray  # [N]
    terminated: np.ndarray  # [N]
    truncated: np.ndarray  # [N]
    next_obs_offset: np.ndarray  # [N] rows to the next observation; 0 if the row has no step
    next_frame_offset: np.ndarray  # [N] rows to the following frame of the frame stack


@storage_keys(
    appended_count="appended",
    mutable_segments="unsettled",
    last_obs_ids="tails",
    sampling_weights="priorities",
    max_sampling_weight="highest",
)
class BufferSnapshot(NamedTuple):
    """The stored state of a `TransitionMemory`, except its immutable rows, which are stored as segments."""

    appended_count: int
    mutable_segments: list[tuple[int, int, dict[str, np.ndarray]]]  # (start_id, end_id, columns)
    last_obs_ids: np.ndarray  # [frames, B]
    sampling_weights: np.ndarray | None  # [len(buffer)] by slot; None for uniform sampling
    max_sampling_weight: float


def make_step_record(transitions: PyTree) -> StepRecord:
    """Return the steps of host `transitions`, with zero offsets."""
    zero_offsets = np.zeros(transitions.reward.shape, np.int32)
    return StepRecord(
        action=transitions.action,
        reward=transitions.reward,
        terminated=transitions.terminated,
        truncated=transitions.truncated,
        next_obs_offset=zero_offsets,
        next_frame_offset=zero_offsets,
    )


def assign_row_ids(
    start_id: int,
    last_obs_ids: np.ndarray,
    is_valid: np.ndarray,
    is_obs_new: np.ndarray,
    is_stack_new: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, int]:
    """Assign a row to each new frame of a rollout, in order of time and then of env.

    Args:
        start_id: The id of the first new row.
        last_obs_ids: [frames, B] row ids of each env's last stored observation.
        is_valid: [T, B] mask of the steps to store.
        is_obs_new: [T, B] mask of the steps whose `obs` is not stored yet.
        is_stack_new: [T, B] mask of the steps whose `next_obs` shares no frames with their `obs`.

    Returns:
        The [frames, T, B] row ids of the frames of `obs`, the same for `next_obs`, and the id that follows
        the last new row.
    """
    frame_count = len(last_obs_ids)
    obs_rows = frame_count * is_obs_new
    next_frame_rows = is_valid
    extra_stack_rows = (frame_count - 1) * is_stack_new
    row_counts = obs_rows + next_frame_rows + extra_stack_rows
    end_ids = start_id + row_counts.cumsum().reshape(row_counts.shape)
    obs_ids, next_obs_ids = np.zeros((2, frame_count, *is_valid.shape), np.int64)
    for frame in reversed(range(frame_count)):
        new_ids = end_ids - frame_count + frame
        if frame == frame_count - 1:
            next_obs_ids[frame] = new_ids
        else:
            next_obs_ids[frame] = np.where(is_stack_new, new_ids, obs_ids[frame + 1])
        previous_ids = np.concatenate([last_obs_ids[frame][None], next_obs_ids[frame, :-1]])
        obs_ids[frame] = np.where(is_obs_new, end_ids - row_counts + frame, previous_ids)
    return obs_ids, next_obs_ids, int(end_ids[-1, -1])
