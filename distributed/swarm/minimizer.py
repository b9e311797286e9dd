"""Swarm minimization of f within bounds: a walker is a point, a move adds noise, and the score is -f.

All points are in the unit cube, which `Objective.scale_to_bounds` maps to the user's bounds.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize

from covey.core.errors import InputError
from covey.core.pytree import tree_concatenate, tree_index
from covey.core.setting_types import NonNegativeFloat, NonNegativeInt, PositiveInt
from covey.distributed.swarm.selection import Selection, select_migration_sources
from covey.distributed.swarm.settings import IslandSettings
from covey.distributed.workers.batching import split_evenly
from covey.distributed.workers.stateless_pool import StatelessTaskPool
from covey.envs.base.seeding import Stream, derive_key_data


class _Perturbation(NamedTuple):
    """A distribution of random moves. Each move draws its scale log-uniformly from the range."""

    min_scale: float
    max_scale: float
    sparsity: float  # the higher it is, the fewer coordinates a move tends to change


_WALK_PERTURBATION = _Perturbation(min_scale=0.003, max_scale=0.3, sparsity=2)
_HOP_PERTURBATION = _Perturbation(min_scale=0.05, max_scale=0.2, sparsity=0.5)
_HOPS_PER_ISLAND = 4  # in each round

_INITIAL_STEP_LENGTH = 0.02  # of a local search
# A local search ends when this many iterations have reduced f by less than this fraction.
_STALL_ITERATIONS = 8
_STALL_TOLERANCE = 1e-7
_FINITE_DIFFERENCE_STEP = 1e-9
_FLOAT32_FINITE_DIFFERENCE_STEP = 2e-5
# L-BFGS-B's own stopping criteria are disabled, because they depend on the scale of f.
_LBFGS_OPTIONS = {"ftol": 0, "gtol": 0, "maxcor": 20}


@dataclass(frozen=True)
class MinimizeSettings(IslandSettings):
    """The settings of `covey.minimize`."""

    walkers: PositiveInt = 16
    """Population size: the number of walkers in a swarm."""
    reward_power: NonNegativeFloat = 2.0
    """Exponent of the score -f in a walker's virtual reward. Higher values favor exploitation."""
    evaluations: PositiveInt | None = None
    """Evaluation budget: the number of points at which f is called. The default is 10,000 per dimension."""
    seed: NonNegativeInt = 0
    """Random seed of the search."""
    target: float | None = None
    """Target value: the search stops when f is at most this."""
    batched: bool = False
    """Batched evaluation: f takes [N, dimensions] points and returns [N] values."""
    polish: bool = True
    """Local search: spend up to half of the budget on L-BFGS-B. Disable for a noisy or discontinuous f."""
    chunks: PositiveInt | None = None
    """Number of batches per swarm, which also caps workers. The default is one for every two walkers."""


class Points(NamedTuple):
    """N points and their values of f."""

    x: np.ndarray  # [N, D] in the unit cube
    value: np.ndarray  # [N] infinite for a dead walker

    def select_best(self) -> Points:
        """Return the point with the lowest value, as a batch of one."""
        return tree_index(self, [self.value.argmin()])


type EvaluateFunction = Callable[[np.ndarray], np.ndarray]  # maps [N, D] points to [N] values


@dataclass
class EvaluationTracker:
    """The evaluations that one process has seen.

    `Minimizer` records only completed rounds, so this preserves the progress of one that is interrupted.
    """

    best: Points
    evaluation_count: int = 0

    def record(self, points: Points) -> None:
        """Count `points`, and keep the best."""
        if points.value.min() < self.best.value[0]:
            self.best = points.select_best()
        self.evaluation_count += len(points.value)


