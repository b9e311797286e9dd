"""Fingerprints: hashes of a user's class or function that ignore comments, formatting and unrelated code.

Checkpoints and policy files store fingerprints, so the hashed structure is part of the stored format. Even a
list in place of a tuple changes it.
"""

import contextlib
import copy
import dataclasses
import dis
import functools
import hashlib
import inspect
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from covey.core.setting_types import collect_stored_defaults

# A class or function of Covey's is hashed by name, when user code refers to it or inherits from it. This maps
# the current `__qualname__` of each public one to the literal that is hashed. After a rename, change the key
# and keep the value, or runs with user code can no longer be resumed. An instance of a public dataclass or
# NamedTuple is hashed by the values of its fields, so their order must not change either.
FINGERPRINT_NAMES = {
    # covey
    "EnvError": "EnvError",
    "InputError": "InputError",
    "Moment": "Moment",
    "Plan": "Plan",
    "Policy": "Policy",
    "Pool": "Pool",
    "Run": "Run",
    "RunError": "RunError",
    "StatusReport": "StatusReport",
    "check": "check",
    "debug": "debug",
    "evaluate": "evaluate",
    "export": "export",
    "get_status": "get_status",
    "load": "load",
    "minimize": "minimize",
    "plan": "plan",
    "record": "record",
    "report": "report",
    "resume": "resume",
    "train": "train",
    # covey.distributed
    "Prefetcher": "Prefetcher",
    "ReplayMemory": "ReplayMemory",
    "TransitionMemory": "TransitionMemory",
    # covey.envs
    "Atari": "Atari",
    "AutoReset": "AutoReset",
    "EnvFactory": "EnvSource",
    "FrameStack": "FrameStack",
    "Functional": "Functional",
    "JaxEnv": "JaxEnv",
    "Step": "Step",
    "Transition": "Transition",
    # covey.learners
    "APG": "APG",
    "BC": "BC",
    "DQN": "DQN",
    "IMPALA": "IMPALA",
    "IQL": "IQL",
    "PPO": "PPO",
    "SAC": "SAC",
    "ActionDistribution": "ActionDistribution",
    "Algorithm": "Algorithm",
    "BatchSpec": "BatchSpec",
    "Decision": "Decision",
    "Gradients": "Gradients",
    "Inputs": "Inputs",
    "Learner": "Learner",
    "Logged": "Logged",
    "NetworkSettings": "NetworkSettings",
    "Newest": "Newest",
    "PolicyInterface": "Actor",
    "Replay": "Replay",
    "RewardNormalizer": "RewardNormalizer",
    "gae": "gae",
    "gradient": "gradient",
    # The `Settings` attributes of the algorithms, and the results of `NetworkSettings.head`
    "NoSettings": "NoSettings",
    "Settings": "Settings",
    "MLP": "MLP",
    "NetworkWithHead": "Topped",
    "UserNetwork": "Model",
}

_PYTHON_TAG = sys.implementation.cache_tag
_HASHED_SPECIAL_METHODS = ("__init__", "__post_init__", "__call__")
_LIBRARY_PACKAGES = frozenset({"covey", "jax", "flax", "equinox", *sys.stdlib_module_names})


def compute_fingerprint(value: Any) -> str:
    """Hash an object, and the user code and data that it refers to, stopping at installed libraries.

    Returns:
        The Python version's tag and a SHA-256 digest, as in `cpython-314:9f86...`.
    """
    # For an (init, apply) pair, use the package of init.
    root = value[0] if isinstance(value, tuple | list) and value else value
    root_package = getattr(root, "__module__", "").partition(".")[0]
    description = _CodeDescriber(root_package).describe_value(value)
    return f"{_PYTHON_TAG}:{hashlib.sha256(repr(description).encode()).hexdigest()}"


def are_fingerprints_comparable(first: str, second: str) -> bool:
    """Return whether both are from one Python version. Each version compiles the same source differently."""
    return first.partition(":")[0] == second.partition(":")[0]


