"""Action masks. A mask that an env returns in `info` is moved into the observation.

A resolved mask name is `observation/PATH`, `info/KEY` or `none`.
"""

import itertools
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space, spaces

from covey.core.errors import InputError
from covey.core.pytree import Array, PyTree, has_path_prefix
from covey.envs.base.info_fields import get_info_field
from covey.envs.base.spaces import SpaceLayout, SpaceLeaf, get_discrete_range

AUTO_MASK = "auto"
NO_MASK = "none"
MASK_KEY = "action_mask"  # the convention of Gymnasium and PettingZoo
OBSERVATION_KEY = "observation"  # holds the env's observation, beside a mask that was moved out of `info`

_OBSERVATION_PREFIX = "observation/"
_INFO_PREFIX = "info/"


class ActionMask:
    """One flag for each category of each discrete action entry, in the order of the action leaves.

    Args:
        name: A name that `resolve_mask_name` returned.
        observation_space: The observation space after `add_mask_space`.
        action_space: The action space.

    Raises:
        InputError: The mask does not have one flag for each discrete category.
    """

    def __init__(self, name: str, observation_space: Space, action_space: Space) -> None:
        self.name = name
        self.info_key = get_info_key(name) if is_info_mask(name) else None
        path = _OBSERVATION_PREFIX + MASK_KEY if self.info_key else name
        self.leaves = _find_leaves(observation_space, path)
        self._action_layout = SpaceLayout(action_space, "action")
        cardinalities = _get_entry_cardinalities(action_space)
        self._entry_offsets = np.cumsum(cardinalities) - cardinalities
        self.size = int(cardinalities.sum())
        self._check_flag_count(sum(math.prod(leaf.shape) for leaf in self.leaves))

    def get_legal_actions(self, obs: PyTree) -> Any:
        """Return the [*batch, size] boolean flags, as a NumPy or a JAX array according to `obs`."""
        values = [leaf.extract(obs) for leaf in self.leaves]
        batch_shape = values[0].shape[: values[0].ndim - len(self.leaves[0].shape)]
        concatenate: Any = np.concatenate if isinstance(values[0], np.ndarray) else jnp.concatenate
        return concatenate([value.reshape(*batch_shape, -1) for value in values], axis=-1) != 0

    def has_no_legal_action(self, obs: PyTree) -> Array:
        """Return [*batch] flags that are set where some action entry has no legal category."""
        legal = self.get_legal_actions(obs)
        if isinstance(legal, np.ndarray):
            return ~np.logical_or.reduceat(legal, self._entry_offsets, axis=-1).all(-1)
        entries = jnp.split(legal, self._entry_offsets[1:], axis=-1)
        return ~jnp.stack([entry.any(-1) for entry in entries]).all(0)

    def is_action_legal(self, obs: PyTree, action: list[np.ndarray]) -> np.ndarray:
        """Return [N] flags that are set where the [N, ...] leaves of a policy's action are legal."""
        discrete_leaves = [
            values.reshape(len(values), -1)
            for leaf, values in zip(self._action_layout.leaves, action)
            if not isinstance(leaf.space, spaces.Box)
        ]
        flag_indices = np.concatenate(discrete_leaves, 1) + self._entry_offsets
        return np.take_along_axis(self.get_legal_actions(obs), flag_indices, axis=1).all(1)

    def format_error(self, location: str) -> str:
        """Return the error message for an observation at `location` that has no legal action."""
        return (
            f"no action is legal in {location}, according to the action mask {self.name}. "
            "End the episode, or allow a no-op action"
        )

    def sample_legal_action(
        self, obs: PyTree, action: list[np.ndarray], rng: np.random.Generator
    ) -> list[np.ndarray]:
        """Return the [B, ...] leaves of a policy's action, with each discrete entry resampled legally."""
        legal = self.get_legal_actions(obs)
        scores = legal + rng.random(legal.shape)  # every legal category outscores every illegal one
        entry_scores = iter(np.split(scores, self._entry_offsets[1:], axis=-1))
        sampled_leaves = []
        for leaf, values in zip(self._action_layout.leaves, action):
            if isinstance(leaf.space, spaces.Box):
                sampled_leaves.append(values)
            else:
                categories = [next(entry_scores).argmax(-1) for _ in np.ndindex(leaf.shape)]
                sampled_leaves.append(np.stack(categories, 1).reshape(values.shape))
        return sampled_leaves

    def add_to_observation(
        self, obs: Any, info: Any, batch_shape: tuple[int, ...] = (), required: bool = True
    ) -> PyTree:
        """Return `obs` together with the mask from `info`, or `obs` itself if it already holds the mask."""
        if not self.info_key:
            return obs
        return {OBSERVATION_KEY: obs, MASK_KEY: self.read_from_info(info, batch_shape, required)}

    def read_from_info(
        self, info: Any, batch_shape: tuple[int, ...] = (), required: bool = True
    ) -> np.ndarray:
        """Return the [*batch_shape, size] boolean flags from `info`.

        Args:
            info: An env's info. For a batch, it may also be a list of infos.
            batch_shape: The leading axes of the mask.
            required: Whether a missing mask is an error. It is not at the end of an episode, where a missing
                mask allows all actions.

        Raises:
            InputError: A required mask is missing, or the mask has the wrong number of flags.
        """
        if batch_shape and isinstance(info, list | tuple):
            return np.stack([self.read_from_info(env_info, batch_shape[1:]) for env_info in info])
        raw_mask = get_info_field(info, str(self.info_key))
        if raw_mask is None:
            if required:
                raise InputError(f"info has no {self.info_key!r}, the key of the action mask")
            return np.ones((*batch_shape, self.size), bool)
        if type(raw_mask) is np.ndarray and raw_mask.shape == (*batch_shape, self.size):  # fast path
            return self._convert_to_flags(raw_mask)
        parts = jax.tree.leaves(
            raw_mask, is_leaf=lambda part: part is None or (bool(batch_shape) and isinstance(part, list))
        )
        flags = np.concatenate([np.asarray(part).reshape(*batch_shape, -1) for part in parts], axis=-1)
        self._check_flag_count(flags.shape[-1])
        return self._convert_to_flags(flags)

    def _convert_to_flags(self, values: np.ndarray) -> np.ndarray:
        is_valid = values.dtype.kind in "biu" or (values.dtype.kind == "f" and np.isfinite(values).all())
        if not is_valid:
            for value in values.flat:
                if not (isinstance(value, numbers.Real | np.bool_) and math.isfinite(value)):
                    raise InputError(
                        f"the action mask {self.name} contains {value}, but must hold 0 for an illegal "
                        "action and another finite number for a legal one"
                    )
        return values != 0

    def _check_flag_count(self, flag_count: int) -> None:
        if flag_count != self.size:
            raise InputError(
                f"the action mask {self.name} has {flag_count} flags, but {self._action_layout.space} has "
                f"{self.size} discrete categories. If it is not an action mask, set action_mask to none"
            )


