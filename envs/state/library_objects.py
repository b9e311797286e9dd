"""Native objects that a snapshot carries by converting them to plain data: counters and pandas tables."""

import ast
import itertools
import sys
from typing import Any

import numpy as np

from covey.envs.state.plain_values import format_dtype, parse_dtype

_MAX_TABLE_CELLS = 2**18  # a larger table is only fingerprinted, since each snapshot converts it
_PANDAS_TABLE_NAMES = ("DataFrame", "Series")


def is_convertible(value: Any) -> bool:
    """Return whether `convert_object` preserves all of `value`."""
    cls = type(value)
    if cls is itertools.count:
        return repr(value).count("(") == 1  # it counts in built-in numbers
    if cls.__module__.partition(".")[0] != "pandas" or cls.__name__ not in _PANDAS_TABLE_NAMES:
        return False
    if value.size > _MAX_TABLE_CELLS or value.attrs or any(axis.nlevels > 1 for axis in value.axes):
        return False
    dtypes = [value.dtype] if value.ndim == 1 else list(value.dtypes)
    dtypes += [axis.dtype for axis in value.axes]
    return all(isinstance(dtype, np.dtype) or dtype.name == "str" for dtype in dtypes)


def convert_object(value: Any) -> tuple[Any, ...]:
    """Return the arguments from which `rebuild_object` creates an equal object."""
    if type(value) is itertools.count:
        return "count", *ast.literal_eval(f"[{repr(value).removeprefix('count')[1:-1]}]")
    index = _convert_index(value.index)
    if value.ndim == 1:
        return "Series", index, value.name, _convert_column(value)
    columns = tuple(_convert_column(column) for _, column in value.items())
    return "DataFrame", index, _convert_index(value.columns), columns


def rebuild_object(class_name: str, *arguments: Any) -> Any:
    """Invert `convert_object`. Raise `KeyError` for a table if the env has not imported pandas."""
    if class_name == "count":
        return itertools.count(*arguments)
    pandas = sys.modules["pandas"]
    index, names, data = arguments
    if class_name == "Series":
        table = _rebuild_column(*data)
        table.name = names
    else:
        table = pandas.DataFrame(dict(enumerate(itertools.starmap(_rebuild_column, data))))
        table.columns = _rebuild_index(*names)
        if not data:
            return table.reindex(_rebuild_index(*index))
    table.index = _rebuild_index(*index)
    return table


def _convert_column(column: Any) -> tuple[str, Any]:
    if column.dtype.name in ("object", "str"):
        return column.dtype.name, tuple(column.tolist())
    return format_dtype(column.dtype), column.to_numpy().tobytes()


def _rebuild_column(dtype: str, data: Any) -> Any:
    pandas = sys.modules["pandas"]
    if dtype in ("object", "str"):
        return pandas.Series(list(data), dtype=dtype)
    return pandas.Series(np.frombuffer(data, parse_dtype(dtype)).copy())


def _convert_index(index: Any) -> tuple[Any, Any, str | None]:
    if isinstance(index, sys.modules["pandas"].RangeIndex):
        return index.name, range(index.start, index.stop, index.step), None
    return index.name, _convert_column(index), getattr(index, "freqstr", None)


def _rebuild_index(name: Any, data: Any, frequency: str | None) -> Any:
    pandas = sys.modules["pandas"]
    if type(data) is range:
        return pandas.RangeIndex.from_range(data, name=name)
    column = _rebuild_column(*data)
    index = pandas.Index(column, dtype=column.dtype, name=name)
    return type(index)(index, freq=frequency) if frequency else index
