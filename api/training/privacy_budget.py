"""The privacy budget that a differentially private run has spent, which it keeps in privacy.json."""

import json
import math
from dataclasses import dataclass

from covey.config.privacy_accountant import PrivacyAccountant
from covey.core.errors import InputError
from covey.core.schema import from_record, storage_keys, to_record
from covey.distributed.replay.offline_sampler import PRIVATE_UPDATES_PER_ROUND
from covey.learners.privacy.dp_aggregation import PrivacySettings
from covey.runs.run_directory import METRICS_FILE, RunDirectory

PRIVACY_FILE = "privacy.json"


@storage_keys("epsilon", "delta", "noise_multiplier", "sampling_rate", charged_update_count="updates")
@dataclass(frozen=True, kw_only=True)
class _PrivacyRecord:
    """The content of privacy.json."""

    charged_update_count: int
    epsilon: float | None = None  # ε and δ are for the reader; a resumed run computes them again
    delta: float | None = None
    noise_multiplier: float | None
    sampling_rate: float


class PrivacyBudget:
    """Charges for each update before any output reveals its result.

    The count is not part of a checkpoint, so restoring one refunds nothing: an update that is repeated is
    charged again.

    Args:
        settings: The algorithm's settings, with `noise_multiplier` calibrated.
        directory: The run's directory.
        update_count: The number of updates from which the loop continues.

    Raises:
        InputError: The run has already started, and privacy.json is missing or does not match it.
    """

    def __init__(self, settings: PrivacySettings, directory: RunDirectory, update_count: int) -> None:
        self._settings = settings
        self._directory = directory
        self._accountant = PrivacyAccountant(settings)
        self._loop_update_count = update_count  # as of the last charge
        self._charged_update_count = self._read_charged_update_count()

    def get_metrics(self) -> dict[str, float]:
        """Return the ε that has been spent, and its δ."""
        epsilon = self._accountant.compute_epsilon(self._charged_update_count)
        return {"epsilon": epsilon, "delta": self._settings.privacy_delta}

    def charge_updates(self, update_count: int) -> None:
        """Charge for the updates since the last call, given the loop's total, and write privacy.json."""
        if update_count <= self._loop_update_count:
            return
        charged_update_count = self._charged_update_count + update_count - self._loop_update_count
        record = _PrivacyRecord(
            charged_update_count=charged_update_count,
            epsilon=self._accountant.compute_epsilon(charged_update_count),
            delta=self._settings.privacy_delta,
            noise_multiplier=self._settings.noise_multiplier,
            sampling_rate=self._settings.sampling_rate,
        )
        self._directory.write_json(PRIVACY_FILE, to_record(record))
        self._loop_update_count = update_count
        self._charged_update_count = charged_update_count

    def is_exhausted(self, remaining_updates: int) -> bool:
        """Return whether the run has another round to do, and that round would exceed `privacy_epsilon`."""
        if remaining_updates <= 0:
            return False
        next_update_count = self._charged_update_count + min(PRIVATE_UPDATES_PER_ROUND, remaining_updates)
        max_epsilon = self._settings.privacy_epsilon or math.inf
        return self._accountant.compute_epsilon(next_update_count) > max_epsilon

    def _read_charged_update_count(self) -> int:
        content = self._directory.read(PRIVACY_FILE)
        if content is None and not self._loop_update_count and not self._directory.read(METRICS_FILE):
            return 0  # nothing has been revealed yet
        try:
            record = from_record(_PrivacyRecord, json.loads(content or b""))
            is_valid = (
                record.charged_update_count >= self._loop_update_count
                and record.noise_multiplier == self._settings.noise_multiplier
                and record.sampling_rate == self._settings.sampling_rate
            )
        except ValueError, LookupError, TypeError:
            is_valid = False
        if not is_valid:
            raise InputError(
                f"{PRIVACY_FILE} in {self._directory} is missing, or does not match the run's updates, "
                "noise_multiplier and sampling_rate, so the ε that the run has spent is unknown"
            )
        return record.charged_update_count