def make_action_mask(name: str, observation_space: Space, action_space: Space) -> ActionMask | None:
    """Return the `ActionMask` with this name, or None if the name is `auto` or `none`."""
    if name in (AUTO_MASK, NO_MASK):
        return None
    return ActionMask(name, observation_space, action_space)


def resolve_mask_name(setting: str, observation_space: Space, action_space: Space, info: Any) -> str:
    """Find the mask that the `action_mask` setting selects.

    Args:
        setting: `auto`, `none`, or a key or path, with or without the prefix `observation/` or `info/`.
        observation_space: The env's observation space.
        action_space: The env's action space.
        info: The info from a reset.

    Returns:
        The mask's name with its prefix, or `none` if there is no mask.

    Raises:
        InputError: `setting` names a mask that is neither in the observation nor in `info`.
    """
    if setting == NO_MASK:
        return NO_MASK
    if setting == AUTO_MASK and not _get_entry_cardinalities(action_space).size:
        return NO_MASK
    keys = (MASK_KEY, "action_masks") if setting == AUTO_MASK else (setting,)
    for key, prefix in itertools.product(keys, ("", _OBSERVATION_PREFIX, _INFO_PREFIX)):
        name = prefix + key
        if name.startswith(_OBSERVATION_PREFIX) and _find_leaves(observation_space, name):
            return name
        if is_info_mask(name) and get_info_field(info, get_info_key(name)) is not None:
            return name
    if setting == AUTO_MASK:
        return NO_MASK
    available_names = [leaf.name for leaf in SpaceLayout(observation_space, "observation").leaves]
    available_names += [f"{_INFO_PREFIX}{key}" for key in info or ()]
    raise InputError(
        f"action_mask={setting!r} matches no observation leaf or info key. "
        f"After a reset, these exist: {', '.join(available_names)}"
    )


def is_info_mask(name: str) -> bool:
    """Return whether the env returns the mask with this name in its `info`."""
    return name.startswith(_INFO_PREFIX)


def get_info_key(name: str) -> str:
    """Return a mask's name without the prefix `info/`."""
    return name.removeprefix(_INFO_PREFIX)


def add_mask_space(name: str, observation_space: Space, action_space: Space) -> Space:
    """Return the observation space, with a leaf added for the mask if that comes from `info`."""
    if not is_info_mask(name):
        return observation_space
    flag_count = int(_get_entry_cardinalities(action_space).sum())
    return spaces.Dict({OBSERVATION_KEY: observation_space, MASK_KEY: spaces.MultiBinary(max(flag_count, 1))})


def _find_leaves(observation_space: Space, prefix: str) -> list[SpaceLeaf]:
    leaves = SpaceLayout(observation_space, "observation").leaves
    return [leaf for leaf in leaves if has_path_prefix(leaf.name, (prefix,))]


def _get_entry_cardinalities(action_space: Space) -> np.ndarray:
    """Return the number of categories of each discrete entry of an action."""
    cardinalities: list[int] = []
    for leaf in SpaceLayout(action_space, "action").leaves:
        if not isinstance(leaf.space, spaces.Box):
            cardinalities.extend(get_discrete_range(leaf.space).cardinality.flat)
    return np.array(cardinalities, int)
