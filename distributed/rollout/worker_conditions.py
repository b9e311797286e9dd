"""The conditions under which a worker steps its chunks, which it reports with each chunk's first rollout."""

import weakref

import jax

from covey.core.process_conditions import Conditions, get_process_conditions
from covey.distributed.rollout.env_runner import Chunk
from covey.envs.code_dependencies import CodeDependencies

_reported_chunks = weakref.WeakSet[Chunk]()


def pop_worker_conditions(chunks: list[Chunk], is_remote: bool) -> Conditions | None:
    """Return this process's conditions and its env's, unless they were returned for all these chunks."""
    new_chunks = [chunk for chunk in chunks if chunk not in _reported_chunks]
    if not new_chunks:
        return None
    _reported_chunks.update(new_chunks)
    dependencies = CodeDependencies()
    env = new_chunks[0].runner.env_factory.env
    if isinstance(env, str):  # any other env may have been pickled by value, and not read from its file
        dependencies.add_env(env)
    dependencies.add_open_envs(new_chunks[0])
    conditions = get_process_conditions("workers") | dependencies.get_conditions()
    if is_remote and jax.default_backend() != "cpu":
        conditions["workers/accelerator"] = jax.local_devices()[0].device_kind
    return conditions
