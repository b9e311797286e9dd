"""The env runner for Python envs. Each step selects the actions of all the chunks in the process at once."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from covey.core.pytree import PyTree, flatten_with_paths, tree_index, unflatten_from_paths
from covey.core.schema import from_record, storage_keys, to_record
from covey.distributed.cluster.process_reaper import track_child_processes
from covey.distributed.rollout.action_selector import ActionSelector, CpuActionSelector
from covey.distributed.rollout.env_runner import EnvRunner
from covey.envs.base.seeding import Stream, derive_key_data
from covey.envs.base.transition import Transition
from covey.envs.base.underflow_monitor import make_underflow_monitors
from covey.envs.base.validation import has_finite_norm, validate_observations
from covey.envs.factory import EnvFactory
from covey.envs.instantiation import make_env_batch
from covey.envs.properties import EnvProperties
from covey.envs.restore_probe import RestoreVerdict, probe_restore
from covey.envs.state.batch_snapshot import BatchSnapshotter
from covey.envs.state.snapshot import RestoreFailure, RestoreMethod
from covey.envs.vector.chunk_spec import ChunkSpec
from covey.envs.vector.rollout_buffer import RolloutBuffer
from covey.envs.vector.stepping import open_stepper


@storage_keys("envs", "carry", episode_starts="fresh")
class _ChunkSnapshot(NamedTuple):
    """A `PythonChunk`'s snapshot."""

    envs: dict[str, Any]  # the snapshot of its `EnvBatch`
    carry: dict[str, np.ndarray]  # by path
    episode_starts: np.ndarray  # [B]


class PythonChunk:
    """A `Chunk` of Python envs."""

    def __init__(self, runner: PythonEnvRunner, spec: ChunkSpec, restore_verdict: RestoreVerdict) -> None:
        self.runner = runner
        self.spec = spec
        self._restore_verdict = restore_verdict
        self.carry = jax.device_get(runner.policy.initial_carry(spec.env_indices))
        self.episode_starts = np.ones(spec.size, bool)
        self.env_batch = make_env_batch(runner.env_factory, spec, runner.env_properties.spaces)
        self.env_batch.store_observations_as(runner.env_properties.observation_space)
        if getattr(getattr(runner.policy, "settings", None), "adaptive_inputs", False):
            self.env_batch.underflow_monitors = make_underflow_monitors(self.env_batch.observation_layout)
        if not runner.greedy:  # an evaluation takes no snapshots
            self._snapshotter = BatchSnapshotter(self.env_batch, runner.env_factory.load_constructor())

    def derive_rollout_key_data(self) -> np.ndarray:
        """Return the data of the PRNG key for the next rollout."""
        return derive_key_data(
            self.spec.seed, Stream.ACTING, self.spec.chunk_index, self.env_batch.step_count
        )

    def validate_current_observations(self) -> None:
        """Raise an `EnvError` that names the env and the step if a current observation is invalid."""
        env_batch = self.env_batch
        format_location = functools.partial(self.spec.format_location, env_batch.step_count)
        leaves = [leaf[None] for leaf in env_batch.obs]
        validate_observations(env_batch.observation_layout, leaves, format_location)

    def snapshot(self) -> dict[str, Any]:
        envs = self._snapshotter.take_snapshot()
        return to_record(_ChunkSnapshot(envs, flatten_with_paths(self.carry), self.episode_starts))

    def restore(self, snapshot: dict[str, Any] | None) -> RestoreFailure | None:
        if snapshot is None:
            return self._restore_verdict.restore(self._snapshotter, None)
        stored = from_record(_ChunkSnapshot, snapshot)
        self.carry = unflatten_from_paths(self.carry, stored.carry)
        self.episode_starts = stored.episode_starts
        return self._restore_verdict.restore(self._snapshotter, stored.envs)

    def reset_episodes(self, step_count: int) -> None:
        self.env_batch.step_count = step_count
        self.episode_starts = np.ones(self.spec.size, bool)
        self.env_batch.reset()

    def close(self) -> None:
        self.env_batch.close()