@dataclass(frozen=True)
class Objective:
    """The function to minimize, with the parts of the algorithm that run in the same process as it."""

    f: Callable[[np.ndarray], Any]
    low: np.ndarray  # [D]
    high: np.ndarray  # [D]
    chunk_count: int
    settings: MinimizeSettings
    selection: Selection

    @functools.cached_property
    def tracker(self) -> EvaluationTracker:
        """The evaluations that this process has seen."""
        return EvaluationTracker(Points(np.full((1, len(self.low)), np.nan), np.full(1, np.inf)))

    def scale_to_bounds(self, x: np.ndarray) -> np.ndarray:
        """Map points from the unit cube to the bounds."""
        return (self.low + x * (self.high - self.low)).clip(self.low, self.high)

    def split_points(self, x: np.ndarray) -> list[np.ndarray]:
        """Split points into batches. These can affect f's rounding, so they ignore the worker count."""
        return [x[rows.start : rows.stop] for rows in split_evenly(len(x), self.chunk_count)]

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        """Return f at [N, D] points as [N] floats, with infinity for any value that is not finite.

        Raises:
            InputError: f did not return one real number per point.
        """
        scaled_points = self.scale_to_bounds(x)
        is_batched = self.settings.batched
        output = np.asarray(
            self.f(scaled_points) if is_batched else [self.f(point) for point in scaled_points]
        )
        if output.size != len(x) or output.dtype.kind not in "biuf":
            expected = f"one number for each of its {len(x)} points" if is_batched else "one number"
            shape = output.shape if is_batched else output.shape[1:]
            raise InputError(f"f must return {expected}, but returned {output.dtype} with shape {shape}")
        values = output.reshape(len(x)).astype(float)
        values = np.where(np.isfinite(values), values, np.inf)
        self.tracker.record(Points(x, values))
        return values

    def run_epochs(
        self, swarm: Points, key_data: np.ndarray, budget: int, evaluate: EvaluateFunction | None = None
    ) -> tuple[Points, Points]:
        """Move and clone a swarm for `budget` evaluations. A move that increases f is rejected.

        Args:
            swarm: The walkers.
            key_data: The seed of the random moves.
            budget: The number of evaluations.
            evaluate: Computes f. The default computes it in this process.

        Returns:
            The final swarm, and the best point found.
        """
        if evaluate is None:
            evaluate = self._evaluate_in_batches
        rng = np.random.default_rng(key_data)
        best = swarm.select_best()
        walker_count = len(swarm.x)
        for remaining_budget in range(budget, 0, -walker_count):
            # Walkers are dead at the start, or if all have died. They are then sampled uniformly.
            is_dead = ~np.isfinite(swarm.value)[:, None]
            uniform_points = rng.random(swarm.x.shape)
            x = np.where(is_dead, uniform_points, perturb_points(swarm.x, _WALK_PERTURBATION, rng))
            # In the last epoch, the walkers beyond the budget do not move.
            value = swarm.value.copy()
            value[:remaining_budget] = evaluate(x[:remaining_budget])
            x[remaining_budget:] = swarm.x[remaining_budget:]

            swarm = _select_lower(swarm, Points(x, value))
            best = _select_lower(best, swarm.select_best())
            clone_sources = self.selection.select_clone_sources(
                -swarm.value, swarm.x, np.isfinite(value), rng.random((3, walker_count))
            )
            swarm = tree_index(swarm, clone_sources)
        return swarm, best

    def run_local_search(self, start: np.ndarray, budget: int) -> tuple[Points, int]:
        """Run L-BFGS-B from the [D] point `start`. Return the best point and the number of evaluations."""
        objective = _LocalObjective(self.evaluate, start, budget)
        bounds = scipy.optimize.Bounds(0, 1)
        with contextlib.suppress(_StopLocalSearch):
            scipy.optimize.minimize(
                objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options=dict(_LBFGS_OPTIONS)
            )
        return objective.best, objective.evaluation_count

    def _evaluate_in_batches(self, x: np.ndarray) -> np.ndarray:
        return np.concatenate([self.evaluate(batch) for batch in self.split_points(x)])


class _StopLocalSearch(Exception):
    """A local search has stalled or has spent its budget."""


