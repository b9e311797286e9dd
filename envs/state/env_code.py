"""Finding the classes, functions and module globals that an env's own code refers to."""

import dis
import enum
import functools
import inspect
import sys
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from covey.core.imports import FILE_MODULE_PREFIX

# Their classes and modules keep no state of an env, so they are not scanned.
_FRAMEWORK_PACKAGES = frozenset({"covey", "gymnasium", "pettingzoo", "ale_py"})
_INSTALLATION_DIRECTORIES = frozenset({"site-packages", "dist-packages"})
_CLASS_MACHINERY_NAMES = frozenset({"_abc_impl", "_is_protocol", "_is_runtime_protocol"})
_CACHE_WRAPPER_TYPE = type(functools.cache(abs))
_GLOBAL_OPCODES = frozenset({"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL"})


class ModuleGlobals(NamedTuple):
    """The globals of one module that the env's code names."""

    namespace: dict[str, Any]
    names: set[str]


class EnvCode:
    """The result of a static scan of an env's code, which excludes frameworks and unrelated libraries.

    Attributes:
        classes: The classes that the code defines or names, by `get_qualified_name`.
        modules: The globals that it reads or writes, by module.
        nested_functions: The code and globals of its lambdas and inner functions, by `get_function_name`.
        identifiers: Every attribute name, global name and string constant in it.
    """

    def __init__(self) -> None:
        self.classes: dict[str, type] = {}
        self.modules: dict[str, ModuleGlobals] = {}
        self.nested_functions: dict[str, tuple[CodeType, dict[str, Any]]] = {}
        self.identifiers: set[str] = set()
        self.code_objects: list[CodeType] = []
        self._env_packages: set[str] = set()
        self._visited: dict[int, Any] = {}

    def add_env_package(self, cls: type) -> None:
        """Count the installed package that defines the env or wrapper class `cls` as the env's code."""
        package = cls.__module__.partition(".")[0]
        if package not in _FRAMEWORK_PACKAGES:
            self._env_packages.add(package)

    def is_env_module(self, module_name: str) -> bool:
        """Return whether the module is the user's, or belongs to the package of an env class."""
        return module_name.partition(".")[0] in self._env_packages or _is_user_module(module_name)

    def scan(self, roots: Iterable[Any]) -> bool:
        """Add everything that the classes and functions in `roots` refer to. Return whether that was new."""
        initial_size = self._count_findings()
        pending = list(roots)
        held_modules = [
            root for root in pending if type(root) is ModuleType and self.is_env_module(root.__name__)
        ]
        while pending:
            value = pending.pop()
            if id(value) not in self._visited and (callable(value) or inspect.isdatadescriptor(value)):
                self._visited[id(value)] = value
                pending.extend(self._visit(value))
        for module in held_modules:  # as in `self.config = config`, after which any code may read it
            self._record_names(vars(module), self.identifiers.intersection(vars(module)))
        return self._count_findings() > initial_size

    def find_class(self, qualified_name: str) -> type | None:
        """Return a class of the env's code by its name, without importing anything."""
        if qualified_name in self.classes:
            return self.classes[qualified_name]
        for module in self.modules.values():
            for value in list(module.namespace.values()):
                is_env_class = issubclass(type(value), type) and self.is_env_module(str(value.__module__))
                if is_env_class and get_qualified_name(value) == qualified_name:
                    return value
        return None

    def _count_findings(self) -> int:
        global_count = sum(len(module.names) for module in self.modules.values())
        return len(self.code_objects) + len(self.classes) + global_count

    def _visit(self, value: Any) -> list[Any]:
        """Record one callable, and return the values that it refers to."""
        cls = type(value)
        if issubclass(cls, type):
            return self._visit_class(value)
        if cls is FunctionType:
            return self._visit_function(value)
        if cls is MethodType:
            return [value.__func__]
        if cls is functools.partial:
            return [value.func, *value.args, *value.keywords.values()]
        if cls is property:
            return [value.fget, value.fset]
        return [cls, inspect.getattr_static(value, "__wrapped__", None)]

    def _visit_class(self, cls: type) -> list[Any]:
        if hasattr(cls, "step") and hasattr(cls, "reset"):
            self.add_env_package(cls)
        if not self.is_env_module(str(cls.__module__)):
            return []
        self.classes.setdefault(get_qualified_name(cls), cls)
        return [*cls.__bases__, *map(_unwrap_descriptor, vars(cls).values())]

    def _visit_function(self, function: FunctionType) -> list[Any]:
        # Even a library's closure is followed, since it may be a decorator or a constructor around user code.
        referents = list(read_closure(function).values())
        namespace = function.__globals__
        if not self.is_env_module(namespace.get("__name__", "")):
            return referents
        for code in _iterate_nested_code(function.__code__):
            self.code_objects.append(code)
            self.identifiers.update(code.co_names)
            self.identifiers.update(constant for constant in code.co_consts if type(constant) is str)
            if code is not function.__code__:
                self.nested_functions[get_function_name(code, namespace)] = (code, namespace)
            global_names, imported_names = _find_global_names(code)
            referents += self._add_globals(namespace, global_names, code)
            for module in filter(None, map(sys.modules.get, imported_names)):
                referents += self._add_module_attributes(module, code, set())
        return referents

    def _add_globals(self, namespace: dict[str, Any], names: Iterable[str], code: CodeType) -> list[Any]:
        values = self._record_names(namespace, names)
        for module in [value for value in values if type(value) is ModuleType]:
            values += self._add_module_attributes(module, code, set())
        return values

    def _add_module_attributes(self, module: ModuleType, code: CodeType, visited: set[int]) -> list[Any]:
        """Record the attributes of `module` that `code` may access, as in `config.level`."""
        if id(module) in visited or not self.is_env_module(module.__name__):
            return []
        visited.add(id(module))
        values = self._record_names(vars(module), code.co_names)
        for submodule in [value for value in values if type(value) is ModuleType]:
            values += self._add_module_attributes(submodule, code, visited)
        return values

    def _record_names(self, namespace: dict[str, Any], names: Iterable[str]) -> list[Any]:
        module_name = _get_stable_module_name(namespace.get("__name__", ""))
        while module_name in self.modules and self.modules[module_name].namespace is not namespace:
            module_name += "'"  # functions that were pickled by value may have separate globals
        public_names = sorted(name for name in names if not name.startswith("__"))
        self.modules.setdefault(module_name, ModuleGlobals(namespace, set())).names.update(public_names)
        return [namespace[name] for name in public_names if name in namespace]


