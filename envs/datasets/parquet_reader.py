"""The reader of Parquet files, in which each row is a transition or one of RLlib's episodes."""

import functools
import json
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import fsspec
import numpy as np
from gymnasium import spaces

from covey.core.errors import InputError
from covey.core.pytree import PyTree
from covey.envs.datasets import rllib_episodes
from covey.envs.datasets.column_names import INFO_NAMES, INFO_TIMEOUT_KEYS, find_rllib_markers
from covey.envs.datasets.columns import ALL_ROWS, Column, ColumnError, ColumnParser
from covey.envs.datasets.flat_columns import ARRAY_FIELDS, ColumnFinder, FieldSource, find_field_sources
from covey.envs.datasets.partitions import parse_partition_columns
from covey.envs.datasets.schema import DatasetSchema, RawBatch, TransitionBatch

if TYPE_CHECKING:
    import pyarrow
    import pyarrow.parquet

_TARGET_BATCH_BYTES = 2**23
_MAX_ROW_BYTES = 2**27
_MAX_BATCH_ROWS = 65_536
_SIZE_ESTIMATE_ROWS = 16
_TENSOR_EXTENSION_NAMES = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2", "arrow.fixed_shape_tensor")


def read_batches(
    filesystem: fsspec.AbstractFileSystem, path: str, schema: DatasetSchema
) -> Iterator[TransitionBatch]:
    """Read a Parquet file."""
    import pyarrow.parquet

    with filesystem.open(path, "rb") as file:
        parquet_file = pyarrow.parquet.ParquetFile(file, buffer_size=_TARGET_BATCH_BYTES, pre_buffer=False)
        if parquet_file.schema_arrow.names == [rllib_episodes.EPISODE_COLUMN]:
            yield from schema.validate_batches(_parse_episodes(parquet_file, path, schema))
        else:
            yield from _read_transitions(parquet_file, path, schema)


def _read_transitions(
    parquet_file: pyarrow.parquet.ParquetFile, path: str, schema: DatasetSchema
) -> Iterator[TransitionBatch]:
    import pyarrow

    arrow_schema = parquet_file.schema_arrow
    available_names = set(arrow_schema.names)
    for name in available_names.intersection(INFO_NAMES):
        info_type = arrow_schema.field(name).type
        if pyarrow.types.is_struct(info_type) and set(info_type.names).isdisjoint(INFO_TIMEOUT_KEYS):
            available_names.remove(name)
    partition_names = parse_partition_columns(path, 0, schema.column_names).keys()
    if any(
        (available_names | partition_names).isdisjoint(schema.names_by_field[key]) for key in ARRAY_FIELDS
    ):
        yield from schema.validate_batches(_parse_flat_table(parquet_file, path, schema))
        return
    rllib_markers = find_rllib_markers(available_names)
    matched_names = schema.match_column_names(available_names | partition_names, path, rllib_markers).values()
    column_names = [name for name in matched_names if name in available_names]

    _check_row_sizes(parquet_file, column_names, _MAX_ROW_BYTES, path, schema)
    start_row = 0
    for record_batch in _iterate_record_batches(parquet_file, column_names):
        columns = parse_partition_columns(path, len(record_batch), schema.column_names)
        for field in record_batch.schema:
            columns[field.name] = _convert_column(record_batch[field.name], field)
        locate_row = functools.partial(_format_location, path, start_row)
        yield from schema.validate_batches([schema.parse_columns(columns, locate_row, rllib_markers)])
        start_row += len(record_batch)


