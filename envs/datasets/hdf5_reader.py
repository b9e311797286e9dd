"""The reader of HDF5 files in D4RL's layout: one dataset for each column, with a row for each step."""

import functools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import fsspec
import jax
import numpy as np

from covey.core.errors import InputError
from covey.core.pytree import PyTree, tree_index
from covey.envs.datasets.column_names import (
    DONE_COLUMN_NAMES,
    INFO_NAMES,
    INFO_TIMEOUT_KEYS,
    TIME_LIMIT_KEY,
    find_rllib_markers,
)
from covey.envs.datasets.columns import ALL_ROWS, Column
from covey.envs.datasets.schema import DatasetSchema, RawBatch, TransitionBatch
from covey.envs.datasets.timeouts import NO_TIME_LIMIT

if TYPE_CHECKING:
    import h5py

MAX_CHUNK_BYTES = 2**28

_TARGET_BATCH_BYTES = 2**23
_MAX_BATCH_ROWS = 65_536
_CHUNK_CACHE_BYTES = 2**26  # of each dataset; a smaller cache decompresses a chunk again for every batch
_LOOKAHEAD_ROWS = 2  # a row's next observation, and whether the episode continues after that
_SCALAR_FIELDS = ("reward", "terminated", "truncated", "done", "timeout", "info", "episode", "step")


def read_batches(
    filesystem: fsspec.AbstractFileSystem, path: str, schema: DatasetSchema
) -> Iterator[TransitionBatch]:
    """Read an HDF5 file. Groups such as `infos` and `metadata` are ignored, except for a timeout flag."""
    import h5py

    with filesystem.open(path, "rb") as file, h5py.File(file, "r", rdcc_nbytes=_CHUNK_CACHE_BYTES) as root:
        available_names = set(root)
        for name in available_names.intersection(INFO_NAMES):
            available_names.remove(name)
            info_node = _get_local_node(root, name, path)
            if isinstance(info_node, h5py.Group):
                available_names.update(f"{name}/{key}" for key in _find_timeout_keys(info_node, path))
        rllib_markers = find_rllib_markers(available_names)
        column_names = schema.match_column_names(available_names | {"next_observations"}, path, rllib_markers)
        has_next_obs = column_names["next_obs"] in available_names
        if not has_next_obs:
            del column_names["next_obs"]
        datasets = {name: _open_column(root, name, path, set()) for name in column_names.values()}
        table = _Table(datasets, column_names, rllib_markers, path, schema)
        yield from schema.validate_batches(table.read_rows() if has_next_obs else table.read_steps())


def check_whole_file(path: str) -> None:
    """Raise an `InputError` unless every dataset in a local file is safe for a library to load whole."""
    import h5py

    with h5py.File(path, "r") as root:
        names: list[str] = []
        root.visit_links(names.append)
        for name in names:
            node = _get_local_node(root, name, path)
            if isinstance(node, h5py.Dataset):
                _check_stored_in_file(node, path)
                if node.nbytes > _TARGET_BATCH_BYTES:
                    _check_written(node, path)


def _find_timeout_keys(info_group: h5py.Group, path: str) -> Iterator[str]:
    """Yield the keys of timeout flags. Under a generic key, a number may be a duration."""
    for key in set(info_group).intersection(INFO_TIMEOUT_KEYS):
        if (
            key == TIME_LIMIT_KEY
            or getattr(_get_local_node(info_group, key, path), "dtype", None) == np.bool_
        ):
            yield key


def _check_stored_in_file(dataset: h5py.Dataset, path: str) -> None:
    """Raise an `InputError` if reading `dataset` would open another file, or decompress a huge chunk."""
    if dataset.external or dataset.is_virtual:
        raise InputError(f"{path}: {dataset.name} is stored in another file, which Covey does not open")
    if dataset.chunks and math.prod(dataset.chunks) * dataset.dtype.itemsize > MAX_CHUNK_BYTES:
        raise InputError(
            f"{path}: {dataset.name} has chunks of shape {dataset.chunks}, but the limit of a chunk is "
            f"{MAX_CHUNK_BYTES // 2**20} MiB. Write it with smaller chunks"
        )


