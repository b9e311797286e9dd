"""The check, before a search, that a Python env behaves the same after its state is restored."""

import contextlib
import pickle
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from covey.core import pickling
from covey.core.errors import InputError
from covey.core.pytree import tree_equal
from covey.distributed.swarm.epoch import SwarmEpochRunner, Walkers
from covey.distributed.swarm.python_simulator import (
    STATE_METHODS_HINT,
    PythonSimulator,
    make_python_simulator,
)
from covey.distributed.swarm.selection import Selection
from covey.envs.base.seeding import ChunkGlobalRng, preserve_global_rng
from covey.envs.factory import EnvFactory
from covey.envs.state.restore_check import RestoreTrial, is_restore_exact

# `check_restorable` records moves for this long, within these bounds on their number.
_PROBE_SECONDS = 0.25
_MIN_PROBE_MOVES = 3
_MAX_PROBE_MOVES = 64
_MAX_PROBE_REPEAT = 5


class _ProbeMove(NamedTuple):
    """The arguments of `PythonSimulator.move` for a single walker."""

    walker: Walkers
    action: list[np.ndarray]
    repeat: np.ndarray


def check_restorable(
    env_factory: EnvFactory,
    dumps: Callable[[Any], bytes] = pickling.dumps,
    loads: Callable[[bytes], Any] = pickle.loads,
    seed: int = 0,
) -> None:
    """Check that restoring a Python env's saved state reproduces its behavior.

    One env makes random moves without restoring its state within an episode. A second env must then repeat
    each move from the saved state, in reverse order. The two see different global random generators, as two
    workers would.

    Args:
        env_factory: Creates the envs.
        dumps: Serializes a state, as it will be during the search.
        loads: Inverts `dumps`.
        seed: The seed of the reset and of the random moves.

    Raises:
        InputError: The env cannot be searched.
    """
    label = env_factory.label
    with _open_probe_simulator(env_factory, seed, chunk_index=0) as simulator:
        initial_walker = simulator.reset(seed)
        trials = _record_trials(simulator, initial_walker, seed)

    try:
        for trial in trials:
            state = trial.start.walker.state
            state[0] = loads(dumps(state[0]))
    except (TypeError, AttributeError, pickle.PicklingError) as error:
        raise InputError(f"the state of {label} cannot be serialized: {error}") from None

    with _open_probe_simulator(env_factory, seed, chunk_index=1) as simulator:
        if not tree_equal(simulator.reset(seed).obs, initial_walker.obs):
            raise InputError(
                f"{label} cannot be searched, because two resets with seed={seed} gave different "
                "observations. Call super().reset(seed=seed) first in reset, and draw random numbers only "
                "from self.np_random."
            )
        if not is_restore_exact(reversed(trials), lambda move: _drop_state(simulator.move(*move))):
            raise InputError(
                f"{label} cannot be searched, because it behaved differently after its state was restored. "
                f"{STATE_METHODS_HINT}"
            )


@contextlib.contextmanager
def _open_probe_simulator(env_factory: EnvFactory, seed: int, chunk_index: int) -> Iterator[PythonSimulator]:
    with (
        contextlib.closing(make_python_simulator(env_factory, SwarmEpochRunner(Selection()))) as simulator,
        preserve_global_rng(),
        ChunkGlobalRng(seed, chunk_index),
    ):
        yield simulator


def _record_trials(simulator: PythonSimulator, initial_walker: Walkers, seed: int) -> list[RestoreTrial]:
    """Make random moves, and return to the initial state whenever the walker dies."""
    rng = np.random.default_rng(seed)
    trials: list[RestoreTrial] = []
    walker = initial_walker
    deadline = time.monotonic() + _PROBE_SECONDS
    while len(trials) < _MIN_PROBE_MOVES or (len(trials) < _MAX_PROBE_MOVES and time.monotonic() < deadline):
        has_died = not walker.alive[0]
        move = _ProbeMove(
            walker=initial_walker if has_died else walker,
            action=simulator.action_transform.sample_leaves(rng, (1,)),
            repeat=rng.integers(1, _MAX_PROBE_REPEAT + 1, 1),
        )
        walker = simulator.move(*move, restore=has_died)
        trials.append(RestoreTrial(move, _drop_state(walker)))
    return trials


def _drop_state(walker: Walkers) -> Walkers:
    """Remove the env's state, which is opaque and cannot be compared."""
    return walker._replace(state=None)
