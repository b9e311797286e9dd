"""Finding the files of a dataset, and reading each with the reader for its format."""

import glob
import logging
import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import fsspec
from gymnasium import Space

from covey.core.errors import InputError
from covey.core.imports import require_extra
from covey.envs.base.action_mask import ActionMask
from covey.envs.datasets import csv_reader, hdf5_reader, jsonl_reader, minari_io, parquet_reader
from covey.envs.datasets.column_names import ReaderVersion
from covey.envs.datasets.schema import ActionUnits, DatasetSchema, TransitionBatch
from covey.envs.datasets.timeouts import TimeLimit


class _FileFormat(NamedTuple):
    suffix: re.Pattern[str]
    read_batches: Callable[[fsspec.AbstractFileSystem, str, DatasetSchema], Iterator[TransitionBatch]]
    required_modules: tuple[str, ...]


_COMPRESSION_SUFFIX = r"(\.(gz|bz2|xz|lz4))?$"
_JSONL = _FileFormat(
    re.compile(rf"\.(json|jsonl|ndjson){_COMPRESSION_SUFFIX}", re.IGNORECASE), jsonl_reader.read_batches, ()
)
_PARQUET = _FileFormat(
    re.compile(r"\.(parquet|pq)(\.(gzip|snappy|zstd))?$", re.IGNORECASE),
    parquet_reader.read_batches,
    ("pyarrow",),
)
_CSV = _FileFormat(
    re.compile(rf"\.(csv|tsv){_COMPRESSION_SUFFIX}", re.IGNORECASE), csv_reader.read_batches, ("pyarrow",)
)
_HDF5 = _FileFormat(re.compile(r"\.(hdf5|h5|hdf)$", re.IGNORECASE), hdf5_reader.read_batches, ("h5py",))
_FORMATS_BY_VERSION = {"v1": (_JSONL, _PARQUET), "v2": (_JSONL, _PARQUET, _CSV, _HDF5)}

_IGNORED_PATH = re.compile(r"(^|/)([._]|namespace_metadata\.json$|README(\.md)?$)")  # skipped without warning
_MAX_NAMES_IN_WARNING = 3

logger = logging.getLogger("covey")


class _DatasetFiles(NamedTuple):
    filesystem: fsspec.AbstractFileSystem
    minari_directories: list[str]
    file_paths: list[str]


