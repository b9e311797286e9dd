"""Attributes that libraries fill on demand, and that therefore depend on the history of a process."""

import functools
from typing import Any

from gymnasium.spaces import Box

from covey.envs.state.opaque_objects import cache_by_class

SPACE_GENERATOR_NAME = "_np_random"  # None until the space is first seeded or sampled
_EMPTY_BOX_CACHES = {"low_repr": None, "high_repr": None}  # which `repr` fills
# The format flags of SciPy's sparse matrices, and the results of NetworkX's algorithms.
_SHARED_CACHE_NAMES = ("_has_canonical_format", "_has_sorted_indices", "__networkx_cache__")


def clear_library_caches(cls: type, attributes: dict[str, Any]) -> None:
    """Reset the caches among the `attributes` of an instance of `cls` to their initial state."""
    attributes.pop("_cached_spec", None)  # of Gymnasium's wrappers
    if issubclass(cls, Box):
        attributes.update(_EMPTY_BOX_CACHES)


@cache_by_class
def get_shared_cache_names(cls: type) -> frozenset[str]:
    """Return the attributes of a library's class that any code fills by reading an instance."""
    property_names = [
        name
        for base in cls.__mro__
        for name, member in vars(base).items()
        if type(member) is functools.cached_property
    ]
    return frozenset([*property_names, *_SHARED_CACHE_NAMES])
