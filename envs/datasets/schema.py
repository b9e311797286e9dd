"""Converting a dataset's columns into validated transitions, with the spaces as the schema.

A file reader passes its columns to `DatasetSchema.parse_columns`, which checks their structure and returns a
`RawBatch`. `DatasetSchema.validate_batches` then merges those and checks their values.
"""

import functools
import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from covey.core.errors import InputError
from covey.core.pytree import PyTree, tree_concatenate
from covey.envs.base.action_mask import ActionMask
from covey.envs.base.action_transform import ActionTransform, is_bounded
from covey.envs.base.spaces import SpaceLayout
from covey.envs.base.transition import Transition
from covey.envs.datasets import column_names as names
from covey.envs.datasets.action_ranges import ActionRanges
from covey.envs.datasets.columns import ALL_ROWS, Column, ColumnError, ColumnParser, check_rows
from covey.envs.datasets.final_observations import FinalObservationCheck
from covey.envs.datasets.numeric_columns import cast_checked, check_bounds
from covey.envs.datasets.timeouts import NO_TIME_LIMIT, DoneRows, TimeLimit, TimeoutResolver, parse_info_flags

ActionUnits = Literal["auto", "env", "normalized"]
type RowLocator = Callable[[int], str]  # formats the file and line of a row index, or of ALL_ROWS

_REWARD_SPACE = spaces.Box(-np.inf, np.inf, (), np.float64)
_BOOLEAN_SPACE = spaces.MultiBinary(())
_TARGET_BATCH_OBS_BYTES = 2**17
_FLAG_FIELDS = ("terminated", "truncated", "done", "timeout")
_MIN_ROW_SIZE_LIMIT = 2**16  # leaves room for the keys of an observation that are not read

# Decompression releases the GIL, so a compressed column with more values than this gets a second thread.
_PARALLEL_DECOMPRESSION_THRESHOLD = 2**20
_decompression_executor = ThreadPoolExecutor(1, "decompress")


class TransitionBatch(NamedTuple):
    """Validated consecutive rows of one file."""

    transitions: Transition  # [N, ...]
    episode_ids: list[Any] | None  # [N]; None if the file has no episode column
    locate_row: RowLocator
    path: str = ""


class RawBatch(NamedTuple):
    """Consecutive rows whose shapes have been checked, but whose values have not."""

    leaves: dict[str, list[np.ndarray]]  # [N, ...] arrays, by field
    column_names: dict[str, str]  # by field
    episode_ids: list[Any] | None  # [N]
    locate_row: RowLocator
    rllib_markers: frozenset[str]

    @property
    def is_from_rllib_policy(self) -> bool:
        return not self.rllib_markers.isdisjoint(names.RLLIB_POLICY_MARKERS)

    @property
    def row_count(self) -> int:
        return len(self.leaves["reward"][0])


