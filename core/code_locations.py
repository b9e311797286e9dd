"""Locating modules without importing them, and distinguishing a user's code from installed libraries."""

import functools
import importlib.metadata
import importlib.util
import re
import sys
from importlib.machinery import PathFinder
from pathlib import Path

_LIBRARY_DIRECTORY = re.compile(r"/(site-packages|dist-packages|lib(64)?/python\d[\d.]*t?)/")
_COVEY_PACKAGES = ("covey", "covey.core", "covey.distributed", "covey.envs", "covey.learners")


def find_module_file(module_name: str) -> Path | None:
    """Return the file from which a module is or would be imported, or None if there is no such file.

    Unlike `importlib.util.find_spec`, this does not import the module's parent packages.
    """
    if file_name := getattr(sys.modules.get(module_name), "__file__", None):
        return Path(file_name).absolute()
    package_name, *submodule_names = module_name.split(".")
    try:
        spec = importlib.util.find_spec(package_name)
    except ValueError, ImportError:  # the name is empty, or is that of a module without a spec
        return None
    for name in submodule_names:
        if spec is None or spec.submodule_search_locations is None:
            return None
        spec = PathFinder.find_spec(name, list(spec.submodule_search_locations))
    if spec is None or not spec.has_location or spec.origin is None:
        return None
    return Path(spec.origin).absolute()


def is_library_file(path: Path) -> bool:
    """Return whether `path` is part of Python, of an installed package, or of Covey."""
    path = path.resolve()
    if _LIBRARY_DIRECTORY.search(str(path)):
        return True
    return any(path.is_relative_to(directory) for directory in _get_covey_directories())


def is_library_module(module_name: str) -> bool:
    """Return whether a module is part of Python, of an installed package, or of Covey."""
    if module_name.partition(".")[0] == "covey":
        return True
    path = find_module_file(module_name)
    if path is None:
        return module_name.partition(".")[0] in sys.stdlib_module_names
    return is_library_file(path)


def find_distribution(module_name: str) -> importlib.metadata.Distribution | None:
    """Return the installed distribution that provides a module, or None if there is none."""
    package_name = module_name.partition(".")[0]
    if not package_name or package_name in sys.stdlib_module_names:
        return None
    for distribution in importlib.metadata.distributions(name=package_name):
        return distribution
    return _find_distribution_by_files(package_name)


@functools.cache
def _find_distribution_by_files(package_name: str) -> importlib.metadata.Distribution | None:
    """Search the lists of installed files. `packages_distributions` would take seconds to parse them all."""
    for distribution in importlib.metadata.distributions():
        file_list = f"\n{distribution.read_text('RECORD')}"
        if f"\n{package_name}/" in file_list or f"\n{package_name}." in file_list:
            return distribution
    return None


@functools.cache
def _get_covey_directories() -> list[Path]:
    """Return the directories of Covey's source, which an editable install keeps outside site-packages."""
    package_files = [find_module_file(name) for name in _COVEY_PACKAGES]
    return [path.resolve().parent for path in package_files if path is not None]
