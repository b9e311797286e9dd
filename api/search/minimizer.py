"""Derivative-free minimization with a swarm: `covey.minimize`."""

import contextlib
import math
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.optimize import Bounds, OptimizeResult

from covey.config.settings import get_setting_names
from covey.config.validation import build_settings, convert_setting, normalize_overrides
from covey.core.errors import InputError
from covey.core.setting_types import NonNegativeInt
from covey.distributed.swarm.distances import euclidean_distance
from covey.distributed.swarm.memory_limits import check_swarm_fits
from covey.distributed.swarm.minimizer import Minimizer, MinimizeSettings, Objective
from covey.distributed.swarm.selection import Distance
from covey.distributed.workers.stateless_pool import StatelessTaskPool

_DEFAULT_EVALUATIONS_PER_DIMENSION = 10_000
# Suggested, along with the settings, for a misspelled keyword.
_KEYWORD_PARAMETERS = ("args", "x0", "callback", "distance", "workers", "address")


def minimize(
    f: Callable[..., Any],
    bounds: Bounds | Sequence[Sequence[float]] | np.ndarray,
    args: tuple[Any, ...] = (),
    *,
    x0: Sequence[float] | np.ndarray | None = None,
    callback: Callable[[OptimizeResult], Any] | None = None,
    distance: Distance = euclidean_distance,
    workers: int = 0,
    address: str | None = None,
    **overrides: Any,
) -> OptimizeResult:
    """Search for the minimum of `f(x, *args)` within bounds.

    If the search is interrupted or fails, the exception's attribute `result` holds the best result so far.

    Args:
        f: The objective. It maps a point to a number, or with `batched=True` a batch of points to numbers.
        bounds: A finite (low, high) pair for each dimension, or a `scipy.optimize.Bounds`.
        args: Extra arguments for `f`.
        x0: An initial point within the bounds.
        callback: Called with the best result so far after each round. To stop the search, it may return True
            or raise `StopIteration`.
        distance: Maps two batches of points to the distance between each pair of rows.
        workers: The number of Ray workers that evaluate `f`. With 0, this process does.
        address: The address of a Ray cluster.
        **overrides: Swarm settings, such as `walkers`, `evaluations`, `target` and `seed`.

    Returns:
        A SciPy `OptimizeResult` with `x`, `fun`, `success`, `message`, `nfev`, `nit` and `worker_restarts`.

    Raises:
        InputError: A setting, `bounds` or `x0` is invalid.
    """
    known_names = [*get_setting_names(MinimizeSettings), *_KEYWORD_PARAMETERS]
    settings = build_settings(MinimizeSettings, normalize_overrides(overrides, known_names, "minimize"))
    chunk_count = settings.chunks or math.ceil(settings.walkers / 2)
    low, high = _parse_bounds(bounds)
    check_swarm_fits(settings.walkers, settings.islands, low.nbytes)
    if not isinstance(args, tuple):
        args = (args,)
    selection = settings.make_selection(distance)
    objective = Objective(lambda x: f(x, *args), low, high, chunk_count, settings, selection)
    initial_point = None if x0 is None else _scale_to_unit_cube(x0, low, high)
    max_worker_count = settings.islands if settings.islands > 1 else chunk_count
    worker_count = min(convert_setting("workers", workers, NonNegativeInt), max_worker_count)
    evaluation_budget = settings.evaluations or _DEFAULT_EVALUATIONS_PER_DIMENSION * len(low)

    with StatelessTaskPool(lambda: objective, worker_count, address) as task_pool:
        minimizer = Minimizer(objective, task_pool, evaluation_budget, initial_point)

        def make_result(message: str, success: bool = False) -> OptimizeResult:
            best, evaluation_count = minimizer.get_partial_result()
            best_value = best.value.item()
            if math.isinf(best_value) and evaluation_count > 0:
                message = "f was NaN or infinite at every point."
                success = False
            return OptimizeResult(
                x=objective.scale_to_bounds(best.x[0]),
                fun=best_value,
                success=success,
                message=message,
                nfev=evaluation_count,
                nit=minimizer.round_count,
                worker_restarts=task_pool.restart_count,
            )

        try:
            while not minimizer.is_done:
                minimizer.advance()
                if callback and _run_callback(callback, make_result("In progress.")):
                    return make_result("The callback requested a stop.")
        except BaseException as error:
            vars(error).setdefault("result", make_result(f"Stopped by {type(error).__name__}."))
            raise
    if settings.target is not None and minimizer.best.value[0] <= settings.target:
        return make_result("The target was reached.", success=True)
    return make_result("The evaluation budget was exhausted.", success=settings.target is None)


def _run_callback(callback: Callable[[OptimizeResult], Any], result: OptimizeResult) -> bool:
    """Call `callback`, and return whether it requests a stop."""
    try:
        return bool(callback(result))
    except StopIteration:
        return True


def _parse_bounds(bounds: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the [dimensions] lower and upper bounds."""
    with contextlib.suppress(TypeError, ValueError):
        limits = [bounds.lb, bounds.ub] if isinstance(bounds, Bounds) else np.transpose(bounds)
        low, high = np.array(limits, float)
        if low.ndim == 1 and low.size > 0 and np.isfinite(high - low).all() and (low <= high).all():
            return low, high
    raise InputError(
        "bounds must have a finite (low, high) pair with low <= high for each dimension, but it is "
        f"{reprlib.repr(bounds)}"
    )


def _scale_to_unit_cube(x0: Any, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return `x0` relative to the bounds, as [1, dimensions] values from 0 to 1."""
    point = np.array(x0, float, ndmin=1)
    if point.shape != low.shape or not ((low <= point) & (point <= high)).all():
        raise InputError(
            f"x0 must be a point of dimension {len(low)} within the bounds, but it is {reprlib.repr(x0)}"
        )
    widths = np.where(high > low, high - low, 1)
    return ((point - low) / widths)[None]
