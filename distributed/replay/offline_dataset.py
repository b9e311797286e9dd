"""An offline dataset in a memory-mapped file, for random access."""

import hashlib
import mmap
import tempfile
from collections.abc import Iterable

import jax
import numpy as np

from covey.core.errors import InputError
from covey.core.pytree import tree_nbytes
from covey.distributed.replay.record_array import RecordArray
from covey.envs.base.transition import Transition
from covey.envs.datasets import TransitionBatch
from covey.envs.datasets.episode_index import EpisodeIndex


class OfflineDataset:
    """Transitions in an anonymous temporary file, of which the page cache holds as much as fits in RAM.

    A dataset of any size is thus parsed and validated once, and every batch can be sampled from all of it.

    Args:
        batches: The dataset's transitions. There must be at least one batch.
        episode_index: An index to which every batch is added.

    Attributes:
        sha256: The hash of the records, by which a resumed run detects that the data has changed.

    Raises:
        InputError: The temporary file cannot be written.
    """

    def __init__(self, batches: Iterable[TransitionBatch], episode_index: EpisodeIndex | None = None) -> None:
        digest = hashlib.sha256()
        record_array = None
        try:
            with tempfile.TemporaryFile() as file:
                for batch in batches:
                    if record_array is None:
                        record_array = RecordArray(batch.transitions)
                    content = _serialize_records(batch.transitions, record_array)
                    digest.update(content)
                    file.write(content)
                    if episode_index is not None:
                        episode_index.add_batch(batch)
                file.flush()
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise InputError(
                f"cannot write the dataset's temporary file in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a directory with enough free space."
            ) from None
        assert record_array is not None
        mapping.madvise(mmap.MADV_RANDOM)
        record_array.records = np.frombuffer(mapping, record_array.records.dtype)
        self._record_array = record_array
        self.sha256 = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._record_array.records)

    @property
    def row_bytes(self) -> int:
        """The size of one transition's arrays, without padding."""
        return tree_nbytes(self.gather_rows(np.zeros(1, int)))

    def gather_rows(self, row_indices: np.ndarray) -> Transition:
        """Return the [*row_indices.shape, ...] transitions at these indices."""
        return self._record_array.gather_rows(row_indices)


def _serialize_records(transitions: Transition, record_array: RecordArray) -> memoryview:
    """Return the bytes of [N, ...] `transitions` in the layout of `record_array`, which is overwritten."""
    record_array.allocate(len(transitions.reward))  # zeroes the padding, which is hashed too
    for column, leaf in zip(jax.tree.leaves(record_array.get_columns()), jax.tree.leaves(transitions)):
        column[:] = leaf
    return record_array.records.view(np.uint8).data
