"""Stepping all the env batches of a process, sequentially or with one thread for each env."""

import contextlib
from collections.abc import Callable, Iterator
from multiprocessing.pool import ThreadPool

import numpy as np

from covey.core.errors import EnvError
from covey.core.working_directory import preserve_working_directory
from covey.envs.base.seeding import ChunkGlobalRng, preserve_global_rng
from covey.envs.vector.env_batch import EnvBatch
from covey.envs.vector.rollout_buffer import RolloutBuffer

# The arguments are the action leaves of each batch, the buffer of each batch, and the time index.
type StepFunction = Callable[[list[list[np.ndarray]], list[RolloutBuffer], int], None]


@contextlib.contextmanager
def open_stepper(batches: list[EnvBatch], concurrent: bool) -> Iterator[StepFunction]:
    """Provide a function that steps all the batches once, and restore the global generators on exit.

    Args:
        batches: The env batches of this process.
        concurrent: Whether to step each env in a separate thread.

    Raises:
        EnvError: The envs ran concurrently and sampled from the global `random` or `np.random`.
    """

    def step_sequentially(actions: list[list[np.ndarray]], buffers: list[RolloutBuffer], t: int) -> None:
        for batch, batch_actions, buffer in zip(batches, actions, buffers):
            batch.step(batch_actions, buffer, t)

    def step_concurrently(actions: list[list[np.ndarray]], buffers: list[RolloutBuffer], t: int) -> None:
        calls = [
            (batch, [task], buffer, t)
            for batch, batch_actions, buffer in zip(batches, actions, buffers)
            for task in batch.begin_step(batch_actions, buffer, t)
        ]
        thread_pool.starmap(EnvBatch.run_step_tasks, calls, chunksize=1)

    with preserve_global_rng(), preserve_working_directory():
        if not concurrent:
            yield step_sequentially
            return
        shared_rng = ChunkGlobalRng(seed=0, chunk_index=0)
        # A `ThreadPool` has daemon threads, so one that hangs in an env cannot keep the process alive.
        with ThreadPool(sum(len(batch.envs) for batch in batches)) as thread_pool, shared_rng:
            yield step_concurrently
    if shared_rng.is_used:
        raise EnvError(
            "the env samples from the global random or np.random, so with concurrent_envs its results would "
            "depend on thread timing. Sample from self.np_random, or set concurrent_envs to false."
        )
