"""Measure the swarm search: its speed, its Atari scores, function minimization, and exploration in training.

    python benchmarks/swarm.py [speed] [games] [minima] [exploration]

It needs the atari extra. Run it on an otherwise idle machine.
"""

import contextlib
import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import scipy.optimize
from tables import format_median_and_range, print_header, print_row, run_sections

import covey
from covey.envs.adapters.atari import register_atari_envs

# Atari

FRAME_BUDGETS = {
    "Boxing": 100_000,
    "MsPacman": 5_000_000,
    "Breakout": 5_000_000,
    "Centipede": 5_000_000,
    "Qbert": 5_000_000,
}
ACTION_REPEAT = 10
SPEED_REPEAT_COUNT = 5


def search_game(game: str, **settings: Any) -> covey.Plan:
    with tempfile.TemporaryDirectory() as output_directory:
        return covey.plan(f"ALE/{game}-v5", out=output_directory, quiet=True, **settings)


def measure_emulator_speed(frame_count: int = 100_000) -> float:
    """Return the frames per second of the emulator's `act` alone, with random repeated actions."""
    register_atari_envs()
    env: Any = gymnasium.make("ALE/MsPacman-v5", repeat_action_probability=0.0).unwrapped
    emulator = env.ale
    actions = emulator.getMinimalActionSet()
    rng = np.random.default_rng(0)
    start_time = time.perf_counter()
    for action_index in rng.integers(len(actions), size=frame_count // ACTION_REPEAT).tolist():
        for _ in range(ACTION_REPEAT):
            emulator.act(actions[action_index])
        if emulator.game_over():
            emulator.reset_game()
    return frame_count / (time.perf_counter() - start_time)


def measure_search_speed(**settings: Any) -> float:
    return search_game("MsPacman", steps=200_000, **settings).summary["steps_per_second"]


def benchmark_speed() -> None:
    baseline_label = "the bare emulator"
    cases: dict[str, Callable[[], float]] = {
        baseline_label: measure_emulator_speed,
        "64 walkers, 2 workers": functools.partial(measure_search_speed, walkers=64, workers=2),
        "2 islands of 32, 2 workers": functools.partial(measure_search_speed, islands=2, workers=2),
        "64 walkers, in process": functools.partial(measure_search_speed, walkers=64, workers=0),
    }
    speeds_by_label: dict[str, list[float]] = {label: [] for label in cases}
    for _ in range(SPEED_REPEAT_COUNT):
        for label, measure_speed in cases.items():
            speeds_by_label[label].append(measure_speed())

    baseline_speed = statistics.median(speeds_by_label[baseline_label])
    print_header("Ms. Pac-Man", "frames/s", "times the bare emulator")
    for label, speeds in speeds_by_label.items():
        speedup = statistics.median(speeds) / baseline_speed
        print_row(label, format_median_and_range(speeds, ",.0f"), f"{speedup:.2f}×")


def benchmark_games() -> None:
    print_header("game", "frames searched", "score", "frames of the best game")
    for game, frame_budget in FRAME_BUDGETS.items():
        summary = search_game(game, steps=frame_budget).summary
        print_row(game, *(f"{summary[key]:,.0f}" for key in ("env_steps", "best_return", "best_length")))


# Minimization

type Objective = Callable[[np.ndarray], np.ndarray]  # maps one point, or a batch of points, to values
type Bounds = list[tuple[float, float]]
type Minimizer = Callable[[Objective, Bounds, np.random.Generator, int], None]

ATOM_COUNT = 13
ATOM_PAIRS = np.triu_indices(ATOM_COUNT, 1)
MINIMIZATION_SEED_COUNT = 10
SUCCESS_TOLERANCE = 1e-3


def lennard_jones(x: np.ndarray) -> np.ndarray:
    positions = x.reshape(*x.shape[:-1], ATOM_COUNT, 3)
    offsets = positions[..., ATOM_PAIRS[0], :] - positions[..., ATOM_PAIRS[1], :]
    attraction = (offsets**2).sum(-1) ** -3  # the distance to the power -6
    return 4 * (attraction**2 - attraction).sum(-1)


def rastrigin(x: np.ndarray) -> np.ndarray:
    return (x**2 + 10 - 10 * np.cos(2 * np.pi * x)).sum(-1)


def rosenbrock(x: np.ndarray) -> np.ndarray:
    return (100 * (x[..., 1:] - x[..., :-1] ** 2) ** 2 + (1 - x[..., :-1]) ** 2).sum(-1)


def griewank(x: np.ndarray) -> np.ndarray:
    return 1 + (x**2).sum(-1) / 4000 - np.cos(x / np.sqrt(np.arange(1, x.shape[-1] + 1))).prod(-1)


class Problem(NamedTuple):
    objective: Objective
    bounds: Bounds
    global_minimum: float
    evaluation_budget: int


PROBLEMS = [
    Problem(lennard_jones, [(-2, 2)] * (3 * ATOM_COUNT), -44.326801, 390_000),
    Problem(rastrigin, [(-5.12, 5.12)] * 10, 0, 20_000),
    Problem(rosenbrock, [(-5, 10)] * 10, 0, 20_000),
    Problem(griewank, [(-600, 600)] * 10, 0, 20_000),
]


def run_swarm(objective: Objective, bounds: Bounds, rng: np.random.Generator, budget: int) -> None:
    covey.minimize(objective, bounds, evaluations=budget, batched=True, seed=rng.integers(2**31))


def run_differential_evolution(
    objective: Objective, bounds: Bounds, rng: np.random.Generator, budget: int
) -> None:
    population_size = 15 * len(bounds)  # SciPy's default
    generation_count = int(0.9 * budget / population_size)  # leaves a tenth of the budget for polishing
    scipy.optimize.differential_evolution(objective, bounds, maxiter=generation_count, rng=rng)


def run_dual_annealing(objective: Objective, bounds: Bounds, rng: np.random.Generator, budget: int) -> None:
    scipy.optimize.dual_annealing(objective, bounds, rng=rng)


MINIMIZERS: dict[str, Minimizer] = {
    "Covey": run_swarm,
    "differential evolution": run_differential_evolution,
    "dual annealing": run_dual_annealing,
}


class BudgetExhaustedError(Exception):
    """Raised by an objective to stop the minimizer that calls it."""


def measure_optimality_gap(problem: Problem, minimizer: Minimizer, seed: int) -> float:
    """Return how far the best value within the budget is above the global minimum.

    A minimizer that stops before the budget is exhausted is restarted.
    """
    budget = problem.evaluation_budget
    best_value = np.inf
    evaluation_count = 0

    def evaluate_within_budget(x: np.ndarray) -> np.ndarray:
        nonlocal best_value, evaluation_count
        if evaluation_count >= budget:
            raise BudgetExhaustedError
        values = problem.objective(x)
        best_value = min(best_value, values.ravel()[: budget - evaluation_count].min())
        evaluation_count += values.size
        return values

    rng = np.random.default_rng(seed)
    with contextlib.suppress(BudgetExhaustedError):
        while True:
            minimizer(evaluate_within_budget, problem.bounds, rng, budget)
    return best_value - problem.global_minimum


def benchmark_minima() -> None:
    np.seterr(all="ignore")  # two atoms may coincide
    print_header("function", "evaluations", *MINIMIZERS)
    for problem in PROBLEMS:
        cells = []
        for minimizer in MINIMIZERS.values():
            gaps = [
                measure_optimality_gap(problem, minimizer, seed) for seed in range(MINIMIZATION_SEED_COUNT)
            ]
            success_count = sum(gap < SUCCESS_TOLERANCE for gap in gaps)
            cells.append(f"{success_count} of {len(gaps)}; {max(statistics.median(gaps), 0):.1g}")
        label = f"{problem.objective.__name__}, {len(problem.bounds)} dimensions"
        print_row(label, f"{problem.evaluation_budget:,}", *cells)


# Exploration

EXPLORATION_TASKS = [  # the algorithm, the env and the target return
    ("sac", "MountainCarContinuous-v0", 90),
    ("dqn", "MountainCar-v0", -120),
]
EXPLORATION_SEED_COUNT = 5


def benchmark_exploration() -> None:
    print_header("task", "explore", "env steps", "return by seed", "reached", "seconds")
    for algorithm, env, target_return in EXPLORATION_TASKS:
        for explore in ("swarm", "policy"):
            with tempfile.TemporaryDirectory() as directory:
                runs = [
                    covey.train(
                        algorithm, env, explore=explore, seed=seed, out=f"{directory}/{seed}", quiet=True
                    )
                    for seed in range(EXPLORATION_SEED_COUNT)
                ]
            returns = [covey.evaluate(run, seed=seed).mean_return for seed, run in enumerate(runs)]
            success_count = sum(value >= target_return for value in returns)
            median_seconds = statistics.median(run.summary["seconds"] for run in runs)
            print_row(
                f"{algorithm}, {env}",
                explore,
                f"{runs[0].config['steps']:,}",
                ", ".join(f"{value:.0f}" for value in returns),
                f"{success_count} of {len(runs)}",
                f"{median_seconds:.0f}",
            )


if __name__ == "__main__":
    run_sections(
        __doc__,
        speed=benchmark_speed,
        games=benchmark_games,
        minima=benchmark_minima,
        exploration=benchmark_exploration,
    )
