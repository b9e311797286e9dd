"""The test of whether a restored env continues exactly as the uninterrupted env did."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from covey.core.pytree import PyTree, tree_equal


class RestoreTrial(NamedTuple):
    """A point at which an env was saved, and what it produced from there without being restored."""

    start: Any  # the saved state, with anything else that is needed to continue from it
    expected: PyTree


def is_restore_exact(trials: Iterable[RestoreTrial], resume: Callable[[Any], PyTree | None]) -> bool:
    """Run the trials in order, and stop at the first whose result differs from the expected one.

    Args:
        trials: The trials that were recorded on one env.
        resume: Restores a second env to a trial's `start`, continues it, and returns the result. It returns
            None if the restore fails.

    Returns:
        Whether every trial gave the expected result.
    """
    for trial in trials:
        actual = resume(trial.start)
        if actual is None or not tree_equal(actual, trial.expected):
            return False
    return True
