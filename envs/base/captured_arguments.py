"""The variables that a factory passes to its env, as `config` in `lambda: MazeEnv(config)`.

If the env modifies such a value, each copy of the env needs its own, as with `env_kwargs`. Otherwise the
value stays shared, so that other code may still use it to reach the envs of its process.
"""

import contextlib
import dis
import itertools
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from covey.envs.base.argument_copies import LARGE_VALUE_BYTES, ArgumentCopier, compute_content_digest

_LOAD_OPERATIONS = ("LOAD_DEREF", "LOAD_GLOBAL")
_STORE_OPERATIONS = ("STORE_DEREF", "STORE_GLOBAL")
_ITEM_STORE_OPERATIONS = ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR", "STORE_ATTR")


def find_captured_arguments(factory: Any) -> dict[str, Any]:
    """Return the closure variables and globals that hold mutable data and that `factory` only passes on.

    A factory that modifies a variable itself, such as a counter of its calls, means it to be shared.
    """
    if not isinstance(factory, types.FunctionType):
        return {}
    loaded_names: set[str] = set()
    modified_names = set()
    for instruction, next_instruction in itertools.pairwise(dis.get_instructions(factory)):
        if instruction.opname in _ITEM_STORE_OPERATIONS:
            return {}
        if instruction.opname in _STORE_OPERATIONS:
            modified_names.add(instruction.argval)
        elif instruction.opname in _LOAD_OPERATIONS:
            (modified_names if _is_method_load(next_instruction) else loaded_names).add(instruction.argval)
    values = {name: _read_variable(factory, name) for name in sorted(loaded_names - modified_names)}
    return {name: value for name, value in values.items() if _is_mutable_data(value)}


@contextlib.contextmanager
def replace_variables(factory: Any, values: Mapping[str, Any]) -> Iterator[None]:
    """Bind closure variables and globals of `factory` to `values` during the block."""
    with contextlib.ExitStack() as cleanup:
        for name, value in values.items():
            cleanup.callback(_write_variable, factory, name, _read_variable(factory, name))
            _write_variable(factory, name, value)
        yield


class ModificationProbe:
    """Copies of a factory's captured arguments, for an env that may modify them."""

    def __init__(self, factory: Any) -> None:
        self.copies = ArgumentCopier(find_captured_arguments(factory)).make_copy()
        self._digests = {name: compute_content_digest(value) for name, value in self.copies.items()}

    def find_modified_names(self) -> tuple[str, ...]:
        """Return the names of the copies that have changed."""
        return tuple(
            name
            for name, value in self.copies.items()
            if compute_content_digest(value) != self._digests[name]
        )


def _is_method_load(instruction: dis.Instruction) -> bool:
    return instruction.opname == "LOAD_ATTR" and bool((instruction.arg or 0) & 1)


def _is_mutable_data(value: Any) -> bool:
    """An empty container is excluded, since it is passed to collect the env's output."""
    if isinstance(value, np.ndarray):
        return value.nbytes < LARGE_VALUE_BYTES
    if isinstance(value, dict | list | set):
        return bool(value)
    return isinstance(value, types.SimpleNamespace) or hasattr(type(value), "__dataclass_fields__")


def _get_cell(function: types.FunctionType, name: str) -> types.CellType | None:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or ())).get(name)


def _read_variable(function: types.FunctionType, name: str) -> Any:
    """Return the value of a closure variable or a global, or None if it is unbound."""
    if name in function.__code__.co_cellvars:  # it is a local variable
        return None
    cell = _get_cell(function, name)
    with contextlib.suppress(ValueError):  # the cell is empty
        return function.__globals__.get(name) if cell is None else cell.cell_contents
    return None


def _write_variable(function: types.FunctionType, name: str, value: Any) -> None:
    cell = _get_cell(function, name)
    if cell is None:
        function.__globals__[name] = value
    else:
        cell.cell_contents = value
