"""Constructing a chunk's envs reproducibly."""

import contextlib
import multiprocessing
import warnings
from collections.abc import Iterator
from typing import Any

from gymnasium import Space
from gymnasium.vector import VectorEnv

from covey.core.errors import EnvError
from covey.core.working_directory import preserve_working_directory
from covey.envs.base.multi_agent import get_envs_per_instance, is_multi_agent
from covey.envs.base.seeding import ChunkGlobalRng, Stream, preserve_global_rng
from covey.envs.factory import EnvFactory
from covey.envs.vector.chunk_spec import ChunkSpec
from covey.envs.vector.env_batch import EnvBatch
from covey.envs.vector.env_calls import get_env_spaces, wrap_env_errors
from covey.envs.vector.multi_agent_batch import MultiAgentEnvBatch
from covey.envs.vector.single_env_batch import SingleEnvBatch
from covey.envs.vector.vector_env_batch import VectorEnvBatch


def make_env_batch(
    env_factory: EnvFactory, chunk_spec: ChunkSpec, expected_spaces: tuple[Space, Space] | None = None
) -> EnvBatch:
    """Construct and reset a chunk's Python envs. On failure, close those that were already constructed.

    Args:
        env_factory: The factory, with a resolved mask name.
        chunk_spec: The chunk's index, size and seed.
        expected_spaces: The observation and action spaces that each env must have, if they are known.

    Raises:
        EnvError: An env raised an exception or has different spaces.
    """
    envs: list[Any] = []
    with contextlib.ExitStack() as cleanup:
        with _isolate_construction(env_factory, chunk_spec):
            column = 0
            while column < chunk_spec.size:
                env = _make_env(env_factory, chunk_spec, column, chunk_spec.seed)
                envs.append(env)
                cleanup.callback(env.close)
                if expected_spaces:
                    spaces = get_env_spaces(env, env_factory.mask_name)
                    if spaces != expected_spaces:
                        env_name = chunk_spec.format_env_name(column)
                        raise EnvError(f"{env_name} has the spaces {spaces}, but env 0 has {expected_spaces}")
                column += get_envs_per_instance(env)
                if isinstance(envs[0], VectorEnv):
                    break  # a chunk holds only one vector env, whose size the batch checks
        batch = batch_and_reset_envs(envs, chunk_spec, env_factory.mask_name)
        cleanup.pop_all()
    return batch


def batch_and_reset_envs(envs: list[Any], chunk_spec: ChunkSpec, mask_name: str) -> EnvBatch:
    """Put `envs` in the `EnvBatch` subclass for their type, and reset them."""
    batch: EnvBatch
    if isinstance(envs[0], VectorEnv):
        batch = VectorEnvBatch(chunk_spec, envs, mask_name)
    elif is_multi_agent(envs[0]):
        batch = MultiAgentEnvBatch(chunk_spec, envs, mask_name)
    else:
        batch = SingleEnvBatch(chunk_spec, envs, mask_name)
    batch.reset()
    return batch


def make_standalone_env(env_factory: EnvFactory, env_index: int = 0) -> Any:
    """Construct one env outside any chunk. It is the same in every process and for every seed of a run."""
    chunk_spec = ChunkSpec(chunk_index=env_index, size=1, seed=0)
    with _isolate_construction(env_factory, chunk_spec):
        return _make_env(env_factory, chunk_spec)


def import_env_code(env_factory: EnvFactory) -> None:
    """Import the env's code, and undo any effect that the import has on the global generators."""
    with (
        preserve_global_rng(),
        preserve_working_directory(),
        wrap_env_errors(env_factory.label, "while being imported"),
    ):
        env_factory.load_constructor()


@contextlib.contextmanager
def allow_forking() -> Iterator[None]:
    """Let code such as `AsyncVectorEnv` start processes with `fork`, and without warnings.

    JAX warns about forking, but its threads matter only to a child that uses JAX. A child of Python's fork
    server would lack the env's file and the chunk's global generators, and would run the user's script again.
    """
    with warnings.catch_warnings(), contextlib.ExitStack() as cleanup:
        warnings.filterwarnings("ignore", r"os\.fork\(\) was called|This process .* is multi-threaded")
        original_start_method = multiprocessing.get_start_method(allow_none=True)
        cleanup.callback(multiprocessing.set_start_method, original_start_method, force=True)
        if multiprocessing.get_start_method() == "forkserver":
            multiprocessing.set_start_method("fork", force=True)
        yield


@contextlib.contextmanager
def _isolate_construction(env_factory: EnvFactory, chunk_spec: ChunkSpec) -> Iterator[None]:
    """Install the global generators under which a chunk's envs are constructed. Stepping uses other ones.

    The env's code is imported first. An import runs once per process, so its effect on the generators would
    otherwise depend on the number of workers.
    """
    import_env_code(env_factory)
    construction_rng = ChunkGlobalRng(chunk_spec.seed, chunk_spec.chunk_index, Stream.ENV_CREATION)
    with preserve_global_rng(), construction_rng, allow_forking():
        yield


def _make_env(
    env_factory: EnvFactory, chunk_spec: ChunkSpec, column: int = 0, run_seed: int | None = None
) -> Any:
    with wrap_env_errors(chunk_spec.format_env_name(column), "while being constructed"):
        return env_factory.make_env(chunk_spec.first_env_index + column, chunk_spec.size, run_seed)