def _parse_flat_table(
    parquet_file: pyarrow.parquet.ParquetFile, path: str, schema: DatasetSchema
) -> Iterator[RawBatch]:
    """Parse a table whose arrays span several columns, as in a CSV file: `obs_0`, `obs_1` and so on."""
    all_names = parquet_file.schema_arrow.names
    finder = ColumnFinder(all_names, path)
    rllib_markers = finder.find_rllib_markers()
    sources = find_field_sources(finder, rllib_markers, path, schema)
    indices = {index for _, groups in sources.values() for group in groups for index in group.indices}
    column_names = [all_names[index] for index in sorted(indices)]

    _check_row_sizes(parquet_file, column_names, _MAX_ROW_BYTES, path, schema)
    start_row = 0
    for record_batch in _iterate_record_batches(parquet_file, column_names):
        locate_row = functools.partial(_format_location, path, start_row)
        columns = parse_partition_columns(path, len(record_batch), schema.column_names)
        try:
            for name, source in sources.items():
                columns[name] = _assemble_field(record_batch, source, all_names)
        except ColumnError as error:
            raise InputError(f"{locate_row(error.row)}: {error}") from None
        yield schema.parse_columns(columns, locate_row, rllib_markers)
        start_row += len(record_batch)


def _assemble_field(record_batch: pyarrow.RecordBatch, source: FieldSource, all_names: list[str]) -> Column:
    from pyarrow import types

    if source.layout is None:
        name = all_names[source.groups[0].indices[0]]
        return _convert_column(record_batch[name], record_batch.schema.field(name))

    component_parser = ColumnParser(spaces.MultiBinary(()))  # accepts numbers and booleans
    leaves = []
    for _, space, indices in source.groups:
        fields = [record_batch.schema.field(all_names[index]) for index in indices]
        columns = [_convert_column(record_batch[field.name], field) for field in fields]
        has_components = space.shape is not None and len(fields) == math.prod(space.shape)
        if has_components and (len(fields) > 1 or types.is_primitive(fields[0].type)):
            components = [
                component_parser.parse_leaves(column, field.name)[0] for column, field in zip(columns, fields)
            ]
            leaves.append(np.stack(components, axis=1).reshape(-1, *(space.shape or ())))
        else:
            leaves += ColumnParser(space).parse_leaves(columns[0], fields[0].name, len(record_batch))
    return Column(source.layout.unflatten(leaves))


def _parse_episodes(
    parquet_file: pyarrow.parquet.ParquetFile, path: str, schema: DatasetSchema
) -> Iterator[RawBatch]:
    column_names = [rllib_episodes.EPISODE_COLUMN]
    _check_row_sizes(parquet_file, column_names, rllib_episodes.MAX_EPISODE_BYTES, path, schema)
    record_batches = _iterate_record_batches(parquet_file, column_names)
    contents = (content for batch in record_batches for content in _strip_extension_types(batch[0]))
    for row, content in enumerate(contents):
        yield rllib_episodes.parse_episode(content.as_py(), _format_location(path, 0, row), schema)


