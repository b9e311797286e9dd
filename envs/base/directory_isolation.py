"""A separate working directory for each copy of an env that calls `os.chdir`."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from covey.core.working_directory import preserve_working_directory


def isolate_working_directory(env: Any, directory: Path) -> set[Path]:
    """Make each call of `env` start in the directory in which its previous call ended, at first `directory`.

    `step` and `reset` leave that directory in effect, because other threads may be stepping other copies.
    Call them inside `preserve_working_directory()`.

    Returns:
        A set that receives the directory in which each call ends.
    """
    visited_directories = set()

    def call_method(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal directory
        with contextlib.suppress(FileNotFoundError):  # the env may have deleted it
            os.chdir(directory)
        try:
            return method(*args, **kwargs)
        finally:
            with contextlib.suppress(FileNotFoundError):
                directory = Path.cwd()
                visited_directories.add(directory)

    def call_method_and_restore(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with preserve_working_directory():
            return call_method(method, *args, **kwargs)

    for name in ("step", "reset"):
        setattr(env, name, functools.partial(call_method, getattr(env, name)))
    for name in ("render", "close"):
        setattr(env, name, functools.partial(call_method_and_restore, getattr(env, name)))
    return visited_directories
