"""The base class of the env runners, with the logic that Python and JAX envs share."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from covey.core.errors import EnvError
from covey.core.pytree import PyTree, tree_where
from covey.distributed.compression import rollout_packing
from covey.distributed.compression.rollout_packing import PackedRollout
from covey.distributed.compression.tree_codec import NO_COMPRESSION, CodecConfig
from covey.envs.base.action_mask import ActionMask, make_action_mask
from covey.envs.base.action_transform import ActionTransform
from covey.envs.base.spaces import SpaceLayout
from covey.envs.base.transition import Transition
from covey.envs.base.validation import check_finite, validate_observations
from covey.envs.factory import EnvFactory
from covey.envs.properties import EnvProperties
from covey.envs.state.snapshot import RestoreFailure
from covey.envs.vector.chunk_spec import ChunkSpec
from covey.learners.algorithm import Decision, PolicyInterface
from covey.learners.precision import Precision, trace_with_precision


class Chunk(Protocol):
    """A fixed group of envs with the policy's carry for them: the unit that is assigned to a worker."""

    @property
    def runner(self) -> EnvRunner:
        """The runner that opened the chunk."""

    def snapshot(self) -> Any:
        """Return the chunk's state as data that `serialization.dumps` accepts."""

    def restore(self, snapshot: Any) -> RestoreFailure | None:
        """Restore `snapshot`, or with None keep the initial state. Return the reason if that is inexact."""

    def reset_episodes(self, step_count: int) -> None:
        """Begin new episodes, seeded as if each env had taken `step_count` steps."""


def shared_cached_property(compute: Callable[[Any], Any]) -> Any:
    """Cache a property in `EnvRunner.process_cache`. It must not depend on `seed` or `first_chunk`."""

    def get_value(runner: EnvRunner) -> Any:
        if compute not in runner.process_cache:
            runner.process_cache[compute] = compute(runner)
        return runner.process_cache[compute]

    return property(get_value, doc=compute.__doc__)


