"""Omitting the observation leaves that Covey cannot store, such as text.

Leaves are read from an observation by path, so the env's observations themselves need no change.
"""

from typing import NamedTuple

from gymnasium import Space, spaces

from covey.core.errors import InputError
from covey.envs.base.spaces import SpaceLayout

_NUMERIC_SPACE_TYPES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class OmittedLeaf(NamedTuple):
    """An observation leaf whose space is unsupported."""

    path: str  # as `obs_keys` names it
    space_type: str
    is_numeric: bool  # whether the type is supported, and only its parameters are not
    error_message: str  # for a run in which a network would read it


def remove_unsupported_leaves(space: Space) -> tuple[Space, tuple[OmittedLeaf, ...]]:
    """Return an observation space without its unsupported leaves, and those leaves.

    A space without any supported leaf is returned unchanged, so that `SpaceLayout` rejects it.
    """
    omitted_leaves: list[OmittedLeaf] = []
    supported_space = _prune_space(space, (), omitted_leaves)
    if supported_space is None or not omitted_leaves:
        return space, ()
    return supported_space, tuple(omitted_leaves)


def _prune_space(space: Space, keys: tuple[str, ...], omitted_leaves: list[OmittedLeaf]) -> Space | None:
    """Return the supported part of `space`, or None if there is none."""
    if isinstance(space, spaces.Dict) and all(isinstance(key, str) for key in space):
        children = {key: _prune_space(child, (*keys, key), omitted_leaves) for key, child in space.items()}
        supported_children = [(key, child) for key, child in children.items() if child is not None]
        return spaces.Dict(supported_children) if supported_children else None
    if isinstance(space, spaces.Tuple):
        items = [
            _prune_space(child, (*keys, str(index)), omitted_leaves) for index, child in enumerate(space)
        ]
        if all(item is None for item in items):
            return None
        # An empty tuple has no leaves, and keeps the indices of the later items.
        return spaces.Tuple(spaces.Tuple(()) if item is None else item for item in items)
    try:
        SpaceLayout(space, "/".join(("observation", *keys)))
    except InputError as error:
        is_numeric = isinstance(space, _NUMERIC_SPACE_TYPES)
        omitted_leaves.append(OmittedLeaf("/".join(keys), type(space).__name__, is_numeric, str(error)))
        return None
    return space
