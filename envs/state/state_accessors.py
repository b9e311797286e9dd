"""Reading and writing the state of one Python env."""

import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict

import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from covey.envs.adapters.atari import restore_emulator_state, save_emulator_state
from covey.envs.base.multi_agent import PettingZooAdapter
from covey.envs.base.seeding import get_env_rng_state, set_env_rng_state
from covey.envs.base.wrapper_inspection import get_env_layers

# These attributes hold the entire state of Gymnasium's classic control and toy text envs.
_SIMPLE_ENV_ATTRIBUTES = ("state", "steps_beyond_terminated", "s", "fickle_step", "player", "dealer")
_SIMPLE_ENV_MODULE_PREFIXES = ("gymnasium.envs.classic_control", "gymnasium.envs.toy_text")
# Rewards read these positions. MuJoCo computes them before the last integration of a step, so they cannot
# be recomputed from its state.
_MUJOCO_POSITION_FIELDS = ("xpos", "xipos", "xquat", "site_xpos", "geom_xpos")
_COVERED_WRAPPERS = (TimeLimit, OrderEnforcing, PassiveEnvChecker, PettingZooAdapter)


class StateMethods(NamedTuple):
    """A pair of functions that get and set the state of one env."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], None]


class EnvState(TypedDict):
    """The complete state of one env. The keys are part of the snapshot format."""

    own: Any  # the result of `StateMethods.get_state`
    generator: Any  # the state of the env's `np_random`
    elapsed: list[Any]  # the step count of each `TimeLimit` wrapper


class EnvStateAccessor:
    """Access to the state of an env for which `can_save_state` is true.

    It adds the env's generator and time limits, which a user's `get_state` is not expected to cover.
    """

    def __init__(self, env: Any) -> None:
        self._env = env
        self._time_limits = [layer for layer in get_env_layers(env) if isinstance(layer, TimeLimit)]
        methods = _find_state_methods(env)
        assert methods is not None
        self._get_inner_state, self._set_inner_state = methods

    def get_state(self) -> EnvState:
        """Return a copy of the env's state."""
        elapsed_steps = [time_limit._elapsed_steps for time_limit in self._time_limits]
        return {
            "own": self._get_inner_state(),
            "generator": get_env_rng_state(self._env),
            "elapsed": elapsed_steps,
        }

    def set_state(self, state: EnvState) -> None:
        """Restore a state that `get_state` returned."""
        self._set_inner_state(state["own"])
        set_env_rng_state(self._env, state["generator"])
        for time_limit, elapsed_steps in zip(self._time_limits, state["elapsed"], strict=True):
            time_limit._elapsed_steps = elapsed_steps


def can_save_state(env: Any) -> bool:
    """Return whether the env has `get_state` and `set_state`, or Covey has built-in methods for it."""
    return _find_state_methods(env) is not None


def find_user_state_methods(env: Any) -> StateMethods | None:
    """Return the outermost `get_state` and `set_state` of the env and its wrappers, if both exist.

    The returned functions copy the state, so the user's methods do not have to.
    """
    get_state = _find_outermost_method(env, "get_state")
    set_state = _find_outermost_method(env, "set_state")
    if get_state is None or set_state is None:
        return None
    return StateMethods(lambda: copy.deepcopy(get_state()), lambda state: set_state(copy.deepcopy(state)))


def find_uncovered_wrappers(env: Any) -> list[Any]:
    """Return the wrappers outside the env's `get_state`, except those that `EnvStateAccessor` covers."""
    outer_layers = itertools.takewhile(
        lambda layer: not callable(getattr(layer, "get_state", None)), get_env_layers(env)
    )
    return [layer for layer in outer_layers if type(layer) not in _COVERED_WRAPPERS]


def find_built_in_state_methods(env: Any) -> StateMethods | None:
    """Return Covey's methods for Atari, MuJoCo, classic control and toy text envs, and their subclasses.

    A subclass may have further state, so a probe must confirm that the methods work.
    """
    base_env = env.unwrapped
    module_names = [cls.__module__ for cls in type(base_env).__mro__]
    if "ale_py.env" in module_names:
        return StateMethods(
            functools.partial(save_emulator_state, base_env),
            functools.partial(restore_emulator_state, base_env),
        )
    if "gymnasium.envs.mujoco.mujoco_env" in module_names:
        return _make_mujoco_state_methods(base_env.model, base_env.data)
    if any(name.startswith(_SIMPLE_ENV_MODULE_PREFIXES) for name in module_names):
        return StateMethods(
            lambda: _copy_state_attributes(vars(base_env)),
            lambda state: vars(base_env).update(_copy_state_attributes(state)),
        )
    return None


def _find_state_methods(env: Any) -> StateMethods | None:
    return find_user_state_methods(env) or find_built_in_state_methods(env)


def _find_outermost_method(env: Any, name: str) -> Callable[..., Any] | None:
    for layer in get_env_layers(env):
        method = getattr(layer, name, None)
        if callable(method):
            return method
    return None


def _copy_state_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: copy.copy(attributes[name]) for name in _SIMPLE_ENV_ATTRIBUTES if name in attributes}


def _make_mujoco_state_methods(model: Any, data: Any) -> StateMethods:
    """Return methods whose state is one vector: the physics state, followed by the position fields."""
    import mujoco

    state_spec = mujoco.mjtState.mjSTATE_INTEGRATION
    physics_size = mujoco.mj_stateSize(model, state_spec)
    positions = [getattr(data, name) for name in _MUJOCO_POSITION_FIELDS]
    offsets = np.cumsum([physics_size, *(position.size for position in positions)]).tolist()
    position_ranges = list(itertools.pairwise(offsets))

    def get_state() -> np.ndarray:
        physics_state = np.empty(physics_size)
        mujoco.mj_getState(model, data, physics_state, state_spec)
        return np.concatenate([physics_state, *positions], axis=None)

    def set_state(state: np.ndarray) -> None:
        mujoco.mj_setState(model, data, state[:physics_size], state_spec)
        for position, (start, stop) in zip(positions, position_ranges):
            position.flat = state[start:stop]

    return StateMethods(get_state, set_state)
