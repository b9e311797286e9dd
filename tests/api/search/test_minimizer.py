import os
import signal
from pathlib import Path

import numpy as np
import pytest
import scipy.optimize

import covey
from in_process_workers import use_in_process_workers


def compute_rastrigin(x):
    return (x**2 + 10 - 10 * np.cos(2 * np.pi * x)).sum(-1)


def compute_lennard_jones_energy(x):
    positions = x.reshape(len(x), -1, 3)
    first, second = np.triu_indices(positions.shape[1], 1)
    inverse_sixth_power = ((positions[:, first] - positions[:, second]) ** 2).sum(-1) ** -3
    return 4 * (inverse_sixth_power**2 - inverse_sixth_power).sum(-1)


def compute_batch_size_dependent_value(x):
    """Any change in how points are batched changes the result."""
    return (x**2 - np.cos(9 * x)).sum(1) + 1e-9 * len(x)


def minimize_batched(objective, **settings):
    return covey.minimize(objective, [(-5, 5)] * 6, batched=True, evaluations=4000, **settings)


def assert_same_result(actual, expected):
    assert actual.fun == expected.fun
    np.testing.assert_array_equal(actual.x, expected.x)
    assert actual.nfev == expected.nfev


@pytest.mark.slow
@pytest.mark.extended
def test_minimize_finds_13_atom_lennard_jones_cluster():
    result = covey.minimize(compute_lennard_jones_energy, [(-2, 2)] * 39, batched=True, target=-44.3267)

    assert result.success
    assert result.fun == pytest.approx(-44.3268, abs=1e-4)


def test_minimize_follows_scipy_interface():
    bounds = scipy.optimize.Bounds([-5] * 3, [5] * 3)

    result = covey.minimize(lambda x, offset: compute_rastrigin(x - offset), bounds, (1.5,))

    assert isinstance(result, scipy.optimize.OptimizeResult)
    assert result.success
    assert result.nit > 0
    assert result.x == pytest.approx([1.5] * 3, abs=1e-5)
    assert result.fun == compute_rastrigin(result.x - 1.5)


@pytest.mark.parametrize("settings", [{}, {"polish": False}, {"islands": 3, "walkers": 5}])
def test_minimize_respects_bounds_and_evaluation_budget(settings):
    bounds = np.array([(300, 500), (0.1, 0.3), (-7, -7)])
    points = []

    def objective(x):
        points.append(x)
        return x[0] - 100 * x[1]

    result = covey.minimize(objective, bounds, evaluations=3001, **settings)

    assert (points >= bounds[:, 0]).all()
    assert (points <= bounds[:, 1]).all()
    assert len(points) == 3001
    assert result.nfev == 3001
    assert result.fun == min(x[0] - 100 * x[1] for x in points)
    assert result.fun < 270.5


def test_minimize_samples_bounds_far_from_zero_uniformly():
    points = []

    def objective(x):
        points.append(x)
        return 0

    covey.minimize(objective, [(300, 500)], evaluations=20_000, polish=False, distance_power=0)

    counts, _ = np.histogram(points, bins=4, range=(300, 500))
    assert counts / len(points) == pytest.approx([0.25] * 4, abs=0.05)
    assert not np.isin(points, [300, 500]).any()


def test_minimize_polishes_float32_objective():
    def objective(x):
        return ((np.float32(x).cumsum() - 1) ** 2).sum()

    assert covey.minimize(objective, [(-2, 2)] * 20, evaluations=4000).fun < 1e-3


def test_minimize_with_nan_region_finds_minimum_outside_it():
    def objective(x):
        return ((x - 0.9) ** 2).sum() if x.min() > 0.8 else np.nan

    result = covey.minimize(objective, [(0, 1)] * 2)

    assert result.success
    assert result.x == pytest.approx([0.9, 0.9], abs=1e-4)


def test_minimize_with_nan_everywhere_reports_failure():
    result = covey.minimize(lambda x: np.nan, [(0, 1)], evaluations=1000)

    assert not result.success
    assert "NaN" in result.message


def test_minimize_keeps_x0_and_stops_when_callback_returns_true():
    result = covey.minimize(lambda x: -float(x[0] == 0.25), [(0, 1)], x0=[0.25], callback=lambda _: True)

    assert result.fun == -1
    assert result.nit == 1
    assert not result.success


def test_minimize_attaches_partial_result_to_keyboard_interrupt():
    with pytest.raises(KeyboardInterrupt) as raised:
        covey.minimize(compute_rastrigin, [(-5, 5)], callback=lambda _: signal.raise_signal(signal.SIGINT))

    result = raised.value.result
    assert result.fun == compute_rastrigin(result.x)
    assert result.fun < 1


def test_minimize_attaches_partial_result_to_error_in_first_round():
    values = []

    def objective(x):
        if len(values) == 50:
            raise ZeroDivisionError
        values.append(x[0])
        return x[0]

    with pytest.raises(ZeroDivisionError) as raised:
        covey.minimize(objective, [(-1, 1)])

    assert raised.value.result.fun == min(values)
    assert raised.value.result.nfev == 50


@pytest.mark.parametrize("worker_count", [1, 2])
@pytest.mark.parametrize("islands", [1, 2])
def test_minimize_is_independent_of_worker_count_and_failures(islands, worker_count, monkeypatch):
    expected = minimize_batched(compute_batch_size_dependent_value, islands=islands)
    use_in_process_workers(monkeypatch, tasks_before_failure={0: [1]})

    result = minimize_batched(compute_batch_size_dependent_value, islands=islands, workers=worker_count)

    assert_same_result(result, expected)
    assert result.worker_restarts == 1


@pytest.mark.slow
def test_minimize_after_ray_worker_dies_matches_in_process_result():
    driver_pid = os.getpid()
    marker_file = Path("killed").resolve()

    def objective(x):  # workers cannot import this module, so it must not use the module's functions
        is_near_minimum = np.abs(x).max(1).min() < 2
        if os.getpid() != driver_pid and is_near_minimum and not marker_file.exists():
            marker_file.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return (x**2 - np.cos(9 * x)).sum(1) + 1e-9 * len(x)

    result = minimize_batched(objective, islands=2, workers=2)

    assert_same_result(result, minimize_batched(objective, islands=2))
    assert result.worker_restarts >= 1


@pytest.mark.parametrize(
    ("objective", "bounds", "settings", "message"),
    [
        (sum, [(1, 0)], {}, "low <= high"),
        (sum, [(0, None)], {}, "finite"),
        (sum, [0, 1], {}, "for each dimension"),
        (sum, [(0, 1)], {"x0": [2]}, "within the bounds"),
        (lambda x: x, [(0, 1)] * 2, {}, r"one number, but returned float64 with shape \(2,\)"),
        (lambda x: None, [(0, 1)], {}, "one number, but returned object"),
        (np.sum, [(0, 1)], {"batched": True}, "one number for each of its"),
    ],
)
def test_minimize_with_invalid_input_raises(objective, bounds, settings, message):
    with pytest.raises(covey.InputError, match=message):
        covey.minimize(objective, bounds, **settings)