def _check_written(dataset: h5py.Dataset, path: str) -> None:
    """Raise an `InputError` if `dataset` declares rows that the file does not hold, which read as zeros."""
    if dataset.chunks:
        chunk_count = math.prod(-(-size // chunk) for size, chunk in zip(dataset.shape, dataset.chunks))
        is_written = dataset.id.get_num_chunks() >= chunk_count
    else:
        is_written = dataset.id.get_storage_size() > 0 or dataset.size == 0
    if not is_written:
        raise InputError(
            f"{path}: {dataset.name} declares the shape {dataset.shape}, but some of its rows were never "
            "written. Resize it to the rows that were logged"
        )


def _get_local_node(group: h5py.Group, name: str, path: str) -> Any:
    """Return the member `name`, which may be a path, without following a link."""
    import h5py

    node = group
    for key in name.split("/"):
        if not isinstance(node.get(key, getlink=True), h5py.HardLink):
            raise InputError(f"{path}: {name} is a link, which Covey does not follow. Store the data itself")
        node = node[key]
    return node


def _open_column(group: h5py.Group, name: str, path: str, visited_groups: set[h5py.Group]) -> PyTree:
    """Return a dataset, or the nested dict of a group's datasets."""
    import h5py

    node = _get_local_node(group, name, path)
    if isinstance(node, h5py.Dataset):
        _check_stored_in_file(node, path)
        return node
    if node in visited_groups:  # shared or cyclic groups could expand without bound
        raise InputError(f"{path}: the group {node.name} occurs more than once. Store a copy of it")
    visited_groups.add(node)
    return {key: _open_column(node, key, path, visited_groups) for key in node}


class _Table:
    """The columns of one file.

    Raises:
        InputError: The columns differ in length, or declare more data than the spaces or the file can hold.
    """

    def __init__(
        self,
        datasets: dict[str, PyTree],
        column_names: dict[str, str],
        rllib_markers: frozenset[str],
        path: str,
        schema: DatasetSchema,
    ) -> None:
        self._datasets = datasets
        self._column_names = column_names
        self._rllib_markers = rllib_markers
        self._path = path
        self._schema = schema

        leaves = jax.tree.leaves(datasets)
        rewards = datasets[column_names["reward"]]
        self._row_count = len(rewards)
        for dataset in leaves:
            if dataset.shape[:1] != (self._row_count,):
                raise InputError(
                    f"{path}: {dataset.name} has shape {dataset.shape}, but must have the "
                    f"{self._row_count} rows of {column_names['reward']}"
                )
            schema.check_row_size(_count_row_bytes(dataset) // 8, f"{path}: {dataset.name}")
        for dataset in jax.tree.leaves(datasets[column_names["obs"]]):
            _check_written(dataset, path)
        row_bytes = sum(map(_count_row_bytes, leaves))
        self._batch_rows = int(np.clip(_TARGET_BATCH_BYTES // (row_bytes + 1), 1, _MAX_BATCH_ROWS))

    def read_rows(self) -> Iterator[RawBatch]:
        """Read a file that has the next observations."""
        for start in range(0, self._row_count, self._batch_rows):
            rows = range(start, min(start + self._batch_rows, self._row_count))
            yield self._parse_columns(self._read_columns(rows), np.asarray(rows))

    def read_steps(self) -> Iterator[RawBatch]:
        """Read a file in which a row's next observation is the observation of the following row.

        The file lacks the observation after a timeout, and after its last row. Such a row is dropped unless
        it is terminal, as in D4RL's `qlearning_dataset`, and the row before it is truncated instead.
        """
        names = self._column_names
        timeout_names = [names[field] for field in ("truncated", "timeout", "info") if field in names]
        episode_step = 0  # of the batch's first row
        for start in range(0, self._row_count, self._batch_rows):
            rows = range(start, min(start + self._batch_rows + _LOOKAHEAD_ROWS, self._row_count))
            columns = self._read_columns(rows)
            size = min(self._batch_rows, len(rows))

            is_terminal = columns[names["terminated"]] != 0
            is_timeout = np.zeros(len(rows), bool)
            for name in timeout_names:
                is_timeout |= columns.pop(name) > 0
            if "done" in names:
                is_timeout |= (columns[names["done"]] != 0) & ~is_terminal
            is_last_of_id = np.zeros(len(rows), bool)
            if "episode" in names:
                episode_ids = columns[names["episode"]]
                is_last_of_id[:-1] = episode_ids[1:] != episode_ids[:-1]
            if not (timeout_names or "done" in names):
                is_timeout, episode_step = self._infer_timeouts(
                    is_terminal, is_last_of_id, episode_step, range(start, start + size)
                )
            if names["terminated"] in DONE_COLUMN_NAMES:
                is_terminal &= ~is_timeout

            lacks_next_obs = is_timeout | is_last_of_id
            lacks_next_obs[-1] |= rows.stop == self._row_count
            lacks_next_obs &= ~is_terminal
            kept = np.flatnonzero(~lacks_next_obs[:size])
            following = np.where(is_terminal[kept], kept, kept + 1)  # a terminal's next_obs has no effect

            next_obs = tree_index(columns[names["obs"]], following)
            columns = tree_index(columns, kept)
            columns["next_observations"] = next_obs
            columns["truncations"] = lacks_next_obs[following]
            yield self._parse_columns(columns, start + kept)

    def _infer_timeouts(
        self, is_terminal: np.ndarray, is_last_of_id: np.ndarray, first_step: int, rows: range
    ) -> tuple[np.ndarray, int]:
        """Find the timeouts of a file that does not mark them, by counting the steps of each episode.

        Args:
            is_terminal: [N] The logged flag, for `rows` and the lookahead rows.
            is_last_of_id: [N] Whether the following row has another episode id.
            first_step: The index of the first row within its episode.
            rows: The batch's rows in the file.

        Returns:
            An [N] mask of the rows at the time limit, and the `first_step` of the next batch.
        """
        limit = self._schema.time_limit.steps
        if limit is None:
            raise InputError(
                f"{self._path} has neither timeouts nor next_observations, so it does not say where an "
                "episode was cut off. Set data_time_limit to the time limit of the logged env, in steps, or "
                "to 0 if no episode ended by a timeout"
            )
        if limit == NO_TIME_LIMIT:
            return np.zeros_like(is_terminal), 0
        is_end = is_terminal | is_last_of_id
        indices = np.arange(len(is_end) + 1)
        start_indices = np.maximum.accumulate(np.where(np.append(False, is_end), indices, -first_step))
        steps = indices - start_indices  # since the last logged end, which unmarked timeouts may follow

        # The lengths show whether the log's time limit is another one, at which its flag is set too.
        flag_name = self._column_names["terminated"]
        if flag_name in DONE_COLUMN_NAMES:
            for row in np.flatnonzero(is_terminal[: len(rows)]).tolist():
                location = f"{self._path}, row {rows[row] + 1}"
                length = int(steps[row]) % limit + 1
                self._schema.timeout_resolver.record_episode_end(length, flag_name, location)
        return steps[:-1] % limit == limit - 1, int(steps[len(rows)])

    def _read_columns(self, rows: range) -> dict[str, PyTree]:
        columns = jax.tree.map(lambda dataset: dataset[rows.start : rows.stop], self._datasets)
        for field in _SCALAR_FIELDS:
            name = self._column_names.get(field, "")
            if getattr(columns.get(name), "shape", None) == (len(rows), 1):  # as in some of D4RL's files
                columns[name] = columns[name][:, 0]
        if (id_name := self._column_names.get("episode")) and columns[id_name].dtype.kind in "OS":
            columns[id_name] = np.strings.decode(columns[id_name].astype(bytes))
        return columns

    def _parse_columns(self, columns: dict[str, PyTree], file_rows: np.ndarray) -> RawBatch:
        locate_row = functools.partial(_format_location, self._path, file_rows)
        named_columns = {name: Column(values) for name, values in columns.items()}
        return self._schema.parse_columns(named_columns, locate_row, self._rllib_markers)


def _count_row_bytes(dataset: h5py.Dataset) -> int:
    return math.prod(dataset.shape[1:]) * dataset.dtype.itemsize


def _format_location(path: str, file_rows: np.ndarray, row: int) -> str:
    return path if row == ALL_ROWS else f"{path}, row {file_rows[row] + 1}"