@dataclass(frozen=True)
class EnvRunner(ABC):
    """A picklable description of how a policy acts in an env. It opens chunks and collects their rollouts.

    The policy runs in the process of the envs, so a step involves no communication. In shapes, T is
    `rollout_steps` and B is a number of envs.
    """

    env_factory: EnvFactory
    env_properties: EnvProperties
    policy: PolicyInterface
    chunk_size: int  # envs in a chunk
    rollout_steps: int  # steps of each env in a rollout
    seed: int
    greedy: bool = False
    first_chunk: int = 0  # the global index of this learner host's chunk 0
    concurrent_envs: bool = False  # step each Python env on a separate thread
    info_keys: tuple[str, ...] = ()  # the fields of the envs' `info` to record
    device_count: int = 1  # of each learner host; JAX chunks in its process are assigned to them round-robin
    compression: CodecConfig = NO_COMPRESSION
    precision: Precision = "tf32"  # of the policy's matrix products
    # Compiled functions and probe results. Copies made by `dataclasses.replace` share it.
    process_cache: dict[Any, Any] = field(default_factory=dict, kw_only=True, compare=False)

    @abstractmethod
    def open_chunk(self, index: int, restoring: bool = False) -> Chunk:
        """Create the envs of chunk `index`. Set `restoring` if the chunk's `restore` will be called."""

    @abstractmethod
    def collect_rollouts(self, chunks: list[Any], weights: PyTree) -> list[Transition]:
        """Return one [T, B, ...] rollout for each chunk. The chunks of a process share compiled code."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the positional fields only, so that each process builds its caches itself."""
        return type(self), tuple(getattr(self, entry.name) for entry in fields(self) if not entry.kw_only)

    @functools.cached_property
    def observation_layout(self) -> SpaceLayout:
        return SpaceLayout(self.env_properties.observation_space, "observation")

    @functools.cached_property
    def action_transform(self) -> ActionTransform:
        """The map from the policy's actions to the env's."""
        return ActionTransform(self.env_properties.action_space)

    @functools.cached_property
    def action_mask(self) -> ActionMask | None:
        return make_action_mask(self.env_factory.mask_name, *self.env_properties.spaces)

    def get_chunk_spec(self, index: int) -> ChunkSpec:
        return ChunkSpec(self.first_chunk + index, self.chunk_size, self.seed)

    def get_policy_env_mask(self, env_indices: np.ndarray) -> np.ndarray:
        """Return which of these columns of a rollout hold the policy's episodes, rather than a search's."""
        return np.ones(env_indices.shape, bool)

    def sample_noise(self, key: jax.Array) -> PyTree:
        """Sample the [T, B, ...] action noise of one chunk's rollout, or None to act greedily."""
        if self.greedy:
            return None
        return self.policy.noise(key, (self.rollout_steps, self.chunk_size))

    def select_actions(
        self,
        weights: PyTree,
        obs: PyTree,
        noise: PyTree,
        carry: PyTree,
        episode_starts: jax.Array,
        env_indices: jax.Array,
    ) -> Decision:
        """Apply the policy to one chunk's [B, ...] step, with the carry reset at `episode_starts`."""
        carry = tree_where(episode_starts, self.policy.initial_carry(env_indices), carry)
        with trace_with_precision(self.precision):
            return self.policy.act(weights, obs, noise, carry)

    def pack_rollout(self, rollout: Transition) -> PackedRollout | Transition:
        """Convert a rollout on the host to the form in which it leaves a worker."""
        frame_stack = self.env_properties.frame_stack
        return rollout_packing.pack_rollout(rollout, frame_stack, self.compression.observation)

    def get_rollout_shapes(self, weight_shapes: PyTree, step_count: int, env_count: int) -> Transition:
        """Return the shapes and dtypes of a [step_count, env_count, ...] rollout."""
        layout = self.observation_layout
        obs = layout.unflatten(layout.make_zeros(1))
        reward = np.zeros(1, np.float32)
        flag = np.zeros(1, bool)
        valid = flag if self.env_properties.has_invalid_steps else None
        info = dict.fromkeys(self.info_keys, reward) or ()

        def make_row(weights: PyTree) -> Transition:
            noise = self.policy.noise(jax.random.key(0), (1,))
            carry = self.policy.initial_carry(jnp.arange(1))
            action, extras, _ = self.policy.act(weights, obs, noise, carry)
            return Transition(obs, action, reward, flag, flag, obs, extras, valid, info=info)

        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((step_count, env_count, *leaf.shape[1:]), leaf.dtype),
            jax.eval_shape(make_row, weight_shapes),
        )

    def validate_rollout(self, rollout: Transition, first_step: int, chunk_index: int = 0) -> None:
        """Check that a rollout is fit for a learner.

        Args:
            rollout: A [T, B, ...] rollout on the host.
            first_step: The number of steps that each env took before it.
            chunk_index: The chunk that holds its first column.

        Raises:
            EnvError: An observation or a reward is invalid, or an action mask allows no action. The message
                names the env and the step.
        """
        layout = self.observation_layout
        chunk_spec = self.get_chunk_spec(chunk_index)
        locate_before_step = functools.partial(chunk_spec.format_location, first_step)
        locate_after_step = functools.partial(chunk_spec.format_location, first_step + 1)
        obs_leaves = layout.flatten(rollout.obs)
        validate_observations(layout, [leaf[:1] for leaf in obs_leaves], locate_before_step)
        validate_observations(layout, layout.flatten(rollout.next_obs), locate_after_step)
        validate_observations(layout, obs_leaves, locate_before_step)
        check_finite(np.asarray(rollout.reward), "reward", locate_after_step)
        if self.action_mask is not None:
            invalid_indices = np.argwhere(
                self.action_mask.has_no_legal_action(rollout.obs) & rollout.valid_mask
            )
            if invalid_indices.size:
                raise EnvError(
                    self.action_mask.format_error(locate_before_step(*invalid_indices[0].tolist()))
                )
