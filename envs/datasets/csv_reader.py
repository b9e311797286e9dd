"""The reader of CSV files, in which each row is a transition."""

import functools
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING

import fsspec
import numpy as np
from gymnasium import spaces

from covey.core.errors import InputError
from covey.envs.datasets.columns import ALL_ROWS, Column, ColumnError, ColumnParser
from covey.envs.datasets.csv_header import CsvHeader, normalize_newlines, read_header
from covey.envs.datasets.flat_columns import ColumnFinder, FieldSource, find_field_sources
from covey.envs.datasets.partitions import parse_partition_columns
from covey.envs.datasets.schema import DatasetSchema, RawBatch, TransitionBatch

if TYPE_CHECKING:
    import pyarrow

    from covey.envs.datasets.csv_cells import CellParser

_BLOCK_BYTES = 2**21
_MAX_BLANK_BYTES = 2**26  # in a row; a small compressed file can hold terabytes
_MAX_ROW_OVERHEAD_BYTES = 2**22  # for the cells that are not read
_MAX_BYTES_PER_VALUE = 32


def has_dataset_header(filesystem: fsspec.AbstractFileSystem, path: str) -> bool:
    """Return whether a CSV file looks like transitions, rather than a table of metrics or metadata."""
    try:
        with filesystem.open(path, "rb", compression="infer") as file:
            finder = ColumnFinder(read_header(normalize_newlines(file), path).names, path)
    except InputError:
        return False
    except Exception:  # the file is corrupt, which reading it will report
        return True
    return finder.mentions_field("obs")


def read_batches(
    filesystem: fsspec.AbstractFileSystem, path: str, schema: DatasetSchema
) -> Iterator[TransitionBatch]:
    """Read a CSV file, which is decompressed according to its suffix."""
    with filesystem.open(path, "rb", compression="infer") as raw_file:
        file = normalize_newlines(raw_file)
        yield from schema.validate_batches(_parse_rows(file, read_header(file, path), path, schema))


def _parse_rows(file: IO[str], header: CsvHeader, path: str, schema: DatasetSchema) -> Iterator[RawBatch]:
    from covey.envs.datasets.csv_cells import CellParser  # imports pyarrow

    finder = ColumnFinder(header.names, path)
    rllib_markers = finder.find_rllib_markers()
    sources = find_field_sources(finder, rllib_markers, path, schema)
    indices = {index for _, groups in sources.values() for group in groups for index in group.indices}
    max_row_bytes = _MAX_ROW_OVERHEAD_BYTES + 3 * schema.max_row_size * _MAX_BYTES_PER_VALUE
    parser = CellParser(allows_decimal_comma=header.delimiter != ",")

    start_row = 0
    for block in _read_blocks(file, header.delimiter, max_row_bytes, path):
        record_batch = _split_cells(block, header, sorted(indices), path, start_row)
        filled_rows = _find_filled_rows(record_batch)
        locate_row = functools.partial(_format_location, path, start_row + filled_rows)
        start_row += len(record_batch)
        if not len(filled_rows):
            continue
        if len(filled_rows) < len(record_batch):
            record_batch = record_batch.take(filled_rows)
        cells = dict(zip(sorted(indices), record_batch.columns))
        columns = parse_partition_columns(path, len(filled_rows), schema.column_names)
        try:
            for name, source in sources.items():
                columns[name] = _parse_field(cells, source, header, parser)
        except ColumnError as error:
            raise InputError(f"{locate_row(error.row)}: {error}") from None
        yield schema.parse_columns(columns, locate_row, rllib_markers)


