"""Handling and deferring the signals that stop a run: SIGINT, SIGTERM and SIGHUP."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_DEBOUNCE_SECONDS = 3.0

_saved_handlers: dict[int, Any] = {}  # by signal number, while signals are deferred
_pending_signals: list[int] = []


def install_signal_handlers() -> None:
    """Make each stop signal raise `KeyboardInterrupt`, ignoring quick repeats so that cleanup can finish."""
    ignore_until = 0.0

    def raise_interrupt(*_: object) -> None:
        nonlocal ignore_until
        if time.monotonic() >= ignore_until:
            ignore_until = time.monotonic() + _DEBOUNCE_SECONDS
            raise KeyboardInterrupt

    def handle_unraisable(unraisable: Any) -> None:
        """Resend an interrupt that Python discarded because it was raised in JAX's GC callback."""
        nonlocal ignore_until
        if unraisable.exc_type is KeyboardInterrupt:
            ignore_until = 0.0
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGTERM)).start()
        else:
            sys.__unraisablehook__(unraisable)

    for signal_number in _STOP_SIGNALS:
        if signal.getsignal(signal_number) is not signal.SIG_IGN:  # nohup ignores SIGHUP
            signal.signal(signal_number, raise_interrupt)
    sys.unraisablehook = handle_unraisable


@contextlib.contextmanager
def interrupt_on_sigterm() -> Iterator[None]:
    """Make SIGTERM raise `KeyboardInterrupt` in this block, unless the program handles or ignores it."""
    with contextlib.ExitStack() as stack:
        if _is_main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, previous_handler)
        yield


@contextlib.contextmanager
def defer_signals() -> Iterator[None]:
    """Defer stop signals until the outermost such block ends. It has no effect outside the main thread."""
    with contextlib.ExitStack() as stack:
        if _is_main_thread() and not _saved_handlers:
            stack.callback(_raise_first_pending_signal)
            stack.callback(_saved_handlers.clear)
            for signal_number in _STOP_SIGNALS:
                if signal.getsignal(signal_number) not in (signal.SIG_IGN, None):
                    _saved_handlers[signal_number] = signal.signal(signal_number, _record_signal)
                    stack.callback(signal.signal, signal_number, _saved_handlers[signal_number])
        yield


@contextlib.contextmanager
def allow_signals() -> Iterator[None]:
    """Suspend an enclosing `defer_signals`, for work that may be long and is safe to interrupt."""
    if not _is_main_thread():
        yield
        return
    handlers = _saved_handlers.copy()
    try:
        _saved_handlers.clear()
        for signal_number, handler in handlers.items():
            signal.signal(signal_number, handler)
        _raise_first_pending_signal()
        yield
    finally:
        for signal_number in handlers:
            signal.signal(signal_number, _record_signal)
        _saved_handlers.update(handlers)


def deliver_pending_signals() -> None:
    """Handle now any signal that an enclosing `defer_signals` has deferred."""
    if _pending_signals:
        with allow_signals():
            pass


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _record_signal(signal_number: int, _frame: object) -> None:
    _pending_signals.append(signal_number)


def _raise_first_pending_signal() -> None:
    if _pending_signals:
        signal_number = _pending_signals[0]
        _pending_signals.clear()
        signal.raise_signal(signal_number)
