"""A swarm's state, and one epoch in an env: every walker moves, and then some clone others.

The records here hold NumPy arrays. `JaxSimulator` also traces `SwarmEpochRunner.run_epoch` with JAX arrays,
so that method must use only operations that both libraries have.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from covey.core.errors import InputError
from covey.core.pytree import Array, PyTree, tree_index
from covey.core.schema import storage_keys
from covey.distributed.swarm.selection import Selection, get_array_namespace
from covey.distributed.swarm.settings import EnvSwarmSettings
from covey.envs.base.action_transform import ActionTransform


@storage_keys("state", "obs", "terminated", "truncated", "alive", episode_return="score", step_count="age")
class Walkers(NamedTuple):
    """The state of N walkers."""

    state: PyTree  # [N, ...] for a JAX env, or an [N] object array for a Python env
    obs: PyTree  # [N, ...]
    episode_return: np.ndarray  # [N] since the reset
    step_count: np.ndarray  # [N] env steps since the reset
    terminated: np.ndarray  # [N]
    truncated: np.ndarray  # [N]
    alive: np.ndarray  # [N]


class EpochSamples(NamedTuple):
    """All random numbers of K epochs. They are drawn in advance, so it does not matter where epochs run."""

    action: list[np.ndarray]  # [K, N, ...] leaves, in the policy's representation
    repeat: np.ndarray  # [K, N] env steps for which to repeat the action
    uniform_samples: np.ndarray  # [K, 3, N] for the selection


class Edges(NamedTuple):
    """The moves of N walkers in K epochs, which are edges of the search tree, recorded before cloning."""

    duration: np.ndarray  # [K, N] env steps of the move
    episode_return: np.ndarray  # [K, N] after the move
    step_count: np.ndarray  # [K, N] after the move
    done: np.ndarray  # [K, N] the episode has ended
    is_alive_in_region: np.ndarray  # [K, N] alive before the move, and in the allowed region after it
    clone_sources: np.ndarray  # [K, N] the walker that each then became a copy of


# move(walkers, action_leaves, repeat) repeats each walker's action for its number of steps, which may be 0.
type MoveFunction = Callable[[Walkers, list[np.ndarray], np.ndarray], Walkers]


class SwarmEpochRunner(NamedTuple):
    """The rules of an epoch, which apply to any simulator."""

    selection: Selection
    terminate_on_life_loss: bool = True  # whether losing a life kills a walker
    region_predicate: Callable[[PyTree], Array] | None = None  # maps [N, ...] observations to [N] flags

    def run_epoch(self, move: MoveFunction, walkers: Walkers, samples: EpochSamples) -> tuple[Walkers, Edges]:
        """Move and then clone the walkers. `samples` and the returned edges have no epoch axis."""
        moved = move(walkers, samples.action, samples.repeat * walkers.alive)
        is_alive_in_region = self._compute_allowed_mask(walkers.alive, moved.obs)
        duration = moved.step_count - walkers.step_count
        done = moved.terminated | moved.truncated
        moved = moved._replace(
            alive=is_alive_in_region & (moved.alive if self.terminate_on_life_loss else ~done)
        )

        # Walkers differ in their step counts. If every step earns or costs something, their returns would
        # mostly reflect that difference, so the median reward per step is subtracted.
        xp = get_array_namespace(duration)
        median_reward = xp.median((moved.episode_return - walkers.episode_return) / duration.clip(1))
        adjusted_score = moved.episode_return - median_reward * (moved.step_count - moved.step_count.min())

        clone_sources = self.selection.select_clone_sources(
            adjusted_score, moved.obs, moved.alive, samples.uniform_samples
        )
        edges = Edges(
            duration, moved.episode_return, moved.step_count, done, is_alive_in_region, clone_sources
        )
        return tree_index(moved, clone_sources), edges

    def run_epochs(
        self, move: MoveFunction, walkers: Walkers, samples: EpochSamples
    ) -> tuple[Walkers, Edges]:
        """Run the K epochs of `samples` in a Python loop."""
        edges_by_epoch = []
        for epoch_index in range(len(samples.repeat)):
            walkers, edges = self.run_epoch(move, walkers, tree_index(samples, epoch_index))
            edges_by_epoch.append(edges)
        return walkers, Edges(*map(np.array, zip(*edges_by_epoch)))

    def _compute_allowed_mask(self, alive: np.ndarray, obs: PyTree) -> np.ndarray:
        if self.region_predicate is None:
            return alive
        is_in_region = get_array_namespace(alive).asarray(self.region_predicate(obs), bool)
        if is_in_region.shape != alive.shape:
            raise InputError(
                f"allowed returned shape {is_in_region.shape}, but must return one flag per walker, with "
                f"shape {alive.shape}"
            )
        return alive & is_in_region


def sample_epochs(
    rng: np.random.Generator, settings: EnvSwarmSettings, action_transform: ActionTransform, epoch_count: int
) -> EpochSamples:
    """Draw the random numbers for `epoch_count` epochs of one swarm."""
    shape = (epoch_count, settings.walkers)
    repeat = rng.integers(settings.repeat[0], settings.repeat[-1] + 1, shape, np.int32)
    action = action_transform.sample_leaves(rng, shape)
    uniform_samples = rng.random((epoch_count, 3, settings.walkers))
    return EpochSamples(action, repeat, uniform_samples)


def clip_to_budget(samples_by_island: list[EpochSamples], step_budget: int) -> list[EpochSamples]:
    """Shorten the last repeats, so that all islands together take at most `step_budget` env steps."""
    repeats = np.array([samples.repeat for samples in samples_by_island]).swapaxes(0, 1)  # [K, islands, N]
    if repeats.sum() <= step_budget:
        return samples_by_island
    cumulative_steps = np.minimum(repeats.cumsum(), step_budget)
    repeats = np.diff(cumulative_steps, prepend=0).astype(np.int32).reshape(repeats.shape)
    return [samples._replace(repeat=repeats[:, index]) for index, samples in enumerate(samples_by_island)]


def replicate_walker(walker: Walkers, count: int) -> Walkers:
    """Return `count` copies of a single walker."""
    return tree_index(walker, np.zeros(count, int))
