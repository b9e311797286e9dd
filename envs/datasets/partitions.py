"""Hive-style partition columns, which pandas and Spark encode in directory names such as `eps_id=7/`."""

import contextlib
import json
import urllib.parse
from collections.abc import Container
from typing import Any

from covey.envs.datasets.column_names import COLUMN_NAMES_BY_FIELD
from covey.envs.datasets.columns import Column

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def parse_partition_columns(path: str, row_count: int, known_names: Container[str]) -> dict[str, Column]:
    """Return a constant column of `row_count` rows for each directory in `path` that names a known column."""
    columns = {}
    for directory_name in path.split("/")[:-1]:
        name, separator, text = urllib.parse.unquote(directory_name).partition("=")
        if not separator or name not in known_names:
            continue
        value: Any = None if text == _HIVE_NULL else text
        if name not in COLUMN_NAMES_BY_FIELD["episode"]:
            with contextlib.suppress(ValueError):
                value = json.loads(text.lower())
        columns[name] = Column([value] * row_count, is_row_major=True)
    return columns