class _LocalObjective:
    """f and its finite-difference gradient, for L-BFGS-B.

    Both are scaled so that the first step is short. Otherwise that step would jump to the bounds.
    """

    def __init__(self, evaluate: EvaluateFunction, start: np.ndarray, budget: int) -> None:
        self._evaluate = evaluate
        self._budget = budget
        self.best = Points(start[None], evaluate(start[None]))
        self.evaluation_count = 1
        self._initial_value = self.best.value.item()
        self._best_values = [self._initial_value]  # at the start and after each iteration
        is_float32 = _has_float32_precision(self._initial_value)
        self._difference_step = _FLOAT32_FINITE_DIFFERENCE_STEP if is_float32 else _FINITE_DIFFERENCE_STEP
        self._scale = 0.0  # set from the first finite gradient

    def __call__(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        is_over_budget = self.evaluation_count + len(x) + 1 > self._budget
        if self._has_stalled() or math.isinf(self._initial_value) or is_over_budget:
            raise _StopLocalSearch
        offsets = np.where(x < 0.5, self._difference_step, -self._difference_step)  # away from the bounds
        stencil = np.vstack([x, x + np.diag(offsets)])
        values = self._evaluate(stencil)
        self.best = _select_lower(self.best, Points(stencil, values).select_best())
        self.evaluation_count += len(stencil)
        self._best_values.append(self.best.value.item())
        if not np.isfinite(values).all():
            # A value that is no better than the start makes the line search backtrack.
            return self._scale * self._initial_value, np.zeros_like(x)
        gradient = (values[1:] - values[0]) / offsets
        if not self._scale:
            self._scale = _INITIAL_STEP_LENGTH / (math.hypot(*gradient) or 1)
        return self._scale * values[0], self._scale * gradient

    def _has_stalled(self) -> bool:
        if len(self._best_values) <= _STALL_ITERATIONS:
            return False
        improvement = self._best_values[-_STALL_ITERATIONS] - self._best_values[-1]
        return improvement <= _STALL_TOLERANCE * abs(self._best_values[-1])


def perturb_points(x: np.ndarray, perturbation: _Perturbation, rng: np.random.Generator) -> np.ndarray:
    """Add Gaussian noise to a random cyclic range of each point's coordinates, from one to all of them.

    Points are reflected at the bounds, so that the noise favors no region.
    """
    point_count, dimension_count = x.shape
    min_scale, max_scale, sparsity = perturbation
    scale = min_scale * (max_scale / min_scale) ** rng.random((point_count, 1))
    range_length = (dimension_count + 1) ** (rng.random((point_count, 1)) ** sparsity)
    range_offset = rng.integers(dimension_count, size=(point_count, 1))
    index_in_range = (np.arange(dimension_count) + range_offset) % dimension_count  # the range is cyclic
    is_perturbed = index_in_range + 1 <= range_length
    reflected = _reflect_into_unit_interval(x + scale * rng.standard_normal(x.shape))
    return np.where(is_perturbed, reflected, x)


def _reflect_into_unit_interval(x: np.ndarray) -> np.ndarray:
    """Reflect `x` at 0 and 1 until it is in [0, 1], which is a triangle wave with period 2."""
    return 1 - np.abs(x % 2 - 1)


def _has_float32_precision(value: float) -> bool:
    """Return whether `value` has no more significant bits than a float32."""
    mantissa, _ = math.frexp(value)
    return (mantissa * 2**24).is_integer()


def _select_lower(old: Points, new: Points) -> Points:
    """Return the point with the lower value in each row. A tie goes to `new`."""
    is_accepted = new.value <= old.value
    return Points(np.where(is_accepted[:, None], new.x, old.x), np.where(is_accepted, new.value, old.value))


class Minimizer:
    """The driver's side of a minimization. Call `advance` until `is_done`.

    In a round, each island runs its epochs, walkers migrate, and a few make a basin hop: a large random move
    followed by a local search.

    Args:
        objective: The function to minimize.
        task_pool: A pool whose handlers are `objective`.
        evaluation_budget: The maximum number of evaluations.
        initial_point: A [1, D] point in the unit cube for each island's first walker, or None.
    """

    def __init__(
        self,
        objective: Objective,
        task_pool: StatelessTaskPool,
        evaluation_budget: int,
        initial_point: np.ndarray | None,
    ) -> None:
        self._objective = objective
        self._task_pool = task_pool
        self._evaluation_budget = evaluation_budget
        self._settings = objective.settings
        self.round_count = 0
        self.evaluation_count = 0
        self._local_search_evaluation_count = 0

        walker_count = self._settings.walkers
        swarm = Points(np.zeros((walker_count, len(objective.low))), np.full(walker_count, np.inf))
        if initial_point is not None:
            swarm.x[:1] = initial_point
            swarm.value[:1] = self._evaluate_on_workers(initial_point)
            self.evaluation_count = 1
        self._swarms = [swarm] * self._settings.islands
        self.best = swarm.select_best()

    @property
    def is_done(self) -> bool:
        """Whether the budget has been spent or the target has been reached."""
        if self.evaluation_count >= self._evaluation_budget:
            return True
        return self._settings.target is not None and self.best.value[0] <= self._settings.target

    def advance(self) -> None:
        """Run one round."""
        self._run_epochs()
        if self._settings.islands > 1:
            self._migrate_walkers()
        is_polish_due = 2 * self._local_search_evaluation_count < self.evaluation_count
        if self._settings.polish and is_polish_due and not self.is_done:
            self._run_basin_hops()
        self.round_count += 1

    def get_partial_result(self) -> tuple[Points, int]:
        """Return the best point and the evaluation count, including those seen in an unfinished round."""
        tracker = self._objective.tracker
        return _select_lower(tracker.best, self.best), max(tracker.evaluation_count, self.evaluation_count)

    def _run_epochs(self) -> None:
        settings = self._settings
        remaining_budget = self._evaluation_budget - self.evaluation_count
        round_budget = min(settings.islands * settings.walkers * settings.exchange_every, remaining_budget)
        arguments = []
        for island_index, evaluations in enumerate(split_evenly(round_budget, settings.islands)):
            key_data = derive_key_data(settings.seed, Stream.SWARM, self.round_count, island_index)
            arguments.append((self._swarms[island_index], key_data, len(evaluations)))

        if settings.islands == 1 and self._task_pool.worker_count:
            # A single swarm runs in this process, and only its evaluations are distributed.
            results = [self._objective.run_epochs(*arguments[0], self._evaluate_on_workers)]
        else:
            results = self._task_pool.map(Objective.run_epochs, arguments)
        for island_index, (swarm, best) in enumerate(results):
            self._swarms[island_index] = swarm
            self.best = _select_lower(self.best, best)
        self.evaluation_count += round_budget

    def _migrate_walkers(self) -> None:
        values = np.array([swarm.value for swarm in self._swarms])
        sources_by_island = select_migration_sources(-values, np.isfinite(values), self._settings.migrants)
        population = tree_concatenate(self._swarms)
        self._swarms = [tree_index(population, sources) for sources in sources_by_island]

    def _run_basin_hops(self) -> None:
        """Run local searches from perturbed walkers. Each result replaces its island's worst walker."""
        rng = np.random.default_rng(derive_key_data(self._settings.seed, Stream.SWARM, self.round_count))
        starts_by_island = [
            perturb_points(rng.choice(swarm.x, _HOPS_PER_ISLAND), _HOP_PERTURBATION, rng)
            for swarm in self._swarms
        ]
        starts = np.concatenate(starts_by_island)
        starts[0] = self.best.x[0]  # one search refines the best point itself

        remaining_budget = min(
            self._evaluation_budget - self.evaluation_count,
            self._evaluation_budget // 2 - self._local_search_evaluation_count,
        )
        budget_per_search = remaining_budget // len(starts)
        if budget_per_search <= starts.shape[1] + 1:  # too small for one gradient
            return
        results = self._task_pool.map(
            Objective.run_local_search, [(start, budget_per_search) for start in starts]
        )
        for hop_index, (local_minimum, evaluation_count) in enumerate(results):
            island_index = hop_index // _HOPS_PER_ISLAND
            swarm = self._swarms[island_index]
            survivors = tree_index(swarm, np.argsort(swarm.value, kind="stable")[:-1])
            self._swarms[island_index] = tree_concatenate([survivors, local_minimum])
            self.best = _select_lower(self.best, local_minimum)
            self.evaluation_count += evaluation_count
            self._local_search_evaluation_count += evaluation_count

    def _evaluate_on_workers(self, x: np.ndarray) -> np.ndarray:
        batches = [(batch,) for batch in self._objective.split_points(x)]
        values = np.concatenate(self._task_pool.map(Objective.evaluate, batches))
        if self._task_pool.worker_count:  # otherwise `evaluate` has already recorded them in this process
            self._objective.tracker.record(Points(x, values))
        return values
