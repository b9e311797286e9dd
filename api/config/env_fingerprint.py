"""The identity of an env and its arguments, by which a resumed run notices that either has changed."""

import contextlib
import functools
import hashlib
import json
import os
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium
import jax
import numpy as np
from gymnasium.envs.registration import load_env_creator

from covey.config.argument_files import ArgumentFile, hash_argument_files
from covey.config.fingerprint import compute_fingerprint
from covey.core.code_locations import find_module_file, is_library_module
from covey.core.credentials import REDACTED, is_credential, redact_value
from covey.core.process_conditions import Conditions
from covey.core.pytree import unwrap_prng_keys
from covey.envs.code_dependencies import CodeDependencies
from covey.envs.factory import EnvFactory

DIGEST_SEPARATOR = "#"  # between an object's type and its hash, in `EnvFingerprint.kwargs`

_DIGEST_LENGTH = 16
_MAX_DEPTH = 100
_PICKLE_PROTOCOL = 4
_IMMUTABLE_TYPES = (int, float, complex, str, bytes, tuple, frozenset, np.generic, type, types.FunctionType)


class EnvFingerprint(NamedTuple):
    """What identifies an env at launch. Credentials do not affect it."""

    kwargs: str  # as JSON, in which any other object is the name of its type and a hash of its content
    conditions: Conditions  # hashes of its code and files, and the versions of the packages that it imports
    files: dict[str, ArgumentFile]  # that the arguments name, by their key in `conditions`


def compute_env_fingerprint(env_factory: EnvFactory) -> EnvFingerprint:
    """Fingerprint an env. Call it before any env is constructed, which may modify the arguments."""
    dependencies = CodeDependencies()
    dependencies.add_env(env_factory.env)
    describer = _ValueDescriber(dependencies)
    kwargs = json.dumps(describer.summarize_value(dict(env_factory.kwargs)))
    files = hash_argument_files(env_factory.kwargs)
    conditions = {key: file.sha256 for key, file in files.items()}
    if definition := _find_definition(env_factory.env):
        conditions["code/the env's definition"] = _hash_description(describer.describe_value(definition))
    return EnvFingerprint(kwargs, conditions | dependencies.get_conditions(), files)


def _find_definition(env: Any) -> list[Any] | None:
    """Return the objects that define an env where no source file does, as in a closure or in a script."""
    if not isinstance(env, str):
        return [env]
    if env.startswith("__main__:") and env.partition(":")[2] not in gymnasium.registry:
        with contextlib.suppress(AttributeError):  # the probe reports it
            return [load_env_creator(env)]
    spec = gymnasium.registry.get(env.removeprefix("__main__:"))
    if spec is None:
        return None
    entry_point: Any = spec.entry_point or spec.vector_entry_point
    if isinstance(entry_point, str) and entry_point.startswith("__main__:"):
        entry_point = _find_definition(entry_point)
    return [entry_point, spec.kwargs, spec.max_episode_steps, spec.additional_wrappers]


def _hash_description(description: Any) -> str:
    return hashlib.sha256(json.dumps(description).encode()).hexdigest()


