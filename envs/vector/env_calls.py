"""Checked calls to a Python env, and the conversion of its exceptions to `EnvError`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector import VectorEnv

from covey.core.errors import EnvError, InputError, TimeoutInterrupt
from covey.core.pytree import PyTree
from covey.envs.base.action_mask import add_mask_space
from covey.envs.base.casting import to_numeric_array
from covey.envs.base.unsupported_leaves import remove_unsupported_leaves

# With SystemExit, so that an env that calls `sys.exit` is not mistaken for a finished run.
ENV_EXCEPTIONS = (Exception, SystemExit, TimeoutInterrupt)

_NUMBER_TYPES = (float, int, np.floating, np.integer)


def reset_env(env: Any, seed: int | None) -> tuple[PyTree, Any]:
    """Reset `env`, and return its observation and info."""
    result = env.reset(seed=seed)
    if not (isinstance(result, tuple) and len(result) == 2):
        raise InputError("reset must return two values: obs, info")
    return result


def require_scalar_reward(reward: Any) -> Any:
    """Return `reward`, after checking that it is one real number."""
    if isinstance(reward, _NUMBER_TYPES):
        return reward
    array = to_numeric_array(reward, "reward")
    if array.shape:
        raise InputError(f"reward has shape {array.shape}, but must be a single number")
    return array


def get_env_spaces(env: Any, mask_name: str) -> tuple[Space, Space]:
    """Return the observation and action spaces of one env, with a leaf added for a mask from `info`."""
    try:
        if isinstance(env, VectorEnv):
            observation_space, action_space = env.single_observation_space, env.single_action_space
        else:
            observation_space, action_space = env.observation_space, env.action_space
    except AttributeError as error:
        raise InputError(f"the env must set its spaces in its constructor: {error}") from None
    observation_space, _ = remove_unsupported_leaves(observation_space)
    return add_mask_space(mask_name, observation_space, action_space), action_space


@contextlib.contextmanager
def wrap_env_errors(env_name: str, phase: str) -> Iterator[None]:
    """Convert any exception from an env, except an `InputError`, to an `EnvError`.

    Args:
        env_name: The env's name in the message.
        phase: What the env was doing, as in "in reset".
    """
    try:
        yield
    except InputError:
        raise
    except ENV_EXCEPTIONS as error:
        raise make_env_error(error, env_name, phase) from error


def make_env_error(error: BaseException, env_name: str, phase: str) -> EnvError:
    """Return the `EnvError` for a failed check of Covey's, a timeout, or an exception that the env raised."""
    if isinstance(error, InputError):
        return EnvError(f"{error}, in {env_name} {phase}")
    if isinstance(error, TimeoutInterrupt):
        return EnvError(f"{env_name} timed out {phase}: {error}")
    return EnvError(f"{env_name} raised {type(error).__name__} {phase}: {error}")
