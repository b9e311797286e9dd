"""The position of a chunk's envs among all the envs of a run."""

from typing import NamedTuple

import numpy as np


class ChunkSpec(NamedTuple):
    """The index and size of a chunk, from which its envs' indices and seeds follow."""

    chunk_index: int
    size: int  # the number of envs in each chunk
    seed: int  # of the run

    @property
    def first_env_index(self) -> int:
        """The index of the chunk's first env in the run."""
        return self.chunk_index * self.size

    @property
    def env_indices(self) -> np.ndarray:
        """[size] The indices of the chunk's envs in the run."""
        return np.arange(self.first_env_index, self.first_env_index + self.size, dtype=np.int32)

    def format_location(self, step_offset: int, t: int, column: int) -> str:
        """Describe entry [t, column] of a rollout, for an error message.

        Args:
            step_offset: The number of steps that each env took before the rollout.
            t: The time index in the rollout.
            column: The env index in the rollout, which starts at this chunk and may span later chunks.
        """
        chunk_offset, column = divmod(column, self.size)
        chunk_spec = self._replace(chunk_index=self.chunk_index + chunk_offset)
        return f"{chunk_spec.format_env_name(column)} at its step {step_offset + t:,}"

    def format_env_name(self, column: int | None) -> str:
        """Name the env in `column`, or all of the chunk's envs if that is None, for an error message."""
        first_index = self.first_env_index
        if column is None and self.size > 1:
            return f"envs {first_index} to {first_index + self.size - 1} (chunk {self.chunk_index})"
        return f"env {first_index + (column or 0)} (chunk {self.chunk_index})"
