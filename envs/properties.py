"""The properties of an env that probing determines."""

import dataclasses
import math
from typing import Any, NamedTuple

from gymnasium import Space

from covey.envs.adapters.normalizers import Normalizer
from covey.envs.base.action_mask import NO_MASK
from covey.envs.base.frame_stack import FrameStack
from covey.envs.base.observation_summary import ObservationSummary
from covey.envs.base.rescaling import apply_rescaling_setting
from covey.envs.base.unsupported_leaves import OmittedLeaf
from covey.envs.factory import EnvFactory
from covey.envs.state.snapshot import RestoreMethod
from covey.envs.vector.chunk_spec import ChunkSpec

_PROBE_BATCH_SIZE = 2  # a second env reveals state that envs share


class EnvProperties(NamedTuple):
    """What Covey needs to know about an env to size and place a run."""

    observation_space: Space  # including an action mask that was moved out of `info`
    action_space: Space
    is_jax: bool = False
    fixed_batch_size: int | None = None  # of a multi-agent env, or a vector env that takes no `num_envs`
    has_invalid_steps: bool = False  # whether rollouts may have rows that are not env steps
    step_seconds: float = 0.0  # a rough duration of one step of a Python env
    accepts_env_index: bool = False  # in which case copies of the env may differ
    is_worker_only: bool = False  # whether the env is constructed only on workers
    frame_stack: FrameStack = FrameStack()
    is_atari: bool = False
    construction_seconds: float = 0.0  # the time to construct one Python env
    restore_method: RestoreMethod | None = None  # None until it has been probed
    agent_count: int = 0  # the possible agents of a multi-agent env, and 0 for any other env
    mask_name: str = NO_MASK
    max_episode_steps: int | None = None  # the declared time limit, if there is one
    uses_ale: bool = False  # whether it is an Atari game, with Covey's preprocessing or any other
    changes_directory: bool = False  # whether it leaves the launch's working directory
    modified_variables: tuple[str, ...] = ()  # which its factory captures, and each copy needs its own of
    normalizers: tuple[Normalizer, ...] = ()  # the wrappers that normalize by running statistics
    omitted_leaves: tuple[OmittedLeaf, ...] = ()  # which `observation_space` lacks
    observation_summary: ObservationSummary = ObservationSummary()

    @property
    def spaces(self) -> tuple[Space, Space]:
        """The observation space and the action space."""
        return self.observation_space, self.action_space

    @property
    def is_migratable(self) -> bool:
        """Whether chunks are known to restore exactly, so that they can move between workers."""
        return self.is_jax or self.restore_method in (RestoreMethod.STATE, RestoreMethod.REPLAY)

    def with_rescaling(self, algorithm_settings: Any) -> EnvProperties:
        """Return a copy whose observations are stored as the setting `obs_rescaling` specifies."""
        observation_space = apply_rescaling_setting(self.observation_space, algorithm_settings)
        return self._replace(observation_space=observation_space)

    def apply_mask_name(self, env_factory: EnvFactory) -> EnvFactory:
        """Return `env_factory` with what probing resolved: the mask name, and what the env modifies."""
        fields = {
            name: getattr(self, name) for name in ("mask_name", "changes_directory", "modified_variables")
        }
        if all(getattr(env_factory, name) == value for name, value in fields.items()):
            return env_factory
        return dataclasses.replace(env_factory, **fields)

    def make_probe_chunk_spec(self, seed: int = 0) -> ChunkSpec:
        """Return a small chunk of the first envs, for a probe."""
        return ChunkSpec(chunk_index=0, size=self.fixed_batch_size or _PROBE_BATCH_SIZE, seed=seed)

    def make_probe_chunk_spec_within(self, chunk_spec: ChunkSpec) -> ChunkSpec:
        """Return a small chunk of envs from `chunk_spec`. Other envs may be open elsewhere and hold ports."""
        size = self.fixed_batch_size or math.gcd(chunk_spec.size, _PROBE_BATCH_SIZE)
        return ChunkSpec(chunk_index=chunk_spec.first_env_index // size, size=size, seed=chunk_spec.seed)