def _read_blocks(file: IO[str], delimiter: str, max_row_bytes: int, path: str) -> Iterator[bytes]:
    """Yield blocks of whole rows. Arrow's own streaming reader would buffer 32 blocks, in another thread."""
    blank_characters = f" \t\n{delimiter}".encode()
    blank_bytes = 0
    remainder = b""
    while block := file.read(_BLOCK_BYTES).encode("latin-1"):
        block = remainder + block
        end = _find_last_row_end(block)
        remainder = block[end:]
        if len(remainder) > max_row_bytes:
            raise InputError(
                f"{path}: a row exceeds the limit of {max_row_bytes // 2**20} MiB, or a quote is not closed"
            )
        rows = block[:end]
        if rows.lstrip(blank_characters):
            blank_bytes = 0
            yield rows
        elif (blank_bytes := blank_bytes + end) > _MAX_BLANK_BYTES:
            raise InputError(f"{path}: its blank rows exceed the limit of {_MAX_BLANK_BYTES // 2**20} MiB")
    if remainder:
        yield remainder + b"\n"


def _find_last_row_end(block: bytes) -> int:
    """Return the offset after the last newline that is outside quotes, or 0 if there is none."""
    end = block.rfind(b"\n") + 1
    quote_count = block.count(b'"', 0, end)
    while quote_count % 2:
        earlier_end = block.rfind(b"\n", 0, block.rfind(b'"', 0, end)) + 1
        quote_count -= block.count(b'"', earlier_end, end)
        end = earlier_end
    return end


def _split_cells(
    block: bytes, header: CsvHeader, indices: list[int], path: str, start_row: int
) -> pyarrow.RecordBatch:
    """Return the text of the columns at `indices`."""
    import pyarrow.csv

    ragged_rows = []

    def handle_ragged_row(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.isspace():
            return "skip"
        ragged_rows.append(row)
        return "error"

    names = list(map(str, range(len(header.names))))
    types = {names[index]: pyarrow.string() for index in indices}
    try:
        table = pyarrow.csv.read_csv(
            pyarrow.BufferReader(block),
            pyarrow.csv.ReadOptions(column_names=names, block_size=len(block) + 1, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=header.delimiter, newlines_in_values=True, invalid_row_handler=handle_ragged_row
            ),
            pyarrow.csv.ConvertOptions(include_columns=list(types), column_types=types),
        )
    except pyarrow.ArrowInvalid:
        if not ragged_rows:
            raise
        raise InputError(
            f"{path}, row {start_row + ragged_rows[0].number}: the row has {ragged_rows[0].actual_columns} "
            f"cells, but the header has {len(names)}. Remove a row that is not a transition, and quote any "
            "cell that contains the delimiter"
        ) from None
    return pyarrow.record_batch([column.combine_chunks() for column in table.columns], table.column_names)


def _find_filled_rows(record_batch: pyarrow.RecordBatch) -> np.ndarray:
    """Return the indices of the rows that are not empty. A spreadsheet saves a blank row as delimiters."""
    from pyarrow import compute

    is_filled = np.zeros(len(record_batch), bool)
    for cells in record_batch.columns:
        is_filled |= compute.binary_length(cells).to_numpy() > 0
        if is_filled.all():
            break
    return np.flatnonzero(is_filled)


def _parse_field(
    cells: dict[int, pyarrow.Array], source: FieldSource, header: CsvHeader, parser: CellParser
) -> Column:
    from covey.envs.datasets.csv_cells import parse_literals

    if source.layout is None:
        texts = cells[source.groups[0].indices[0]].to_pylist()
        return Column([text.strip() or None for text in texts], is_row_major=True)

    leaves = []
    for name, space, indices in source.groups:
        if isinstance(space, spaces.Dict | spaces.Tuple):
            literals = Column(parse_literals(cells[indices[0]], name), is_row_major=True)
            leaves += ColumnParser(space).parse_leaves(literals, name)
        elif len(indices) == 1:
            leaves.append(parser.parse_arrays(cells[indices[0]], space, header.names[indices[0]]))
        else:
            components = [parser.parse_scalars(cells[index], space, header.names[index]) for index in indices]
            leaves.append(np.stack(components, axis=1).reshape(-1, *(space.shape or ())))
    return Column(source.layout.unflatten(leaves))


def _format_location(path: str, file_rows: np.ndarray, row: int) -> str:
    return path if row == ALL_ROWS else f"{path}, row {file_rows[row] + 1}"
