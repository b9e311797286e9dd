"""The selection step, which decides which walkers clone which. It accepts both NumPy and JAX arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from covey.core.errors import InputError
from covey.core.pytree import Array, PyTree, tree_index
from covey.distributed.swarm.distances import euclidean_distance

type Distance = Callable[[PyTree, PyTree], Array]  # maps two [N, ...] batches of observations to [N]


def get_array_namespace(tree: PyTree) -> Any:
    """Return `numpy` or `jax.numpy`, whichever the leaves of `tree` belong to."""
    return jax.tree.leaves(tree)[0].__array_namespace__()


def normalize_to_positive(values: Array, mask: Array) -> Array:
    """Map [N] values of any scale to positive numbers in the same order: the paper's "relativize".

    With z the standardized value, the result is exp(z) for z <= 0, and 1 + ln(1 + z) otherwise. Values that
    are not finite or not in `mask` are left out of the statistics, and map to 0.
    """
    xp = get_array_namespace(values)
    mask = mask & xp.isfinite(values)
    values = xp.where(mask, values, 0)
    count = xp.maximum(mask.sum(), 1)
    max_magnitude = xp.abs(values).max()
    values = values / xp.where(max_magnitude > 0, max_magnitude, 1)  # so that no square overflows
    deviations = xp.where(mask, values - values.sum() / count, 0)
    std = xp.sqrt((deviations * deviations).sum() / count)
    z = deviations / xp.where(std > 4 * xp.finfo(values.dtype).eps, std, xp.inf)
    return xp.where(mask, xp.exp(xp.minimum(z, 0)) + xp.log1p(xp.maximum(z, 0)), 0)


class Selection(NamedTuple):
    """The cloning rule.

    The virtual reward is V = f(score) ** reward_power * f(distance) ** distance_power, where f is
    `normalize_to_positive`.
    """

    reward_power: float = 1.0
    distance_power: float = 1.0
    distance: Distance = euclidean_distance

    def select_clone_sources[A: Array](self, score: A, obs: PyTree, alive: A, uniform_samples: A) -> A:
        """Choose the walker that each walker becomes a copy of.

        A walker's distance is measured to a random living partner. The walker clones a second random living
        walker, its companion c, with probability clip((V_c - V) / V, 0, 1). A dead walker always clones.

        Args:
            score: [N] values, where higher is better.
            obs: [N, ...] observations.
            alive: [N] flags.
            uniform_samples: [3, N] samples in [0, 1), for the partner, the companion and the decision.

        Returns:
            [N] walker indices. A walker that does not clone has its own index, as do all if none is alive.

        Raises:
            InputError: `distance` did not return one number per walker.
        """
        xp = get_array_namespace(score)
        partners, companions = _sample_other_living_walkers(alive, uniform_samples[:2])
        distances = xp.asarray(self.distance(obs, tree_index(obs, partners)), score.dtype)
        if distances.shape != score.shape:
            raise InputError(
                f"distance returned shape {distances.shape}, but must return one number per pair of "
                f"observations, with shape {score.shape}"
            )
        reward_term = normalize_to_positive(score, alive) ** self.reward_power
        distance_term = normalize_to_positive(distances, alive) ** self.distance_power
        virtual_reward = reward_term * distance_term
        should_clone = ~alive | (
            uniform_samples[2] * virtual_reward < virtual_reward[companions] - virtual_reward
        )
        return xp.where(should_clone & alive.any(), companions, xp.arange(len(alive)))


def select_migration_sources(score: np.ndarray, alive: np.ndarray, migrant_count: int) -> np.ndarray:
    """Choose the walkers that migrate between islands, which form a ring.

    Each island's worst walkers are replaced by the overall best walker and by the `migrant_count` best of the
    preceding island, as far as those are alive.

    Args:
        score: [islands, N] values, where higher is better.
        alive: [islands, N] flags.
        migrant_count: The number of walkers that each island sends to the next.

    Returns:
        [islands, N] indices into the flattened population, of the walker that each becomes a copy of.
    """
    fitness = np.where(alive, score, -np.inf)
    sources = np.arange(score.size).reshape(score.shape)
    worst_to_best = np.take_along_axis(sources, fitness.argsort(1, kind="stable"), 1)
    best_of_preceding_island = np.roll(worst_to_best[:, ::-1][:, :migrant_count], 1, axis=0)
    migrants = np.column_stack([np.full(len(score), fitness.argmax()), best_of_preceding_island])
    replaced = worst_to_best[:, : migrant_count + 1]
    is_migrant_alive = alive.flat[migrants]
    sources.flat[replaced[is_migrant_alive]] = migrants[is_migrant_alive]
    return sources


def _sample_other_living_walkers(alive: Array, uniform_samples: Array) -> Array:
    """Draw another living walker for each of the [..., N] samples. The last survivor draws itself."""
    xp = get_array_namespace(alive)
    cumulative_count = alive.cumsum()  # of living walkers, up to and including each walker
    other_living_count = cumulative_count[-1] - alive  # a living walker excludes itself
    offset = (uniform_samples * other_living_count).astype(int)
    # Ranks number the living walkers from 0. Count cyclically from the first one after each walker.
    rank = (cumulative_count + offset) % xp.maximum(cumulative_count[-1], 1)
    return xp.minimum(xp.searchsorted(cumulative_count, rank + 1), len(alive) - 1)
