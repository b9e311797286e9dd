"""Operations on pytrees. A leaf is identified by its path, as in `arm/joints/0`."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey.core.errors import InputError
from covey.core.schema import get_storage_keys

type PyTree = Any  # nested dicts, tuples and lists whose structure the env or the algorithm defines
type Array = np.ndarray | jax.Array

# Paths


def flatten_with_paths(tree: PyTree, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    """Return each leaf under its path, in JAX's leaf order.

    A field of a class that declares `storage_keys` appears under its stored key. A tree that is a single leaf
    has the empty path.

    Raises:
        InputError: Two leaves have the same path.
    """
    leaves, structure = jax.tree.flatten(tree, is_leaf)
    leaves_by_path = dict(zip(_get_leaf_paths(structure), leaves))
    if len(leaves_by_path) < len(leaves):
        raise InputError(
            f"two leaves have the same path, because a key contains a slash: {list(leaves_by_path)}"
        )
    return leaves_by_path


def unflatten_from_paths(template: PyTree, leaves_by_path: Mapping[str, Any]) -> PyTree:
    """Invert `flatten_with_paths` for stored arrays.

    Raises:
        InputError: The arrays do not have the paths, shapes and dtypes of `template`.
    """
    expected = get_signatures(template)
    if difference := describe_first_difference(expected, get_signatures(leaves_by_path)):
        raise InputError(f"the stored arrays do not match the settings and the env: {difference}")
    return jax.tree.unflatten(jax.tree.structure(template), [leaves_by_path[path] for path in expected])


def map_with_paths(function: Callable[[str, Any], Any], tree: PyTree) -> PyTree:
    """Replace each leaf by `function(path, leaf)`."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, map(function, _get_leaf_paths(structure), leaves))


def format_key_path(key_path: jax.tree_util.KeyPath) -> str:
    """Format one of JAX's key paths as a slash-separated path."""
    return jax.tree_util.keystr(key_path, simple=True, separator="/")


def has_path_prefix(path: str, prefixes: Collection[str]) -> bool:
    """Return whether `path` is one of `prefixes`, or is in the subtree of one."""
    return any(path == prefix or path.startswith(f"{prefix}/") for prefix in prefixes)


def check_prefixes_exist(prefixes: Collection[str], paths: Collection[str]) -> None:
    """Raise an `InputError` unless each prefix is one of the leaf `paths`, or a subtree that contains one."""
    for prefix in prefixes:
        if not any(has_path_prefix(path, (prefix,)) for path in paths):
            raise InputError(f"there is no leaf {prefix!r}; the leaves are {list(paths)}")


def match_path_rules[T](paths: Collection[str], rules: Mapping[str, T], setting: str) -> dict[str, list[T]]:
    """Find the rules that apply to each leaf.

    Args:
        paths: The paths of all leaves.
        rules: A rule for each pattern. A pattern is the path of a leaf or subtree, and `*` is a wildcard.
        setting: The name of the setting that holds the rules, for the error message.

    Returns:
        For each path that any pattern matches, the matching rules, with that of the longest pattern last.

    Raises:
        InputError: A pattern matches no path.
    """
    rules_by_path: dict[str, list[T]] = {}
    for pattern in sorted(rules, key=lambda pattern: (len(pattern), pattern)):
        glob = pattern.replace("[", "[[]").replace("?", "[?]")
        matches = [path for path in paths if fnmatchcase(path, glob) or fnmatchcase(path, f"{glob}/*")]
        if not matches:
            listing = ", ".join(path or "* (the only leaf)" for path in paths)
            raise InputError(
                f"in {setting}, the pattern {pattern!r} matches no path. The paths are: {listing}"
            )
        for path in matches:
            rules_by_path.setdefault(path, []).append(rules[pattern])
    return {path: rules_by_path[path] for path in paths if path in rules_by_path}


@functools.lru_cache(maxsize=256)  # each round flattens trees of the same few structures
def _get_leaf_paths(structure: jax.tree_util.PyTreeDef) -> tuple[str, ...]:
    keyed_leaves = jax.tree.leaves_with_path(structure.unflatten(range(structure.num_leaves)))
    paths = []
    for (key_path, _), ancestor_types in zip(keyed_leaves, _iterate_ancestor_types(structure)):
        paths.append(format_key_path(tuple(map(_apply_storage_key, key_path, ancestor_types))))
    return tuple(paths)


