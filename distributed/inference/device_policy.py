"""The policy on the learner's device. It acts on one group at a time, and keeps the rollout's observations.

In shapes, B is the number of envs of this learner host, and N that of a group.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from covey.core.compilation import compile_lowered, jit
from covey.core.pytree import Array, PyTree, to_host, tree_index, tree_where
from covey.distributed.inference.step_format import StepArrays, StepFormat
from covey.distributed.rollout.env_runner import EnvRunner
from covey.distributed.rollout.recovery_log import RecordedActions
from covey.envs.base.seeding import wrap_key_data
from covey.envs.base.transition import Transition


class _RolloutConstants(NamedTuple):
    weights: PyTree
    env_indices: jax.Array  # [B]
    noise: PyTree  # [T, B, ...]


class _RolloutState(NamedTuple):
    """The arrays that each step updates in place."""

    batch_count: jax.Array  # [] of the batches so far, from which the step and the group follow
    carry: PyTree  # [B, ...]
    older_frames: list[jax.Array]  # [B, ...] of each stacked leaf's next observation
    obs: PyTree  # [T, B, ...]
    extras: PyTree  # [T, B, ...]


class DevicePolicy:
    """The compiled programs of a rollout. The policy is in only one, so all batches round the same way.

    Args:
        runner: The run's env runner. Its `seed` and `first_chunk` are not used.
        step_format: The groups and their rows.
        weight_shapes: The shapes of the policy's weights.
        rollout_shapes: The [T, B, ...] shapes of a rollout.
    """

    def __init__(
        self, runner: EnvRunner, step_format: StepFormat, weight_shapes: PyTree, rollout_shapes: Transition
    ) -> None:
        self.step_format = step_format
        self.rollout_shapes = rollout_shapes
        self._runner = runner

        env_count = step_format.chunk_count * step_format.chunk_size
        group_shape = (step_format.chunks_per_group, step_format.chunk_size)
        indices = jax.ShapeDtypeStruct((env_count,), np.int32)
        key_data = jax.ShapeDtypeStruct((step_format.chunk_count, 2), np.uint32)
        self.carry_shapes = jax.eval_shape(runner.policy.initial_carry, indices)
        noise, state = jax.eval_shape(self._begin_rollout, key_data, self.carry_shapes)
        constants = _RolloutConstants(weight_shapes, indices, noise)  # type: ignore[arg-type]
        inputs = jax.ShapeDtypeStruct((*group_shape, step_format.inputs.nbytes), np.uint8)
        older_frames = jax.ShapeDtypeStruct((*group_shape, step_format.older_frames.nbytes), np.uint8)
        flags = jax.ShapeDtypeStruct(group_shape, bool)
        obs = rollout_shapes.obs
        obs_rows = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), obs)

        self.act = compile_lowered(jit(self._act, donate_argnums=0).lower(state, constants, inputs))
        self.begin_rollout = _compile(self._begin_rollout, key_data, self.carry_shapes)
        if step_format.stacked_leaves:
            self.replace_stacks = _compile(self._replace_stacks, state, flags, older_frames, donate_argnums=0)
        self.shift_steps = _compile(_shift_steps, obs)
        self.scatter_rows = _compile(_scatter_rows, obs, indices, indices, obs_rows, donate_argnums=0)

    def _begin_rollout(self, key_data: jax.Array, carry: PyTree) -> tuple[PyTree, _RolloutState]:
        """Sample each chunk's noise from its own key, as worker inference does, and allocate the state."""
        chunk_noise = jax.vmap(lambda data: self._runner.sample_noise(wrap_key_data(data)), out_axes=1)
        noise = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 1, 3), chunk_noise(key_data))
        obs, extras = jax.tree.map(jnp.zeros_like, (self.rollout_shapes.obs, self.rollout_shapes.extras))
        obs_leaves = jax.tree.leaves(obs)
        older_frames = [
            obs_leaves[stacked.leaf_index][0][stacked.older_frames]
            for stacked in self.step_format.stacked_leaves
        ]
        return noise, _RolloutState(jnp.int32(0), carry, older_frames, obs, extras)

    def _replace_stacks(self, state: _RolloutState, is_new: jax.Array, rows: jax.Array) -> _RolloutState:
        """Set the older frames of the next group's envs for which the [M, C] `is_new` is set."""
        group = state.batch_count % self.step_format.group_count
        frames = self.step_format.older_frames.decode(jax.lax.collapse(rows, 0, 2))
        frames = tree_where(is_new.ravel(), frames, self._read_group(state.older_frames, group))
        return state._replace(older_frames=self._write_group(state.older_frames, frames, group))

    def _act(
        self, state: _RolloutState, constants: _RolloutConstants, rows: jax.Array
    ) -> tuple[_RolloutState, jax.Array]:
        """Map the next group's [M, C, nbytes] input rows to its action rows."""
        step_format = self.step_format
        t, group = divmod(state.batch_count, step_format.group_count)
        _, episode_starts, *obs_leaves = step_format.inputs.decode(jax.lax.collapse(rows, 0, 2))
        retained_frames = []
        for stacked, frames in zip(step_format.stacked_leaves, self._read_group(state.older_frames, group)):
            stack = jnp.concatenate([frames, obs_leaves[stacked.leaf_index]], stacked.axis)
            obs_leaves[stacked.leaf_index] = stack
            retained_frames.append(stack[stacked.retained_frames])
        obs = self._runner.observation_layout.unflatten(obs_leaves)

        noise, carry, env_indices = self._read_group(
            (tree_index(constants.noise, t), state.carry, constants.env_indices), group
        )
        action, extras, carry = self._runner.select_actions(
            constants.weights, obs, noise, carry, episode_starts, env_indices
        )
        next_state = _RolloutState(
            batch_count=state.batch_count + 1,
            carry=self._write_group(state.carry, carry, group),
            older_frames=self._write_group(state.older_frames, retained_frames, group),
            obs=self._write_group(state.obs, obs, group, t),
            extras=self._write_group(state.extras, extras, group, t),
        )
        action_rows = step_format.actions.encode(jax.tree.leaves(action))
        return next_state, action_rows.reshape(*rows.shape[:2], -1)

    def _read_group(self, tree: PyTree, group: jax.Array) -> PyTree:
        """Select a group's [N, ...] rows of [B, ...] leaves."""

        def read_leaf(leaf: jax.Array) -> jax.Array:
            rows = jax.lax.dynamic_index_in_dim(self._split_env_axis(leaf, 0), group, 1)
            return jax.lax.collapse(rows, 0, 3)

        return jax.tree.map(read_leaf, tree)

    def _write_group(self, tree: PyTree, group_tree: PyTree, group: jax.Array, *steps: jax.Array) -> PyTree:
        """Replace a group's rows of [B, ...] leaves, or of [T, B, ...] leaves at the given step."""
        step_format = self.step_format
        env_axis = len(steps)
        block_shape = (*[1] * env_axis, step_format.chunks_per_group, 1, step_format.chunk_size)

        def write_leaf(leaf: jax.Array, rows: jax.Array) -> jax.Array:
            block = rows.astype(leaf.dtype).reshape(*block_shape, *rows.shape[1:])
            zero = jnp.zeros_like(group)
            start = (*steps, zero, group, *[zero] * rows.ndim)
            updated = jax.lax.dynamic_update_slice(self._split_env_axis(leaf, env_axis), block, start)
            return updated.reshape(leaf.shape)

        return jax.tree.map(write_leaf, tree, group_tree)

    def _split_env_axis(self, leaf: jax.Array, axis: int) -> jax.Array:
        """Reshape the `axis` of size B to [M, G, C]."""
        step_format = self.step_format
        sizes = (step_format.chunks_per_group, step_format.group_count, step_format.chunk_size)
        return leaf.reshape(*leaf.shape[:axis], *sizes, *leaf.shape[axis + 1 :])


