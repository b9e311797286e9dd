"""The ways to restore a snapshot of Python envs, and the reason why a restore was not exact."""

import enum
from typing import NamedTuple


class RestoreMethod(enum.StrEnum):
    """The ways to restore an env, in order of preference. Each also restores the env's plain data."""

    STATE = "state"  # call the env's `set_state`, if it has one
    REPLAY = "replay"  # repeat a recent reset from the same state, and the actions since then
    RESET = "reset"  # start a new episode


class RestoreFailure(NamedTuple):
    """The reason why a restore was not exact."""

    reason: str
    requires_reset: bool = True  # whether the unfinished episodes are lost, so that the envs must be reset
