"""Adapters for Atari games, and for the JAX envs of gymnax, Brax, MuJoCo Playground and Gymnasium.

The JAX adapters use only a library's dynamics, and never its auto-reset. No library is imported unless the
user names one of its envs or has already imported it.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from covey.core.errors import InputError, format_suggestion
from covey.core.imports import require_extra
from covey.envs.adapters.brax_env import (
    Brax,
    Playground,
    list_brax_constructors,
    list_playground_constructors,
)
from covey.envs.adapters.gymnasium_func_env import Functional
from covey.envs.adapters.gymnax_env import Gymnax, list_gymnax_constructors

__all__ = ["Brax", "Functional", "adapt_jax_env", "find_constructor"]


class _Library(NamedTuple):
    package: str
    list_constructors: Callable[[], dict[str, Callable[..., Any]]]


# A prefix is also the name of the extra that installs the library.
_LIBRARIES_BY_PREFIX = {
    "gymnax": _Library("gymnax", list_gymnax_constructors),
    "brax": _Library("brax", list_brax_constructors),
    "playground": _Library("mujoco_playground", list_playground_constructors),
}

_GYMNAX_ENV_CLASS = "gymnax.environments.environment:Environment"
_ADAPTERS_BY_ENV_CLASS: dict[str, Callable[[Any], Any]] = {
    _GYMNAX_ENV_CLASS: Gymnax,
    "brax.envs.base:Env": Brax,
    "mujoco_playground._src.mjx_env:MjxEnv": Playground,
    "gymnasium.experimental.functional:FuncEnv": Functional,
}


def find_constructor(env_name: str) -> Callable[..., Any] | None:
    """Return the constructor for a name such as `brax/ant`, or None if the name has no library's prefix.

    Raises:
        InputError: The library is not installed, or has no such env.
    """
    prefix, _, name = env_name.partition("/")
    if prefix not in _LIBRARIES_BY_PREFIX or ":" in env_name or not name:
        return None
    library = _LIBRARIES_BY_PREFIX[prefix]
    require_extra(prefix, env_name, library.package)
    constructors = library.list_constructors()
    if name not in constructors:
        hint = format_suggestion(name, constructors) or f" Its envs are: {', '.join(constructors)}."
        raise InputError(f"{prefix} has no env {name!r}.{hint}")
    return constructors[name]


def adapt_jax_env(env: Any) -> Any:
    """Wrap an env of a supported JAX library in a `JaxEnv`. Return anything else unchanged."""
    if isinstance(env, tuple) and len(env) == 2 and _is_instance_of(env[0], _GYMNAX_ENV_CLASS):
        return Gymnax(*env)  # `gymnax.make` returns the env and its parameters
    for class_path, adapter in _ADAPTERS_BY_ENV_CLASS.items():
        if _is_instance_of(env, class_path):
            return adapter(env)
    return env


def _is_instance_of(env: Any, class_path: str) -> bool:
    """Test `env` against the class `module:name`, without importing the module."""
    module_name, _, class_name = class_path.partition(":")
    return isinstance(env, getattr(sys.modules.get(module_name), class_name, ()))
