"""The state that a user's function keeps in its closure, its defaults and its globals."""

import copy
import dis
import functools
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium

from covey.core.code_locations import is_library_module

WRITES_STATE = "running"  # the name that stands for an assignment to a variable outside a function
_STORE_OPCODES = frozenset({"STORE_DEREF", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_ATTR"})
_UPDATE_METHOD_NAMES = frozenset({"append", "extend", "partial_fit", "push", "update"})


def copy_with_state(value: Any, memo: dict[int, Any]) -> Any:
    """Copy as `copy.deepcopy` does, but give a user's function its own copy of the data that it refers to."""
    if id(value) in memo:
        return memo[id(value)]
    if type(value) is functools.partial:
        arguments = copy.deepcopy((value.args, value.keywords), memo)
        return functools.partial(copy_with_state(value.func, memo), *arguments[0], **arguments[1])
    if not is_user_function(value):
        try:
            return copy.deepcopy(value, memo)
        except TypeError:  # it is a module, a lock or a file, and so holds no statistics
            return value
    namespace = dict(value.__globals__)
    cells = tuple(CellType() for _ in value.__closure__ or ())
    function = memo[id(value)] = FunctionType(value.__code__, namespace, closure=cells)
    function.__defaults__, function.__kwdefaults__ = copy.deepcopy(
        (value.__defaults__, value.__kwdefaults__), memo
    )
    for cell, original_cell in zip(cells, value.__closure__ or ()):
        if original_cell != CellType():  # which is empty
            cell.cell_contents = copy_with_state(original_cell.cell_contents, memo)
    for name in namespace.keys() & set(_iterate_code_names(value.__code__)):
        namespace[name] = copy_with_state(namespace[name], memo)
    return function


def is_user_function(value: Any) -> bool:
    """Return whether `value` is a Python function that no installed library defines."""
    return type(value) is FunctionType and not is_library_module(str(value.__module__))


def iterate_state_names(value: Any, visited_ids: set[int]) -> Iterator[str]:
    """Yield the names of the variables and attributes that a callable reaches, or that an object has."""
    is_unrelated = isinstance(value, type | ModuleType | gymnasium.Space | gymnasium.Env)
    if id(value) in visited_ids or is_unrelated:  # a space has `low` and `high`
        return
    visited_ids.add(id(value))
    referents = []
    if type(value) is functools.partial:
        referents = [value.func, *value.args, *value.keywords.values()]
    elif type(value) is MethodType:
        referents = [value.__func__, value.__self__]
    elif is_user_function(value):
        names = [*value.__code__.co_freevars, *_iterate_code_names(value.__code__)]
        opcodes = {instruction.opname for instruction in dis.get_instructions(value)}
        if opcodes & _STORE_OPCODES or _UPDATE_METHOD_NAMES.intersection(names):
            yield WRITES_STATE
        yield from names
        referents = [cell.cell_contents for cell in value.__closure__ or () if cell != CellType()]
        referents += [*(value.__defaults__ or ()), *map(value.__globals__.get, names)]
    else:
        keys = value if isinstance(value, dict) else getattr(value, "__dict__", ())
        yield from (key for key in keys if isinstance(key, str))
        referents = [vars(type(value)).get("__call__")]
    for referent in referents:
        yield from iterate_state_names(referent, visited_ids)


def _iterate_code_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _iterate_code_names(constant)