def get_qualified_name(cls: type) -> str:
    """Return the name by which a snapshot refers to `cls`. It is the same in every process."""
    return f"{_get_stable_module_name(str(cls.__module__))}:{cls.__qualname__}"


def get_function_name(code: CodeType, namespace: dict[str, Any]) -> str:
    """Return the name by which a snapshot refers to a function with this code and these globals."""
    name = f"{_get_stable_module_name(namespace.get('__name__', ''))}:{code.co_qualname}"
    if code.co_name != "<lambda>":
        return name
    # A lambda is identified by its content, since its position changes when the file is reformatted.
    return f"{name}@{zlib.crc32(repr(_describe_constant(code)).encode())}"


def _describe_constant(value: Any) -> Any:
    """Return a form of a code object or a constant whose `repr` is the same in every process."""
    if type(value) is CodeType:
        constants = list(map(_describe_constant, value.co_consts))
        return value.co_code, value.co_names, value.co_varnames, value.co_freevars, constants
    return sorted(map(repr, value)) if type(value) is frozenset else value


def select_constructor_state(constructor: Any) -> Any:
    """Return `constructor`, or for a bound method, its function and the attributes of `self` that it names.

    The rest of that object is unrelated to the env, and may be where a callback keeps its own state.
    """
    if type(constructor) is not MethodType or type(constructor.__func__) is not FunctionType:
        return constructor
    function = constructor.__func__
    names = sorted({name for code in _iterate_nested_code(function.__code__) for name in code.co_names})
    return (function, *(inspect.getattr_static(constructor.__self__, name, None) for name in names))


def read_closure(function: FunctionType) -> dict[str, Any]:
    """Return the values of the function's free variables that are bound, by name."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        try:
            values[name] = cell.cell_contents
        except ValueError:
            continue
    return values


def read_class_attributes(cls: type) -> dict[str, Any]:
    """Return the attributes of `cls` itself that may hold state, including its plain functions."""
    if issubclass(cls, enum.Enum):
        return {}
    return {
        name: value
        for name, value in sorted(vars(cls).items())
        if not (name in _CLASS_MACHINERY_NAMES or (name.startswith("__") and name != "__init__"))
        and (type(value) is FunctionType or is_user_cache(value) or not hasattr(type(value), "__get__"))
    }


def is_user_cache(value: Any) -> bool:
    """Return whether `value` is a user's function under `functools.cache`, whose results may be state."""
    return type(value) is _CACHE_WRAPPER_TYPE and _is_user_module(str(getattr(value, "__module__", "")))


def _unwrap_descriptor(member: Any) -> Any:
    if type(member) in (staticmethod, classmethod):
        return member.__func__
    return member.func if type(member) is functools.cached_property else member


def _iterate_nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _iterate_nested_code(constant)


@functools.lru_cache(maxsize=4096)
def _find_global_names(code: CodeType) -> tuple[list[str], list[str]]:
    """Return the globals that `code` accesses, and the modules that it imports."""
    instructions = list(dis.get_instructions(code))
    global_names = [entry.argval for entry in instructions if entry.opname in _GLOBAL_OPCODES]
    return global_names, [entry.argval for entry in instructions if entry.opname == "IMPORT_NAME"]


@functools.cache
def _is_user_module(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    if not package or package in _FRAMEWORK_PACKAGES or package in sys.stdlib_module_names:
        return False
    if package == "__main__" or package.startswith(FILE_MODULE_PREFIX):
        return True
    path = getattr(sys.modules.get(module_name) or sys.modules.get(package), "__file__", None) or ""
    return _INSTALLATION_DIRECTORIES.isdisjoint(Path(path).parts)


def _get_stable_module_name(module_name: str) -> str:
    """Replace the name of a module that was imported by path, which changes when its file is moved."""
    if not module_name.startswith(FILE_MODULE_PREFIX):
        return module_name
    return Path(getattr(sys.modules.get(module_name), "__file__", None) or "env").stem
