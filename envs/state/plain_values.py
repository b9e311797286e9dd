"""The stored forms of immutable values from NumPy and the standard library."""

import ast
import datetime
import decimal
import fractions
import functools
import pathlib
import sys
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

SCALAR_TYPES = frozenset({type(None), bool, int, float, str, bytes})


class ValueCodec(NamedTuple):
    """Converts a value to a tuple of scalars, and back."""

    encode: Callable[[Any], tuple[Any, ...]]
    decode: Callable[..., Any]


def _encode_as_text(value: Any) -> tuple[str]:
    return (str(value),)


def _encode_bounds(value: range | slice) -> tuple[Any, ...]:
    bounds = (value.start, value.stop, value.step)
    return tuple(None if bound is None else int(bound) for bound in bounds)


def _encode_datetime(value: datetime.datetime) -> tuple[str, str | None, int]:
    return str(value), getattr(value.tzinfo, "key", None), value.fold


def _decode_datetime(text: str, zone_name: str | None, fold: int) -> datetime.datetime:
    value = datetime.datetime.fromisoformat(text)
    return value.replace(tzinfo=zoneinfo.ZoneInfo(zone_name) if zone_name else value.tzinfo, fold=fold)


def _encode_timestamp(value: Any) -> tuple[str, str | None, str]:
    return value.isoformat(), getattr(value.tzinfo, "key", None), value.unit


def _decode_timestamp(text: str, zone_name: str | None, unit: str) -> Any:
    value = sys.modules["pandas"].Timestamp(text).as_unit(unit)
    return value.tz_convert(zoneinfo.ZoneInfo(zone_name)) if zone_name else value


def _decode_timedelta(count: int, unit: Any) -> Any:
    return sys.modules["pandas"].Timedelta(np.timedelta64(count, unit))


# A value is stored under the name of its class.
_VALUE_CODECS: dict[type, ValueCodec] = {
    complex: ValueCodec(lambda value: (value.real, value.imag), complex),
    range: ValueCodec(_encode_bounds, range),
    slice: ValueCodec(_encode_bounds, slice),
    type(...): ValueCodec(lambda _: (), lambda: ...),
    decimal.Decimal: ValueCodec(_encode_as_text, decimal.Decimal),
    fractions.Fraction: ValueCodec(fractions.Fraction.as_integer_ratio, fractions.Fraction),
    uuid.UUID: ValueCodec(_encode_as_text, uuid.UUID),
    type(pathlib.Path()): ValueCodec(_encode_as_text, pathlib.Path),
    datetime.date: ValueCodec(_encode_as_text, datetime.date.fromisoformat),
    datetime.time: ValueCodec(_encode_as_text, datetime.time.fromisoformat),
    datetime.datetime: ValueCodec(_encode_datetime, _decode_datetime),
    datetime.timedelta: ValueCodec(
        lambda value: (value.days, value.seconds, value.microseconds), datetime.timedelta
    ),
}
_PANDAS_CODECS = {
    "Timestamp": ValueCodec(_encode_timestamp, _decode_timestamp),
    "Timedelta": ValueCodec(lambda value: (int(value.asm8.view(np.int64)), value.unit), _decode_timedelta),
}
VALUE_CODECS_BY_NAME = {cls.__name__: codec for cls, codec in _VALUE_CODECS.items()} | _PANDAS_CODECS


def find_codec(value: Any) -> ValueCodec | None:
    """Return the codec that preserves `value`, if there is one."""
    cls = type(value)
    if issubclass(cls, datetime.datetime | datetime.time):
        has_zone_name = (
            cls is not datetime.time and type(value.tzinfo) is zoneinfo.ZoneInfo and value.tzinfo.key
        )
        if not (has_zone_name or value.tzinfo is None or type(value.tzinfo) is datetime.timezone):
            return None
    if cls is slice:
        bounds = (value.start, value.stop, value.step)
        if not all(bound is None or isinstance(bound, int | np.integer) for bound in bounds):
            return None
    if cls.__name__ in _PANDAS_CODECS and cls.__module__.partition(".")[0] == "pandas":
        return _PANDAS_CODECS[cls.__name__]
    return _VALUE_CODECS.get(cls)


@functools.lru_cache(maxsize=1024)
def format_dtype(dtype: np.dtype) -> str:
    """Return the text from which `parse_dtype` rebuilds `dtype`."""
    if dtype.names is not None:
        return repr(np.lib.format.dtype_to_descr(dtype))
    is_extension = dtype.isbuiltin == 2  # such as bfloat16
    return dtype.name if is_extension else dtype.str


def parse_dtype(text: str) -> np.dtype:
    """Invert `format_dtype`.

    Raises:
        TypeError: The dtype holds objects, so stored bytes would be read as pointers.
    """
    dtype = np.lib.format.descr_to_dtype(ast.literal_eval(text)) if text.startswith("[") else np.dtype(text)
    if dtype.hasobject:
        raise TypeError(f"a stored array has dtype={text!r}, but must not hold objects")
    return dtype
