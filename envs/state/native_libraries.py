"""Finding the native libraries that an env's code calls, whose global variables no snapshot can read."""

import sys
from importlib.machinery import EXTENSION_SUFFIXES
from types import ModuleType
from typing import Any

from covey.envs.state.env_code import EnvCode

_LOADER_NAMES = frozenset({"CDLL", "PyDLL", "cdll", "pydll", "LoadLibrary", "load_library", "dlopen"})


def find_native_libraries(code: EnvCode) -> list[str]:
    """Return a label for each such library.

    A library of which the code uses only classes is left out, since their instances are compared. So are the
    extension modules of the standard library, and those inside packages other than the env's, such as NumPy.
    """
    values = [namespace.get(name) for namespace, names in code.modules.values() for name in names]
    values += map(sys.modules.get, code.identifiers)  # which a function imports
    labels = {"a library that the env loads"} if code.identifiers & _LOADER_NAMES else set()
    for value in values:
        if type(value) is ModuleType:
            module = value
            members = [vars(module)[name] for name in code.identifiers.intersection(vars(module))]
        elif _is_function(value):
            module = sys.modules.get(str(getattr(value, "__module__", None)), sys)
            members = [value]
        else:
            continue
        if _is_own_extension(module, code) and any(map(_is_function, members)):
            labels.add(f"the extension module {module.__name__}")
    return sorted(labels)


def _is_function(value: Any) -> bool:
    return callable(value) and not issubclass(type(value), type)


def _is_own_extension(module: ModuleType, code: EnvCode) -> bool:
    """Return whether `module` is native, and is the env's code or a whole library, as PyBullet is."""
    name = module.__name__
    is_native = str(vars(module).get("__file__")).endswith(tuple(EXTENSION_SUFFIXES))
    is_separate_library = "." not in name and name not in sys.stdlib_module_names
    return is_native and (is_separate_library or code.is_env_module(name))