class PythonEnvRunner(EnvRunner):
    """The `EnvRunner` that steps envs in a Python loop, with actions from its `action_selector`."""

    chunk_class = PythonChunk

    @functools.cached_property
    def action_selector(self) -> ActionSelector[Any]:
        """The selector that runs the policy."""
        return CpuActionSelector(self)

    def open_chunk(self, index: int, restoring: bool = False) -> PythonChunk:
        """Create a chunk. The restore method is probed only when it is needed, and once in a process."""
        spec = self.get_chunk_spec(index)
        if restoring and RestoreVerdict not in self.process_cache:
            if self.env_properties.restore_method is None:
                verdict = _probe_restore_tracked(self.env_factory, self.env_properties, spec)
            else:
                verdict = RestoreVerdict(self.env_properties.restore_method)
            self.process_cache[RestoreVerdict] = verdict
        verdict = self.process_cache.get(RestoreVerdict, RestoreVerdict(RestoreMethod.RESET))
        return self.chunk_class(self, spec, verdict)

    def collect_rollouts(self, chunks: list[PythonChunk], weights: PyTree) -> list[Transition]:
        """Step K chunks in lockstep. The buffer's arrays are [T, K, B, ...]."""
        layout = self.observation_layout
        action_transform = self.action_transform
        selector = self.action_selector
        local_indices = range(len(chunks))
        buffer = RolloutBuffer.allocate(
            layout, self.rollout_steps, len(chunks), self.chunk_size, info_keys=self.info_keys
        )
        chunk_buffers = [tree_index(buffer, np.s_[:, k]) for k in local_indices]
        for chunk, chunk_buffer in zip(chunks, chunk_buffers):
            chunk.env_batch.begin_rollout(chunk_buffer)

        key_data, env_indices, carry = _stack_trees(
            [(chunk.derive_rollout_key_data(), chunk.spec.env_indices, chunk.carry) for chunk in chunks]
        )
        selector_state = selector.begin_rollout(weights, key_data, env_indices, carry)
        episode_starts = np.stack([chunk.episode_starts for chunk in chunks])
        has_carry = bool(jax.tree.leaves(chunks[0].carry))
        leaves_by_step = []  # of `(action, extras)`, so the action's leaves come first

        with open_stepper([chunk.env_batch for chunk in chunks], self.concurrent_envs) as step_envs:
            for t in range(self.rollout_steps):
                obs_leaves = [leaf[t] for leaf in buffer.obs]
                if not has_finite_norm(obs_leaves):
                    # Otherwise the env would receive a NaN action, and fail far from the cause.
                    for chunk in chunks:
                        chunk.validate_current_observations()
                outputs, selector_state = selector.select_actions(
                    selector_state, layout.unflatten(obs_leaves), episode_starts
                )
                output_leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(outputs)]
                leaves_by_step.append(output_leaves)
                action_leaves = action_transform.transform_leaves(output_leaves)
                step_envs([[leaf[k] for leaf in action_leaves] for k in local_indices], chunk_buffers, t)
                if has_carry:
                    episode_starts = buffer.terminated[t] | buffer.truncated[t] | ~buffer.valid[t]

        action, extras = jax.tree.unflatten(jax.tree.structure(outputs), map(np.array, zip(*leaves_by_step)))
        rollout = buffer.to_transition(layout, action, extras, chunks[0].env_batch.has_invalid_steps)
        carry = selector.get_carry(selector_state)
        for k, chunk in enumerate(chunks):
            chunk.carry = tree_index(carry, k)
            chunk.episode_starts = episode_starts[k]
        return [tree_index(rollout, np.s_[:, k]) for k in local_indices]


def probe_restore_method_tracked(
    env_factory: EnvFactory, env_properties: EnvProperties, chunk_spec: ChunkSpec
) -> RestoreMethod | None:
    """Return the env's restore method, or None if the result of a restore depends on the process."""
    verdict = _probe_restore_tracked(env_factory, env_properties, chunk_spec)
    is_final = verdict.is_exact_in_any_process or verdict.method is RestoreMethod.RESET
    return verdict.method if is_final else None


def _probe_restore_tracked(
    env_factory: EnvFactory, env_properties: EnvProperties, chunk_spec: ChunkSpec
) -> RestoreVerdict:
    """Track the child processes of the probe's envs before their first step, which may kill this process."""
    return probe_restore(env_factory, env_properties, chunk_spec, track_child_processes()(make_env_batch))


def _stack_trees(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: np.array(leaves), *trees)
