"""The env runner whose chunks differentiate their rollouts through a JAX env, and return the gradients."""

import dataclasses
import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from covey.core.pytree import Array, PyTree, flatten_with_paths, map_with_paths, to_host, tree_index
from covey.core.schema import from_record, storage_keys, to_record
from covey.distributed.compression.tree_codec import encode_tree, get_encoded_leaves
from covey.distributed.rollout.jax_env_runner import JaxChunk, JaxChunkState, JaxEnvRunner, RolloutFunction
from covey.envs.base.seeding import Stream, derive_key_data
from covey.envs.base.transition import Transition
from covey.envs.vector.chunk_spec import ChunkSpec
from covey.learners.algorithm import Algorithm
from covey.learners.batch_specs import Gradients, get_gradients, with_gradients


@storage_keys("weights", codec_params="encoder_params")
class GradientRequest(NamedTuple):
    """What a `GradientChunk` receives for each rollout, where other chunks receive only the weights."""

    weights: PyTree
    codec_params: dict[str, PyTree]  # by path in the gradient


@storage_keys("envs", rollout_count="rollouts", residuals="unsent")
class _ChunkSnapshot(NamedTuple):
    """A `GradientChunk`'s snapshot."""

    envs: dict[str, Any]  # the snapshot of a `JaxChunk`
    rollout_count: int
    residuals: dict[str, np.ndarray]


class GradientChunk(JaxChunk):
    """A `Chunk` that returns the gradient of its rollout's loss."""

    def __init__(self, runner: GradientEnvRunner, spec: ChunkSpec) -> None:
        super().__init__(runner, spec)
        self._rollout_count = 0
        self._residuals: dict[str, np.ndarray] = {}  # the compression error to feed back, by path

    def collect_rollout(self, rollout_function: RolloutFunction, request: GradientRequest) -> Transition:
        """Return the rollout's rewards, flags and gradient, with one observation for each env."""
        runner = self.runner
        rollout, gradient = to_host(self._advance_state(rollout_function, request.weights))
        first_step = self._rollout_count * runner.rollout_steps
        runner.validate_rollout(rollout, first_step, self.spec.chunk_index - runner.first_chunk)

        rollout = _reduce_rollout(rollout, self._rollout_count)
        self._rollout_count += 1
        return with_gradients(rollout, self._encode_gradient(gradient, request.codec_params))

    def snapshot(self) -> dict[str, Any]:
        return to_record(_ChunkSnapshot(super().snapshot(), self._rollout_count, self._residuals))

    def restore(self, snapshot: dict[str, Any] | None) -> None:
        if snapshot is not None:
            stored = from_record(_ChunkSnapshot, snapshot)
            super().restore(stored.envs)
            self._rollout_count = stored.rollout_count
            self._residuals = stored.residuals

    def load_state(self, state: JaxChunkState, rollout_count: int) -> None:
        super().load_state(state, rollout_count)
        self._rollout_count = rollout_count

    def _encode_gradient(self, gradient: PyTree, codec_params: dict[str, PyTree]) -> PyTree:
        """Compress `gradient` with error feedback."""
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient)):
            return gradient  # a codec could hide the non-finite values, or keep them in its state

        def add_residual(path: str, leaf: np.ndarray) -> np.ndarray:
            return leaf + self._residuals[path] if path in self._residuals else leaf

        gradient = map_with_paths(add_residual, gradient)
        spec = self.spec
        key_data = derive_key_data(spec.seed, Stream.COMPRESSION, self._rollout_count, spec.chunk_index)
        rng = np.random.default_rng(key_data)
        encoded_gradient = encode_tree(gradient, self.runner.compression.gradients, codec_params, rng)
        exact_leaves = flatten_with_paths(gradient)
        self._residuals = {
            path: exact_leaves[path] - leaf.decode()
            for path, leaf in get_encoded_leaves(encoded_gradient).items()
            if leaf.codec.uses_error_feedback
        }
        return encoded_gradient


@dataclasses.dataclass(frozen=True)
class GradientEnvRunner(JaxEnvRunner):
    """The `EnvRunner` for an algorithm that reads `Gradients`.

    The envs' state continues across rollouts, but no gradient flows into earlier ones.
    """

    policy: Algorithm

    def open_chunk(self, index: int, restoring: bool = False) -> GradientChunk:
        return GradientChunk(self, self.get_chunk_spec(index))

    def pack_rollout(self, rollout: Transition) -> Transition:
        return rollout

    def get_rollout_shapes(self, weight_shapes: PyTree, step_count: int, env_count: int) -> Transition:
        def add_device_axes(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((1, self.device_count, *leaf.shape), leaf.dtype)

        obs = super().get_rollout_shapes(weight_shapes, 1, env_count).obs
        shapes = super().get_rollout_shapes(weight_shapes, step_count, env_count)
        shapes = shapes._replace(obs=obs, action=(), next_obs=obs)
        return with_gradients(shapes, jax.tree.map(add_device_axes, weight_shapes["params"]))

    def advance_chunk(
        self, weights: PyTree, state: JaxChunkState, rollout_phase: Array
    ) -> tuple[JaxChunkState, Transition, jax.Array]:
        state, (rollout, gradient) = self._advance_in_isolation(weights, state)
        reduced_rollout = with_gradients(_reduce_rollout(rollout, rollout_phase), gradient)
        return state, reduced_rollout, self._is_rollout_valid(rollout)

    def merge_rollouts(self, rollouts: Transition) -> Transition:
        """Also sum the gradients in chunk order, and give the first device the sum, as the host loop does."""

        def sum_chunks(leaf: jax.Array) -> jax.Array:
            total = functools.reduce(jnp.add, leaf)
            return jnp.zeros((1, self.device_count, *total.shape), total.dtype).at[0, 0].set(total)

        rollout = super().merge_rollouts(with_gradients(rollouts, ()))
        return with_gradients(rollout, jax.tree.map(sum_chunks, get_gradients(rollouts)))

    def _compute_output(self, weights: PyTree, state: JaxChunkState) -> tuple[JaxChunkState, PyTree]:
        """Return the next state, and the rollout with the gradient of its loss."""

        def compute_loss(params: PyTree) -> tuple[PyTree, PyTree]:
            next_state, rollout = self.scan_rollout(weights | {"params": params}, state)
            return cast(Gradients, self.policy.reads).loss(rollout), (next_state, rollout)

        gradient, (next_state, rollout) = jax.grad(compute_loss, has_aux=True)(weights["params"])
        return next_state, (rollout, gradient)


def _reduce_rollout(rollout: Transition, rollout_index: int | Array) -> Transition:
    """Drop the actions, and keep one observation for each env, from steps spread evenly over the rollout."""
    step_count, env_count = rollout.reward.shape
    columns = np.arange(env_count)
    step_indices = (columns * step_count // env_count + rollout_index) % step_count
    return rollout._replace(
        obs=tree_index(rollout.obs, (step_indices[None], columns[None])),
        action=(),
        next_obs=tree_index(rollout.next_obs, np.s_[-1:]),
    )
