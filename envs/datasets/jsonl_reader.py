"""The reader of JSON Lines files, in which each line is an RLlib sample batch or a single transition."""

import codecs
import io
import itertools
import json
import operator
import re
from collections.abc import Container, Iterator, Sequence
from typing import Any

import fsspec
import msgspec
import numpy as np
from msgspec import UNSET
from msgspec.structs import astuple

from covey.core.errors import InputError
from covey.envs.datasets.column_names import (
    COLUMN_NAMES,
    INFO_NAMES,
    INFO_TIMEOUT_KEYS,
    RLLIB_FORMAT_MARKER,
    RLLIB_MARKER_COLUMNS,
    find_rllib_markers,
)
from covey.envs.datasets.columns import ALL_ROWS, Column
from covey.envs.datasets.partitions import parse_partition_columns
from covey.envs.datasets.schema import DatasetSchema, RawBatch, TransitionBatch

MAX_LINE_BYTES = 2**27
MAX_DECODED_LINE_BYTES = 2**29
MAX_NESTING_DEPTH = 64
MAX_BLANK_LINES = 2**20  # in a row; a small compressed file can hold billions

_LINE_GROUP_BYTES = 2**18
_LINE_PART_BYTES = 2**20  # a shorter line cannot exceed a limit, and a longer one is checked part by part
_DEPTH_SCAN_BLOCK_BYTES = 2**15
_JSON_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?')
_BRACKETS = b"[{]}"
_BRACKET_TO_DEPTH_DELTA = bytes.maketrans(_BRACKETS, b"\x01\x01\xff\xff")  # +1 and -1 as int8
_NON_BRACKETS = bytes(set(range(256)) - set(_BRACKETS))
# The memory of the Python object for which a character stands. Each value but a list's last has a comma.
_DECODED_BYTES_BY_CHARACTER = {b",": 32, b"[": 64, b"{": 192, b'"': 24}
_RLLIB_BATCH_TYPES = ("SampleBatch", "MultiAgentBatch")
_INFO_TIMEOUT_KEYS = tuple(key.encode() for key in INFO_TIMEOUT_KEYS)
_KEYS = (*COLUMN_NAMES, *RLLIB_MARKER_COLUMNS, "type", "policy_batches")
_POLICY_BATCHES_INDEX = _KEYS.index("policy_batches")
_TYPE_INDEX = _KEYS.index("type")
_REWARDS_INDEX = _KEYS.index("rewards")

type _Line = tuple[Any, ...]  # the value of each of `_KEYS`, or UNSET


def _define_line_type(skipped_names: Container[str], skipped_type: Any) -> Any:
    """Define the struct of a line. Decoding skips other keys, which is much faster than parsing them.

    Args:
        skipped_names: The keys whose presence is needed, but not their values.
        skipped_type: The type of those values.
    """
    keys_by_attribute = {f"field_{index}": key for index, key in enumerate(_KEYS)}

    def define_struct(policy_batches_type: Any) -> Any:
        types = [skipped_type if key in skipped_names else Any for key in _KEYS]
        types[_POLICY_BATCHES_INDEX] = policy_batches_type
        fields = [(attribute, field_type, UNSET) for attribute, field_type in zip(keys_by_attribute, types)]
        return msgspec.defstruct("Line", fields, rename=keys_by_attribute, gc=False)

    return define_struct(dict[str, define_struct(Any)])  # type: ignore[misc]


# An `info` can be most of a line, so it is decoded only if the line mentions a timeout.
_STRICT_DECODER = msgspec.json.Decoder(_define_line_type((*RLLIB_MARKER_COLUMNS, *INFO_NAMES), msgspec.Raw))
_INFO_DECODER = msgspec.json.Decoder(_define_line_type(RLLIB_MARKER_COLUMNS, msgspec.Raw))
_LENIENT_LINE_TYPE = _define_line_type((), Any)


def read_batches(
    filesystem: fsspec.AbstractFileSystem, path: str, schema: DatasetSchema
) -> Iterator[TransitionBatch]:
    """Read a JSON Lines file, which is decompressed according to its suffix."""
    with filesystem.open(path, "rb", compression="infer") as file:
        line_groups = _read_line_groups(io.BufferedReader(file, 8 * _LINE_GROUP_BYTES), path)
        raw_batches = itertools.chain.from_iterable(
            _parse_lines(lines, path, schema) for lines in line_groups
        )
        yield from schema.validate_batches(raw_batches)


