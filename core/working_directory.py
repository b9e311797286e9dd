"""Keeping the working directory of the launch, although user code calls `os.chdir`."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

_IMPORT_DIRECTORY_ATTRIBUTE = "__covey_working_directory__"


def preserve_working_directory() -> contextlib.AbstractContextManager[None]:
    """Return a context manager that restores the current working directory on exit."""
    return contextlib.chdir(".")


def import_in_working_directory(import_module: Callable[[], ModuleType]) -> ModuleType:
    """Call `import_module`, and undo any change of directory. `get_import_directory` then returns it."""
    launch_directory = Path.cwd()
    with preserve_working_directory():
        module = import_module()
        if Path.cwd() != launch_directory:
            setattr(module, _IMPORT_DIRECTORY_ATTRIBUTE, str(Path.cwd()))
    return module


def get_import_directory(module: ModuleType | None) -> str:
    """Return the directory that the module's code expects: the one its import changed to, or else "."."""
    return vars(module).get(_IMPORT_DIRECTORY_ATTRIBUTE, ".") if module else "."
