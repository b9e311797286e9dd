"""Parsing a dataset column, in any of its layouts, into one [N, ...] array for each leaf of its space."""

import array
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tree
from gymnasium import Space, spaces

from covey.core.imports import require_extra
from covey.core.pytree import PyTree
from covey.envs.base.spaces import SpaceLayout, SpaceLeaf, get_discrete_range
from covey.envs.datasets import restricted_unpickler

ALL_ROWS = -1  # the row index of an error that concerns a whole column

# Generous bounds on what valid data needs. Anything beyond them is rejected before it is expanded or scanned.
_MAX_PICKLED_VALUE_BYTES = 16
_MAX_PICKLED_LEAF_BYTES = 2**10
_MAX_PICKLE_OVERHEAD_BYTES = 2**16
_MAX_ROWS_PER_COMPRESSED_COLUMN = 2**17  # if the number of rows is not known yet
_MAX_EXCESS_ENTRIES = 2**12


class Column(NamedTuple):
    """The unparsed values of one column.

    A row-major column is a list with one value for each row. Any other column is a pytree with all rows in
    each leaf, or is in one of RLlib's forms: compressed, or flattened into one vector for each row.
    """

    values: Any
    is_row_major: bool = False


class ColumnError(Exception):
    """An invalid value in a column. The caller converts `row` into a location in the file."""

    def __init__(self, row: int, message: str) -> None:
        super().__init__(message)
        self.row = row  # an index into the column, or ALL_ROWS


def check_rows(is_valid: np.ndarray, name: str, problem: str, values: np.ndarray | None = None) -> None:
    """Raise a `ColumnError` for the first invalid entry, if there is one.

    Args:
        is_valid: An [N, ...] mask.
        name: The name of the column or leaf.
        problem: The end of the message.
        values: The [N, ...] values, if the message should begin "<name> is <value>,".
    """
    if is_valid.all():
        return
    index = tuple(np.argwhere(~is_valid)[0].tolist())
    if values is None:
        raise ColumnError(index[0], f"{name} {problem}")
    value = "NaN" if np.isnan(values[index]) else str(values[index])
    raise ColumnError(index[0], f"{name} is {value}, {problem}")


class ColumnParser:
    """Parses the columns of one space, and checks their structure, shapes and types.

    Args:
        space: The space of one row's value.
        is_one_hot: Whether discrete leaves are one-hot in a flattened column, as in RLlib's observations.
    """

    def __init__(self, space: Space, is_one_hot: bool = False) -> None:
        layout = SpaceLayout(space, "value")
        self._space = space
        self._leaves = layout.leaves
        self._shallow_tree = layout.unflatten([None] * len(self._leaves))
        self._accepts_booleans = [is_boolean_space(leaf.space) for leaf in self._leaves]
        self._is_one_hot = is_one_hot
        self._flat_widths = [self._get_flat_width(leaf) for leaf in self._leaves]
        self.row_size = sum(self._flat_widths)
        self._can_be_flattened = bool(self._leaves[0].keys) or self._is_one_hot_leaf(self._leaves[0])
        self._was_flattened: bool | None = None  # the layout of the last unambiguous column

    def parse_leaves(self, column: Column, name: str, row_count: int | None = None) -> list[np.ndarray]:
        """Parse a column.

        Args:
            column: The unparsed values.
            name: The column's name in the dataset, for error messages.
            row_count: The expected number of rows, if it is known.

        Returns:
            One [N, ...] array for each leaf of the space, in the order of its `SpaceLayout`.

        Raises:
            ColumnError: The values do not match the space or `row_count`.
        """
        row_bytes = _MAX_PICKLED_VALUE_BYTES * self.row_size + _MAX_PICKLED_LEAF_BYTES * len(self._leaves)
        values = _decompress_column(column, name, row_bytes, row_count)
        if column.is_row_major or self._is_list_of_dicts(values):
            arrays = self._parse_nested(values, name, is_row_major=True)
        elif self._detect_flattened(values, name, row_count):
            arrays = self._parse_flattened(values, name)
        else:
            arrays = self._parse_nested(values, name, is_row_major=False)
        for leaf, leaf_array in zip(self._leaves, arrays):
            if row_count is not None and len(leaf_array) != row_count:
                raise ColumnError(
                    ALL_ROWS, f"{leaf.get_name_for_role(name)} has {len(leaf_array)} rows, not {row_count}"
                )
        return arrays

    def _is_list_of_dicts(self, values: Any) -> bool:
        if not (isinstance(values, list) and values):
            return False
        return isinstance(values[0], dict) and isinstance(self._space, spaces.Dict)

    def _detect_flattened(self, values: Any, name: str, row_count: int | None) -> bool:
        """Return whether each row is one flat vector, and remember the answer for ambiguous columns."""
        if not (self._can_be_flattened and isinstance(values, list | np.ndarray) and len(values)):
            return False
        is_flattened = len(values) == row_count and _is_vector(values[0], self.row_size)
        tuple_length = len(self._space) if isinstance(self._space, spaces.Tuple) else None
        if is_flattened and tuple_length == row_count == len(values[0]):
            # A square matrix could hold flattened rows or the tuple's columns.
            if self._was_flattened is None:
                raise ColumnError(
                    ALL_ROWS,
                    f"{name} has an ambiguous {row_count}×{row_count} layout (flattened rows or tuple "
                    f"columns). The first batch needs more than {row_count} rows",
                )
            return self._was_flattened
        self._was_flattened = is_flattened
        return is_flattened

    def _parse_nested(self, values: Any, name: str, is_row_major: bool) -> list[np.ndarray]:
        columns = _split_columns(self._space, values, name, is_row_major)
        # Flatten only down to the leaves of the space: the lists below them are array axes.
        leaf_columns = tree.flatten_up_to(self._shallow_tree, columns)
        return [
            _parse_array(
                leaf_column,
                leaf.shape,
                leaf.get_name_for_role(name),
                accepts_booleans,
                _get_type_code(leaf.space),
            )
            for leaf, leaf_column, accepts_booleans in zip(self._leaves, leaf_columns, self._accepts_booleans)
        ]

    def _parse_flattened(self, values: Any, name: str) -> list[np.ndarray]:
        vectors = _parse_array(values, (self.row_size,), name, accepts_booleans=True)
        leaf_vectors = np.split(vectors, np.cumsum(self._flat_widths)[:-1], axis=1)
        arrays = []
        for leaf, leaf_values in zip(self._leaves, leaf_vectors):
            if self._is_one_hot_leaf(leaf):
                leaf_values = _decode_one_hot(leaf_values, leaf.space, name)
            arrays.append(leaf_values.reshape(len(leaf_values), *leaf.shape))
        return arrays

    def _is_one_hot_leaf(self, leaf: SpaceLeaf) -> bool:
        return self._is_one_hot and isinstance(leaf.space, spaces.Discrete | spaces.MultiDiscrete)

    def _get_flat_width(self, leaf: SpaceLeaf) -> int:
        if self._is_one_hot_leaf(leaf):
            return int(get_discrete_range(leaf.space).cardinality.sum())
        return math.prod(leaf.shape)


