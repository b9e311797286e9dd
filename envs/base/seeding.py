"""Deriving every random stream of a run from its seed, and isolating the global random generators."""

import enum
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypedDict

import jax
import numpy as np
from numpy.random import get_bit_generator, set_bit_generator  # type: ignore[attr-defined]

from covey.core.schema import from_record, storage_keys, to_record


class Stream(enum.IntEnum):
    """The independent random streams of a run. Changing a value changes the result of every run."""

    ENVS = 0  # the seeds passed to `env.reset`
    GLOBAL_RNG = 1  # `random` and `np.random` while envs step
    ACTING = 2
    INIT = 3
    LEARNING = 4
    REPLAY = 5
    ENV_CREATION = 6  # `random` and `np.random` while envs are constructed
    SWARM = 7
    COMPRESSION = 8


class GlobalRngState(TypedDict):
    """The state of the global `random` and `np.random`. The keys are part of the snapshot format."""

    python: tuple[Any, ...]
    numpy: dict[str, Any]


@storage_keys(python_state="python", numpy_state="numpy", numpy_reference_state="twin", is_used="in_use")
class _ChunkGlobalRngSnapshot(NamedTuple):
    python_state: tuple[Any, ...]
    numpy_state: Any
    numpy_reference_state: Any
    is_used: bool


def derive_key_data(seed: int, stream: Stream, *indices: int) -> np.ndarray:
    """Return two uint32 values that are statistically independent of those for any other arguments."""
    return np.random.SeedSequence(seed, spawn_key=(stream, *indices)).generate_state(2)


def wrap_key_data(key_data: jax.Array) -> jax.Array:
    """Convert the result of `derive_key_data` to a JAX PRNG key.

    Deriving keys on the host keeps a hash function, which is slow to compile, out of each compiled function.
    """
    return jax.random.wrap_key_data(key_data, impl="threefry2x32")


def derive_env_seed(seed: int, env_index: int, step_count: int = 0) -> int:
    """Return a reset seed that fits a C `int` and is consecutive in `env_index`, as vector envs expect."""
    return int(derive_key_data(seed, Stream.ENVS, step_count)[0] >> 2) + env_index


def derive_constructor_seed(seed: int, env_index: int) -> int:
    """Return the `seed` argument of a factory. It is like `derive_env_seed`, but independent of that."""
    return int(derive_key_data(seed, Stream.ENV_CREATION)[0] >> 2) + env_index


@contextmanager
def preserve_global_rng() -> Iterator[None]:
    """Restore the state of the global `random` and `np.random` on exit."""
    python_state = random.getstate()
    bit_generator = get_bit_generator()
    numpy_state = np.random.get_state(legacy=False)  # includes any cached normal sample
    try:
        yield
    finally:
        random.setstate(python_state)
        set_bit_generator(bit_generator)
        np.random.set_state(numpy_state)


class ChunkGlobalRng:
    """A context manager that installs a chunk's private state of the global `random` and `np.random`.

    Reading the state of `random` costs as much as several env steps, and most envs never use the global
    generators. So the state is read only after a test sample on exit has shown that an env advanced one.

    Attributes:
        is_used: Whether any code inside the context has sampled from the global generators.
    """

    def __init__(self, seed: int, chunk_index: int, stream: Stream = Stream.GLOBAL_RNG) -> None:
        python_seed, numpy_seed = derive_key_data(seed, stream, chunk_index).tolist()
        python_rng = random.Random(python_seed)
        # The first draw regenerates the Mersenne Twister state. Do it once here, not after each `setstate`.
        python_rng.random()
        self._python_state = python_rng.getstate()
        self._expected_python_sample = python_rng.random()
        self._numpy_generator = np.random.MT19937(numpy_seed)
        self._numpy_reference = np.random.MT19937(numpy_seed)  # advanced only by the test samples
        self.is_used = False

    def __enter__(self) -> None:
        random.setstate(self._python_state)
        set_bit_generator(self._numpy_generator)

    def __exit__(self, *_: object) -> None:
        if not self.is_used:
            self.is_used = (
                random.random() != self._expected_python_sample
                or self._numpy_generator.random_raw() != self._numpy_reference.random_raw()
            )
        if self.is_used:
            self._python_state = random.getstate()

    def snapshot(self) -> dict[str, Any]:
        """Return the state as plain data."""
        return to_record(
            _ChunkGlobalRngSnapshot(
                self._python_state, self._numpy_generator.state, self._numpy_reference.state, self.is_used
            )
        )

    def restore(self, record: dict[str, Any]) -> None:
        """Restore the state that `snapshot` returned."""
        snapshot = from_record(_ChunkGlobalRngSnapshot, record)
        self._python_state = snapshot.python_state
        self.is_used = snapshot.is_used
        self._numpy_generator.state = snapshot.numpy_state
        self._numpy_reference.state = snapshot.numpy_reference_state


def get_env_rng_state(env: Any) -> Any:
    """Return the state of an env's `np_random`, or None if that is not a NumPy `Generator`."""
    generator = env.unwrapped.np_random
    return generator.bit_generator.state if isinstance(generator, np.random.Generator) else None


def set_env_rng_state(env: Any, state: Any) -> None:
    """Restore the state that `get_env_rng_state` returned."""
    if state is not None:
        env.unwrapped.np_random.bit_generator.state = state


def get_global_rng_state() -> GlobalRngState:
    """Return the current state of the global generators, from which the same samples can be repeated."""
    bit_generator = get_bit_generator()
    set_bit_generator(bit_generator)  # discards any cached normal sample, which the state does not include
    return {"python": random.getstate(), "numpy": dict(bit_generator.state)}


def set_global_rng_state(state: GlobalRngState) -> None:
    """Restore the state that `get_global_rng_state` returned."""
    random.setstate(state["python"])
    bit_generator = get_bit_generator()
    bit_generator.state = state["numpy"]
    set_bit_generator(bit_generator)