class DatasetSchema:
    """The expected structure and values of a dataset's rows, for one pass through it.

    Args:
        observation_space: The space of `obs` and `next_obs`.
        action_space: The env's action space.
        action_mask: The mask under which every logged action must be legal, if any.
        action_units: Whether bounded continuous actions are in the env's units or normalized to [-1, 1].
        time_limit: The step at which an episode's end is a timeout, in a log that does not mark timeouts.
        version: The rules by which columns are interpreted.

    Attributes:
        column_names: Every name that a reader should pass to `parse_columns`, if its file has the column.
        max_row_size: The most values that a row of any column has.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        action_mask: ActionMask | None,
        action_units: ActionUnits,
        time_limit: TimeLimit,
        version: names.ReaderVersion,
    ) -> None:
        self._observation_layout = SpaceLayout(observation_space, "observation")
        self._action_transform = ActionTransform(action_space)
        self._action_mask = action_mask
        self._action_units = action_units
        self._observation_size = sum(math.prod(leaf.shape) for leaf in self._observation_layout.leaves)
        self._version = version
        self._action_ranges = ActionRanges()
        self.timeout_resolver = TimeoutResolver(time_limit)
        self._final_observation_check = FinalObservationCheck()
        self.time_limit = time_limit
        self.names_by_field = names.NAMES_BY_VERSION[version]
        self.column_names = names.list_column_names(self.names_by_field)
        self.spaces_by_field: dict[str, Space] = {
            "obs": observation_space,
            "action": action_space,
            "next_obs": observation_space,
            **dict.fromkeys(_FLAG_FIELDS, _BOOLEAN_SPACE),
            "reward": _REWARD_SPACE,
            "step": _REWARD_SPACE,
        }
        self._parsers = {
            field: ColumnParser(space, is_one_hot=field in ("obs", "next_obs"))
            for field, space in self.spaces_by_field.items()
        }
        self._reward_parser = self._parsers.pop("reward")
        self.max_row_size = max(parser.row_size for parser in self._parsers.values())

    def match_column_names(
        self, available_names: Container[str], location: str, rllib_markers: frozenset[str]
    ) -> dict[str, str]:
        """Return the name of the column that provides each field.

        Raises:
            InputError: A required column is missing.
        """
        column_names = {}
        for field, candidates in self.names_by_field.items():
            if name := next(filter(available_names.__contains__, candidates), None):
                column_names[field] = name
            elif field in names.REQUIRED_FIELDS:
                raise InputError(f"{location}: the column {' or '.join(candidates[:2])} is missing")
        if column_names.get("done") == column_names["terminated"]:
            del column_names["done"]
        if "truncated" in column_names and column_names["terminated"] not in names.DONE_COLUMN_NAMES:
            # Gymnasium's two flags are complete, so columns of these names may mean something else.
            column_names.pop("done", None)
            column_names.pop("timeout", None)
        if not column_names.get("info", "").endswith((*names.INFO_NAMES, *_select_info_keys(column_names))):
            column_names.pop("info", None)
        # A step index is needed only to find timeouts, and outside RLlib `t` may be a time.
        if not rllib_markers or not _may_hide_timeouts(column_names):
            column_names.pop("step", None)
        return column_names

    def check_row_size(self, value_count: int, location: str) -> None:
        """Raise an `InputError` if a file declares far more values in a row than any space has."""
        if value_count > max(self.max_row_size, _MIN_ROW_SIZE_LIMIT):
            raise InputError(
                f"{location} has about {value_count:,} values in each row, but no space has more than "
                f"{self.max_row_size:,}"
            )

    def parse_columns(
        self,
        columns: Mapping[str, Column],
        locate_row: RowLocator,
        rllib_markers: frozenset[str] = frozenset(),
    ) -> RawBatch:
        """Parse the columns of consecutive rows.

        Args:
            columns: The columns, by their names in the dataset.
            locate_row: Formats the location of a row for error messages.
            rllib_markers: The evidence that RLlib wrote the rows, as from `find_rllib_markers`.

        Raises:
            InputError: A required column is missing, or a column has the wrong structure, shape or type.
        """
        if self._version == "v1":
            rllib_markers &= {names.RLLIB_DISTRIBUTION_MARKER}
        column_names = self.match_column_names(columns, locate_row(ALL_ROWS), rllib_markers)
        try:
            leaves = self._parse_leaves(columns, column_names)
            row_count = len(leaves["reward"][0])
            if name := column_names.get("info"):
                info_keys = _select_info_keys(column_names)
                leaves["info"] = [parse_info_flags(columns[name], name, row_count, info_keys)]
            episode_ids = None
            if name := column_names.get("episode"):
                episode_ids = _parse_episode_ids(columns[name], name, row_count)
        except ColumnError as error:
            raise InputError(f"{locate_row(error.row)}: {error}") from None
        return RawBatch(leaves, column_names, episode_ids, locate_row, rllib_markers)

    def check_unambiguous(self, path: str) -> None:
        """Raise an `InputError` if all rows together leave the timeouts or the action units in doubt."""
        self.timeout_resolver.check_unambiguous()
        self._final_observation_check.check_timeouts()
        self._action_ranges.check_env_units(path)

    def validate_batches(self, raw_batches: Iterable[RawBatch]) -> Iterator[TransitionBatch]:
        """Check the values of raw batches, and convert them into non-empty batches of transitions.

        Consecutive batches with the same columns are merged, since one large check is much faster than many
        small ones.

        Raises:
            InputError: A value is invalid.
        """
        groups = itertools.groupby(raw_batches, lambda batch: (batch.column_names, batch.rllib_markers))
        for _, group in groups:
            pending_batches = []
            pending_bytes = 0
            for batch in group:
                if batch.row_count == 0:
                    continue
                pending_batches.append(batch)
                pending_bytes += sum(leaf.nbytes for leaf in batch.leaves["obs"])
                if pending_bytes >= _TARGET_BATCH_OBS_BYTES:
                    yield self._validate_batch(_merge_batches(pending_batches))
                    pending_batches = []
                    pending_bytes = 0
            if pending_batches:
                yield self._validate_batch(_merge_batches(pending_batches))

    def _parse_leaves(
        self, columns: Mapping[str, Column], column_names: Mapping[str, str]
    ) -> dict[str, list[np.ndarray]]:
        """Parse each field's column. The reward column determines the number of rows."""
        reward_name = column_names["reward"]
        reward_leaves = self._reward_parser.parse_leaves(columns[reward_name], reward_name)
        row_count = len(reward_leaves[0])

        tasks: dict[str, Callable[[], list[np.ndarray]]] = {}
        for field, parser in self._parsers.items():
            if name := column_names.get(field):
                tasks[field] = functools.partial(parser.parse_leaves, columns[name], name, row_count)
        is_compressed = isinstance(columns[column_names["next_obs"]].values, str)
        if is_compressed and row_count * self._observation_size > _PARALLEL_DECOMPRESSION_THRESHOLD:
            tasks["next_obs"] = _decompression_executor.submit(tasks["next_obs"]).result
        return {"reward": reward_leaves} | {field: task() for field, task in tasks.items()}

    def _validate_batch(self, batch: RawBatch) -> TransitionBatch:
        try:
            transitions = self._convert_transitions(batch)
        except ColumnError as error:
            raise InputError(f"{batch.locate_row(error.row)}: {error}") from None
        if _may_hide_timeouts(batch.column_names):
            rows = DoneRows(
                transitions,
                column_name=batch.column_names["terminated"],
                episode_ids=batch.episode_ids,
                step_indices=batch.leaves["step"][0] if "step" in batch.leaves else None,
                info_flags=batch.leaves["info"][0] if "info" in batch.leaves else None,
                locate_row=batch.locate_row,
            )
            transitions = self.timeout_resolver.resolve_timeouts(rows)
        if self.time_limit.steps != NO_TIME_LIMIT:
            self._final_observation_check.add_rows(transitions, batch.locate_row)
        return TransitionBatch(transitions, batch.episode_ids, batch.locate_row)

    def _convert_transitions(self, batch: RawBatch) -> Transition:
        reward = cast_checked(
            batch.leaves["reward"][0], _REWARD_SPACE, np.float32, batch.column_names["reward"]
        )
        obs = self._convert_observations(batch, "obs")
        action_leaves = self._convert_actions(batch)
        if self._action_mask:
            check_rows(
                self._action_mask.is_action_legal(obs, action_leaves),
                batch.column_names["action"],
                f"is illegal according to {self._action_mask.name}",
            )
        action = self._action_transform.layout.unflatten(action_leaves)
        terminated, truncated = _convert_episode_ends(batch)
        next_obs = self._convert_observations(batch, "next_obs")
        return Transition(obs, action, reward, terminated, truncated, next_obs)

    def _convert_observations(self, batch: RawBatch, field: str) -> PyTree:
        column_name = batch.column_names[field]
        arrays = [
            cast_checked(values, leaf.space, leaf.dtype, leaf.get_name_for_role(column_name))
            for leaf, values in zip(self._observation_layout.leaves, batch.leaves[field])
        ]
        return self._observation_layout.unflatten(arrays)

    def _convert_actions(self, batch: RawBatch) -> list[np.ndarray]:
        """Check the logged actions, and return their leaves in the policy's representation."""
        logged_leaves = list(batch.leaves["action"])
        normalized_leaves = {}
        for index, (leaf, values) in enumerate(zip(self._action_transform.layout.leaves, logged_leaves)):
            name = leaf.get_name_for_role(batch.column_names["action"])
            is_box = isinstance(leaf.space, spaces.Box)
            cast_values = cast_checked(values, leaf.space, np.float32 if is_box else leaf.dtype, name)
            if not self._is_normalized(leaf.space, name, batch):
                if is_box:
                    check_bounds(values, leaf.space, name)
                    if self._action_units == "auto" and self._version != "v1":
                        self._action_ranges.add_rows(cast_values, leaf.space, name)
            elif leaf.space.dtype.kind == "f":
                # RLlib logs its policies' actions before it clips them for the env.
                if not batch.is_from_rllib_policy:
                    is_in_range = np.abs(cast_values) <= 1
                    check_rows(is_in_range, name, "but a normalized action must be within ±1", values)
                normalized_leaves[index] = cast_values.clip(-1, 1)
            else:
                logged_leaves[index] = values + leaf.space.low.astype(np.int64)
                check_bounds(logged_leaves[index], leaf.space, name)
        inverted_leaves = self._action_transform.invert_leaves(logged_leaves)
        return [normalized_leaves.get(index, values) for index, values in enumerate(inverted_leaves)]

    def _is_normalized(self, space: Any, name: str, batch: RawBatch) -> bool:
        """Return whether a leaf's actions are normalized: floats to [-1, 1], and integers to start at 0."""
        if not is_bounded(space):
            return False
        if space.dtype.kind != "f" and not (
            batch.rllib_markers and space.low.any() and self._version != "v1"
        ):
            return False
        if self._action_units != "auto" or not batch.rllib_markers:
            return self._action_units == "normalized"
        if space.dtype.kind == "f" and (space.low == -1).all() and (space.high == 1).all():
            return True
        raise ColumnError(
            0,
            f"{name} comes from RLlib, and the dataset does not record its units. Set data_actions to "
            "normalized if RLlib ran with normalize_actions, which is its default, and otherwise to env",
        )