def is_boolean_space(space: Space) -> bool:
    """Return whether true and false are valid values: in a MultiBinary, or a Box with the bounds 0 and 1."""
    if isinstance(space, spaces.Box):
        return bool((space.low == 0).all() and (space.high == 1).all())
    return isinstance(space, spaces.MultiBinary)


def _get_type_code(space: Space) -> str:
    """Return the `array` type in which to parse a leaf: float64, unless that would round its integers."""
    if not isinstance(space, spaces.Box):
        return "d"
    return {"int64": "q", "uint64": "Q"}.get(space.low.dtype.name, "d")


# RLlib's compressed and flattened columns


def _decompress_column(column: Column, name: str, max_row_bytes: int, row_count: int | None) -> Any:
    """Return the column's values, decompressed if RLlib compressed each row or the whole column."""
    if not _is_compressed(column):
        return column.values
    if column.is_row_major:
        return [_decompress_value(text, name, row, max_row_bytes) for row, text in enumerate(column.values)]
    max_bytes = max_row_bytes * (row_count or _MAX_ROWS_PER_COMPRESSED_COLUMN)
    return _decompress_value(column.values, name, ALL_ROWS, max_bytes)


def _is_compressed(column: Column) -> bool:
    values = column.values
    if not column.is_row_major:
        return isinstance(values, str)
    first_value = values[0] if values else None
    return isinstance(first_value, str) and first_value.startswith(restricted_unpickler.BASE64_PREFIX)


def _decompress_value(text: Any, name: str, row: int, max_bytes: int) -> Any:
    require_extra("data", "reading RLlib's compressed columns", "pyarrow")
    try:
        return restricted_unpickler.load_compressed(text, max_bytes + _MAX_PICKLE_OVERHEAD_BYTES)
    except Exception as error:  # a corrupt pickle can raise almost any exception
        raise ColumnError(row, f"{name} is not a valid compressed RLlib array: {error}") from None


def _is_vector(value: Any, length: int) -> bool:
    return (
        isinstance(value, list | np.ndarray)
        and getattr(value, "ndim", 1) == 1
        and len(value) == length
        and np.isscalar(value[0])
    )


def _decode_one_hot(vectors: np.ndarray, space: Space, name: str) -> np.ndarray:
    """Decode [N, width] concatenated one-hot vectors into the [N, entries] values of a discrete space."""
    cardinalities, starts = map(np.ravel, get_discrete_range(space))
    entries = np.split(vectors, cardinalities.cumsum()[:-1], axis=1)
    is_one_hot = np.stack([((entry != 0).sum(1) == 1) & (entry.sum(1) == 1) for entry in entries], axis=1)
    check_rows(is_one_hot, name, f"is not one-hot for {space}")
    return np.stack([entry.argmax(1) for entry in entries], axis=1) + starts


# Nested spaces


