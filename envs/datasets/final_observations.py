"""Noticing a log whose `next_obs` at a timeout is from after the env's automatic reset."""

from collections.abc import Callable

import jax
import numpy as np
import xxhash

from covey.core.errors import InputError
from covey.core.pytree import PyTree, tree_index
from covey.envs.base.transition import Transition

_MAX_ROW_COUNT = 200_000  # the first rows show how the whole log was written
_MAX_STRIDE_CANDIDATES = 256
_MIN_MATCHING_FRACTION = 0.9  # below 1, because a file's last rows have no successors


class FinalObservationCheck:
    """Compares each row with the following row of the same env, over one pass through a dataset.

    The rows of a vector env are interleaved, so the following row is a constant stride further on.
    """

    def __init__(self) -> None:
        self._obs_digests: list[int] = []
        self._next_obs_digests: list[int] = []
        self._is_done: list[bool] = []
        self._timeout_locations: dict[int, str] = {}  # by row index

    def add_rows(self, transitions: Transition, locate_row: Callable[[int], str]) -> None:
        """Record the next [N] rows."""
        first_row = len(self._is_done)
        if first_row >= _MAX_ROW_COUNT:
            return
        transitions = tree_index(transitions, slice(_MAX_ROW_COUNT - first_row))
        self._obs_digests += _hash_rows(transitions.obs)
        self._next_obs_digests += _hash_rows(transitions.next_obs)
        self._is_done += transitions.done.tolist()
        for row in np.flatnonzero(transitions.truncated & ~transitions.terminated).tolist():
            self._timeout_locations[first_row + row] = locate_row(row)

    def check_timeouts(self) -> None:
        """Raise an `InputError` if the timeouts lead to the first observations of the following episodes."""
        obs = np.array(self._obs_digests, np.uint64)
        next_obs = np.array(self._next_obs_digests, np.uint64)
        inner_rows = np.flatnonzero(np.logical_not(self._is_done))
        stride = _find_stride(obs, next_obs, inner_rows)
        if stride is None:
            return
        timeout_rows = np.array(list(self._timeout_locations), int)
        matching_rows = _select_continued_rows(obs, next_obs, timeout_rows, stride)
        # With discrete observations, an ordinary step may lead to a start state too.
        ordinary_steps = set(zip(obs[inner_rows].tolist(), next_obs[inner_rows].tolist()))
        for row in matching_rows.tolist():
            if (int(obs[row]), int(next_obs[row])) not in ordinary_steps:
                raise InputError(
                    f"{self._timeout_locations[row]}: the next_obs of this timeout is also the obs of the "
                    "env's following row, so the log includes automatic resets. Log each episode's final "
                    "observation and no reset step, or remove the rows that lead to a reset. If the env was "
                    "not reset there, set data_time_limit=0 and mark these rows as truncated"
                )


def _find_stride(obs: np.ndarray, next_obs: np.ndarray, inner_rows: np.ndarray) -> int | None:
    """Return the distance at which the rows inside episodes are continued, or None if there is none."""
    if not len(inner_rows):
        return None
    row = inner_rows[0]
    candidates = np.flatnonzero(obs[row + 1 :] == next_obs[row])[:_MAX_STRIDE_CANDIDATES] + 1
    for stride in candidates.tolist():
        if len(_select_continued_rows(obs, next_obs, inner_rows, stride)):
            return stride
    return None


def _select_continued_rows(
    obs: np.ndarray, next_obs: np.ndarray, rows: np.ndarray, stride: int
) -> np.ndarray:
    """Return the `rows` whose `next_obs` is the `obs` at `stride` rows later, if nearly all are such."""
    rows = rows[rows + stride < len(obs)]
    continued_rows = rows[next_obs[rows] == obs[rows + stride]]
    return continued_rows if len(continued_rows) >= _MIN_MATCHING_FRACTION * len(rows) else rows[:0]


def _hash_rows(obs: PyTree) -> list[int]:
    leaves = [
        np.ascontiguousarray(leaf).reshape(len(leaf), -1).view(np.uint8) for leaf in jax.tree.leaves(obs)
    ]
    return list(map(xxhash.xxh3_64_intdigest, np.concatenate(leaves, axis=1)))
