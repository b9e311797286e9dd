"""The code on which an env depends: hashes of the user's source files, and versions of installed packages.

The results are conditions, as in `covey.core.process_conditions`. Nothing here imports the env's code.
"""

import ast
import functools
import hashlib
import importlib.util
import re
import sys
import types
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium

from covey.core.code_locations import find_module_file, is_library_file, is_library_module
from covey.core.imports import FILE_MODULE_PREFIX
from covey.core.process_conditions import Conditions, get_package_versions

_ENTRY_POINT = re.compile(r"([A-Za-z_][\w.]*):[A-Za-z_][\w./-]*")
_ROOT_KEY = "code/the env's module"  # the same for any name, since the module may move
_MAX_VISITED_OBJECTS = 2000


class _SourceSummary(NamedTuple):
    """What matters about a source file."""

    sha256: str  # of its syntax tree, without docstrings and without the block that runs it as a script
    imported_names: list[str]  # of possible modules. A relative name starts with dots


class CodeDependencies:
    """Collects the modules that an env uses, and those that the user's modules among them import."""

    def __init__(self) -> None:
        self._hashes: Conditions = {}
        self._package_names: set[str] = set()
        self._visited_modules: set[str] = set()

    def get_conditions(self) -> Conditions:
        """Return a hash of each of the user's modules, and the version of each installed package."""
        return self._hashes | self.get_versions()

    def get_versions(self) -> Conditions:
        """Return the version of each installed package."""
        return get_package_versions(self._package_names)

    def add_env(self, env: Any) -> None:
        """Add the module that defines the `env` setting, which is a name, a callable or a `JaxEnv`."""
        module_name = _get_defining_module(env)
        if module_name is None:
            return
        if module_name.endswith(".py"):
            self._add_source(_ROOT_KEY, Path(module_name).expanduser(), module_name="")
            return
        self.add_module(module_name)
        if module_name == "__main__" or is_library_module(module_name):
            self._hashes[_ROOT_KEY] = module_name.partition(".")[0]
        elif path := find_module_file(module_name):
            self._add_source(_ROOT_KEY, path, module_name)

    def add_module(self, module_name: str, directory: Path | None = None) -> None:
        """Add a module and its parent packages. One that is not on the import path may be in `directory`."""
        # A script holds much else besides its env, and the name of a file's module depends on its content.
        if module_name in ("", "__main__", *self._visited_modules) or module_name.startswith(
            FILE_MODULE_PREFIX
        ):
            return
        self._visited_modules.add(module_name)
        package_name = module_name.partition(".")[0]
        if package_name == "covey" or is_library_module(package_name):
            self._package_names.add(package_name)
            return
        self.add_module(module_name.rpartition(".")[0], directory)
        path = find_module_file(module_name) or _find_sibling_file(module_name, directory)
        if path is not None and is_library_file(path):  # it is in a namespace package
            self._package_names.add(package_name)
        elif path is not None:
            self._add_source(f"code/{module_name}", path, module_name)

    def add_open_envs(self, holder: Any) -> None:
        """Add the modules of the envs and wrappers that one of Covey's objects holds, at any depth."""
        queue = deque([holder])
        visited_ids: set[int] = set()
        while queue and len(visited_ids) < _MAX_VISITED_OBJECTS:
            value = queue.popleft()
            if id(value) in visited_ids:
                continue
            visited_ids.add(id(value))
            is_env = callable(getattr(type(value), "step", None))
            if is_env:
                self._add_env_object(value)
            if isinstance(value, list | tuple):
                queue.extend(value[:1])  # the envs of a batch are alike
            elif isinstance(value, dict):
                queue.extend(entry for entry in value.values() if hasattr(type(entry), "step"))
            elif is_env or type(value).__module__.startswith("covey."):
                queue.extend(getattr(value, "__dict__", {}).values())

    def _add_env_object(self, env: Any) -> None:
        """Add the modules of an env's classes, and the packages that those modules and its attributes use."""
        members = list(getattr(env, "__dict__", {}).values())
        for cls in type(env).__mro__:
            self.add_module(cls.__module__)
            is_standard = cls.__module__.partition(".")[0] in sys.stdlib_module_names
            if is_library_module(cls.__module__) and not is_standard:
                members += getattr(sys.modules.get(cls.__module__), "__dict__", {}).values()
        for member in members:
            if isinstance(member, types.ModuleType):
                self.add_module(member.__name__)
            else:
                self.add_module(str((member if isinstance(member, type) else type(member)).__module__))

    def _add_source(self, key: str, path: Path, module_name: str) -> None:
        if not path.is_file():  # it may exist only on the workers
            return
        summary = _summarize_source(path.read_bytes())
        self._hashes[key] = summary.sha256
        package_name = module_name if path.stem == "__init__" else module_name.rpartition(".")[0]
        for name in summary.imported_names:
            if name.startswith("."):
                try:
                    name = importlib.util.resolve_name(name, package_name)
                except ImportError:  # the import would fail too
                    continue
            self.add_module(name, path.parent)


def _get_defining_module(env: Any) -> str | None:
    """Return the name or file path of the module that defines an env, or None if that is not known."""
    if isinstance(env, functools.partial):
        return _get_defining_module(env.func)
    if not isinstance(env, str):
        return getattr(env, "__module__", None)
    if ":" in env:
        return env.rpartition(":")[0]
    spec = gymnasium.registry.get(env)
    entry_point = spec and (spec.entry_point or spec.vector_entry_point)
    return _get_defining_module(entry_point) if entry_point else None


def _find_sibling_file(module_name: str, directory: Path | None) -> Path | None:
    """Find a module beside the file that imports it, whose directory joins the import path only later."""
    if directory is None:
        return None
    stem = directory.joinpath(*module_name.split("."))
    return next((path for path in (stem / "__init__.py", stem.with_suffix(".py")) if path.is_file()), None)


@functools.lru_cache(maxsize=256)
def _summarize_source(content: bytes) -> _SourceSummary:
    try:
        tree = ast.parse(content)
    except SyntaxError, ValueError:  # it is a compiled extension, or fails when it is imported
        return _SourceSummary(hashlib.sha256(content).hexdigest(), [])
    tree.body = [statement for statement in tree.body if not _is_script_block(statement)]
    imported_names = []
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [statement for statement in body if not _is_docstring(statement)]
        imported_names += _get_imported_names(node)
    return _SourceSummary(hashlib.sha256(ast.dump(tree).encode()).hexdigest(), imported_names)


def _get_imported_names(node: ast.AST) -> list[str]:
    match node:
        case ast.Import(names=aliases):
            return [alias.name for alias in aliases]
        case ast.ImportFrom(module=module_name, names=aliases, level=level):
            base_name = "." * level + (module_name or "")
            prefix = f"{base_name}." if module_name else base_name
            return [base_name, *(prefix + alias.name for alias in aliases if alias.name != "*")]
        case ast.Call(func=function, args=[ast.Constant(value=str(name)), *_]):
            return [name] if ast.unparse(function).endswith(("import_module", "__import__")) else []
        case ast.Constant(value=str(text)) if match := _ENTRY_POINT.fullmatch(text):
            return [match[1]]
    return []


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _is_script_block(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.If) or statement.orelse:
        return False
    return ast.unparse(statement.test) == "__name__ == '__main__'"