def _may_hide_timeouts(column_names: Mapping[str, str]) -> bool:
    """Return whether one column marks both timeouts and terminal states, and no other separates them."""
    has_timeout_column = not column_names.keys().isdisjoint(("truncated", "timeout", "done"))
    return column_names["terminated"] in names.DONE_COLUMN_NAMES and not has_timeout_column


def _select_info_keys(column_names: Mapping[str, str]) -> tuple[str, ...]:
    """Return the `info` keys that mark a timeout. Only Gym's is trusted beside a column that does."""
    return names.INFO_TIMEOUT_KEYS if _may_hide_timeouts(column_names) else (names.TIME_LIMIT_KEY,)


def _convert_episode_ends(batch: RawBatch) -> tuple[np.ndarray, np.ndarray]:
    """Return the `terminated` and `truncated` flags of Gymnasium, from whichever columns the rows have."""
    terminated = _convert_booleans(batch, "terminated")
    truncated = _convert_booleans(batch, "truncated")
    is_timeout = _convert_booleans(batch, "timeout")
    if "info" in batch.leaves:
        is_timeout = is_timeout | (batch.leaves["info"][0] == 1)
    if batch.column_names["terminated"] in names.DONE_COLUMN_NAMES:
        is_timeout = is_timeout | truncated
    terminated = terminated & ~is_timeout
    return terminated, truncated | is_timeout | (_convert_booleans(batch, "done") & ~terminated)


