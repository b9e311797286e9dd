"""Searches for a high-return path from an env's start: one long wave, or a planner with a short lookahead."""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from covey.core.pytree import tree_concatenate, tree_index
from covey.core.setting_types import NonNegativeInt, PositiveInt
from covey.distributed.swarm.epoch import (
    Edges,
    EpochSamples,
    Walkers,
    clip_to_budget,
    replicate_walker,
    sample_epochs,
)
from covey.distributed.swarm.search_tree import ROOT_NODE, ActionPath, PathEnd, SearchTree
from covey.distributed.swarm.selection import select_migration_sources
from covey.distributed.swarm.settings import EnvSwarmSettings, IslandSettings
from covey.distributed.swarm.simulator import SimulatorPool
from covey.envs.base.action_transform import ActionTransform, quantize_action
from covey.envs.base.seeding import Stream, derive_key_data

_BACKTRACK_EPOCHS = 4  # the shortest distance by which a wave backtracks
_COMPILED_EPOCHS_PER_CALL = 16  # for a JAX env


@dataclass(frozen=True)
class SearchSettings(IslandSettings, EnvSwarmSettings):
    """The settings of a search in an env."""

    steps: PositiveInt = 1_000_000
    """Search budget in env steps, summed over all walkers. In an Atari game, a step is one frame."""
    seed: NonNegativeInt = 0
    """Random seed of the env's reset and of the search."""
    target: float | None = None
    """Target return: the search stops when the best return reaches it."""
    mode: Literal["wave", "planner"] = "wave"
    """Search mode: a wave is one search from the start, and a planner searches again before each action."""
    horizon: PositiveInt = 16
    """Planning horizon: the number of epochs that a planner looks ahead."""
    choice: Literal["vote", "best"] = "vote"
    """Planner's action: the survivors' most common first action (or their mean), or the best walker's."""


class EpochResults(NamedTuple):
    """The outcome of K epochs of one swarm."""

    samples: EpochSamples
    walkers: Walkers  # after the last epoch
    edges: Edges


class Search(ABC):
    """An incremental search. Call `advance` until `is_done`; `best` is valid at any time.

    Attributes:
        action_transform: Converts actions from the policy's representation to the env's.
        env_steps: The env steps that all walkers together have taken.
    """

    def __init__(
        self, simulator_pool: SimulatorPool, settings: SearchSettings, action_transform: ActionTransform
    ) -> None:
        self._simulator_pool = simulator_pool
        self._settings = settings
        self.action_transform = action_transform
        self._rng = np.random.default_rng(derive_key_data(settings.seed, Stream.SWARM))
        self._initial_walker = simulator_pool.reset(settings.seed)
        self.env_steps = 0

    @property
    @abstractmethod
    def best(self) -> PathEnd:
        """The end of the best path so far."""

    @abstractmethod
    def advance(self) -> None:
        """Run the next few epochs."""

    @abstractmethod
    def _get_best_path(self) -> ActionPath: ...

    @property
    def is_done(self) -> bool:
        """Whether the target has been reached or the budget has been spent."""
        best = self.best
        target = self._settings.target
        # The return of an unfinished path counts only if it is positive, since further steps may cost reward.
        has_reached_target = (
            target is not None
            and best.episode_return >= target
            and (best.is_episode_complete or best.episode_return > 0)
        )
        return has_reached_target or self.env_steps >= self._settings.steps

    def get_best_actions(self) -> list[np.ndarray]:
        """Return the action leaves of the best path, in the env's representation, with one row per step."""
        if self.best.step_count:
            action_leaves = self._get_best_path().expand_repeats()
        else:
            action_leaves = self.action_transform.layout.make_zeros(0)
        return self.action_transform.transform_leaves(action_leaves)

    def replay_best_path(self) -> float:
        """Return the best path's return in a new Python env whose state is never restored."""
        return self._simulator_pool.compute_replayed_return(self._settings.seed, self.get_best_actions())

    def _run_epochs(self, swarms: list[Walkers], epoch_count: int, step_budget: int) -> list[EpochResults]:
        samples_by_swarm = [
            sample_epochs(self._rng, self._settings, self.action_transform, epoch_count) for _ in swarms
        ]
        clipped_samples = clip_to_budget(samples_by_swarm, step_budget)
        outcomes = self._simulator_pool.run_epochs(list(zip(swarms, clipped_samples)))
        self.env_steps += sum(int(edges.duration.sum()) for _, edges in outcomes)
        return [EpochResults(samples, *outcome) for samples, outcome in zip(samples_by_swarm, outcomes)]


def make_search(
    simulator_pool: SimulatorPool, settings: SearchSettings, action_transform: ActionTransform
) -> Search:
    """Reset the env, and return the search that `settings.mode` selects."""
    search_class = WaveSearch if settings.mode == "wave" else PlannerSearch
    return search_class(simulator_pool, settings, action_transform)


