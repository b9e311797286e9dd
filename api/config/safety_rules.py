"""The rules for what a run's config.toml may name, since someone else may have written it.

Each `find_*_problem` function returns a phrase that says why a value is unsafe, or None if it is safe. A
module is imported only after its location has been found to be safe.
"""

import contextlib
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from covey.core.code_locations import find_distribution, find_module_file, is_library_file, is_library_module
from covey.core.import_guard import find_enclosing_run_directory
from covey.core.imports import import_user_module
from covey.envs.base.seeding import preserve_global_rng
from covey.envs.vector.env_calls import wrap_env_errors

_ENV_PACKAGES = ("gymnasium", "pettingzoo", "ale_py", "gymnax", "brax", "mujoco_playground")
_ENV_BASE_CLASSES = {
    "gymnasium": ("Env", "VectorEnv", "FuncEnv"),
    "pettingzoo": ("ParallelEnv", "AECEnv"),
    "covey": ("JaxEnv",),
    "gymnax": ("Environment",),
    "brax": ("Env",),
    "mujoco_playground": ("MjxEnv",),
}
_PETTINGZOO_FACTORY_NAMES = ("parallel_env", "env", "raw_env")
# Their members compute on arrays, and have no side effects.
_NUMERICAL_MODULES = ("covey.learners", "jax.nn", "jax.numpy", "optax", "flax.linen", "equinox.nn")
_SYSTEM_DIRECTORIES = ("/bin", "/etc", "/lib", "/sbin", "/usr")
_PROCESS_DIRECTORIES = ("/dev/fd", "/proc")  # these reach any file without its absolute path
_OBJECT_STORE_PROTOCOLS = ("file", "s3", "s3a", "gs", "gcs", "az", "abfs", "memory")
_RUN_FILE_PATTERNS = ("config.toml", "metrics.jsonl", "*.safetensors", "checkpoints/*")
_MAX_UNPACKING_SECONDS = 60.0  # between the arrival of a run's file and that of code from the same archive
_MIN_LAUNCH_SECONDS = 1.0  # between the last change of a user's code and the first file of a new run
_ARRIVED_WITH_RUN = "that was unpacked or copied together with the run"

_REQUIREMENT_NAME = re.compile(r"[\w.-]+")
_FILE_REFERENCE = re.compile(r"(.+\.py)(:[\w./-]+)?")
_MODULE_REFERENCE = re.compile(r"([A-Za-z_][\w.]*):[A-Za-z_][\w./-]*|([A-Za-z_][\w.]*)\.[A-Za-z_]\w*")
_SOURCE_CODE = re.compile(r"[\w\]]\(|\b(eval|exec|open|__import__)\s+\(|\bimport\s|\blambda\b.*:|\$[({]|`")
_EXECUTABLE_FILE = re.compile(r"\.(pyc|pkl|pickle|dill|joblib|pt|pth|so|dylib|sh|exe|x86_64)$")
_COMMAND_KEY = re.compile(r"(^|_)(cmd|command|script|exe|executable|binary|shell)($|_)", re.IGNORECASE)


def locate_reference(reference: str) -> Path | None:
    """Return the file that `file.py:name` or `module:name` would import, or None if there is none."""
    module_name = reference.rpartition(":")[0]
    if not module_name.endswith(".py"):
        return find_module_file(module_name)
    path = Path(module_name).expanduser().absolute()
    return path if path.is_file() else None


def is_in_run_directory(path: Path, run_directory: Path) -> bool:
    """Return whether `path` is in or relative to `run_directory`, or is in another run's directory."""
    return (
        path.absolute().is_relative_to(run_directory.absolute())
        or path.resolve().is_relative_to(run_directory.resolve())
        or find_enclosing_run_directory(path) is not None
    )


def find_reference_problem(role: str, reference: str, path: Path | None, run_directory: Path) -> str | None:
    """Check a reference to code outside any run directory, whose file is `path` if it has one."""
    module_name, _, object_name = reference.rpartition(":")
    if path is None or is_library_file(path):
        if role != "env":
            is_safe = role != "callback" and module_name in _NUMERICAL_MODULES
            return None if is_safe else "which is not in a file of your own"
        if not _is_env_library(module_name):
            return "which is neither in a file of your own nor in a library of envs"
    elif not _is_owned_by_user(path):
        return "which is not in a file of your own"
    elif _has_arrived_with_run(module_name, path, run_directory):
        return f"which is in a file {_ARRIVED_WITH_RUN}"

    with preserve_global_rng(), wrap_env_errors(reference, "while being imported"):
        value = getattr(import_user_module(module_name), object_name, None)
    if value is None or (role == "env" and not callable(value)):
        return None  # only a registered id remains
    if role == "env" and (_is_env_class(value) or _is_pettingzoo_factory(module_name, object_name, value)):
        return None
    if path is None or is_library_file(path):
        return "which is not a registered id, an env class or a PettingZoo factory"
    if _is_imported_from_library(value) and not (role != "env" and _is_numerical(value)):
        return "which that file only imports from a library"
    return None


def find_argument_problem(name: str, value: Any, run_directory: Path) -> str | None:
    """Check an env argument, which the env may import, evaluate, unpickle or execute."""
    if isinstance(value, Mapping):
        items = [*value.items(), *(("", key) for key in value)]
    elif isinstance(value, list | tuple):
        items = [(name, item) for item in value if isinstance(item, str | list | tuple | Mapping)]
    else:
        return _find_text_problem(name, value, run_directory) if isinstance(value, str) and value else None
    problems = (find_argument_problem(item_name, item, run_directory) for item_name, item in items)
    return next(filter(None, problems), None)


