"""Splitting a batch evenly over chunks, and concatenating the chunks' results."""

import functools
import itertools
from collections.abc import Hashable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from covey.core.array_pool import ArrayPool
from covey.core.errors import InputError, RunError
from covey.core.pytree import (
    PyTree,
    describe_first_difference,
    flatten_with_paths,
    get_signatures,
    tree_index,
)


def split_evenly(total: int, part_count: int) -> list[range]:
    """Split `range(total)` into consecutive ranges whose lengths differ by at most one.

    No range is empty, so there are fewer than `part_count` if `total` is smaller.
    """
    part_count = min(total, part_count)
    if not part_count:
        return []
    boundaries = [-(-total * index // part_count) for index in range(part_count + 1)]  # ceiling division
    return list(itertools.starmap(range, itertools.pairwise(boundaries)))


def convert_to_arrays(tree: PyTree) -> PyTree:
    """Normalize a user's pytree: every mapping becomes a dict, and a list of plain values one array."""

    def is_leaf(node: PyTree) -> bool:
        if isinstance(node, list):
            return not any(isinstance(item, Mapping) for item in node)
        return isinstance(node, Mapping) and type(node) is not dict

    def convert_leaf(node: PyTree) -> PyTree:
        if isinstance(node, Mapping):
            return convert_to_arrays(dict(node))
        return node if isinstance(node, jax.Array) else np.asarray(node)

    return jax.tree.map(convert_leaf, tree, is_leaf=is_leaf)


def count_rows(batch: PyTree) -> int:
    """Return the size of axis 0, or raise an `InputError` unless all leaves of `batch` agree on it."""
    row_counts = {path: len(leaf) if leaf.ndim else None for path, leaf in flatten_with_paths(batch).items()}
    distinct_counts = set(row_counts.values())
    row_count = distinct_counts.pop() if len(distinct_counts) == 1 else None
    if row_count is None:
        raise InputError(
            f"all arrays of a batch must have the same number of rows, but the row counts are {row_counts}"
        )
    return row_count


def split_batch(batch: PyTree, part_count: int) -> list[PyTree]:
    """Split `batch` along axis 0 into at most `part_count` non-empty parts."""
    row_count = count_rows(batch)
    if not row_count:
        raise InputError("the batch has 0 rows, but must have at least 1")
    return [tree_index(batch, slice(rows.start, rows.stop)) for rows in split_evenly(row_count, part_count)]


def drop_empty_results(results: dict[int, PyTree]) -> dict[int, PyTree]:
    """Remove the results that have no rows, unless all are empty.

    They contribute nothing, and the dtype of an empty list would conflict with that of the other results.
    """
    non_empty_results = {index: result for index, result in results.items() if not _is_empty(result)}
    return non_empty_results if non_empty_results else results


def _is_empty(tree: PyTree) -> bool:
    # A tree without leaves, as from a missing `return`, is kept so that it is reported as a mismatch.
    leaves = jax.tree.leaves(tree)
    return bool(leaves) and not any(leaf.size for leaf in leaves)


def concatenate_results(
    results: Mapping[int, PyTree],
    worker_indices: Mapping[int, int],
    axis: int = 0,
    array_pool: ArrayPool | None = None,
) -> PyTree:
    """Concatenate the chunks' results along `axis`. If they are on a device, they stay there.

    Args:
        results: Each chunk's pytree by chunk index, in the order in which to concatenate them.
        worker_indices: The worker that computed each result, by chunk index, for the error message.
        axis: The axis to concatenate along.
        array_pool: Allocates the result on the host.

    Raises:
        RunError: The results differ in structure, dtype or the size of another axis, or have no such axis.
    """
    leaves_by_chunk, structures = zip(*map(jax.tree.flatten, results.values()))
    signatures = {
        _get_concat_signature(leaves, structure, axis)
        for leaves, structure in zip(leaves_by_chunk, structures)
    }
    if len(signatures) > 1 or any(leaf.ndim <= axis for leaf in leaves_by_chunk[0]):
        _check_same_structure(results, worker_indices, axis)

    parts_by_leaf = list(zip(*leaves_by_chunk))
    if all(isinstance(leaf, jax.Array) for leaf in leaves_by_chunk[0]):
        return structures[0].unflatten(_concatenate_on_device(parts_by_leaf, axis))
    return structures[0].unflatten([_concatenate_on_host(parts, axis, array_pool) for parts in parts_by_leaf])


def _concatenate_on_host(
    parts: tuple[np.ndarray, ...], axis: int, array_pool: ArrayPool | None
) -> np.ndarray:
    if array_pool is None:
        return np.concatenate(parts, axis)
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return np.concatenate(parts, axis, out=array_pool.allocate_array(shape, parts[0].dtype))


@functools.partial(jax.jit, static_argnums=1)
def _concatenate_on_device(parts_by_leaf: list[tuple[jax.Array, ...]], axis: int) -> list[jax.Array]:
    return [jnp.concatenate(parts, axis) for parts in parts_by_leaf]


def _get_concat_signature(leaves: list[PyTree], structure: Hashable, axis: int) -> Hashable:
    """Return what must be equal between pytrees that are concatenated along `axis`."""
    leaf_signatures = [(leaf.dtype, leaf.ndim, leaf.shape[:axis], leaf.shape[axis + 1 :]) for leaf in leaves]
    return structure, *leaf_signatures


def _check_same_structure(
    results: Mapping[int, PyTree], worker_indices: Mapping[int, int], axis: int
) -> None:
    def format_chunk(chunk_index: int) -> str:
        return f"chunk {chunk_index} (worker {worker_indices[chunk_index]})"

    (first_index, first_result), *other_results = results.items()
    expected_structure = str(jax.tree.structure(first_result))
    for chunk_index, result in other_results:
        difference = describe_first_difference(
            get_signatures(first_result, axis), get_signatures(result, axis)
        )
        structure = str(jax.tree.structure(result))
        if not difference and structure != expected_structure:
            difference = f"its structure is {structure}, not {expected_structure}"
        if difference:
            raise RunError(
                f"the result of {format_chunk(chunk_index)} does not match that of "
                f"{format_chunk(first_index)}: {difference}"
            )
    for path, leaf in flatten_with_paths(first_result).items():
        if leaf.ndim <= axis:
            label = repr(path) if path else "the value"
            raise RunError(
                f"{label} from {format_chunk(first_index)} has shape {leaf.shape}, so it has no axis {axis} "
                "to concatenate along"
            )
