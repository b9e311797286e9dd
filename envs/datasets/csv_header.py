"""Finding the header of a CSV file."""

import codecs
import csv
import io
from typing import IO, NamedTuple

from covey.core.errors import InputError
from covey.envs.datasets.column_names import COLUMN_NAMES_BY_FIELD
from covey.envs.datasets.flat_columns import split_name

MAX_HEADER_BYTES = 2**22

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 64


class CsvHeader(NamedTuple):
    names: list[str]
    delimiter: str


def normalize_newlines(file: IO[bytes]) -> IO[str]:
    """Return `file` with universal newlines. Encoding its text as Latin-1 restores all other bytes."""
    return io.TextIOWrapper(file, "latin-1")


def read_header(file: IO[str], path: str) -> CsvHeader:
    """Read up to the end of the first line that names a reward column. Any lines above it are a title.

    Raises:
        InputError: The file has no such line, or is not UTF-8 text.
    """
    reward_names = set(map(split_name, COLUMN_NAMES_BY_FIELD["reward"]))
    for _ in range(_MAX_TITLE_LINES):
        line = file.readline(MAX_HEADER_BYTES + 1).encode("latin-1")
        if line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise InputError(f"{path} is UTF-16 text. Save it as CSV UTF-8")
        if b"\0" in line:
            raise InputError(f"{path} is not text. A compressed file needs a suffix that says so: .csv.gz")
        if len(line) > MAX_HEADER_BYTES:
            raise InputError(f"{path}: the header exceeds the limit of {MAX_HEADER_BYTES // 2**20} MiB")
        text = line.decode("utf-8-sig", "replace").lstrip("#")  # NumPy writes a header as a comment
        delimiter = max(_DELIMITERS, key=text.count)
        names = [name.strip() for name in next(csv.reader([text], delimiter=delimiter), [])]
        if len(names) > 1 and not reward_names.isdisjoint(map(split_name, names)):
            return CsvHeader(names, delimiter)
    raise InputError(
        f"{path}: the column rewards or reward is missing. A CSV file needs a header of column names, "
        "separated by commas, semicolons or tabs"
    )