def _merge_batches(batches: list[RawBatch]) -> RawBatch:
    """Concatenate batches that have the same columns."""
    first_batch = batches[0]
    if len(batches) == 1:
        return first_batch
    start_rows = np.cumsum([0, *(batch.row_count for batch in batches)])

    def locate_row(row: int) -> str:
        batch_index = max(int(start_rows.searchsorted(row, "right")) - 1, 0)
        return batches[batch_index].locate_row(int(row - start_rows[batch_index]))

    episode_ids = None
    if first_batch.episode_ids is not None:
        episode_ids = list(itertools.chain.from_iterable(batch.episode_ids or () for batch in batches))
    leaves = tree_concatenate([batch.leaves for batch in batches])
    return first_batch._replace(leaves=leaves, episode_ids=episode_ids, locate_row=locate_row)


def _convert_booleans(batch: RawBatch, field: str) -> np.ndarray:
    """Return a boolean field, which is all false if the dataset has no column for it."""
    if field not in batch.leaves:
        return np.zeros(batch.row_count, bool)
    return cast_checked(batch.leaves[field][0], _BOOLEAN_SPACE, bool, batch.column_names[field])


def _parse_episode_ids(column: Column, name: str, row_count: int) -> list[Any]:
    episode_ids = column.values.tolist() if isinstance(column.values, np.ndarray) else column.values
    if not isinstance(episode_ids, list) or len(episode_ids) != row_count:
        raise ColumnError(ALL_ROWS, f"{name} must have a value for each of the {row_count} rows")
    if set(map(type, episode_ids)) <= {int, str}:  # the common case, without a Python loop
        return episode_ids
    for row, episode_id in enumerate(episode_ids):
        if not _is_valid_episode_id(episode_id):
            raise ColumnError(row, f"{name} is {episode_id!r:.40}, but must be a number or a string")
    return episode_ids


def _is_valid_episode_id(value: Any) -> bool:
    return type(value) in (int, str) or (type(value) is float and not np.isnan(value))
