"""Statistics of the faults from which a run has recovered."""

import logging
from dataclasses import dataclass, field

from covey.core.process_conditions import Conditions, describe_condition_changes
from covey.core.schema import storage_keys

logger = logging.getLogger("covey")


@storage_keys(
    "worker_restarts", "learner_restarts", "chunks_moved", "cut_episodes", "inexact_because", "conditions"
)
@dataclass
class FaultStats:
    """Fault counters. Their storage keys appear in checkpoints and, as documented keys, in `summary.json`."""

    worker_restarts: int = 0
    learner_restarts: int = 0
    chunks_moved: int = 0  # migrations to another worker
    cut_episodes: int = 0  # episodes that were abandoned because their env could not be restored
    inexact_because: list[str] = field(default_factory=list)  # why the result may not be reproducible
    conditions: Conditions = field(default_factory=dict)  # the latest value of each that was reported

    def record_inexact_reason(self, reason: str) -> None:
        """Record a reason why the run is no longer exact, and log it if it is new."""
        if reason not in self.inexact_because:
            # A new list, because a checkpoint that is being written may refer to the current one.
            self.inexact_because = [*self.inexact_because, reason]
            logger.warning("The run continues, but is no longer exact: %s.", reason)

    def record_conditions(self, conditions: Conditions) -> None:
        """Record the conditions of a process. The run is inexact if one differs from its earlier value."""
        for reason in describe_condition_changes(self.conditions, conditions):
            self.record_inexact_reason(reason)
        self.conditions = self.conditions | conditions

    def __add__(self, other: FaultStats) -> FaultStats:
        changes = describe_condition_changes(self.conditions, other.conditions)
        return FaultStats(
            worker_restarts=self.worker_restarts + other.worker_restarts,
            learner_restarts=self.learner_restarts + other.learner_restarts,
            chunks_moved=self.chunks_moved + other.chunks_moved,
            cut_episodes=self.cut_episodes + other.cut_episodes,
            inexact_because=list(dict.fromkeys(self.inexact_because + other.inexact_because + changes)),
            conditions=self.conditions | other.conditions,
        )