class _ValueDescriber:
    """Converts values to JSON that depends on their content alone, and collects the modules of their code."""

    def __init__(self, dependencies: CodeDependencies) -> None:
        self._dependencies = dependencies
        self._ancestor_ids: list[int] = []
        self._digests_by_id: dict[int, tuple[Any, str]] = {}  # with the object, so that its id is not reused

    def summarize_value(self, value: Any) -> Any:
        """Return plain data unchanged except for credentials, and any other object as its type and hash."""
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, str):
            return redact_value(str(value))
        if type(value) not in (list, tuple, dict) or id(value) in self._ancestor_ids:
            return f"{type(value).__name__}{DIGEST_SEPARATOR}{self._compute_digest(value)}"
        self._ancestor_ids.append(id(value))
        summary = (
            self._summarize_items(value)
            if isinstance(value, dict)
            else list(map(self.summarize_value, value))
        )
        self._ancestor_ids.pop()
        return summary

    def describe_value(self, value: Any) -> Any:
        """Return the content of an object, in which other objects are summarized."""
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            array = np.asarray(unwrap_prng_keys(value), order="C")
            if array.dtype.hasobject:
                return self.summarize_value(array.tolist())
            content = array.reshape(-1).view(np.uint8)
            return [str(array.dtype), array.shape, hashlib.sha256(content.data).hexdigest()]
        if isinstance(value, bytes | bytearray):
            return hashlib.sha256(value).hexdigest()
        if isinstance(value, os.PathLike):
            return str(os.fspath(value))
        if isinstance(value, Mapping) or hasattr(type(value), "_asdict"):
            return self._summarize_items(value if isinstance(value, Mapping) else value._asdict())
        if isinstance(value, list | tuple):
            return [self.summarize_value(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(json.dumps(self.summarize_value(item)) for item in value)
        if isinstance(value, types.ModuleType):
            self._dependencies.add_module(value.__name__)
            return value.__name__
        if isinstance(value, functools.partial):
            return self.summarize_value([value.func, value.args, value.keywords])
        if isinstance(value, type | types.FunctionType):
            return self._describe_code(value)
        return self._describe_instance(value)

    def _summarize_items(self, mapping: Mapping[Any, Any]) -> dict[str, Any]:
        summaries = {}
        for key, entry in mapping.items():
            name = key if isinstance(key, str) else json.dumps(self.summarize_value(key))
            summaries[name] = REDACTED if is_credential(key, entry) else self.summarize_value(entry)
        return dict(sorted(summaries.items()))

    def _compute_digest(self, value: Any) -> str:
        if id(value) in self._ancestor_ids or len(self._ancestor_ids) > _MAX_DEPTH:
            return "0"
        if id(value) not in self._digests_by_id:
            self._ancestor_ids.append(id(value))
            self._digests_by_id[id(value)] = (
                value,
                _hash_description(self.describe_value(value))[:_DIGEST_LENGTH],
            )
            self._ancestor_ids.pop()
        return self._digests_by_id[id(value)][1]

    def _describe_code(self, value: Any) -> Any:
        """Describe a class or function. The hash of its module's source covers the globals that it uses."""
        module_name = str(value.__module__)
        self._dependencies.add_module(module_name)
        is_library = module_name != "__main__" and is_library_module(module_name)
        if not is_library and (module_name == "__main__" or find_module_file(module_name) is None):
            return compute_fingerprint(value)
        if isinstance(value, type):
            methods = [] if is_library else list(vars(value).values())
            # A method's mutable closure variables are the env's state, and not its definition.
            return [
                value.__qualname__,
                [
                    self._describe_function(method, _IMMUTABLE_TYPES)
                    for method in methods
                    if isinstance(method, types.FunctionType)
                ],
            ]
        if is_library and "<locals>" not in value.__qualname__:
            return [module_name, value.__qualname__]
        return self._describe_function(value, (object,))

    def _describe_function(self, function: types.FunctionType, closure_types: tuple[type, ...]) -> Any:
        variables = {}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # the cell is empty
                if isinstance(cell.cell_contents, closure_types):
                    variables[name] = cell.cell_contents
        arguments = [function.__defaults__, function.__kwdefaults__, variables]
        return [compute_fingerprint(function.__code__), self.summarize_value(arguments)]

    def _describe_instance(self, value: Any) -> Any:
        """Describe an object by what pickle would save of it, or by its attributes if pickle cannot."""
        try:
            reduction = value.__reduce_ex__(_PICKLE_PROTOCOL)
        except Exception:  # it is a lock, a connection or the like
            return self.summarize_value([type(value), getattr(value, "__dict__", None)])
        if isinstance(reduction, str):
            return reduction
        # The fourth and fifth parts are iterators over the items of a container.
        items = [list(iterator or ()) for iterator in reduction[3:5]]
        return self.summarize_value([type(value), *reduction[:3], items])