def _split_columns(space: Space, values: Any, name: str, is_row_major: bool) -> PyTree:
    """Rearrange `values` into dicts and tuples that mirror `space`, with all rows in each leaf."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return values
    children: dict[str | int, PyTree] = {}
    for key, subspace in sorted(space.items()) if isinstance(space, spaces.Dict) else enumerate(space):
        if is_row_major:
            child_values = [_get_child(space, value, key, name, row) for row, value in enumerate(values)]
        else:
            child_values = _get_child(space, values, key, name, ALL_ROWS)
        children[key] = _split_columns(subspace, child_values, f"{name}/{key}", is_row_major)
    return children if isinstance(space, spaces.Dict) else tuple(children.values())


def _get_child(space: spaces.Dict | spaces.Tuple, value: Any, key: str | int, name: str, row: int) -> Any:
    """Return `value[key]`. A dict may have extra keys, and Parquet stores a tuple as a dict by index."""
    if isinstance(value, dict):
        if str(key) in value:
            return value[str(key)]
        raise ColumnError(row, f"{name}/{key} is missing")
    if isinstance(space, spaces.Dict):
        raise ColumnError(row, f"{name} is {value!r:.40}, but must have the keys {sorted(space.keys())}")
    if isinstance(value, np.ndarray) and value.ndim > 1 and row == ALL_ROWS:
        value = value.swapaxes(0, 1)  # tuples whose elements have one shape are stacked as [N, elements, ...]
    if not isinstance(value, list | tuple | np.ndarray) or len(value) != len(space):
        raise ColumnError(row, f"{name} is {value!r:.40}, but must have {len(space)} elements")
    return value[int(key)]


# Leaves


def _parse_array(
    values: Any, row_shape: tuple[int, ...], name: str, accepts_booleans: bool, type_code: str = "d"
) -> np.ndarray:
    """Return `values` as an [N, *row_shape] numeric array.

    The types are checked here, because NumPy would convert true to 1 and a mixed list to strings.
    """
    dtype_kinds = "biuf" if accepts_booleans else "iuf"
    if isinstance(values, np.ndarray) and values.ndim and values.dtype.kind != "O":
        if values.shape[1:] != row_shape or values.dtype.kind not in dtype_kinds:
            _check_each_row(values, row_shape, name, dtype_kinds)
        return values.reshape(len(values), *row_shape)
    if not isinstance(values, list | tuple | np.ndarray):
        raise ColumnError(ALL_ROWS, f"{name} is {values!r:.40}, but must have a value for each row")
    numbers = _parse_nested_lists(values, row_shape, accepts_booleans, type_code)
    if numbers is not None:
        return numbers
    _check_each_row(values, row_shape, name, dtype_kinds)
    return np.array(values)  # valid rows that are arrays rather than lists


def _parse_nested_lists(
    rows: Any, row_shape: tuple[int, ...], accepts_booleans: bool, type_code: str
) -> np.ndarray | None:
    """Convert rows of nested lists to an array without a Python loop, or return None if a row is unusual."""
    entries = list(rows)
    for size in row_shape:
        if not (set(map(type, entries)) <= {list} and set(map(len, entries)) <= {size}):
            return None
        entries = list(itertools.chain.from_iterable(entries))
    try:
        numbers = np.frombuffer(array.array(type_code, entries), type_code)
    except TypeError, OverflowError:
        return None if type_code == "d" else _parse_nested_lists(rows, row_shape, accepts_booleans, "d")
    # Only a 0 or a 1 can have been a boolean, so most columns skip the slower test of the types.
    if not accepts_booleans and ((numbers == 0) | (numbers == 1)).any() and bool in set(map(type, entries)):
        return None
    return numbers.reshape(len(rows), *row_shape)


def _check_each_row(rows: Any, row_shape: tuple[int, ...], name: str, dtype_kinds: str) -> None:
    """Raise a `ColumnError` for the first row that has the wrong shape or an entry of the wrong type."""
    max_entry_count = (len(row_shape) + 1) * math.prod(row_shape) + _MAX_EXCESS_ENTRIES
    for row, value in enumerate(rows):
        entries = list(itertools.islice(_iterate_nodes(value), max_entry_count + 1))
        if len(entries) > max_entry_count:
            raise ColumnError(
                row, f"{name} has over {max_entry_count:,} entries, but its space has shape {row_shape}"
            )
        for entry in entries:
            if isinstance(entry, list | tuple):
                continue
            if np.asarray(entry).dtype.kind not in dtype_kinds:
                raise ColumnError(row, f"{name} contains {_format_as_json(entry):.40}, but must be numeric")
        try:
            shape = np.shape(value)
        except ValueError:
            raise ColumnError(row, f"{name} is ragged, but its space has shape {row_shape}") from None
        if shape != row_shape:
            raise ColumnError(row, f"{name} has shape {shape}, but its space has shape {row_shape}")


def _iterate_nodes(value: Any) -> Iterator[Any]:
    """Yield `value`, and everything in its nested lists."""
    yield value
    if isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_nodes(item)


def _format_as_json(value: Any) -> str:
    """Format a value as it appears in the file: null, true and false rather than Python's spellings."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else repr(value)
