"""Covey's exception types, and helpers that format their messages."""

import difflib
import traceback
from collections.abc import Iterable

from covey.core.credentials import redact_text


class _RedactedError(Exception):
    """An error whose message has no credentials, even if it quotes a URL or an env's exception."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact_text(arg) if isinstance(arg, str) else arg for arg in args))


class InputError(_RedactedError, ValueError):
    """A setting, name, space or file is invalid. The command line exits with status 2."""


class RunError(_RedactedError, RuntimeError):
    """A run failed after it had started. The command line exits with status 1."""

    chunk: int | None = None  # index of the chunk that failed, if known
    step: int | None = None  # the number of steps that its envs had begun, if known


class EnvError(RunError):
    """An env returned an invalid value, or raised an exception, which is then this error's `__cause__`."""


class WorkerLostError(RunError):
    """A worker process died or timed out."""


class LearnerLostError(RunError):
    """A learner process died or timed out, or the connection between two learner processes broke."""


class ClusterLostError(RunError):
    """The Ray cluster's head, or the raylet of the driver's node, died or stopped responding."""


class TimeoutInterrupt(BaseException):
    """Interrupts code that has exceeded its timeout. An env's `except Exception` does not catch it."""


class RemoteTraceback(Exception):
    """The formatted traceback of an exception in another process, used as an error's `__cause__`."""


def find_user_cause(error: BaseException) -> BaseException | None:
    """Return the first exception in `error`'s chain of causes that is not Covey's, or None."""
    while isinstance(error, InputError | RunError):
        if error.__cause__ is None:
            return None
        error = error.__cause__
    return error


def format_user_traceback(error: BaseException) -> str:
    """Format the traceback of the first exception in `error`'s chain of causes that is not Covey's.

    Returns:
        The traceback, or an empty string if the chain has only Covey's errors, whose messages suffice.
    """
    cause = find_user_cause(error)
    if cause is None:
        return ""
    if isinstance(cause, RemoteTraceback):
        return redact_text(str(cause))
    return redact_text("".join(traceback.format_exception(cause)))


def format_validation_error(error: Exception) -> str:
    """Return the message of a msgspec validation error without its backticks and JSON path prefix."""
    return str(error).replace("`", "").replace("$.", "")


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the known name closest to `name`, or "" if none is close."""
    names_by_lowercase = {known_name.lower(): known_name for known_name in known_names}
    matches = difflib.get_close_matches(name.lower(), names_by_lowercase, n=1)
    if not matches:
        return ""
    return f" Did you mean {names_by_lowercase[matches[0]]!r}?"


def format_count(count: int, noun: str) -> str:
    """Return a count with its noun in the right number, as in "1 chunk" and "2,000 chunks"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