# Decoding


def _read_line_groups(file: io.BufferedReader, path: str) -> Iterator[list[tuple[int, _Line]]]:
    """Yield groups of about `_LINE_GROUP_BYTES` of non-blank lines, as (line number, decoded line) pairs."""
    group = []
    group_bytes = 0
    line_number = 0
    last_record_line_number = 0
    try:
        while line := file.readline(_LINE_PART_BYTES):
            line_number += 1
            if len(line) == _LINE_PART_BYTES:
                line = _read_long_line(file, line, f"{path}, line {line_number}")
            line = line.removeprefix(codecs.BOM_UTF8)
            if line and not line.isspace():
                group.append((line_number, _decode_line(line, path, line_number)))
                last_record_line_number = line_number
            elif line_number - last_record_line_number > MAX_BLANK_LINES:
                raise InputError(
                    f"{path}, line {line_number}: the file has more than the limit of {MAX_BLANK_LINES:,} "
                    "blank lines in a row"
                )
            group_bytes += len(line)
            if group_bytes >= _LINE_GROUP_BYTES:
                yield group
                group = []
                group_bytes = 0
    except EOFError:
        raise InputError(f"{path}, line {line_number + 1}: the compressed file is truncated") from None
    yield group


def _read_long_line(file: io.BufferedReader, first_part: bytes, location: str) -> bytes:
    """Read the rest of a line, and raise an `InputError` as soon as it exceeds a limit."""
    parts = []
    line_bytes = 0
    decoded_bytes = 0
    part = first_part
    while part:
        parts.append(part)
        line_bytes += len(part)
        decoded_bytes += _estimate_decoded_bytes(part)
        if line_bytes > MAX_LINE_BYTES:
            raise InputError(
                f"{location}: the line is longer than the limit of {MAX_LINE_BYTES // 2**20} MiB"
            )
        if decoded_bytes > MAX_DECODED_LINE_BYTES:
            raise InputError(
                f"{location}: the line's values would take more than the limit of "
                f"{MAX_DECODED_LINE_BYTES // 2**20} MiB in memory. Write fewer rows in each line"
            )
        part = b"" if part.endswith(b"\n") else file.readline(_LINE_PART_BYTES)
    return b"".join(parts)


def _decode_line(line: bytes, path: str, line_number: int) -> _Line:
    # Brackets in strings do not nest, but removing the strings is slow, so it is done only to confirm.
    if _exceeds_depth_limit(line) and _exceeds_depth_limit(_JSON_STRING.sub(b"", line)):
        problem = f"the JSON is nested deeper than the limit of {MAX_NESTING_DEPTH} levels"
    else:
        try:
            decoder = _INFO_DECODER if _may_have_info_timeout(line) else _STRICT_DECODER
            return astuple(decoder.decode(line))
        except msgspec.DecodeError, UnicodeDecodeError:
            try:  # Python writes NaN and Infinity, which strict JSON does not allow
                return astuple(msgspec.convert(json.loads(line.decode()), _LENIENT_LINE_TYPE))
            except (ValueError, msgspec.ValidationError) as error:
                problem = _describe_decode_error(line, error)
    raise InputError(f"{path}, line {line_number}: {problem}")


def _may_have_info_timeout(line: bytes) -> bool:
    info_offset = line.find(b'"info')
    return info_offset >= 0 and any(line.find(key, info_offset) >= 0 for key in _INFO_TIMEOUT_KEYS)


def _estimate_decoded_bytes(line: bytes) -> int:
    return sum(line.count(character) * size for character, size in _DECODED_BYTES_BY_CHARACTER.items())


def _exceeds_depth_limit(text: bytes) -> bool:
    """Return whether the brackets in `text` nest deeper than `MAX_NESTING_DEPTH`."""
    if len(text) > _DEPTH_SCAN_BLOCK_BYTES:
        # A substring search discards the blocks of a long base64 string faster than `translate` does.
        starts = range(0, len(text), _DEPTH_SCAN_BLOCK_BYTES)
        blocks = (text[start : start + _DEPTH_SCAN_BLOCK_BYTES] for start in starts)
        text = b"".join(block for block in blocks if any(map(block.__contains__, _BRACKETS)))
    depth_deltas = text.translate(_BRACKET_TO_DEPTH_DELTA, _NON_BRACKETS)
    if len(depth_deltas) <= MAX_NESTING_DEPTH:
        return False
    return int(np.frombuffer(depth_deltas, np.int8).cumsum(dtype=np.int32).max()) > MAX_NESTING_DEPTH


