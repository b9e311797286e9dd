"""The learner, which compiles an algorithm's update and runs it data-parallel on a set of devices."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from threadpoolctl import threadpool_limits

from covey.core.compilation import compile_lowered, jit
from covey.core.concurrency import count_usable_cores, run_concurrently
from covey.core.devices import get_local_devices, get_platform
from covey.core.errors import InputError
from covey.core.memory import check_programs_fit
from covey.core.process_conditions import get_cpu_features
from covey.core.pytree import (
    Array,
    PyTree,
    flatten_with_paths,
    has_path_prefix,
    is_tree_finite,
    map_with_paths,
    to_host,
)
from covey.envs.base.seeding import Stream, derive_key_data, wrap_key_data
from covey.envs.base.transition import Transition
from covey.learners import parallel
from covey.learners.algorithm import Algorithm, Metrics
from covey.learners.batch_specs import PRIORITIES_KEY
from covey.learners.precision import Precision, trace_with_precision


class UpdateResult(NamedTuple):
    """The result of one round of learning. `state` is on the devices, and the rest is on the host."""

    state: PyTree
    metrics: dict[str, np.ndarray]  # one number each
    priorities: np.ndarray | None  # [updates, batch_size] of all hosts, with prioritized replay
    is_finite: bool  # whether the other fields are free of NaN and infinity


class HardwareInfo(NamedTuple):
    """The properties of a learner's machine that affect the floating-point rounding of an update."""

    cpu_features: str  # the architecture and its SIMD extensions
    core_count: int
    device_count: int  # of all hosts
    device_kind: str
    batched_seed_count: int | None = None  # with `vectorize_seeds`

    @property
    def learner_devices(self) -> str:
        """The devices in the format that checkpoints store, as in "1 × cpu"."""
        batch = f" for a batch of {self.batched_seed_count} seeds" if self.batched_seed_count else ""
        return f"{self.device_count} × {self.device_kind}{batch}"

    @property
    def is_cpu(self) -> bool:
        """Whether the learner's devices are CPUs."""
        return self.device_kind == "cpu"


class _ReplicatedInputs(NamedTuple):
    """The arguments of an update that every device receives in full."""

    state: PyTree
    key_data: Array  # [devices, ...]
    progress: Any  # [] float32


@dataclass
class _CompilationCache:
    """Compiled programs, which learners that differ only in their seed share."""

    init: jax.stages.Compiled | None = None
    update_programs: Sequence[jax.stages.Compiled] = ()  # each computes a subset of the update's outputs
    output_structure: Any = None


