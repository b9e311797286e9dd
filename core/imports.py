"""Importing user code by module name or file path, and checking for optional dependencies."""

import hashlib
import importlib.util
import sys
import warnings
from pathlib import Path
from types import ModuleType

from covey.core.errors import InputError
from covey.core.working_directory import import_in_working_directory

FILE_MODULE_PREFIX = "covey_file_"  # of the name of a module that was imported by its file path
ENV_OVERRIDE_WARNING = ".*Overriding environment"  # Gymnasium's, when an id is registered twice


def require_extra(extra: str, feature: str, *module_names: str) -> None:
    """Raise an `InputError` that names the `extra` for `feature`, unless all the modules are installed."""
    if not all(map(importlib.util.find_spec, module_names)):
        raise InputError(f'{feature} needs the {extra} extra. Run: pip install "covey[{extra}]"')


def import_user_module(name_or_path: str) -> ModuleType:
    """Import a module by its dotted name, or by the path of a `.py` file.

    Raises:
        InputError: The module or file does not exist.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ENV_OVERRIDE_WARNING)  # an edited file registers its envs again
        if name_or_path.endswith(".py"):
            return import_in_working_directory(
                lambda: _import_file(Path(name_or_path).expanduser().resolve())
            )
        try:
            return import_in_working_directory(lambda: importlib.import_module(name_or_path))
        except ModuleNotFoundError as error:
            if not f"{name_or_path}.".startswith(f"{error.name}."):
                raise  # the module exists, and one of its imports failed
            raise InputError(
                f"there is no module {name_or_path!r}. For a file, write path/to/file.py:name"
            ) from None


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    # The name depends on the content, so that after an edit a notebook runs the same code as its new workers.
    module_name = FILE_MODULE_PREFIX + hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:16]
    if module_name not in sys.modules:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # so that the file can import its sibling modules
        module = ModuleType(module_name)
        module.__file__ = str(path)
        sys.modules[module_name] = module
        try:
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except BaseException:
            del sys.modules[module_name]
            raise
    return sys.modules[module_name]