@dataclass(frozen=True)
class DatasetReader:
    """A reader of the offline dataset at `path`.

    Attributes:
        path: A file, a directory, a glob or an fsspec URL.
        action_units: Whether bounded continuous actions are in the env's units or normalized to [-1, 1].
        time_limit: The step at which an episode's end is a timeout, in a log that does not mark timeouts.
        version: The rules by which files are selected and columns are interpreted.
        warn_if_skipped: Whether reading logs a warning about files that are not data.
    """

    path: str
    action_units: ActionUnits = "auto"
    time_limit: TimeLimit = TimeLimit()  # noqa: RUF009 (it is immutable)
    version: ReaderVersion = "v2"
    warn_if_skipped: bool = True

    def read_spaces(self) -> tuple[Space, Space] | None:
        """Return the observation and action spaces if the dataset records them, as only Minari's do.

        Raises:
            InputError: There is no dataset at the path, or its Minari datasets have different spaces.
        """
        filesystem, directories, _ = self._find_files()
        if not directories:
            return None
        all_spaces = [minari_io.read_spaces(filesystem, directory) for directory in directories]
        for directory, spaces in zip(directories[1:], all_spaces[1:]):
            if spaces != all_spaces[0]:
                raise InputError(f"the datasets {directories[0]} and {directory} have different spaces")
        return all_spaces[0]

    def read_batches(
        self, spaces: tuple[Space, Space], mask: ActionMask | None = None
    ) -> Iterator[TransitionBatch]:
        """Read and validate the dataset incrementally.

        Args:
            spaces: The observation space and the action space.
            mask: The mask under which every logged action must be legal, if any.

        Yields:
            Batches of transitions: from the Minari datasets and then the other files, each sorted by path.

        Raises:
            InputError: The dataset is missing, empty, unreadable or invalid.
        """
        filesystem, minari_directories, file_paths = self._find_files(self.warn_if_skipped)
        schema = DatasetSchema(*spaces, mask, self.action_units, self.time_limit, self.version)
        row_count = 0
        for path in (*minari_directories, *file_paths):
            file_format = self._match_format(path) or _JSONL
            read_path = minari_io.read_batches if path in minari_directories else file_format.read_batches
            try:
                for batch in read_path(filesystem, path, schema):
                    row_count += len(batch.transitions.reward)
                    yield batch._replace(path=path)
            except InputError:
                raise
            except Exception as error:  # each format and each file system has its own exception types
                reason = " ".join(str(error).split()) or type(error).__name__
                raise InputError(f"cannot read {path}: {reason}") from None
        if row_count == 0:
            raise InputError(f"the dataset at {self.path} has no transitions")
        schema.check_unambiguous(self.path)

    def _match_format(self, path: str) -> _FileFormat | None:
        formats = _FORMATS_BY_VERSION[self.version]
        return next((file_format for file_format in formats if file_format.suffix.search(path)), None)

    def _find_files(self, warn_if_skipped: bool = False) -> _DatasetFiles:
        filesystem, explicit_paths, relative_paths = self._list_files()
        all_paths = {*explicit_paths, *relative_paths}
        minari_directories = sorted(minari_io.find_dataset_directories(all_paths))
        minari_prefixes = tuple(f"{directory}/" for directory in minari_directories)

        file_paths = []
        skipped_paths = []
        for path in sorted(all_paths):
            if path.startswith(minari_prefixes) or _IGNORED_PATH.search(relative_paths.get(path, "")):
                continue
            if path in explicit_paths or (self._match_format(path) and not minari_io.is_metadata_file(path)):
                file_paths.append(path)
            else:
                skipped_paths.append(path)

        # Beside other data, a CSV file is often a table of metrics.
        csv_paths = {path for path in file_paths if self._match_format(path) is _CSV}
        if minari_directories or len(csv_paths) < len(file_paths):
            for path in sorted(csv_paths - explicit_paths):
                if not csv_reader.has_dataset_header(filesystem, path):
                    file_paths.remove(path)
                    skipped_paths.append(path)

        if not (minari_directories or file_paths):
            message = f"there is no data at {self.path}"
            if all_paths:
                message += ": it has no .json, .jsonl, .csv, .parquet or .hdf5 file, and no Minari dataset"
            raise InputError(message)
        if warn_if_skipped and skipped_paths:
            self._warn_about_skipped_files(skipped_paths)

        required_modules = {"minari"} if minari_directories else set()
        for file_format in filter(None, map(self._match_format, file_paths)):
            required_modules.update(file_format.required_modules)
        require_extra("data", "reading CSV, Parquet, HDF5 or Minari", *required_modules)
        return _DatasetFiles(filesystem, minari_directories, file_paths)

    def _list_files(self) -> tuple[fsspec.AbstractFileSystem, set[str], dict[str, str]]:
        """List all files that `path` selects.

        Returns:
            The file system; the files that `path` names or matches directly; and the files under the
            directories that it names or matches, each mapped to its path relative to that directory.
        """
        explicit_paths = set()
        relative_paths: dict[str, str] = {}
        try:
            url = self.path.removesuffix(minari_io.HDF5_FILE)
            filesystem, pattern = fsspec.url_to_fs(url, use_listings_cache=False)
            is_glob = glob.has_magic(pattern) and not filesystem.exists(pattern)
            for root in filesystem.glob(pattern) if is_glob else [pattern]:
                if filesystem.isfile(root):
                    explicit_paths.add(root)
                else:
                    relative_paths |= {path: path.removeprefix(root) for path in filesystem.find(root)}
        except Exception as error:
            raise InputError(f"cannot list {self.path}: {error}") from None
        return filesystem, explicit_paths, relative_paths

    def _warn_about_skipped_files(self, paths: list[str]) -> None:
        names = ", ".join(map(posixpath.basename, paths[:_MAX_NAMES_IN_WARNING]))
        if len(paths) > _MAX_NAMES_IN_WARNING:
            names += " and more"
        logger.warning(
            "In %s, skipping %s. Unsupported file formats and symlinked directories are not read.",
            self.path,
            names,
        )
