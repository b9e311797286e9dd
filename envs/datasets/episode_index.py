"""Grouping a dataset's rows into episodes.

The episode is the unit of differential privacy, so any ambiguous grouping is rejected.
"""

from typing import Any

import jax
import numpy as np

from covey.core.errors import InputError
from covey.core.pytree import PyTree, tree_index
from covey.envs.base.frame_stack import are_rows_equal
from covey.envs.datasets.schema import TransitionBatch

_EPISODE_ID_HINT = "Give each row an eps_id that is unique to its episode."


class EpisodeIndex:
    """The episode of each row of a dataset, with the episodes numbered in order of first appearance.

    If the rows have episode ids, an episode's rows may be in any order and in any files. Otherwise an episode
    is a sequence of consecutive rows up to one that is terminated or truncated.
    """

    def __init__(self) -> None:
        self._episode_indices: list[np.ndarray] = []  # [N] for each batch
        self._has_ids: bool | None = None

        # For rows with episode ids.
        self._indices_by_id: dict[str, int] = {}
        self._finished_episodes: set[int] = set()

        # For rows without them.
        self._episode_count = 0
        self._previous_path = ""
        self._expected_obs: PyTree = None  # the last `next_obs`, while its episode is unfinished

    def add_batch(self, batch: TransitionBatch) -> None:
        """Index the next batch of the dataset.

        Raises:
            InputError: The episode of a row is ambiguous.
        """
        has_ids = batch.episode_ids is not None
        if self._has_ids not in (None, has_ids):
            raise InputError(
                f"{batch.locate_row(0)}: only some of the rows have an episode id. {_EPISODE_ID_HINT}"
            )
        self._has_ids = has_ids
        if batch.episode_ids is None:
            self._episode_indices.append(self._index_by_done_flags(batch))
        else:
            self._episode_indices.append(self._index_by_ids(batch, batch.episode_ids))

    def group_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return all row indices sorted by episode, and the length of each episode."""
        episode_indices = np.concatenate(self._episode_indices)
        return np.argsort(episode_indices, kind="stable"), np.bincount(episode_indices)

    def _index_by_ids(self, batch: TransitionBatch, episode_ids: list[Any]) -> np.ndarray:
        indices_by_raw_id = {
            episode_id: self._indices_by_id.setdefault(_normalize_id(episode_id), len(self._indices_by_id))
            for episode_id in dict.fromkeys(episode_ids)
        }
        indices = np.fromiter(map(indices_by_raw_id.__getitem__, episode_ids), np.int64, len(episode_ids))
        for row in np.flatnonzero(batch.transitions.done).tolist():
            if indices[row] in self._finished_episodes:
                raise InputError(
                    f"{batch.locate_row(row)}: episode {episode_ids[row]!r:.40} ends for a second time. "
                    f"{_EPISODE_ID_HINT}"
                )
            self._finished_episodes.add(int(indices[row]))
        return indices

    def _index_by_done_flags(self, batch: TransitionBatch) -> np.ndarray:
        transitions = batch.transitions
        if self._expected_obs is not None and batch.path != self._previous_path:
            raise InputError(
                f"{self._previous_path}: the last row does not end an episode, so it is ambiguous whether "
                f"the next file continues it. {_EPISODE_ID_HINT}"
            )
        self._previous_path = batch.path

        is_episode_start = np.roll(transitions.done, 1)
        is_episode_start[0] = self._expected_obs is None
        expected_obs = jax.tree.map(lambda leaf: np.roll(leaf, 1, axis=0), transitions.next_obs)
        for leaf, first_row in zip(jax.tree.leaves(expected_obs), jax.tree.leaves(self._expected_obs)):
            leaf[0] = first_row
        has_expected_obs = are_rows_equal(expected_obs, transitions.obs, (len(transitions.reward),))
        discontinuous_rows = np.flatnonzero(~is_episode_start & ~has_expected_obs)
        if discontinuous_rows.size:
            raise InputError(
                f"{batch.locate_row(int(discontinuous_rows[0]))}: obs differs from the next_obs of the "
                f"previous row, which does not end an episode. {_EPISODE_ID_HINT}"
            )

        self._expected_obs = None if transitions.done[-1] else tree_index(transitions.next_obs, -1)
        indices = self._episode_count + is_episode_start.cumsum() - 1
        self._episode_count = int(indices[-1]) + 1
        return indices


def _normalize_id(episode_id: Any) -> str:
    """Convert an episode id to a string, so that 7, 7.0 and "7" are the same episode."""
    return str(episode_id).removesuffix(".0")
