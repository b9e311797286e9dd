"""Data parallelism: a replicated state, batches sharded along axis 1, and reductions over the devices."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from covey.core.pytree import Array, PyTree

DEVICE_AXIS = "devices"


class Host(NamedTuple):
    """One of the learner's processes. Each has an equal shard of the chunks, replay buffer and batches."""

    rank: int = 0
    world_size: int = 1

    def get_shard(self, array: np.ndarray) -> np.ndarray:
        """Return this host's shard of `array`, along axis 1."""
        return np.split(array, self.world_size, axis=1)[self.rank]

    def all_reduce_sum(self, count: int) -> int:
        """Sum `count` over all hosts, each of which must call this at the same point."""
        if self.world_size == 1:
            return count
        return int(multihost_utils.process_allgather(np.int32(count)).sum())


class DeviceMesh:
    """A one-dimensional mesh of devices.

    Attributes:
        device_count: The number of devices, on all hosts.
        replicated_sharding: Gives each device a full copy.
        batch_sharding: Splits a batch along axis 1.
    """

    def __init__(self, devices: Sequence[Any]) -> None:
        self._mesh = Mesh(devices, (DEVICE_AXIS,))
        self.device_count = len(devices)
        self.replicated_sharding = NamedSharding(self._mesh, PartitionSpec())
        self.batch_sharding = NamedSharding(self._mesh, PartitionSpec(None, DEVICE_AXIS))

    def shard_step(self, step: Callable[[PyTree, PyTree], PyTree]) -> Callable[[PyTree, PyTree], PyTree]:
        """Map `step(replicated, batch)` over a batch's shards. All devices must return equal results."""
        # With `check_vma`, JAX would sum the gradients of replicated parameters implicitly, and a further
        # all-reduce would multiply them by the number of devices. Without it, every reduction is explicit.
        in_specs = (self.replicated_sharding.spec, self.batch_sharding.spec)
        return jax.shard_map(
            step, mesh=self._mesh, in_specs=in_specs, out_specs=PartitionSpec(), check_vma=False
        )

    def connect_hosts(self) -> None:
        """Run a trivial all-reduce. Hosts connect at their first one, which all must reach within 30 s."""
        all_reduce = jax.jit(self.shard_step(lambda value, _: all_reduce_sum(value)))
        jax.block_until_ready(all_reduce(np.float32(1), None))


def device_put(tree: PyTree, sharding: jax.sharding.Sharding | None) -> PyTree:
    """Apply `jax.device_put`. If `sharding` spans several hosts, `tree` is this host's shard."""
    if sharding is None or sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)
    return jax.tree.map(lambda leaf: jax.make_array_from_process_local_data(sharding, np.asarray(leaf)), tree)


def all_reduce_sum(tree: PyTree) -> PyTree:
    """Sum each leaf over all devices. Outside `DeviceMesh.shard_step`, return `tree` unchanged."""
    if jax.sharding.get_abstract_mesh().shape.get(DEVICE_AXIS, 1) == 1:
        return tree
    if jax.process_count() == 1:
        return jax.lax.psum(tree, DEVICE_AXIS)
    # Between hosts, each leaf would need its own network round trips, so they travel as one vector.
    vector, unravel = ravel_pytree(tree)
    return unravel(jax.lax.psum(vector, DEVICE_AXIS))


def all_gather(shard: Array) -> jax.Array:
    """Concatenate all devices' shards of a batch along axis 1, in their original order."""
    return jax.lax.all_gather(shard, DEVICE_AXIS, axis=1, tiled=True)


def compute_row_weights(valid: Array | None, shape: tuple[int, ...]) -> Array:
    """Compute row weights that sum to 1 over all devices.

    Args:
        valid: A mask of the rows to include, or None for all rows.
        shape: The batch shape of this device's rows.

    Returns:
        Weights such that `all_reduce_sum((weights * x).sum())` is the mean of `x` over the valid rows.
    """
    if valid is None:
        ones = jnp.ones(shape)
        return ones / all_reduce_sum(float(ones.size))
    weights = valid.astype(jnp.float32)
    return weights / jnp.maximum(all_reduce_sum(weights.sum()), 1)


def standardize(values: Array, weights: Array) -> jax.Array:
    """Scale `values` to mean 0 and standard deviation 1 over all devices.

    Args:
        values: This device's values.
        weights: Their weights, from `compute_row_weights`.

    Returns:
        The standardized values.
    """
    centered = values - all_reduce_sum((weights * values).sum())
    std = jnp.sqrt(all_reduce_sum((weights * centered**2).sum()))
    return centered / (std + 1e-8)


def gradient(
    loss: Callable[..., Any],
    params: PyTree,
    batch: PyTree,
    valid: Array | None = None,
    weight: Array | None = None,
) -> tuple[Any, ...]:
    """Compute the gradient of the mean loss over the valid rows of all devices.

    Args:
        loss: `loss(params, batch)` returns `(losses, metrics, *auxiliary)`. `losses` and each leaf of
            `metrics` have one value for each row.
        params: The parameters to differentiate with respect to.
        batch: This device's shard of the batch.
        valid: A mask of the rows to include, or None for all rows.
        weight: A factor for each row's loss, such as an importance weight. Metrics are not weighted.

    Returns:
        `(gradients, metrics, *auxiliary)`, with each metric averaged over the same rows. The auxiliary
        outputs are this device's, unchanged.
    """

    def compute_local_loss(params: PyTree) -> tuple[Array, PyTree]:
        losses, metrics, *auxiliary = loss(params, batch)
        row_weights = compute_row_weights(valid, losses.shape)
        local_metrics = jax.tree.map(lambda metric: (row_weights * metric).sum(), metrics)
        if weight is not None:
            losses = weight * losses
        return (row_weights * losses).sum(), (local_metrics, auxiliary)

    local_grads, (local_metrics, auxiliary) = jax.grad(compute_local_loss, has_aux=True)(params)
    grads, metrics = all_reduce_sum((local_grads, local_metrics))
    return grads, metrics, *auxiliary
