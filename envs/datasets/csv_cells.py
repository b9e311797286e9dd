"""Converting the text cells of a CSV column to arrays, with Arrow's kernels."""

import ast
import functools
import json
import math
import re
from typing import Any

import numpy as np
import pyarrow
from gymnasium import Space
from pyarrow import compute

from covey.envs.datasets.columns import ColumnError, is_boolean_space

# Excel writes booleans in the language of its user.
_TRUE_TEXTS = ("true", "t", "yes", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar")
_FALSE_TEXTS = ("false", "f", "no", "falsch", "faux", "falso", "onwaar")
_LIST_PUNCTUATION = "[],;|"
# What Python, NumPy, PyTorch and R write around numbers: np.float32(1.5), array([1], dtype=int8), c(1, 2).
_CONSTRUCTOR = r"(dtype|shape|device)=(\([^)]*\)|[^,)]*)|[A-Za-z_][\w.]*\(|\(|\)"
_NUMPY_CONSTRUCTOR = re.compile(r",\s*dtype=[\w.]+|np\.(?=True_|False_)|(?<=True)_|(?<=False)_|[\w.]+(?=\()")
_MAX_LITERAL_LENGTH = 2**20  # Python's parser needs several hundred bytes for each character


class CellParser:
    """Parses the cells of one file, and checks that its numbers have one decimal separator.

    Args:
        allows_decimal_comma: Whether a comma in a number can be its decimal separator.
    """

    def __init__(self, allows_decimal_comma: bool) -> None:
        self._allows_decimal_comma = allows_decimal_comma
        self._examples_by_separator: dict[str, str] = {}

    def parse_scalars(self, cells: pyarrow.Array, space: Space, name: str) -> np.ndarray:
        """Return the [N] numbers of cells that each hold one value of `space`.

        Raises:
            ColumnError: A cell is not a number.
        """
        if self._allows_decimal_comma:
            self._check_decimal_separator(cells, name)
            cells = compute.replace_substring(cells, ",", ".")
        return _parse_numbers(cells, space, name, values_per_row=1)

    def parse_arrays(self, cells: pyarrow.Array, space: Any, name: str) -> np.ndarray:
        """Return the [N, *space.shape] numbers of cells that each hold a whole value of `space`.

        Raises:
            ColumnError: A cell does not have the shape of `space`, or is not numeric.
        """
        size = math.prod(space.shape)
        if size == 1 and not _has_lists(cells):
            return self.parse_scalars(cells, space, name).reshape(-1, *space.shape)

        text = cells
        if _contains_any(text, "("):
            text = compute.replace_substring_regex(text, _CONSTRUCTOR, " ")
        for character in _LIST_PUNCTUATION:
            if _contains_any(text, character):
                text = compute.replace_substring(text, character, " ")
        lists = compute.ascii_split_whitespace(compute.ascii_trim_whitespace(text), max_splits=size)
        is_valid = lists.value_lengths().to_numpy() == size
        if len(space.shape) > 1:  # a transposed array has as many values, in another number of lists
            list_count = sum(math.prod(space.shape[:axis]) for axis in range(len(space.shape)))
            is_valid &= np.isin(compute.count_substring(cells, "[").to_numpy(), (0, 1, list_count))
        if not is_valid.all():
            row = int(is_valid.argmin())
            cell = cells[row].as_py()
            if "..." in cell:
                raise ColumnError(row, f"{name} was abbreviated with '...'. Write arrays with tolist()")
            raise ColumnError(row, f"{name} is {cell[:60]!r}, but its space has shape {space.shape}")
        return _parse_numbers(lists.flatten(), space, name, size).reshape(-1, *space.shape)

    def _check_decimal_separator(self, cells: pyarrow.Array, name: str) -> None:
        """Reject a file with both separators, in which one of them may separate thousands."""
        for separator in ",.":
            if separator not in self._examples_by_separator and _contains_any(cells, separator):
                row = compute.index(compute.match_substring(cells, separator), True).as_py()
                self._examples_by_separator[separator] = cells[row].as_py()[:40]
                if len(self._examples_by_separator) == 2:
                    examples = " and ".join(map(repr, self._examples_by_separator.values()))
                    raise ColumnError(
                        row,
                        f"{name} makes the decimal separator ambiguous: the file has both {examples}. Save "
                        "it with one decimal separator, and without thousands separators",
                    )


def parse_literals(cells: pyarrow.Array, name: str) -> list[Any]:
    """Parse cells that each hold a dict or a tuple, as JSON or as Python prints it.

    Raises:
        ColumnError: A cell is neither.
    """
    values = []
    for row, cell in enumerate(cells.to_pylist()):
        if len(cell) > _MAX_LITERAL_LENGTH:
            raise ColumnError(
                row, f"{name} exceeds {_MAX_LITERAL_LENGTH:,} characters. Give each key a column"
            )
        try:
            values.append(_parse_literal(cell))
        except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
            raise ColumnError(row, f"{name} is {cell[:60]!r}, but must be JSON or a Python literal") from None
    return values


def _parse_literal(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return ast.literal_eval(_NUMPY_CONSTRUCTOR.sub("", text.strip()))


def _parse_numbers(texts: pyarrow.Array, space: Space, name: str, values_per_row: int) -> np.ndarray:
    if space.dtype in (np.int64, np.uint64):  # float64 would round integers above 2**53
        integers = _try_cast(texts, pyarrow.from_numpy_dtype(space.dtype))
        if integers is not None:
            return integers
    accepts_booleans = is_boolean_space(space)
    numbers = None if accepts_booleans else _try_cast(texts, pyarrow.float64())
    if numbers is not None:
        return numbers

    cleaned = compute.utf8_trim_whitespace(texts)
    if accepts_booleans:
        lowercase = compute.ascii_lower(cleaned)
        cleaned = compute.if_else(compute.is_in(lowercase, _get_text_array(_TRUE_TEXTS)), "1", cleaned)
        cleaned = compute.if_else(compute.is_in(lowercase, _get_text_array(_FALSE_TEXTS)), "0", cleaned)
    numbers = _try_cast(cleaned, pyarrow.float64())
    if numbers is not None:
        return numbers

    index = _find_first_non_number(cleaned)
    text = texts[index].as_py()
    description = repr(text[:40]) if text.strip() else "empty"
    requirement = "true, false or a number" if accepts_booleans else "a number"
    raise ColumnError(index // values_per_row, f"{name} is {description}, but must be {requirement}")


def _try_cast(texts: pyarrow.Array, data_type: pyarrow.DataType) -> np.ndarray | None:
    try:
        texts[:1].cast(data_type)  # a failing cast is slow, since Arrow formats an error for every cell
        return texts.cast(data_type).to_numpy()
    except pyarrow.ArrowInvalid:
        return None


def _find_first_non_number(texts: pyarrow.Array) -> int:
    start = 0
    stop = len(texts)
    while stop - start > 1:
        middle = (start + stop) // 2
        if _try_cast(texts[start:middle], pyarrow.float64()) is None:
            stop = middle
        else:
            start = middle
    return start


def _has_lists(cells: pyarrow.Array) -> bool:
    """Return whether a cell is a list. A number in bare parentheses is not: accountants mean its negative."""
    if not _contains_any(cells, "[("):
        return False
    return compute.any(compute.match_substring_regex(cells, r"\[|\w\(|,\s*\)")).as_py()


def _contains_any(cells: pyarrow.Array, characters: str) -> bool:
    """Return whether a cell has one of `characters`. Searching the data buffer is faster than any kernel."""
    _, offsets, data = cells.buffers()
    start, stop = np.frombuffer(offsets, np.int32)[[cells.offset, cells.offset + len(cells)]].tolist()
    content = data[start:stop].to_pybytes()
    return any(character in content for character in characters.encode())


@functools.cache
def _get_text_array(texts: tuple[str, ...]) -> pyarrow.Array:
    return pyarrow.array(texts)
