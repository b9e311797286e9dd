"""Reading and writing Minari datasets, through Minari's own storage classes."""

import contextlib
import json
import posixpath
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import fsspec
import jax
from gymnasium import Space
from gymnasium.envs.registration import EnvSpec

from covey.core.errors import InputError
from covey.core.pytree import PyTree
from covey.envs.datasets import hdf5_reader
from covey.envs.datasets.column_names import TIME_LIMIT_KEY
from covey.envs.datasets.columns import ALL_ROWS, Column
from covey.envs.datasets.schema import DatasetSchema, RawBatch, TransitionBatch

HDF5_FILE = "main_data.hdf5"
_METADATA_FILE = "metadata.json"


def is_metadata_file(path: str) -> bool:
    return posixpath.basename(path) == _METADATA_FILE


def find_dataset_directories(paths: Collection[str]) -> set[str]:
    """Return the directories that have a dataset's metadata beside its episodes, in any storage format."""
    directories = (posixpath.dirname(path) for path in paths if is_metadata_file(path))
    return {
        directory
        for directory in directories
        if f"{directory}/{HDF5_FILE}" in paths or f"{directory}/0/{_METADATA_FILE}" in paths
    }


def read_spaces(filesystem: fsspec.AbstractFileSystem, directory: str) -> tuple[Space, Space]:
    """Return the observation and action spaces from a dataset's metadata.

    Raises:
        InputError: The metadata is unreadable or lacks a space.
    """
    from minari.serialization import deserialize_space

    path = f"{directory}/{_METADATA_FILE}"
    try:
        metadata = json.loads(filesystem.cat_file(path))
        return deserialize_space(metadata["observation_space"]), deserialize_space(metadata["action_space"])
    except KeyError as error:
        raise InputError(
            f"{path} has no {error.args[0]}, and Covey does not import an env that a dataset names"
        ) from None
    except Exception as error:
        raise InputError(f"cannot read the spaces in {path}: {error}") from None


def read_batches(
    filesystem: fsspec.AbstractFileSystem, path: str, schema: DatasetSchema
) -> Iterator[TransitionBatch]:
    """Read the Minari dataset in the directory `path`."""
    from minari.dataset.minari_storage import MinariStorage

    # Reject metadata without spaces, for which Minari would import and instantiate the env that it names.
    read_spaces(filesystem, path)
    with _open_local_directory(filesystem, path) as local_directory:
        if (hdf5_path := Path(local_directory, HDF5_FILE)).exists():
            hdf5_reader.check_whole_file(str(hdf5_path))
        storage = MinariStorage.read(local_directory)
        episodes = storage.get_episodes(range(storage.total_episodes)) if storage.total_episodes else ()
        step_count = 0
        for batch in schema.validate_batches(_parse_episode(episode, path, schema) for episode in episodes):
            step_count += len(batch.transitions.reward)
            yield batch
        if step_count != storage.total_steps:
            raise InputError(
                f"{path}/{_METADATA_FILE} declares {storage.total_steps} steps, "
                f"but the episodes have {step_count}"
            )


def write_dataset(
    directory: Path,
    name: str,
    spaces: tuple[Space, Space],
    episodes: Iterable[dict[str, PyTree]],
    env_spec: EnvSpec | None,
) -> None:
    """Write a Minari dataset into `directory/data`. Images are stored losslessly.

    Args:
        directory: A local directory.
        name: The name from which the dataset's id is derived.
        spaces: The observation space and the action space.
        episodes: For each episode, the fields of Minari's `EpisodeBuffer`.
        env_spec: The spec from which Minari can recover the env, if there is one.
    """
    import minari
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    storage = MinariStorage.new(directory / "data", *spaces, env_spec, jpeg_encoding=False)
    storage.update_episodes(EpisodeBuffer(**episode) for episode in episodes)
    dataset_id = re.sub(r"[^-\w]", "-", name, flags=re.ASCII)
    if not re.search(r".-v\d+$", dataset_id):
        dataset_id += "-v0"
    storage.update_metadata({"dataset_id": dataset_id, "minari_version": minari.__version__})


def _parse_episode(episode: dict[str, Any], directory: str, schema: DatasetSchema) -> RawBatch:
    episode_name = f"{directory}, episode {episode['id']}"

    def locate_row(row: int) -> str:
        return episode_name if row == ALL_ROWS else f"{episode_name}, step {row}"

    observations = episode.pop("observations")  # [T + 1, ...]
    columns = {name: Column(episode[name]) for name in ("actions", "rewards", "terminations", "truncations")}
    columns["observations"] = Column(_slice_rows(observations, slice(None, -1)))
    columns["next_observations"] = Column(_slice_rows(observations, slice(1, None)))
    columns["episode"] = Column([episode_name] * len(episode["rewards"]))
    if isinstance(infos := episode.get("infos"), dict) and TIME_LIMIT_KEY in infos:
        # The first entry is from the reset, if there is one more than there are steps.
        columns[TIME_LIMIT_KEY] = Column(infos[TIME_LIMIT_KEY][-len(episode["rewards"]) :])
    return schema.parse_columns(columns, locate_row)


def _slice_rows(columns: PyTree, rows: slice) -> PyTree:
    """Slice each column, which is an array or a list."""
    return jax.tree.map(lambda column: column[rows], columns, is_leaf=lambda node: isinstance(node, list))


@contextlib.contextmanager
def _open_local_directory(filesystem: fsspec.AbstractFileSystem, directory: str) -> Iterator[str]:
    """Yield `directory` if it is local, and otherwise a temporary download of it."""
    if "file" in filesystem.protocol:
        yield directory
        return
    with tempfile.TemporaryDirectory() as local_directory:
        filesystem.get(f"{directory}/", local_directory, recursive=True)
        yield local_directory
