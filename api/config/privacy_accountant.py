"""Privacy accounting and noise calibration for DP-SGD, with the Rényi accountant of `dp-accounting`."""

import dataclasses
from collections.abc import Collection
from typing import Any

from covey.config.settings import RunSettings
from covey.core.errors import InputError
from covey.core.imports import require_extra
from covey.distributed.replay.offline_sampler import PRIVATE_UPDATES_PER_ROUND
from covey.learners.privacy.dp_aggregation import PrivacySettings

_RENYI_ORDERS = [*range(2, 64), 80, 128, 256, 512, 1024]

# The interval and the relative tolerance of the search for the smallest sufficient noise multiplier.
_MIN_NOISE_MULTIPLIER = 0.1
_MAX_NOISE_MULTIPLIER = 1e5
_MAX_BRACKET_RATIO = 1.001


class PrivacyAccountant:
    """The privacy cost of updates that each apply the Gaussian mechanism to a Poisson sample of episodes."""

    def __init__(self, settings: PrivacySettings) -> None:
        import dp_accounting

        event = dp_accounting.PoissonSampledDpEvent(
            settings.sampling_rate, dp_accounting.GaussianDpEvent(settings.noise_multiplier)
        )
        self._rdp_per_update = dp_accounting.rdp.RdpAccountant(_RENYI_ORDERS).compose(event).rdp
        self._delta = settings.privacy_delta

    def compute_epsilon(self, update_count: int) -> float:
        """Return the ε that `update_count` updates spend, at the δ of the settings."""
        import dp_accounting

        rdp = update_count * self._rdp_per_update
        epsilon, _ = dp_accounting.rdp.compute_epsilon(_RENYI_ORDERS, rdp, self._delta)
        return float(epsilon)


def is_private(algorithm_settings: Any) -> bool:
    """Return whether the algorithm's settings enable differential privacy."""
    return isinstance(algorithm_settings, PrivacySettings) and algorithm_settings.is_private


def calibrate_noise[T: PrivacySettings](
    settings: T, run_settings: RunSettings, code_roles: Collection[str]
) -> T:
    """Validate a private run, and choose its `noise_multiplier` unless the user has set one.

    Args:
        settings: The algorithm's settings.
        run_settings: The run's settings.
        code_roles: The roles of the run's user code.

    Returns:
        The algorithm's settings with a `noise_multiplier`.

    Raises:
        InputError: A setting would void the guarantee, or `privacy_epsilon` cannot be met.
    """
    require_extra("privacy", "private training", "dp_accounting")
    _check_guarantee_holds(run_settings, code_roles)
    if settings.noise_multiplier is None:
        noise_multiplier = _find_min_noise_multiplier(settings, run_settings.steps)
        return dataclasses.replace(settings, noise_multiplier=noise_multiplier)
    if settings.privacy_epsilon:
        first_round_updates = min(PRIVATE_UPDATES_PER_ROUND, run_settings.steps)
        epsilon = PrivacyAccountant(settings).compute_epsilon(first_round_updates)
        if epsilon > settings.privacy_epsilon:
            raise InputError(
                f"with noise_multiplier={settings.noise_multiplier}, the first round alone would spend "
                f"ε = {epsilon:.3g}, which exceeds privacy_epsilon={settings.privacy_epsilon}. "
                "Increase noise_multiplier or privacy_epsilon."
            )
    return settings


def _check_guarantee_holds(run_settings: RunSettings, code_roles: Collection[str]) -> None:
    if len(run_settings.seeds) > 1:
        raise InputError("a private run cannot have several seeds: each would spend ε again on the same data")
    if run_settings.init_from:
        raise InputError(
            "a private run cannot have init_from: the guarantee does not cover what that policy has learned"
        )
    if run_settings.learner_hosts > 1:
        raise InputError(
            "a private run cannot have several learner_hosts: each would draw a separate sample and noise"
        )
    if "algorithm" in code_roles:
        raise InputError(
            "a private run cannot have a custom algorithm: only bc's update is known to respect the clipping "
            "bounds"
        )


def _find_min_noise_multiplier(settings: PrivacySettings, update_count: int) -> float:
    """Bisect on a log scale for the smallest multiplier with which `update_count` updates fit the budget."""

    def is_within_budget(noise_multiplier: float) -> bool:
        accountant = PrivacyAccountant(dataclasses.replace(settings, noise_multiplier=noise_multiplier))
        return accountant.compute_epsilon(update_count) <= (settings.privacy_epsilon or 0)

    low = _MIN_NOISE_MULTIPLIER
    high = _MAX_NOISE_MULTIPLIER
    if not is_within_budget(high):
        raise InputError(
            f"no noise_multiplier achieves privacy_epsilon={settings.privacy_epsilon}. Raise privacy_epsilon."
        )
    while high > _MAX_BRACKET_RATIO * low:
        middle = (low * high) ** 0.5
        if is_within_budget(middle):
            high = middle
        else:
            low = middle
    return high