def _check_row_sizes(
    parquet_file: pyarrow.parquet.ParquetFile,
    column_names: list[str],
    max_row_bytes: int,
    path: str,
    schema: DatasetSchema,
) -> None:
    """Reject rows that the metadata shows to be oversized, before anything is decompressed."""
    prefixes = tuple(f"{name}." for name in column_names)
    for group_index in range(parquet_file.num_row_groups):
        row_group = parquet_file.metadata.row_group(group_index)
        row_count = max(row_group.num_rows, 1)
        for chunk in map(row_group.column, range(row_group.num_columns)):
            if not f"{chunk.path_in_schema}.".startswith(prefixes):
                continue
            location = f"{path}: {chunk.path_in_schema.partition('.')[0]}"
            schema.check_row_size(chunk.num_values // row_count, location)
            if chunk.total_uncompressed_size > max_row_bytes * row_count:
                raise InputError(f"{location} has rows over the limit of {max_row_bytes // 2**20} MiB")


def _iterate_record_batches(
    parquet_file: pyarrow.parquet.ParquetFile, column_names: list[str]
) -> Iterator[pyarrow.RecordBatch]:
    """Yield batches of about `_TARGET_BATCH_BYTES`, by an estimate from the first rows."""
    for sample_rows in (1, _SIZE_ESTIMATE_ROWS):
        sample = next(parquet_file.iter_batches(sample_rows, columns=column_names), None)
        sample_bytes = sample.nbytes if sample else 0
        if sample_bytes > _TARGET_BATCH_BYTES:
            break
    batch_size = np.clip(_TARGET_BATCH_BYTES * sample_rows / (sample_bytes + 1), 1, _MAX_BATCH_ROWS)
    return parquet_file.iter_batches(int(batch_size), columns=column_names)


def _format_location(path: str, start_row: int, row: int) -> str:
    return path if row == ALL_ROWS else f"{path}, row {start_row + row + 1}"


def _convert_column(array: pyarrow.Array, field: pyarrow.Field) -> Column:
    """Convert a dense column to NumPy, and any other to Python rows, in which the parser locates errors."""
    try:
        return Column(_convert_to_numpy(array, field))
    except ValueError:
        return Column(_strip_extension_types(array).to_pylist(), is_row_major=True)


def _convert_to_numpy(array: pyarrow.Array, field: pyarrow.Field) -> PyTree:
    """Convert an Arrow array to an [N, ...] NumPy array, or a struct array to a dict of them.

    Raises:
        ValueError: The array has nulls, lists of different lengths, or values that are not numeric.
    """
    from pyarrow import types

    tensor_shape = _get_tensor_shape(field)
    array = _strip_extension_types(array)
    if array.null_count:
        raise ValueError("the array has nulls")
    if types.is_struct(array.type):
        children = zip(array.type, array.flatten())
        return {child_field.name: _convert_to_numpy(child, child_field) for child_field, child in children}
    if types.is_primitive(array.type) and not types.is_temporal(array.type):
        return array.to_numpy(zero_copy_only=False)
    if not hasattr(array, "value_lengths"):
        raise ValueError("the array is not numeric")

    lengths = np.unique(array.value_lengths())
    if len(lengths) != 1:
        raise ValueError("the array's lists have different lengths")
    values = _convert_to_numpy(array.flatten(), array.type.value_field)
    if not isinstance(values, np.ndarray):
        raise ValueError("the array has lists of structs")
    row_shape: Sequence[int] = [lengths[0]]
    if tensor_shape is not None and math.prod(tensor_shape) == lengths[0]:
        row_shape = tensor_shape
    return values.reshape(len(array), *row_shape, *values.shape[1:])


def _strip_extension_types(array: pyarrow.Array) -> pyarrow.Array:
    """Replace extension types, which may unpickle their values, by their storage types at every depth."""
    array = getattr(array, "storage", array)
    if not _has_extension_type(array.type):
        return array
    return array.cast(_get_storage_type(array.type))


def _has_extension_type(data_type: pyarrow.DataType) -> bool:
    """Return whether `data_type` is an extension type, or contains one at any depth."""
    import pyarrow

    if isinstance(data_type, pyarrow.BaseExtensionType):
        return True
    if pyarrow.types.is_dictionary(data_type):  # the only nested type without fields
        return _has_extension_type(data_type.value_type)
    return any(_has_extension_type(data_type.field(index).type) for index in range(data_type.num_fields))


def _get_storage_type(data_type: pyarrow.DataType) -> pyarrow.DataType:
    import pyarrow

    if isinstance(data_type, pyarrow.BaseExtensionType):
        return _get_storage_type(data_type.storage_type)
    if pyarrow.types.is_struct(data_type):
        return pyarrow.struct([field.with_type(_get_storage_type(field.type)) for field in data_type])
    if hasattr(data_type, "value_field"):
        return pyarrow.large_list(_get_storage_type(data_type.value_type))
    return data_type


def _get_tensor_shape(field: pyarrow.Field) -> Sequence[int] | None:
    """Return the shape of a tensor column, whose rows Ray and Arrow store as flat lists, or else None."""
    if hasattr(field.type, "shape"):
        return field.type.shape
    metadata = field.metadata or {}
    if metadata.get(b"ARROW:extension:name", b"").decode() not in _TENSOR_EXTENSION_NAMES:
        return None
    extension_metadata = json.loads(metadata[b"ARROW:extension:metadata"])
    return extension_metadata["shape"] if isinstance(extension_metadata, dict) else extension_metadata
