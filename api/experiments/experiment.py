"""The record of a resolved experiment."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from covey.config.deployment import Deployment
from covey.config.env_fingerprint import EnvFingerprint
from covey.config.offline import raise_missing_env
from covey.config.privacy_accountant import is_private
from covey.config.registry import get_algorithm_name
from covey.config.settings import RunSettings
from covey.config.user_code import UserCode
from covey.core.credentials import redact_text
from covey.distributed.compression.tree_codec import CodecConfig
from covey.distributed.swarm.exploration import SwarmExplorationSettings
from covey.envs.factory import EnvFactory
from covey.envs.properties import EnvProperties
from covey.learners import Algorithm
from covey.learners.batch_specs import Replay


@dataclass(frozen=True)
class Experiment:
    """Everything that defines a training run, validated and with all defaults resolved."""

    algorithm: Algorithm
    user_code: UserCode
    env_factory: EnvFactory
    env_fingerprint: EnvFingerprint
    env_properties: EnvProperties
    run_settings: RunSettings
    chunk_count: int
    device_count: int  # on each learner host
    deployment: Deployment
    preset_name: str | None  # of the most specific preset that applies
    swarm_settings: SwarmExplorationSettings | None  # set if explore="swarm"
    compression: CodecConfig
    initial_weights: dict[str, np.ndarray] | None  # by path, from `init_from`, until the run has a checkpoint

    @property
    def algorithm_name(self) -> str:
        """The name of the algorithm."""
        return get_algorithm_name(type(self.algorithm))

    @property
    def has_env(self) -> bool:
        """Whether there is an env. An offline run may have only a dataset."""
        return self.env_factory.env is not raise_missing_env

    @property
    def source_label(self) -> str:
        """The name of the env, or the path of the dataset if there is no env."""
        return self.env_factory.label if self.has_env else redact_text(str(self.run_settings.data))

    @property
    def has_round_hooks(self) -> bool:
        """Whether a callback, evaluation, target return or privacy budget may end the run between rounds."""
        return (
            self.run_settings.callback is not None
            or self.run_settings.eval_every is not None
            or self.run_settings.target_return is not None
            or is_private(self.algorithm.settings)
        )

    @property
    def has_device_replay(self) -> bool:
        """Whether the algorithm reads from a replay buffer in device memory, with or without workers."""
        return (
            isinstance(self.algorithm.reads, Replay)
            and self.run_settings.device_replay
            and self.env_properties.is_jax
            and self.run_settings.learner_hosts == 1
            and self.swarm_settings is None
        )

    @property
    def trains_on_device(self) -> bool:
        """Whether rollouts and updates form one compiled program in the learner's process."""
        return (
            self.env_properties.is_jax
            and not self.algorithm.is_offline
            and self.deployment.worker_count == 0
            and self.run_settings.learner_hosts == 1
            and self.swarm_settings is None
            and not (self.compression.weights or self.compression.gradients)
            and (self.has_device_replay or not isinstance(self.algorithm.reads, Replay))
        )

    def replace_run_settings(self, **changes: Any) -> Self:
        """Return a copy with other run settings. The fields that were derived from them are not updated."""
        return dataclasses.replace(self, run_settings=dataclasses.replace(self.run_settings, **changes))

    def with_recovery_timeout(self) -> Self:
        """Return a copy that waits up to `startup_timeout` for lost nodes, then uses fewer workers."""
        resource_request = self.deployment.resource_request.with_recovery_timeout(
            self.run_settings.startup_timeout
        )
        return dataclasses.replace(
            self, deployment=dataclasses.replace(self.deployment, resource_request=resource_request)
        )