class ActionRecord:
    """The actions of one rollout so far, on the host.

    Attributes:
        batch_count: The number of batches, which go through the groups in order, once for each step.
    """

    def __init__(self, step_format: StepFormat, step_count: int) -> None:
        self.batch_count = 0
        self._step_format = step_format
        env_shape = (step_format.chunks_per_group, step_format.group_count, step_format.chunk_size)
        self._rows = np.zeros((step_count, *env_shape, step_format.actions.nbytes), np.uint8)

    def append(self, rows: np.ndarray) -> None:
        """Record the [M, C, nbytes] rows of the next batch."""
        t, group = divmod(self.batch_count, self._step_format.group_count)
        self._rows[t, :, group] = rows
        self.batch_count += 1

    def get_leaves(self) -> list[np.ndarray]:
        """Return the [T, B, ...] leaves of a complete rollout's actions."""
        return self._copy_leaves(self._rows.reshape(len(self._rows), -1, self._rows.shape[-1]))

    def split_by_chunk(self) -> RecordedActions:
        """Return each chunk's actions, up to the last step for which its group has any."""
        step_format = self._step_format
        leaves_by_chunk = []
        for group, position in map(step_format.locate_chunk, range(step_format.chunk_count)):
            step_count = len(range(group, self.batch_count, step_format.group_count))
            leaves_by_chunk.append(self._copy_leaves(self._rows[:step_count, position, group]))
        return RecordedActions(leaves_by_chunk)

    def _copy_leaves(self, rows: np.ndarray) -> list[np.ndarray]:
        return [view.copy() for view in self._step_format.actions.get_views(rows)]