# Wave search


class _Swarm(NamedTuple):
    walkers: Walkers
    nodes: np.ndarray  # [N] each walker's node in the search tree


class _Island:
    """A swarm, and earlier states of it to backtrack to when all of its walkers have died.

    The depth of a state is the number of `WaveSearch.advance` calls between the start and that state. The
    spacing between the states that are kept grows with their age.
    """

    def __init__(self, swarm: _Swarm, backtrack_unit: int) -> None:
        self.backtrack_points = {0: swarm}  # by depth, including the current state
        self._depth = 0
        self._backtrack_unit = max(backtrack_unit, 1)
        self._failure_counts = Counter[int]()  # by depth bucket

    @property
    def swarm(self) -> _Swarm:
        return self.backtrack_points[self._depth]

    def update(self, swarm: _Swarm) -> None:
        """Continue from `swarm`, or backtrack if none of its walkers is alive."""
        if swarm.walkers.alive.any():
            self._depth += 1
            self.backtrack_points[self._depth] = swarm
        else:
            self._backtrack()
        self.backtrack_points = {
            depth: point for depth, point in self.backtrack_points.items() if self._is_retained(depth)
        }

    def _backtrack(self) -> None:
        """Go back by 1, 2, 1, 4, 1, 2, 1, 8, ... units on successive failures at a similar depth.

        It is unknown how long ago death became unavoidable, and this sequence spends equal time on each
        distance.
        """
        bucket = self._depth // (2 * self._backtrack_unit)
        self._failure_counts[bucket] += 1
        failure_count = self._failure_counts[bucket]
        unit_count = failure_count & -failure_count  # the lowest set bit
        target_depth = self._depth - self._backtrack_unit * unit_count
        self._depth = max((depth for depth in self.backtrack_points if depth <= target_depth), default=0)
        if not self._depth:
            self._failure_counts.clear()  # the wave starts over

    def _is_retained(self, depth: int) -> bool:
        age = self._depth - depth
        spacing = 2 ** (age // 4).bit_length()  # 1 for ages 0-3, 2 for 4-7, 4 for 8-15, 8 for 16-31
        return depth <= self._depth and depth % spacing == 0


class WaveSearch(Search):
    """A single search from the env's start. All islands share one tree, so a migrant keeps its ancestry."""

    def __init__(
        self, simulator_pool: SimulatorPool, settings: SearchSettings, action_transform: ActionTransform
    ) -> None:
        super().__init__(simulator_pool, settings, action_transform)
        if settings.islands > 1:
            self._max_epoch_count = settings.exchange_every
        elif simulator_pool.is_compiled:
            self._max_epoch_count = _COMPILED_EPOCHS_PER_CALL
        else:
            self._max_epoch_count = 1
        # For a Python env, the epochs per call start at 1 and double, so that a slow env reports early.
        self._next_epoch_count = self._max_epoch_count if simulator_pool.is_compiled else 1

        walkers = replicate_walker(self._initial_walker, settings.walkers)
        swarm = _Swarm(walkers, np.full(settings.walkers, ROOT_NODE))
        backtrack_unit = _BACKTRACK_EPOCHS // self._max_epoch_count
        self._islands = [_Island(swarm, backtrack_unit) for _ in range(settings.islands)]
        self.tree = SearchTree()

    @property
    def best(self) -> PathEnd:
        return self.tree.best

    def advance(self) -> None:
        remaining_steps = self._settings.steps - self.env_steps
        walkers_by_island = [island.swarm.walkers for island in self._islands]
        results_by_island = self._run_epochs(walkers_by_island, self._next_epoch_count, remaining_steps)
        self._next_epoch_count = min(2 * self._next_epoch_count, self._max_epoch_count)

        swarms = []
        for island, results in zip(self._islands, results_by_island):
            nodes = self.tree.add_epochs(island.swarm.nodes, results.samples.action, results.edges)
            swarms.append(_Swarm(results.walkers, nodes))
        if len(swarms) > 1:
            swarms = self._migrate_walkers(swarms)
        for island, swarm in zip(self._islands, swarms):
            island.update(swarm)

        if self.tree.needs_pruning:
            live_nodes = [
                point.nodes for island in self._islands for point in island.backtrack_points.values()
            ]
            self.tree.prune(np.concatenate(live_nodes))

    def _get_best_path(self) -> ActionPath:
        return self.tree.get_path(self.best.node)

    def _migrate_walkers(self, swarms: list[_Swarm]) -> list[_Swarm]:
        population = tree_concatenate(swarms)
        episode_return = population.walkers.episode_return.reshape(len(swarms), -1)
        alive = population.walkers.alive.reshape(len(swarms), -1)
        sources_by_island = select_migration_sources(episode_return, alive, self._settings.migrants)
        return [tree_index(population, sources) for sources in sources_by_island]


# Planner


class PlannerSearch(Search):
    """Receding-horizon planning: search from the current state, take one action, and repeat."""

    def __init__(
        self, simulator_pool: SimulatorPool, settings: SearchSettings, action_transform: ActionTransform
    ) -> None:
        super().__init__(simulator_pool, settings, action_transform)
        self._progress = _PlannerProgress(self._initial_walker, [])

    @property
    def best(self) -> PathEnd:
        walker, edges = self._progress
        done = walker.terminated | walker.truncated
        return PathEnd(len(edges), walker.episode_return.item(), walker.step_count.item(), done.item())

    @property
    def is_done(self) -> bool:
        return self.best.is_episode_complete or super().is_done

    def advance(self) -> None:
        settings = self._settings
        walker, edges = self._progress
        remaining_steps = settings.steps - self.env_steps
        # Every voter has repeated its first action for at least the minimum, so commit to it for that long.
        repeat = min(settings.repeat[0], remaining_steps)
        swarms = [replicate_walker(walker, settings.walkers)] * settings.islands
        results_by_island = self._run_epochs(swarms, settings.horizon, remaining_steps - repeat)
        action = select_action(results_by_island, by_vote=settings.choice == "vote")

        moved = self._simulator_pool.move(walker, action, np.array([repeat], np.int32))
        duration = moved.step_count - walker.step_count
        moved = moved._replace(alive=np.ones(1, bool))  # the episode continues after the loss of a life
        self._progress = _PlannerProgress(moved, [*edges, ActionPath(action, duration)])
        self.env_steps += duration.item()

    def _get_best_path(self) -> ActionPath:
        return tree_concatenate(self._progress.edges)


class _PlannerProgress(NamedTuple):
    """A planner's episode so far. It is one value, so that an interrupt cannot leave it inconsistent."""

    walker: Walkers  # a single walker
    edges: list[ActionPath]  # one per action taken


class _LookaheadOutcomes(NamedTuple):
    """The M paths of a lookahead that finished their episode or remained at the horizon."""

    first_action: list[np.ndarray]  # [M, ...] leaves
    episode_return: np.ndarray  # [M]
    survived: np.ndarray  # [M] alive at the horizon
    is_episode_complete: np.ndarray  # [M]


def select_action(results_by_island: list[EpochResults], by_vote: bool) -> list[np.ndarray]:
    """Choose a planner's next action from the results of its lookahead.

    The best path's first action is chosen without a vote if that path finished its episode, or if all walkers
    died.

    Args:
        results_by_island: The lookahead of each island.
        by_vote: Whether the surviving walkers vote with their first actions.

    Returns:
        [1, ...] action leaves.
    """
    outcomes = tree_concatenate([_compute_outcomes(results) for results in results_by_island])
    best_index = np.lexsort([outcomes.episode_return, outcomes.survived | outcomes.is_episode_complete])[-1]
    if not (by_vote and outcomes.survived[best_index]):
        return tree_index(outcomes.first_action, np.array([best_index]))
    best_first = np.argsort(-outcomes.episode_return[outcomes.survived], kind="stable")
    voters = np.flatnonzero(outcomes.survived)[best_first]
    return [_aggregate_votes(leaf[voters]) for leaf in outcomes.first_action]


def _compute_outcomes(results: EpochResults) -> _LookaheadOutcomes:
    samples, walkers, edges = results
    walker_count = len(walkers.alive)
    # Each walker's ancestor in the first epoch, at the start of every epoch and after the last.
    ancestors = [np.arange(walker_count)]
    for clone_sources in edges.clone_sources:
        ancestors.append(ancestors[-1][clone_sources])

    is_finished = edges.done & edges.is_alive_in_region  # [K, N]
    finished_count = is_finished.sum()
    path_ancestors = np.append(np.array(ancestors[:-1])[is_finished], ancestors[-1])
    return _LookaheadOutcomes(
        first_action=[leaf[0][path_ancestors] for leaf in samples.action],
        episode_return=np.append(edges.episode_return[is_finished], walkers.episode_return),
        survived=np.append(np.zeros(finished_count, bool), walkers.alive),
        is_episode_complete=np.arange(finished_count + walker_count) < finished_count,
    )


def _aggregate_votes(votes: np.ndarray) -> np.ndarray:
    """Return the mean of continuous votes, or the most common discrete one. The earliest vote wins a tie."""
    if votes.dtype.kind == "f":
        return quantize_action(votes.mean(0, keepdims=True))
    _, first_indices, counts = np.unique(votes, axis=0, return_index=True, return_counts=True)
    winner_index = first_indices[counts == counts.max()].min()
    return votes[[winner_index]]