def _iterate_ancestor_types(
    structure: jax.tree_util.PyTreeDef, ancestor_types: tuple[type, ...] = ()
) -> Iterator[tuple[type, ...]]:
    """Yield, for each leaf, the types of the nodes from the root to its parent."""
    node_data = structure.node_data()
    if node_data is None:
        yield ancestor_types
        return
    for child in structure.children():
        yield from _iterate_ancestor_types(child, (*ancestor_types, node_data[0]))


def _apply_storage_key(key: Any, node_type: type) -> Any:
    keys_by_field = get_storage_keys(node_type)
    if keys_by_field is None:
        return key
    return keys_by_field.get(key.name, key)


# Structure checks


def get_signatures(tree: PyTree, variable_axis: int | None = None) -> dict[str, str]:
    """Return each leaf's dtype and shape by path, as in `float32[*, 3]`. `variable_axis` is shown as `*`."""

    def format_signature(leaf: Array) -> str:
        dtype = "text" if isinstance(leaf.dtype, np.dtypes.StrDType) else leaf.dtype
        sizes = ("*" if axis == variable_axis else str(size) for axis, size in enumerate(leaf.shape))
        return f"{dtype}[{', '.join(sizes)}]"

    return {path: format_signature(leaf) for path, leaf in flatten_with_paths(tree).items()}


def describe_first_difference(expected: Mapping[str, Any], actual: Mapping[str, Any]) -> str | None:
    """Describe the first path at which two mappings from path to description differ, or return None."""
    for path in {**expected, **actual}:
        label = repr(path) if path else "the value"
        if path not in actual:
            return f"{label} is missing"
        if path not in expected:
            return f"{label} is not expected"
        if actual[path] != expected[path]:
            return f"{label} is {actual[path]}, not {expected[path]}"
    return None


# Arrays


def tree_concatenate(trees: Sequence[PyTree]) -> PyTree:
    """Concatenate the corresponding leaves of `trees` along axis 0."""
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees)


def tree_index(tree: PyTree, index: Any) -> PyTree:
    """Return `leaf[index]` for each leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def tree_where(mask: Array, on_true: PyTree, on_false: PyTree) -> PyTree:
    """Select the rows of `on_true` where the [B] `mask` is set, and those of `on_false` elsewhere."""
    return jax.tree.map(lambda x, y: jax.vmap(jnp.where)(mask, x, y), on_true, on_false)


def tree_equal(first: PyTree, second: PyTree) -> bool:
    """Return whether the corresponding leaves of two trees are equal."""
    return all(map(np.array_equal, jax.tree.leaves(first), jax.tree.leaves(second)))


def is_tree_finite(tree: PyTree) -> jax.Array:
    """Return whether a tree of JAX arrays is free of NaN and infinity, with one reduction for all leaves."""
    floats = [leaf.ravel() for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.inexact)]
    return jnp.isfinite(jnp.concatenate(floats)).all()


def tree_nbytes(tree: PyTree) -> int:
    """Return the total size in bytes of a tree of arrays or of `jax.ShapeDtypeStruct`s."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def to_host(tree: PyTree) -> PyTree:
    """Convert each leaf to a NumPy array, which on a CPU is a read-only view.

    `jax.device_get` takes several times as long.
    """
    return jax.tree.map(np.asarray, tree)


def unwrap_prng_keys(tree: PyTree) -> PyTree:
    """Replace each typed PRNG key, which an env's state may hold, by its key data."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_prng_key(leaf) else leaf, tree)


def wrap_prng_keys(template: PyTree, tree: PyTree) -> PyTree:
    """Invert `unwrap_prng_keys`, wrapping each leaf of `tree` at which `template` has a PRNG key."""

    def wrap_leaf(template_leaf: Any, leaf: Any) -> Array:
        if _is_prng_key(template_leaf):
            return jax.random.wrap_key_data(leaf, dtype=template_leaf.dtype)
        return leaf

    return jax.tree.map(wrap_leaf, template, tree)


def _is_prng_key(leaf: Array) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