class _CodeDescriber:
    """A traversal that converts an object graph to nested lists of primitives with a deterministic `repr`."""

    def __init__(self, root_package: str) -> None:
        self._root_package = root_package  # counts as user code even if it is installed
        self._visit_indices: dict[int, int] = {}  # by object id
        self._visited: list[Any] = []  # keeps the objects alive, so that their ids are not reused

    def describe_value(self, value: Any) -> Any:
        """Describe `value`. An object that was already visited becomes a back-reference."""
        if value is None or isinstance(value, int | float | str | bytes):
            return value
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            if not isinstance(value.dtype, np.dtype) or value.dtype.hasobject:
                return None
            return hashlib.sha256(np.asarray(value).tobytes()).hexdigest()
        # The compiler merges equal tuples and slices across a file, so their identity must not count.
        if not isinstance(value, tuple | slice):
            if id(value) in self._visit_indices:
                return "again", self._visit_indices[id(value)]
            self._visit_indices[id(value)] = len(self._visited)
            self._visited.append(value)
        return [self.describe_value(child) for child in self._iterate_children(value)]

    def _iterate_children(self, value: Any) -> Iterator[Any]:
        if isinstance(value, tuple | list):
            yield from value
        elif isinstance(value, dict):
            yield from value.items()
        elif isinstance(value, set | frozenset):
            yield from sorted(repr(item) for item in value if isinstance(item, int | float | str))
        elif isinstance(value, types.CodeType):
            yield from _iterate_instructions(value)
        elif isinstance(value, slice):
            yield from (value.start, value.stop, value.step)
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, types.MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, property | functools.cached_property | staticmethod | classmethod):
            for attribute in ("fget", "func", "__func__"):
                yield getattr(value, attribute, None)
        elif isinstance(value, type) and self._is_user_module(value.__module__):
            yield value.__bases__
            yield [
                (name, _get_format_1_initializer(value) if name == "__init__" else member)
                for name, member in vars(value).items()
                if not name.startswith("__") or name in _HASHED_SPECIAL_METHODS
            ]
        elif inspect.isfunction(value):
            yield from self._iterate_function_children(value)
        elif isinstance(value, types.SimpleNamespace):
            yield vars(value)
        elif hasattr(value, "__qualname__") or hasattr(value, "__wrapped__"):
            # A library's class, or a function that `jit`, `custom_vjp` or `custom_jvp` has wrapped.
            yield _get_fingerprint_name(value)
            for attribute in ("__wrapped__", "fwd", "bwd", "jvp"):
                yield getattr(value, attribute, None)
        elif dataclasses.is_dataclass(value):
            yield type(value)
            added_names = collect_stored_defaults(type(value))
            yield [
                getattr(value, field.name, None)
                for field in dataclasses.fields(value)
                if field.name not in added_names or getattr(value, field.name) != field.default
            ]
        else:
            yield type(value)
            yield getattr(value, "__dict__", None) if self._is_user_module(type(value).__module__) else False

    def _iterate_function_children(self, function: Any) -> Iterator[Any]:
        namespace = function.__globals__
        if self._is_user_module(namespace.get("__name__")):
            yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
            names = sorted(_collect_names(function.__code__))
            yield from self._iterate_globals(namespace, names, set())
        elif hasattr(function, "__wrapped__"):
            yield function.__wrapped__
            return
        else:
            yield _get_fingerprint_name(function)
        # A library function's closure counts too, since it holds the arguments that it was created with.
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # the cell is empty
                yield cell.cell_contents

    def _iterate_globals(
        self, namespace: dict[str, Any], names: list[str], visited_namespace_ids: set[int]
    ) -> Iterator[Any]:
        """Yield the values of `names` in `namespace`, and in the user modules that they lead to."""
        visited_namespace_ids.add(id(namespace))
        for name in names:
            if name not in namespace or name.startswith("__"):
                continue
            value = namespace[name]
            if not inspect.ismodule(value):
                yield value
            elif self._is_user_module(value.__name__) and id(vars(value)) not in visited_namespace_ids:
                yield from self._iterate_globals(vars(value), names, visited_namespace_ids)

    def _is_user_module(self, module_name: str | None) -> bool:
        package = str(module_name).partition(".")[0]
        if package in _LIBRARY_PACKAGES:
            return False
        file_path = getattr(sys.modules.get(str(module_name)), "__file__", None)
        is_installed = not {"site-packages", "dist-packages"}.isdisjoint(str(file_path).split("/"))
        return package == self._root_package or not is_installed


def _get_format_1_initializer(user_class: Any) -> Any:
    """Return a class's `__init__`, without the parameters of settings that Covey added after format 1.

    The `__init__` that `dataclass` generates for a subclass of Covey's settings lists the inherited fields.
    """
    initializer = vars(user_class)["__init__"]
    added_names = collect_stored_defaults(user_class).keys()
    if not added_names or not initializer.__code__.co_qualname.startswith("__create_fn__"):
        return initializer
    fields = [
        (field.name, field.type, copy.copy(field))
        for field in dataclasses.fields(user_class)
        if field.name not in added_names or field.name in inspect.get_annotations(user_class)
    ]
    format_1_class: Any = dataclasses.make_dataclass(
        user_class.__name__,
        fields,
        namespace={"__post_init__": None} if hasattr(user_class, "__post_init__") else {},
        frozen=True,
        module=user_class.__module__,
    )
    return format_1_class.__init__


def _get_fingerprint_name(value: Any) -> Any:
    """Return the `__qualname__` of a library's object, with `FINGERPRINT_NAMES` applied if it is Covey's."""
    qualified_name = getattr(value, "__qualname__", None)
    package = str(getattr(value, "__module__", None)).partition(".")[0]
    if package != "covey" or not isinstance(qualified_name, str):
        return qualified_name
    top_level_name, separator, member_name = qualified_name.partition(".")
    return FINGERPRINT_NAMES.get(top_level_name, top_level_name) + separator + member_name


def _iterate_instructions(code: types.CodeType) -> Iterator[tuple[str, Any]]:
    """Yield each instruction's opcode name and argument, omitting whatever depends on line breaks."""
    instructions = list(dis.get_instructions(code))
    for instruction, next_instruction in zip(instructions, [*instructions[1:], instructions[-1]]):
        if instruction.opname in ("NOP", "EXTENDED_ARG") or next_instruction.argval == "__firstlineno__":
            continue
        # Two accesses to locals on one line are fused into one instruction, as in STORE_FAST_LOAD_FAST.
        local_opnames = re.findall("[A-Z]+_FAST", instruction.opname)
        if len(local_opnames) > 1:
            yield from zip(local_opnames, instruction.argval)
        elif local_opnames:
            yield local_opnames[0], instruction.argval
        elif instruction.jump_target is None:
            yield instruction.opname, instruction.argval
        else:
            yield instruction.opname, instruction.argrepr  # a label, which unlike an offset ignores NOPs


def _collect_names(code: types.CodeType) -> set[str]:
    """Return the global and attribute names that `code` and its nested functions use."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= _collect_names(constant)
    return names