def _describe_decode_error(line: bytes, error: Exception) -> str:
    if line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "the file is UTF-16 text. Save it as UTF-8"
    if isinstance(error, UnicodeDecodeError):
        return "the line is not UTF-8 text. A binary file needs its suffix, such as .jsonl.gz or .hdf5"
    if not line.lstrip().startswith(b"{") or line.strip() == b"{":
        return (
            'each line must be one complete JSON object, as pandas writes with orient="records", lines=True. '
            "A file in another format needs its suffix, such as .csv"
        )
    reason = getattr(error, "msg", error)
    # The json module reports trailing data only through its message.
    if not line.endswith(b"\n") and "Extra data" not in str(error):
        return f"the last line is truncated ({reason}). Remove it, or finish writing it"
    return f"the line is not valid JSON: {reason} at column {getattr(error, 'pos', 0) + 1}"


# Parsing decoded lines


def _parse_lines(lines: list[tuple[int, _Line]], path: str, schema: DatasetSchema) -> Iterator[RawBatch]:
    """Yield a batch for each RLlib batch, and for each sequence of transitions that have the same keys."""
    if not lines:
        return
    line_numbers, records = zip(*lines)
    first_key_mask = _get_key_mask(records[0])
    # Most files have the same keys in every line, which is much faster to confirm column by column.
    if first_key_mask is not None and _have_same_keys(records):
        yield _parse_transition_lines(line_numbers, records, first_key_mask, path, schema)
        return
    for key_mask, group in itertools.groupby(lines, lambda numbered: _get_key_mask(numbered[1])):
        if key_mask is None:
            for line_number, line in group:
                yield _parse_rllib_batch(line_number, line, path, schema)
        else:
            line_numbers, records = zip(*group)
            yield _parse_transition_lines(line_numbers, records, key_mask, path, schema)


def _have_same_keys(lines: Sequence[_Line]) -> bool:
    """Return whether all lines have the same keys, and are single transitions if the first is one."""
    columns = list(zip(*lines))
    if list in set(map(type, columns[_REWARDS_INDEX])) or columns[_TYPE_INDEX][0] is not UNSET:
        return False
    return all(column.count(UNSET) in (0, len(lines)) for column in columns)


def _get_key_mask(line: _Line) -> list[bool] | None:
    """Return which of `_KEYS` a single transition has, or None if the line is an RLlib batch."""
    if line[_TYPE_INDEX] in _RLLIB_BATCH_TYPES or type(line[_REWARDS_INDEX]) is list:
        return None
    return [value is not UNSET for value in line]


def _parse_transition_lines(
    line_numbers: Sequence[int],
    lines: Sequence[_Line],
    key_mask: list[bool],
    path: str,
    schema: DatasetSchema,
) -> RawBatch:
    def locate_row(row: int) -> str:
        return f"{path}, line {line_numbers[0 if row == ALL_ROWS else row]}"

    columns = parse_partition_columns(path, len(lines), schema.column_names)
    for index, key in itertools.compress(enumerate(_KEYS), key_mask):
        columns[key] = Column(list(map(operator.itemgetter(index), lines)), is_row_major=True)
    return schema.parse_columns(columns, locate_row, find_rllib_markers(columns))


def _parse_rllib_batch(line_number: int, line: _Line, path: str, schema: DatasetSchema) -> RawBatch:
    def locate_row(row: int) -> str:
        location = f"{path}, line {line_number}"
        return location if row == ALL_ROWS else f"{location}, row {row + 1}"

    has_rllib_type = line[_TYPE_INDEX] in _RLLIB_BATCH_TYPES
    policy_batches = line[_POLICY_BATCHES_INDEX]
    if policy_batches is not UNSET:
        if len(policy_batches) != 1:
            raise InputError(
                f"{locate_row(ALL_ROWS)}: policy_batches has the policies {list(policy_batches)}, "
                "but must have exactly one"
            )
        (line,) = map(astuple, policy_batches.values())
    columns = {key: Column(values) for key, values in zip(_KEYS, line) if values is not UNSET}
    rllib_markers = find_rllib_markers(columns)
    if has_rllib_type:
        rllib_markers |= {RLLIB_FORMAT_MARKER}
    return schema.parse_columns(columns, locate_row, rllib_markers)
