"""Encoding of metrics rows as a TensorBoard event file: `Event` protobuf messages in TFRecord framing.

The few fields are encoded by hand, because each library that has the messages costs too much. Importing
tensorboardX's takes 0.5 s of CPU time where boto3 is installed, since the package imports it. Those of
tensorboard take 0.03 s, but its record writer takes 0.3 s, and it installs over 50 MB with gRPC and a server.
"""

import struct
from collections.abc import Iterable, Mapping

import google_crc32c
import numpy as np

EVENT_FILE_PREFIX = "events.out.tfevents."

# Protobuf wire types.
_VARINT = 0
_FIXED64 = 1
_LENGTH_DELIMITED = 2
_FIXED32 = 5

# Field numbers, from TensorFlow's event.proto and summary.proto.
_EVENT_WALL_TIME = 1
_EVENT_STEP = 2
_EVENT_FILE_VERSION = 3
_EVENT_SUMMARY = 5
_SUMMARY_VALUE = 1
_VALUE_TAG = 1
_VALUE_SIMPLE_VALUE = 2

_CRC_MASK_DELTA = 0xA282EAD8


def encode_file_header(wall_time: float) -> bytes:
    """Encode the record with which an event file begins."""
    file_version = _encode_bytes_field(_EVENT_FILE_VERSION, b"brain.Event:2")
    return _encode_record(_encode_wall_time(wall_time) + file_version)


def encode_metrics_rows(rows: Iterable[Mapping[str, float | None]], start_time: float) -> bytes:
    """Encode one record for each row, whose wall time is `start_time` plus any `seconds` in it."""
    return b"".join(_encode_record(_encode_event(row, start_time)) for row in rows)


def _encode_event(row: Mapping[str, float | None], start_time: float) -> bytes:
    scalars = {name: value for name, value in row.items() if value is not None}
    step = int(scalars.pop("env_steps"))
    values = np.array(list(scalars.values()), "<f4")
    summary = b"".join(_encode_summary_value(name, value) for name, value in zip(scalars, values))
    return (
        _encode_wall_time(start_time + scalars.get("seconds", 0))
        + _encode_field_key(_EVENT_STEP, _VARINT)
        + _encode_varint(step)
        + _encode_bytes_field(_EVENT_SUMMARY, summary)
    )


def _encode_summary_value(name: str, value: np.float32) -> bytes:
    tag = _encode_bytes_field(_VALUE_TAG, name.encode())
    simple_value = _encode_field_key(_VALUE_SIMPLE_VALUE, _FIXED32) + value.tobytes()
    return _encode_bytes_field(_SUMMARY_VALUE, tag + simple_value)


def _encode_wall_time(wall_time: float) -> bytes:
    return _encode_field_key(_EVENT_WALL_TIME, _FIXED64) + struct.pack("<d", wall_time)


def _encode_bytes_field(field_number: int, content: bytes) -> bytes:
    return _encode_field_key(field_number, _LENGTH_DELIMITED) + _encode_varint(len(content)) + content


def _encode_field_key(field_number: int, wire_type: int) -> bytes:
    return bytes([field_number << 3 | wire_type])


def _encode_varint(value: int) -> bytes:
    if value < 0x80:
        return bytes([value])
    return bytes([value & 0x7F | 0x80]) + _encode_varint(value >> 7)


def _encode_record(event: bytes) -> bytes:
    length = struct.pack("<Q", len(event))
    return length + _compute_masked_crc(length) + event + _compute_masked_crc(event)


def _compute_masked_crc(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + _CRC_MASK_DELTA) & 0xFFFFFFFF)
