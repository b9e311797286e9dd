"""Decoding RLlib's episodes: the state of a `SingleAgentEpisode`, packed with msgpack and msgpack-numpy.

msgpack-numpy pickles an array of objects. This decoder reads only numeric arrays, and never unpickles.
"""

import re
from typing import Any

import msgpack
import numpy as np

from covey.core.errors import InputError
from covey.core.pytree import PyTree
from covey.envs.datasets.column_names import RLLIB_FORMAT_MARKER, RLLIB_POLICY_MARKERS, TIME_LIMIT_KEY
from covey.envs.datasets.columns import ALL_ROWS, Column
from covey.envs.datasets.schema import DatasetSchema, RawBatch

EPISODE_COLUMN = "item"  # the only column of a file of episodes
MAX_EPISODE_BYTES = 2**30
MAX_DECODED_OBJECTS = 2**22

_BUFFER_KEYS = ("observations", "actions", "rewards")
_REQUIRED_KEYS = (*_BUFFER_KEYS, "id_", "is_terminated", "is_truncated")
_NUMERIC_TYPE = re.compile(r"[<>|=][biuf][1248]")
# An RLlib policy selected the actions of every recorded episode.
_MARKERS = frozenset((RLLIB_FORMAT_MARKER, *RLLIB_POLICY_MARKERS))


class _ObjectDecoder:
    """msgpack's hooks for one episode. They count its objects, since one packed byte can expand 70-fold."""

    def __init__(self) -> None:
        self._object_count = 0
        self._dtypes: dict[str, np.dtype] = {}

    def decode_list(self, items: list[Any]) -> list[Any]:
        self._object_count += len(items) or 1
        if self._object_count > MAX_DECODED_OBJECTS:
            raise ValueError(f"it has more than the limit of {MAX_DECODED_OBJECTS:,} values outside arrays")
        return items

    def decode_map(self, entries: dict[Any, Any]) -> Any:
        if b"nd" not in entries:
            self.decode_list(list(entries))
            return entries
        type_code = str(entries[b"type"])
        if type_code not in self._dtypes:
            if not _NUMERIC_TYPE.fullmatch(type_code):
                return "a non-numeric array"  # which is an error only in a column that is read
            self._dtypes[type_code] = np.dtype(type_code)
        values = np.frombuffer(entries[b"data"], self._dtypes[type_code])
        return values.reshape(entries[b"shape"]) if entries[b"nd"] else values[0]


def parse_episode(content: bytes | None, location: str, schema: DatasetSchema) -> RawBatch:
    """Parse one packed episode, or a fragment of one.

    Raises:
        InputError: `content` is not an episode, or does not match the spaces.
    """

    def locate_row(row: int) -> str:
        return location if row == ALL_ROWS else f"{location}, step {row}"

    try:
        state = _unpack_state(content or b"")
        observations, actions, rewards = (_remove_lookback(state[key]) for key in _BUFFER_KEYS)
        infos = _remove_lookback(state["infos"]) if "infos" in state else None
        step_count = len(rewards)
    except Exception as error:  # corrupt content can raise almost any exception
        reason = str(error) or type(error).__name__
        raise InputError(f"{location}: {EPISODE_COLUMN} is not a valid RLlib episode: {reason}") from None

    is_last_step = np.arange(step_count) == step_count - 1
    observation_column = _make_column(observations)
    columns = {
        "obs": _slice_column(observation_column, slice(None, -1)),
        "new_obs": _slice_column(observation_column, slice(1, None)),
        "actions": _make_column(actions),
        "rewards": _make_column(rewards),
        "terminateds": Column(is_last_step & bool(state["is_terminated"])),
        "truncateds": Column(is_last_step & bool(state["is_truncated"])),
        "eps_id": Column([state["id_"]] * step_count),
    }
    if isinstance(infos, list):
        columns["infos"] = Column(infos[1:])  # the first is from the reset
    return schema.parse_columns(columns, locate_row, _MARKERS)


def _unpack_state(content: bytes) -> dict[str, Any]:
    """Decode the entries that Covey reads, and skip the others without allocating them."""
    decoder = _ObjectDecoder()
    unpacker = msgpack.Unpacker(
        list_hook=decoder.decode_list,
        object_hook=decoder.decode_map,
        strict_map_key=False,
        max_buffer_size=MAX_EPISODE_BYTES,
        max_array_len=MAX_DECODED_OBJECTS,
        max_map_len=MAX_DECODED_OBJECTS,
    )
    unpacker.feed(content)
    keys_to_read = (*_REQUIRED_KEYS, "infos") if TIME_LIMIT_KEY.encode() in content else _REQUIRED_KEYS
    state = {}
    for _ in range(unpacker.read_map_header()):
        key = unpacker.unpack()
        if key in keys_to_read:
            state[key] = unpacker.unpack()
        else:
            unpacker.skip()
    if missing_keys := [key for key in _REQUIRED_KEYS if key not in state]:
        raise ValueError(f"it lacks {', '.join(missing_keys)}. Only single-agent episodes are read")
    return state


def _remove_lookback(buffer: dict[str, Any]) -> PyTree:
    """Return a buffer's data without its first entries, which repeat the end of the previous fragment."""
    rows = slice(buffer["lookback"], None)
    return _slice_leaves(buffer["data"], rows) if buffer.get("finalized") else buffer["data"][rows]


def _make_column(values: PyTree) -> Column:
    """Convert a list of steps, or the stacked arrays of a finalized buffer, to a column."""
    if not isinstance(values, list):
        return Column(values)
    is_numpy = set(map(type, values)) == {np.ndarray} or all(isinstance(row, np.generic) for row in values)
    if values and is_numpy and len({row.shape for row in values}) == 1:
        return Column(np.array(values))
    return Column(values, is_row_major=True)


def _slice_column(column: Column, rows: slice) -> Column:
    values = column.values[rows] if column.is_row_major else _slice_leaves(column.values, rows)
    return column._replace(values=values)


def _slice_leaves(values: PyTree, rows: slice) -> PyTree:
    """Slice each array. A list becomes a tuple again, since msgpack packs the two alike."""
    if isinstance(values, dict):
        return {key: _slice_leaves(child, rows) for key, child in values.items()}
    if isinstance(values, list | tuple):
        return tuple(_slice_leaves(child, rows) for child in values)
    return values[rows]