class DeviceRollout:
    """One rollout of a `DevicePolicy`.

    Args:
        policy: The compiled programs.
        arrays: Where `select_actions` reads the inputs and writes the actions.
        weights: The weights with which the whole rollout acts.
        key_data: [K, 2] the data of each chunk's PRNG key for this rollout.
        env_indices: [B] the global index of each env.
        carry: [B, ...] the policy's carry after the previous rollout.

    Attributes:
        inference_seconds: The time spent in `select_actions` so far.
    """

    def __init__(
        self,
        policy: DevicePolicy,
        arrays: StepArrays,
        weights: PyTree,
        key_data: np.ndarray,
        env_indices: np.ndarray,
        carry: PyTree,
    ) -> None:
        self.actions = ActionRecord(policy.step_format, len(policy.rollout_shapes.reward))
        self.inference_seconds = 0.0
        self._policy = policy
        self._arrays = arrays
        self._new_stack_flags = policy.step_format.get_new_stack_flags(arrays)
        self._has_stacks = bool(policy.step_format.stacked_leaves)
        noise, self._state = policy.begin_rollout(key_data, carry)
        self._constants = _RolloutConstants(jax.device_put(weights), jax.device_put(env_indices), noise)

    def select_actions(self, group: int) -> None:
        """Run the policy on the next group's inputs. That is one dispatch, unless a stack is new."""
        start_time = time.perf_counter()
        arrays = self._arrays
        if self._has_stacks and (is_new := self._new_stack_flags[group]).any():
            self._state = self._policy.replace_stacks(self._state, is_new, arrays.older_frames[group])
        self._state, device_rows = self._policy.act(self._state, self._constants, arrays.inputs[group])
        # This waits for the program, so the workers never overwrite inputs that the device still reads.
        rows = np.asarray(device_rows)
        arrays.actions[group] = rows
        self.actions.append(rows)
        self.inference_seconds += time.perf_counter() - start_time

    def get_carry(self) -> PyTree:
        """Return the policy's [B, ...] carry after the last step, on the host."""
        return to_host(self._state.carry)

    def merge_outcomes(self, outcomes: Transition) -> Transition:
        """Return the complete rollout, with its observations and extras on the device.

        Args:
            outcomes: The chunks' concatenated results of `ChunkRollout.get_outcomes`.
        """
        policy = self._policy
        env_indices, steps = np.stack(np.nonzero(get_final_step_mask(outcomes.done).T)).astype(np.int32)
        next_obs = policy.shift_steps(self._state.obs)
        # The number of final observations varies, so they are written in blocks of one compiled size. The
        # last block is padded with distinct indices beyond the last step, whose writes are dropped.
        step_count, block_size = outcomes.reward.shape
        for start in range(0, len(steps), block_size):
            padded_block = np.arange(start, start + block_size, dtype=np.int32)
            block = padded_block.clip(max=len(steps) - 1)
            block_steps = np.where(padded_block < len(steps), steps[block], step_count + padded_block)
            rows = tree_index(outcomes.next_obs, (0, block))
            next_obs = policy.scatter_rows(next_obs, block_steps, env_indices[block], rows)
        action_structure = jax.tree.structure(policy.rollout_shapes.action)
        return outcomes._replace(
            obs=self._state.obs,
            action=jax.tree.unflatten(action_structure, self.actions.get_leaves()),
            next_obs=next_obs,
            extras=self._state.extras,
        )


def get_final_step_mask(done: Array) -> np.ndarray:
    """Return the [T, B] mask of the steps whose `next_obs` the policy does not receive in this rollout."""
    is_final = np.array(done)
    is_final[-1] = True
    return is_final


def _shift_steps(obs: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.roll(leaf, -1, axis=0), obs)


def _scatter_rows(obs: PyTree, steps: jax.Array, env_indices: jax.Array, rows: PyTree) -> PyTree:
    def scatter_leaf(leaf: jax.Array, leaf_rows: jax.Array) -> jax.Array:
        # Without `unique_indices`, a GPU's deterministic scatter may write one row at a time.
        return leaf.at[steps, env_indices].set(leaf_rows, mode="drop", unique_indices=True)

    return jax.tree.map(scatter_leaf, obs, rows)


def _compile(function: Callable[..., Any], *shapes: PyTree, **options: Any) -> jax.stages.Compiled:
    return jit(function, **options).lower(*shapes).compile()
