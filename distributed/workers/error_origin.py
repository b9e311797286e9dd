"""Where an exception in user code was raised, in a form that can be sent between processes."""

import bdb
import traceback
from typing import NamedTuple

from covey.core.errors import (
    RemoteTraceback,
    TimeoutInterrupt,
    find_user_cause,
)

type SourceLine = tuple[str, int, str]  # file name, line number and function name


class ErrorOrigin(NamedTuple):
    """What the retry policy needs to know about an exception in user code. Unlike a traceback, it pickles."""

    source_line: SourceLine | None  # where the exception was raised
    is_timeout: bool
    is_debugger_quit: bool


class WorkerTraceback(RemoteTraceback):
    """The traceback of an exception in another process, together with the exception's origin."""

    def __init__(self, text: str, origin: ErrorOrigin | None = None) -> None:
        super().__init__(text)
        self.origin = origin


def find_error_origin(error: BaseException) -> ErrorOrigin | None:
    """Describe the first exception in `error`'s chain of causes that is not Covey's, or return None."""
    cause = find_user_cause(error)
    if cause is None:
        return None
    if isinstance(cause, WorkerTraceback):
        return cause.origin

    source_line = None
    for frame, line_number in traceback.walk_tb(cause.__traceback__):  # ends at the innermost frame
        source_line = (frame.f_code.co_filename, line_number, frame.f_code.co_name)
    # An env may catch one of these two, and raise an exception of its own while it cleans up.
    chain = _list_exception_chain(cause)
    return ErrorOrigin(
        source_line,
        is_timeout=any(isinstance(exception, TimeoutInterrupt) for exception in chain),
        is_debugger_quit=any(isinstance(exception, bdb.BdbQuit) for exception in chain),
    )


def _list_exception_chain(error: BaseException | None) -> list[BaseException]:
    """Return `error` and the chained exceptions that its traceback shows."""
    chain: dict[int, BaseException] = {}
    while error is not None and id(error) not in chain:
        chain[id(error)] = error
        error = error.__cause__ if error.__suppress_context__ else error.__context__
    return list(chain.values())