def find_location_problem(location: str) -> str | None:
    """Check the path or URL of an input. Some fsspec protocols unpickle, run programs or call any host."""
    protocol, separator, _ = location.partition("://")
    if "::" in location or (separator and protocol not in _OBJECT_STORE_PROTOCOLS):
        return "which is neither a local path nor in an object store"
    return None


def _find_text_problem(name: str, text: str, run_directory: Path) -> str | None:
    if _SOURCE_CODE.search(text) or _COMMAND_KEY.search(name):
        return "which may be code or a command"
    path = None
    if match := _FILE_REFERENCE.fullmatch(text):
        module_name = match[1]
        path = Path(module_name).absolute()
    elif match := _MODULE_REFERENCE.fullmatch(text):
        module_name = match[1] or match[2]
        if is_library_module(module_name.partition(".")[0]):
            return "which names code in a library"
        path = find_module_file(module_name)
    if path and (is_library_file(path) or is_in_run_directory(path, run_directory)):
        return "which names code that is not your own"
    if path and path.is_file() and _has_arrived_with_run(module_name, path, run_directory):
        return f"which names code {_ARRIVED_WITH_RUN}"
    if _EXECUTABLE_FILE.search(text):
        return "which names a file that can hold code"
    path = Path(os.path.expanduser(text.removeprefix("file://")))  # noqa: PTH111 (it never raises)
    if os.path.lexists(path) and is_in_run_directory(path, run_directory):
        return "which names a file in a run directory"
    return None


def _is_owned_by_user(path: Path) -> bool:
    """Return whether a file is in the user's project, or else belongs to the user and not to the system."""
    if any(path.is_relative_to(directory) for directory in _PROCESS_DIRECTORIES):
        return False
    path = path.resolve()
    project_directories = {Path(entry).resolve() for entry in ["", *sys.path]} - {Path("/")}
    if any(path.is_relative_to(directory) for directory in project_directories):
        return True
    is_system_file = any(path.is_relative_to(directory) for directory in _SYSTEM_DIRECTORIES)
    return path.stat().st_uid == os.getuid() and not is_system_file


def _has_arrived_with_run(module_name: str, path: Path, run_directory: Path) -> bool:
    """Return whether importing the module at `path` would run a file that was created together with the run.

    An archive sets a file's modification time, but not its status change time, which is when it was unpacked.
    """
    config_path = run_directory / "config.toml"
    if not config_path.is_file():  # the run is at a URL
        return False
    config_status = config_path.stat()
    may_be_original = abs(config_status.st_ctime - config_status.st_mtime) < _MIN_LAUNCH_SECONDS
    max_seconds = _MIN_LAUNCH_SECONDS if may_be_original else _MAX_UNPACKING_SECONDS
    run_times = []
    for pattern in _RUN_FILE_PATTERNS:
        for run_file in run_directory.glob(pattern):
            with contextlib.suppress(OSError):  # a running job replaces its checkpoints
                run_times.append(run_file.lstat().st_ctime)

    package_count = 0 if module_name.endswith(".py") else module_name.count(".") + (path.stem == "__init__")
    paths = [path, *(directory / "__init__.py" for directory in path.parents[:package_count])]
    imported_files = {
        getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())
    }
    new_paths = [
        file
        for file in paths
        if file.is_file() and imported_files.isdisjoint(map(str, (file, file.resolve())))
    ]
    return any(abs(file.stat().st_ctime - time) < max_seconds for file in new_paths for time in run_times)


def _is_env_library(module_name: str) -> bool:
    """Return whether a module is public, and in an env library or in a package that requires one."""
    if module_name.endswith(".py") or "__main__" in module_name:
        return False
    package_name = module_name.partition(".")[0]
    if package_name == "covey":
        return f"{module_name}.".startswith("covey.envs.")
    return package_name in _ENV_PACKAGES or _requires_any(module_name, _ENV_PACKAGES)


def _requires_any(module_name: str, package_names: tuple[str, ...]) -> bool:
    distribution = find_distribution(module_name)
    for requirement in (distribution and distribution.requires) or []:
        match = _REQUIREMENT_NAME.match(requirement)
        if match and match[0].lower().replace("-", "_") in package_names and "extra" not in requirement:
            return True
    return False


def _is_env_class(value: Any) -> bool:
    return isinstance(value, type) and any(
        base.__name__ in _ENV_BASE_CLASSES.get(base.__module__.partition(".")[0], ())
        for base in value.__mro__
    )


def _is_pettingzoo_factory(module_name: str, object_name: str, value: Any) -> bool:
    if object_name not in _PETTINGZOO_FACTORY_NAMES:
        return False
    source_name = str(getattr(value, "__module__", module_name))
    return source_name.partition(".")[0] == "pettingzoo" or _requires_any(source_name, ("pettingzoo",))


def _is_imported_from_library(value: Any) -> bool:
    """Return whether `value` is a library's function or class, as opposed to an object built from those."""
    qualified_name = getattr(value, "__qualname__", None)
    if not isinstance(qualified_name, str) or "<locals>" in qualified_name:
        return False
    return is_library_module(getattr(value, "__module__", None) or "builtins")


def _is_numerical(value: Any) -> bool:
    name = getattr(value, "__name__", "")
    return any(getattr(sys.modules.get(module), name, None) is value for module in _NUMERICAL_MODULES)
