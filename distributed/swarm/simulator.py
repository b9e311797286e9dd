"""The interface through which a swarm steps an env, and its distribution over workers."""

import itertools
from typing import Protocol

import numpy as np
from gymnasium import Space

from covey.core.pytree import tree_concatenate, tree_index
from covey.distributed.swarm.epoch import Edges, EpochSamples, SwarmEpochRunner, Walkers
from covey.distributed.swarm.jax_simulator import JaxSimulator
from covey.distributed.swarm.python_simulator import PythonSimulator, make_python_simulator
from covey.distributed.workers.stateless_pool import StatelessTaskPool
from covey.envs.base.spaces import SpaceLayout
from covey.envs.base.transition import Transition
from covey.envs.factory import EnvFactory


class Simulator(Protocol):
    """An env that keeps no state between calls, because each walker carries the env's complete state."""

    def reset(self, seed: int) -> Walkers:
        """Return a single walker at the start of an episode."""

    def move(self, walkers: Walkers, action_leaves: list[np.ndarray], repeat: np.ndarray) -> Walkers:
        """Repeat each walker's [N, ...] action for its [N] number of steps, or until the walker dies."""

    def run_epochs(self, walkers: Walkers, samples: EpochSamples) -> tuple[Walkers, Edges]:
        """Run the K epochs of `samples`, and return the final walkers and all moves."""

    def close(self) -> None:
        """Close the env."""


def make_simulator(
    env_factory: EnvFactory,
    is_jax: bool,
    epoch_runner: SwarmEpochRunner,
    env_index: int = 0,
    stored_space: Space | None = None,
) -> Simulator:
    """Create a simulator. Those of one search must be interchangeable, so they share one `env_index`.

    Walkers hold their observations as a run's `stored_space` declares, or else at full precision.
    """
    if is_jax:
        return JaxSimulator(env_factory, epoch_runner, stored_space)
    return make_python_simulator(env_factory, epoch_runner, env_index, stored_space)


def step_walkers(
    simulator: Simulator,
    walkers: Walkers,
    action_leaves: list[np.ndarray],
    is_active: np.ndarray,
    action_layout: SpaceLayout,
) -> tuple[Walkers, Transition]:
    """Take one env step, and return it as a transition.

    Args:
        simulator: Steps the walkers.
        walkers: N walkers.
        action_leaves: [N, ...] actions, in the policy's representation.
        is_active: [N] which walkers step. The transition's other rows are meaningless.
        action_layout: The layout of the action space.

    Returns:
        The walkers, whose `episode_return` now counts only this step's reward, and the [N, ...]
        transition. Its reward has the simulator's dtype.
    """
    zero_return = 0 * walkers.episode_return
    stepped = simulator.move(
        walkers._replace(episode_return=zero_return), action_leaves, is_active.astype(np.int32)
    )
    transition = Transition(
        obs=walkers.obs,
        action=action_layout.unflatten(action_leaves),
        reward=stepped.episode_return,
        terminated=stepped.terminated,
        truncated=stepped.truncated,
        next_obs=stepped.obs,
    )
    return stepped, transition


class SimulatorPool:
    """The simulators on a task pool's workers.

    Each swarm runs its epochs on one worker. Only a single swarm in a Python env is split over all workers.

    Args:
        task_pool: A pool whose handlers come from `make_simulator`.
        epoch_runner: The one that those simulators have.
        is_jax: Whether the env is a JAX env.

    Attributes:
        is_compiled: Whether a simulator runs many epochs as one compiled program.
    """

    def __init__(self, task_pool: StatelessTaskPool, epoch_runner: SwarmEpochRunner, is_jax: bool) -> None:
        self._task_pool = task_pool
        self._epoch_runner = epoch_runner
        self.is_compiled = is_jax
        self._shard_count = 1 if self.is_compiled else max(task_pool.worker_count, 1)

    def reset(self, seed: int) -> Walkers:
        """Return a single walker at the start of an episode."""
        (walker,) = self._task_pool.map(_reset, [(seed,)])
        return walker

    def move(self, walkers: Walkers, action_leaves: list[np.ndarray], repeat: np.ndarray) -> Walkers:
        """Run `Simulator.move`, with about the same number of env steps on each worker."""
        boundaries = _compute_shard_boundaries(repeat, self._shard_count)
        shards = [
            tree_index((walkers, action_leaves, repeat), slice(start, stop))
            for start, stop in itertools.pairwise(boundaries)
        ]
        return tree_concatenate(self._task_pool.map(_move, shards))

    def run_epochs(self, swarms: list[tuple[Walkers, EpochSamples]]) -> list[tuple[Walkers, Edges]]:
        """Run `Simulator.run_epochs` for each swarm."""
        if self._shard_count > 1 and len(swarms) == 1:
            return [self._epoch_runner.run_epochs(self.move, *swarms[0])]
        return self._task_pool.map(_run_epochs, swarms)

    def compute_replayed_return(self, seed: int, action_leaves: list[np.ndarray]) -> float:
        """Run `PythonSimulator.compute_replayed_return`. It is not available for a JAX env."""
        (episode_return,) = self._task_pool.map(
            PythonSimulator.compute_replayed_return, [(seed, action_leaves)]
        )
        return episode_return


def _compute_shard_boundaries(repeat: np.ndarray, shard_count: int) -> list[int]:
    """Return the walker indices, from 0 to N, that delimit shards with about equal sums of [N] `repeat`."""
    midpoints = repeat.cumsum() - repeat / 2
    step_quantiles = repeat.sum() * np.arange(1, shard_count) / shard_count
    return sorted({0, *midpoints.searchsorted(step_quantiles).tolist(), len(repeat)})


# These tasks run on the workers, where they dispatch on the simulator's class.


def _reset(simulator: Simulator, seed: int) -> Walkers:
    return simulator.reset(seed)


def _move(
    simulator: Simulator, walkers: Walkers, action_leaves: list[np.ndarray], repeat: np.ndarray
) -> Walkers:
    return simulator.move(walkers, action_leaves, repeat)


def _run_epochs(simulator: Simulator, walkers: Walkers, samples: EpochSamples) -> tuple[Walkers, Edges]:
    return simulator.run_epochs(walkers, samples)