class Learner:
    """Runs an algorithm's `init` and `update` on the devices of all hosts that `jax.distributed` has joined.

    It holds no learner state. The caller does, and so can discard the result of a failed update.

    Args:
        algorithm: The algorithm to run.
        seed: The run's seed.
        device_count: The number of devices to use on each host.
        initial_weights: The weights of a saved policy to start from, by path.
        precision: The precision of the networks' matrix products.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        seed: int,
        device_count: int = 1,
        initial_weights: dict[str, Any] | None = None,
        precision: Precision = "tf32",
    ) -> None:
        self.algorithm = algorithm
        self.precision = precision
        self.host = parallel.Host(jax.process_index(), jax.process_count())
        devices = []
        for rank in range(self.host.world_size):
            devices += get_local_devices(rank)[:device_count]
        self.mesh = parallel.DeviceMesh(devices)
        self._seed = seed
        self._initial_weights = initial_weights
        self._cache = _CompilationCache()

    def with_seed(self, seed: int) -> Learner:
        """Return a learner with another seed, which shares this one's compiled programs."""
        learner = copy.copy(self)
        learner._seed = seed
        return learner

    def init(self) -> PyTree:
        """Return the initial learner state, replicated on all devices."""
        key_data = derive_key_data(self._seed, Stream.INIT)
        if self._cache.init is None:
            init = jit(
                lambda key_data: self.algorithm.init(wrap_key_data(key_data)),
                optimize=False,
                out_shardings=self.mesh.replicated_sharding,
            )
            # Compiling loads LAPACK if the initializers need it, so it must precede the thread limit.
            self._cache.init = init.lower(key_data).compile()
        with threadpool_limits(1):  # otherwise the rounding of the weights would depend on OMP_NUM_THREADS
            state = jax.block_until_ready(self._cache.init(key_data))
        if self._initial_weights is None:
            return state
        weights_by_path = parallel.device_put(self._initial_weights, self.mesh.replicated_sharding)
        weights = map_with_paths(weights_by_path.get, self.algorithm.weights(state))
        return self.algorithm.with_weights(state, weights)

    def compile(self, state: PyTree, batch: Transition) -> None:
        """Compile the update now rather than on its first call. Later calls do nothing.

        Args:
            state: A learner state.
            batch: This host's shard of a batch, or its shapes.

        Raises:
            InputError: The algorithm returns a metric that is not a single number, or the update does
                not fit in the device's memory.
        """
        if self._cache.update_programs:
            return
        batch_shapes = jax.tree.map(self._get_global_shape, batch)
        arguments = (self._make_replicated_inputs(state, 0, 0.0), batch_shapes)
        step = jax.jit(self.mesh.shard_step(self._update_on_device))
        output_shapes = step.eval_shape(*arguments)
        self._cache.output_structure = jax.tree.structure(output_shapes)
        compile_calls = []
        for output_mask in self._partition_outputs(output_shapes):
            lowered = jit(functools.partial(_compute_outputs, step, output_mask)).lower(*arguments)
            compile_calls.append(functools.partial(compile_lowered, lowered))
        programs = run_concurrently(compile_calls)
        check_programs_fit(
            programs,
            get_local_devices()[0],
            "one round's update",
            "Lower num_envs, rollout_steps, batch_size, epochs or hidden, or raise minibatches.",
        )
        self._cache.update_programs = programs

    def update(self, state: PyTree, batch: Transition, round_index: int, progress: float) -> UpdateResult:
        """Run one round of learning, and wait for its metrics.

        Args:
            state: The current learner state, which remains valid.
            batch: A batch on the devices, sharded by `mesh.batch_sharding`.
            round_index: The index of the round, which determines its PRNG keys.
            progress: The completed fraction of the run, from 0 to 1.

        Returns:
            The next state, the metrics, any new replay priorities, and whether all of them are finite.
        """
        self.compile(state, batch)
        inputs = self._make_replicated_inputs(state, round_index, progress)
        calls = [functools.partial(program, inputs, batch) for program in self._cache.update_programs]
        leaves_by_program, finite_flags = zip(*run_concurrently(calls))
        leaves = [_get_computed_leaf(candidates) for candidates in zip(*leaves_by_program)]
        outputs = jax.tree.unflatten(self._cache.output_structure, leaves)
        metrics = to_host(outputs["metrics"])
        priorities = metrics.pop(PRIORITIES_KEY, None)
        return UpdateResult(outputs["state"], metrics, priorities, is_finite=all(to_host(finite_flags)))

    def get_weights(self, state: PyTree) -> PyTree:
        """Return the policy weights in `state`, on the first local device only."""
        return jax.tree.map(lambda leaf: leaf.addressable_data(0), self.algorithm.weights(state))

    def get_hardware_info(self) -> HardwareInfo:
        """Return the properties of this machine that affect the rounding of an update."""
        return HardwareInfo(
            cpu_features=get_cpu_features(),
            core_count=count_usable_cores(),
            device_count=self.mesh.device_count,
            device_kind=get_local_devices()[0].device_kind,
        )

    def _partition_outputs(self, output_shapes: PyTree) -> list[list[bool]]:
        """Return, for each program to compile, a mask of the output leaves that it computes.

        On a CPU, XLA distributes small operations over the cores one at a time, and waking a core takes
        longer than such an operation. So the algorithm's `independent_outputs` get their own program and
        thread. Each program is the whole update, from which the compiler eliminates the unused part.
        """
        can_split = get_platform() == "cpu" and self.mesh.device_count == 1 and count_usable_cores() > 1
        prefixes = self.algorithm.independent_outputs if can_split else ()
        independent_mask = [has_path_prefix(path, prefixes) for path in flatten_with_paths(output_shapes)]
        remaining_mask = [not is_independent for is_independent in independent_mask]
        return [mask for mask in (remaining_mask, independent_mask) if any(mask)]

    def _get_global_shape(self, leaf: Array) -> jax.ShapeDtypeStruct:
        """Return the shape over all hosts of a leaf of this host's shard."""
        shape = (leaf.shape[0], leaf.shape[1] * self.host.world_size, *leaf.shape[2:])
        return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=self.mesh.batch_sharding)

    def _make_replicated_inputs(self, state: PyTree, round_index: int, progress: float) -> _ReplicatedInputs:
        key_data = [
            derive_key_data(self._seed, Stream.LEARNING, round_index, device_index)
            for device_index in range(self.mesh.device_count)
        ]
        return _ReplicatedInputs(state, np.stack(key_data), np.float32(progress))

    def _update_on_device(self, inputs: _ReplicatedInputs, batch: Transition) -> dict[str, PyTree]:
        state, metrics = self.update_shard(inputs.state, batch, inputs.key_data, inputs.progress)
        return {"state": state, "metrics": metrics}

    def update_shard(
        self, state: PyTree, batch: Transition, key_data: Array, progress: Any
    ) -> tuple[PyTree, Metrics]:
        """Trace the algorithm's update inside `mesh.shard_step`. `key_data` has a row for each device."""
        key = wrap_key_data(key_data[jax.lax.axis_index(parallel.DEVICE_AXIS)])
        with trace_with_precision(self.precision):
            next_state, metrics = self.algorithm.update(state, batch, key, progress)
        if jax.config.values["jax_enable_x64"]:
            # A float64 intermediate promotes the state, but the next update is compiled for the same dtypes.
            next_state = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), next_state, state)
        for name, value in metrics.items():
            if name != PRIORITIES_KEY and jnp.size(value) != 1:
                raise InputError(
                    f"update must return one number for each metric, but {name} has shape "
                    f"{jnp.shape(value)}. Reduce it to a scalar, for example to its mean."
                )
        return next_state, metrics


def get_state_shapes(algorithm: Algorithm) -> PyTree:
    """Return the shapes and dtypes of the algorithm's learner state, without computing it."""
    return jax.eval_shape(lambda: algorithm.init(jax.random.key(0)))


def get_weight_shapes(algorithm: Algorithm) -> PyTree:
    """Return the shapes and dtypes of the algorithm's policy weights, without computing them."""
    return jax.eval_shape(algorithm.weights, get_state_shapes(algorithm))


def _compute_outputs(
    step: Callable[..., PyTree], output_mask: list[bool], *arguments: PyTree
) -> tuple[list[jax.Array | None], jax.Array]:
    """Return the output leaves of `step`, with None outside `output_mask`, and whether they are finite."""
    all_leaves = jax.tree.leaves(step(*arguments))
    leaves = [leaf if is_selected else None for leaf, is_selected in zip(all_leaves, output_mask)]
    return leaves, is_tree_finite(leaves)


def _get_computed_leaf(candidates: Sequence[jax.Array | None]) -> jax.Array:
    """Return an output leaf from the one program that computed it."""
    return next(leaf for leaf in candidates if leaf is not None)
