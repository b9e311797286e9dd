"""Telling timeouts from terminal states: from a log's `info` column, or from the lengths of its episodes."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from covey.core.errors import InputError
from covey.core.pytree import tree_index
from covey.envs.base.frame_stack import are_rows_equal
from covey.envs.base.transition import Transition
from covey.envs.datasets.column_names import INFO_NAMES, INFO_TIMEOUT_KEYS, TIME_LIMIT_KEY
from covey.envs.datasets.columns import ALL_ROWS, Column, ColumnError

NO_TIME_LIMIT = 0
ABSENT = -1  # the flag of a row whose `info` says nothing about a timeout

# An entry in a dict that is written as JSON or by Python's repr. The groups are its key and its value.
_INFO_KEY_PATTERN = "|".join(map(re.escape, INFO_TIMEOUT_KEYS))
_INFO_ENTRY = re.compile(rf"""["']({_INFO_KEY_PATTERN})\\?["']\s*:\s*(?:np\.|array\()?([a-zA-Z0-9.]+)""")
_FLAGS_BY_TEXT = {"true": 1, "1": 1, "1.0": 1, "false": 0, "0": 0, "0.0": 0}
_FLAGS_BY_TEXT |= dict.fromkeys(("", "na", "nan", "none", "null"), ABSENT)


def parse_info_flags(column: Column, name: str, row_count: int, keys: Sequence[str]) -> np.ndarray:
    """Return the timeout flag in each row's `info` as 1, 0 or `ABSENT`.

    Args:
        column: Each row's `info` as a dict or as text, or else the values of one of its keys.
        name: The column's name.
        row_count: The expected number of rows.
        keys: The keys that may hold the flag, in order of precedence.

    Raises:
        ColumnError: A value of `TIME_LIMIT_KEY` is not a boolean, or the column has the wrong length.
    """
    values = column.values
    key = name
    if isinstance(values, dict):
        key, values = _find_entry(values, keys)
    if isinstance(values, np.ndarray):
        values = values.tolist()
    if not isinstance(values, list):
        return np.full(row_count, ABSENT, np.int8)

    flags = np.full(len(values), ABSENT, np.int8)
    for row, cell in enumerate(values):
        entry_key, value = _find_entry(cell, keys) if key in INFO_NAMES else (key, cell)
        if value is None:
            continue
        flag = _FLAGS_BY_TEXT.get(str(value).strip().lower())
        if flag is not None:
            flags[row] = flag
        elif entry_key.endswith(TIME_LIMIT_KEY):  # another key may mean something else, as timeout=30 does
            raise ColumnError(row, f"{TIME_LIMIT_KEY} is {value!r:.40}, but must be true or false")
    if len(flags) != row_count and (flags != ABSENT).any():
        raise ColumnError(ALL_ROWS, f"{name} has {len(flags)} rows, not {row_count}")
    return flags if len(flags) == row_count else np.full(row_count, ABSENT, np.int8)


def _find_entry(info: Any, keys: Sequence[str]) -> tuple[str, Any]:
    """Return the first of `keys` that `info` has, and its value, or else ("", None)."""
    if isinstance(info, str):
        info = dict(_INFO_ENTRY.findall(info))
    elif isinstance(info, list):  # Arrow converts a map to its items
        info = dict(item for item in info if isinstance(item, tuple))
    if isinstance(info, dict):
        for key in keys:
            if info.get(key) is not None:
                return key, info[key]
    return "", None


class TimeLimit(NamedTuple):
    """What is known about the time limit of the env that a dataset was logged in.

    Attributes:
        steps: The limit, `NO_TIME_LIMIT` if every logged end is a terminal state, or None if it is unknown.
        is_confirmed: Whether the user gave it. The limit of the run's env may differ from the log's.
    """

    steps: int | None = NO_TIME_LIMIT
    is_confirmed: bool = True


class DoneRows(NamedTuple):
    """Consecutive rows of a log that has one flag for both kinds of episode end, and no truncation column."""

    transitions: Transition  # [N, ...], with that flag as `terminated`
    column_name: str  # of that flag
    episode_ids: list[Any] | None  # [N]
    step_indices: np.ndarray | None  # [N] within the episode
    info_flags: np.ndarray | None  # [N], from `parse_info_flags`
    locate_row: Callable[[int], str]


class _OpenEpisode(NamedTuple):
    step_count: int
    next_obs: list[Any] | None  # the leaves of its last row; None once a row did not continue the previous


class TimeoutResolver:
    """Converts the episode ends that fall at the time limit to truncations, over one pass through a dataset.

    Whether the remaining ends are certainly terminal depends on the whole dataset, so `check_unambiguous`
    must follow the last rows.
    """

    def __init__(self, time_limit: TimeLimit) -> None:
        self._time_limit = time_limit
        self._open_episodes: dict[Any, _OpenEpisode] = {}
        self._episode_counts: Counter[int] = Counter()  # of the episodes that end with the flag, by length
        self._end_locations: dict[int, str] = {}  # of the first episode of each length
        self._last_end_location = ""
        self._is_unordered = False
        self._has_step_indices = False
        self._column_name = ""
        self._has_info_flags = False

    def resolve_timeouts(self, rows: DoneRows) -> Transition:
        """Return the transitions of `rows`, with each timeout `truncated` and not `terminated`."""
        transitions = rows.transitions
        if self._time_limit.steps == NO_TIME_LIMIT:
            return transitions
        self._column_name = rows.column_name
        self._has_step_indices |= rows.step_indices is not None
        is_unexplained_end = transitions.terminated
        if rows.info_flags is not None:
            self._has_info_flags |= bool((rows.info_flags != ABSENT).any())
            is_unexplained_end = is_unexplained_end & (rows.info_flags == ABSENT)

        is_timeout = np.zeros(len(is_unexplained_end), bool)
        for row, length, is_length_certain in self._measure_episodes(rows):
            if not is_unexplained_end[row]:
                continue
            is_timeout[row] = length == self._time_limit.steps
            if is_length_certain or is_timeout[row]:
                self.record_episode_end(length, rows.column_name, rows.locate_row(row))
            else:
                self._last_end_location = rows.locate_row(row)
                self._is_unordered = True
        return transitions._replace(
            terminated=transitions.terminated & ~is_timeout, truncated=transitions.truncated | is_timeout
        )

    def record_episode_end(self, length: int, column_name: str, location: str) -> None:
        """Count an episode of `length` steps, whose end only the flag `column_name` marks."""
        self._column_name = column_name
        self._last_end_location = location
        self._episode_counts[length] += 1
        self._end_locations.setdefault(length, location)

    def check_unambiguous(self) -> None:
        """Raise an `InputError` if an episode end that was read as terminal may have been a timeout."""
        if self._has_info_flags or not self._last_end_location:
            return  # the log records its timeouts, or has no episode ends
        # Unordered rows of an unfinished episode may belong to one whose end came before them.
        has_stray_rows = any(episode.next_obs is None for episode in self._open_episodes.values())
        if self._is_unordered or (has_stray_rows and not self._has_step_indices):
            raise InputError(
                f"{self._last_end_location}: {self._column_name} may be a timeout or a terminal state, and "
                "the episodes' lengths are unknown, since obs does not always equal the previous row's "
                "next_obs. Add a truncated column, or set data_time_limit=0 if no episode ended by a timeout"
            )
        longest = max(self._episode_counts)
        limit, is_confirmed = self._time_limit
        if limit is not None and longest > limit:
            evidence = f"exceeds {'data_time_limit' if is_confirmed else "the env's time limit"} of {limit}"
        elif is_confirmed or longest == limit:
            return
        elif self._episode_counts[longest] > 1:
            evidence = f"is the length of the {self._episode_counts[longest]} longest episodes"
        elif limit is None:
            evidence = "no other episode exceeds"
        else:
            return
        raise InputError(
            f"{self._end_locations[longest]}: {self._column_name} does not say whether this is a timeout or "
            f"a terminal state. The episode has {longest} steps, which {evidence}. Set data_time_limit to "
            "the time limit of the logged env, in steps, or to 0 if no episode ended by a timeout"
        )

    def _measure_episodes(self, rows: DoneRows) -> list[tuple[int, int, bool]]:
        """Return the last row and the length of each episode that ends, and whether the length is certain."""
        transitions = rows.transitions
        row_count = len(transitions.reward)
        episode_ids = rows.episode_ids or [None] * row_count
        group_indices_by_id = {episode_id: index for index, episode_id in enumerate(set(episode_ids))}
        group_indices = np.fromiter(map(group_indices_by_id.__getitem__, episode_ids), np.int64, row_count)
        order = np.argsort(group_indices, kind="stable")  # vector envs interleave their episodes

        is_done = transitions.done[order]
        is_segment_end = is_done[:-1] | (np.diff(group_indices[order]) != 0)
        is_continued = are_rows_equal(
            tree_index(transitions.next_obs, order[:-1]),
            tree_index(transitions.obs, order[1:]),
            (row_count - 1,),
        )
        obs_leaves = jax.tree.leaves(transitions.obs)
        next_obs_leaves = jax.tree.leaves(transitions.next_obs)

        ends = []
        for start, stop in itertools.pairwise([0, *(np.flatnonzero(is_segment_end) + 1).tolist(), row_count]):
            first_row = order[start]
            last_row = int(order[stop - 1])
            length = stop - start
            is_consecutive = bool(is_continued[start : stop - 1].all())
            if earlier := self._open_episodes.pop(episode_ids[last_row], None):
                length += earlier.step_count
                is_consecutive &= earlier.next_obs == [leaf[first_row].tobytes() for leaf in obs_leaves]
            if not is_done[stop - 1]:
                next_obs = [leaf[last_row].tobytes() for leaf in next_obs_leaves] if is_consecutive else None
                self._open_episodes[episode_ids[last_row]] = _OpenEpisode(length, next_obs)
            elif rows.step_indices is not None:
                ends.append((last_row, max(length, int(rows.step_indices[last_row]) + 1), True))
            else:
                ends.append((last_row, length, is_consecutive))
        return ends
