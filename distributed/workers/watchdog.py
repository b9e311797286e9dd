"""Timeouts for code on the main thread, enforced by raising an exception at the line that is blocked."""

import contextlib
import functools
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import NamedTuple

from covey.core.errors import EnvError, TimeoutInterrupt

# Elapsed time is counted in ticks instead of read from a clock, so a suspended process does not time out.
TICK_SECONDS = 0.25
# The minimum time that a call into native code gets to return after its timeout has expired.
_NATIVE_GRACE_SECONDS = 5.0


class Timeout(NamedTuple):
    """A time limit. Its string form describes its expiry, for use in error messages."""

    seconds: float
    setting_name: str = ""  # the setting that controls the limit, if any

    def __str__(self) -> str:
        description = f"no response within {round(self.seconds, 1):g} s"
        if not self.setting_name:
            return description
        return f"{description}. If the code is slow and not hung, increase {self.setting_name}"


@dataclass
class _Timer:
    timeout: Timeout
    elapsed_seconds: float = -TICK_SECONDS  # negative because the first tick may come at any moment
    is_signal_pending: bool = False  # the signal was sent, but Python has not run its handler yet


_active_timers: list[_Timer] = []  # of nested `enforce_timeout` blocks; only the innermost one runs


@contextlib.contextmanager
def enforce_timeout(timeout: Timeout | None) -> Iterator[None]:
    """Interrupt the block with a `TimeoutInterrupt` when `timeout` expires.

    The timer restarts whenever a debugger has paused the code. If the block is stuck in native code and
    cannot be interrupted, the process exits with status 1.

    Args:
        timeout: The time limit. There is none if this is None, or if the caller is not the main thread.

    Raises:
        EnvError: The timeout expired. Its cause shows the line that was blocked.
    """
    if timeout is None or threading.current_thread() is not threading.main_thread():
        yield
        return

    def handle_timeout_signal(*_: object) -> None:
        if _active_timers:
            _active_timers[-1].is_signal_pending = False
            raise TimeoutInterrupt(timeout)

    _start_watchdog_thread()
    # SIGURG is ignored by default, so it is harmless if it arrives after the handler has been removed.
    previous_handler = signal.signal(signal.SIGURG, handle_timeout_signal)
    _active_timers.append(_Timer(timeout))
    try:
        yield
    except TimeoutInterrupt as interrupt:
        raise EnvError(f"the envs timed out: {timeout}") from interrupt
    finally:
        _active_timers.pop()
        signal.signal(signal.SIGURG, previous_handler)


@functools.cache
def _start_watchdog_thread() -> None:
    main_thread_id = threading.main_thread().ident
    threading.Thread(target=_run_watchdog, args=[main_thread_id], name="watchdog", daemon=True).start()


def _run_watchdog(thread_id: int) -> None:
    while True:
        time.sleep(TICK_SECONDS)
        for timer in _active_timers[-1:]:  # a slice, because the main thread may empty the list at any time
            _advance_timer(timer, thread_id)


def _advance_timer(timer: _Timer, thread_id: int) -> None:
    if timer.elapsed_seconds >= 0 and _is_in_debugger(thread_id):
        timer.elapsed_seconds = -TICK_SECONDS
    else:
        timer.elapsed_seconds += TICK_SECONDS

    if timer.is_signal_pending:
        if timer.elapsed_seconds >= max(timer.timeout.seconds, _NATIVE_GRACE_SECONDS):
            _abort_process(thread_id, timer.timeout)
    elif timer.elapsed_seconds >= timer.timeout.seconds:
        timer.elapsed_seconds = -TICK_SECONDS
        timer.is_signal_pending = True
        signal.pthread_kill(thread_id, signal.SIGURG)


def _abort_process(thread_id: int, timeout: Timeout) -> None:
    """Print the blocked thread's stack and exit.

    No exception can be raised into native code, and a job can only be retried once its process has exited.
    """
    stack = "".join(traceback.StackSummary.extract(reversed(_get_stack(thread_id))).format())
    print(f"{stack}covey: an env is blocked in native code: {timeout}", file=sys.stderr, flush=True)
    os._exit(1)


def _is_in_debugger(thread_id: int) -> bool:
    module_names = (frame.f_globals.get("__name__", "") for frame, _ in _get_stack(thread_id))
    return any(name == "pdb" or "pydevd" in name for name in module_names)


def _get_stack(thread_id: int) -> list[tuple[FrameType, int]]:
    """Return a thread's frames with their line numbers, innermost first."""
    return list(traceback.walk_stack(sys._current_frames()[thread_id]))
