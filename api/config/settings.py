"""The settings that all algorithms share. Each has one flat name in Python, TOML and the command line.

A field's docstring is its `--help` text and its entry in the settings reference.
"""

import dataclasses
import functools
import inspect
import math
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from covey.config.registry import ALGORITHMS
from covey.core.errors import InputError
from covey.core.setting_types import (
    Code,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StoredDefault,
    Tag,
    collect_stored_defaults,
)
from covey.distributed.swarm.exploration import SwarmExplorationSettings
from covey.distributed.workers.retry_policy import RetryPolicy
from covey.envs.datasets import ActionUnits, ReaderVersion
from covey.learners.precision import Precision

_BUILT_IN_RAY_RESOURCES = {"CPU", "GPU", "memory", "object_store_memory"}


@dataclass(frozen=True)
class LaunchSettings:
    """The settings that a training run and a search share."""

    env_kwargs: Annotated[dict[str, Any], Tag.ENV_KWARGS | Tag.CHANGEABLE] = field(default_factory=dict)
    """Keyword arguments for the env's constructor."""
    workers: Annotated[NonNegativeInt | None, Tag.LAUNCH | Tag.CHANGEABLE] = None
    """Number of Ray workers that step the envs; 0 steps them in this process. It never changes the result."""
    worker_cpus: Annotated[PositiveFloat, Tag.OPERATIONAL] = 1.0
    """CPUs that each worker reserves on a cluster."""
    worker_resources: Annotated[dict[str, PositiveFloat], Tag.OPERATIONAL] = field(default_factory=dict)
    """Custom Ray resources that each worker reserves on a cluster."""
    address: Annotated[str | None, Tag.LAUNCH | Tag.CHANGEABLE] = None
    """Ray cluster to join. The default is RAY_ADDRESS if that is set, or else a private local cluster."""
    out: Annotated[str | None, Tag.LAUNCH] = None
    """Output directory or URL, which must be new or empty. The default is a new directory under runs/."""
    max_restarts: Annotated[NonNegativeInt, Tag.OPERATIONAL] = 5
    """Maximum consecutive restarts of a worker without a result, or of the learner without a checkpoint."""
    rollout_timeout: Annotated[PositiveFloat | None, Tag.OPERATIONAL] = None
    """Timeout of a rollout, in seconds. The default is ten times the slowest so far, and at least 60."""
    startup_timeout: Annotated[PositiveFloat, Tag.OPERATIONAL] = 900.0
    """Timeout for creating or restoring the envs, and for their first rollout, in seconds."""
    quiet: Annotated[bool, Tag.LAUNCH | Tag.CHANGEABLE] = False
    """Print only warnings."""

    def make_retry_policy(self) -> RetryPolicy:
        """Create a retry policy with these limits and no recorded failures."""
        return RetryPolicy(self.max_restarts, self.rollout_timeout, self.startup_timeout)


@dataclass(frozen=True)
class _TrainingSettings:
    steps: Annotated[PositiveInt, Tag.ALWAYS_STORED | Tag.CHANGEABLE | Tag.IGNORED_IN_RESUME_MATCH] = (
        1_000_000
    )
    """Total env steps, or total updates for bc and iql. The run ends with the round that reaches it."""
    anneal_steps: Annotated[PositiveInt | None, Tag.IGNORED_IN_RESUME_MATCH] = None
    """Annealing horizon of learning rates and exploration, in env steps. The default is the initial steps."""
    seed: Annotated[NonNegativeInt, Tag.ALWAYS_STORED] = 0
    """Random seed, from which every random stream is derived."""
    seeds: tuple[NonNegativeInt, ...] = ()
    """Seeds to train one run each with, as in 0-9. The runs are written to out/seed-0 and so on."""
    vectorize_seeds: Annotated[
        bool | None, Tag.CHANGEABLE | Tag.IGNORED_IN_RESUME_MATCH, StoredDefault(False)
    ] = None
    """Train the seeds of a JAX env as one batched program. By default it is on with an accelerator."""
    target_return: Annotated[float | None, Tag.OPERATIONAL] = None
    """Mean return that ends the run: of an evaluation if eval_every is set, or else of 100 episodes."""
    eval_every: Annotated[PositiveInt | None, Tag.OPERATIONAL] = None
    """Evaluation interval, in env steps. It uses separate envs in this process and never alters results."""
    eval_episodes: Annotated[PositiveInt, Tag.OPERATIONAL] = 10
    """Number of greedy episodes in each evaluation."""
    eval_env_kwargs: Annotated[dict[str, Any], Tag.ENV_KWARGS | Tag.OPERATIONAL] = field(default_factory=dict)
    """Keyword arguments for the evaluation envs, which override those in env_kwargs."""
    callback: Annotated[Code, Tag.OPERATIONAL] = None
    """Function to call between rounds, as file.py:name. It can log metrics, evaluate or stop the run."""
    callback_every: Annotated[PositiveInt, Tag.OPERATIONAL] = 1
    """Callback interval, in env steps."""
    data: Annotated[str | None, Tag.INPUT_PATH | Tag.CHANGEABLE] = None
    """Dataset for bc and iql, or for the replay buffer of dqn and sac: a file, directory, glob or URL."""
    data_actions: ActionUnits = "auto"
    """Units of the dataset's Box actions: the env's, or normalized to ±1 as an RLlib policy logs them."""
    data_time_limit: NonNegativeInt | None = None
    """Time limit in steps, for a dataset that does not mark timeouts; 0 for none. Default: the env's."""
    data_reader: Annotated[ReaderVersion, StoredDefault("v1")] = "v2"
    """Version of the rules for reading a dataset. Runs of release 0.1.0 keep v1, and so their rows."""
    observation_space: Annotated[Any, Tag.SPACE] = None
    """Observation space of a dataset without an env, as in Box(-inf, inf, (4,))."""
    action_space: Annotated[Any, Tag.SPACE] = None
    """Action space of a dataset without an env, as in Discrete(2)."""
    init_from: Annotated[str | None, Tag.INPUT_PATH] = None
    """Run directory or policy file to warm-start from. The run takes its weights and network settings."""
    keep_normalizers: Annotated[bool, Tag.POLICY_INPUT, StoredDefault(True)] = False
    """Leave wrappers such as NormalizeObservation active. Their statistics are not part of the policy."""
    pass_seed: Annotated[bool, StoredDefault(False)] = True
    """Give each copy of the env its own seed, if the factory has a seed parameter that env_kwargs omits."""
    num_envs: Annotated[PositiveInt, Tag.ALWAYS_STORED] = 32
    """Number of parallel envs."""
    chunks: Annotated[PositiveInt | None, Tag.ALWAYS_STORED] = None
    """Number of env groups, each with its own random stream. It must divide num_envs, and caps workers."""
    rollout_steps: Annotated[PositiveInt, Tag.ALWAYS_STORED] = 128
    """Rollout length: the steps of each env in a round."""
    lag: Annotated[NonNegativeInt, Tag.ALWAYS_STORED | Tag.ONLINE_ONLY] = 0
    """Policy lag: rounds by which the acting weights trail the learner. Above 0, acting overlaps learning."""
    inference: Annotated[Literal["worker", "learner"] | None, StoredDefault("worker")] = None
    """Where a Python env's policy runs. The default is learner for a large network on an accelerator."""
    inference_groups: PositiveInt | None = None
    """Number of policy batches with inference=learner. It must divide chunks. The default is 2, or else 1."""
    clip_rewards: Annotated[bool, Tag.ONLINE_ONLY] = False
    """Clip the rewards to ±1 for learning. Logged returns are not clipped."""
    compress: Annotated[dict[str, str], Tag.ONLINE_ONLY] = field(default_factory=dict)
    """Codecs for transferred arrays, by path, as in gradients=quantize:8 weights=bfloat16. Images use lz4."""
    devices: Annotated[
        PositiveInt | None, Tag.ALWAYS_STORED | Tag.CHANGEABLE | Tag.IGNORED_IN_RESUME_MATCH
    ] = None
    """Learner devices on each host. The default is the most that divide batch_size, or else num_envs."""
    device_replay: Annotated[bool, StoredDefault(False)] = True
    """Keep a JAX env's replay buffer in the learner's device memory, as training on the device requires."""
    precision: Annotated[Precision, StoredDefault("tf32")] = "tf32"
    """Precision of the networks' matrix products. On a CPU, tf32 is float32. Envs always use float32."""
    learner_hosts: PositiveInt = 1
    """Number of data-parallel learner processes, each with a shard of the chunks and of the replay buffer."""
    learner_gpus: Annotated[NonNegativeInt | None, Tag.OPERATIONAL] = None
    """GPUs that each learner host reserves; 0 avoids them. With any, the default is devices, or 1."""
    learner_resources: Annotated[dict[str, PositiveFloat], Tag.OPERATIONAL] = field(default_factory=dict)
    """Custom Ray resources that each learner host reserves on a cluster."""
    worker_gpus: Annotated[NonNegativeFloat, Tag.OPERATIONAL] = 0.0
    """GPUs, or a fraction of one, for each worker. A JAX env steps there. With 0, workers see no GPU."""
    concurrent_envs: Annotated[bool, Tag.OPERATIONAL] = False
    """Step each env of a worker on its own thread, for envs that block on a simulator or a service."""
    resume: Annotated[bool, Tag.LAUNCH] = False
    """Resume the run in out if it is the same experiment. Use it for jobs that may be retried."""
    changed_code: Annotated[bool, Tag.LAUNCH | Tag.CHANGEABLE] = False
    """Resume even if the code of your algorithm or networks has changed. The run is then not exact."""
    checkpoint_every: Annotated[NonNegativeFloat, Tag.OPERATIONAL] = 30.0
    """Checkpoint interval, in seconds; 0 writes a checkpoint after every round."""
    checkpoint_memory: Annotated[bool, Tag.OPERATIONAL] = True
    """Include the replay buffer in checkpoints. Without it, a resumed run is not exact."""
    log_every: Annotated[NonNegativeFloat, Tag.OPERATIONAL] = 1.0
    """Maximum interval between rows of metrics.jsonl, in seconds; 0 writes a row after every round."""
    log_info: Annotated[tuple[str, ...], Tag.ONLINE_ONLY] = ()
    """Numeric fields of the env's info to log."""
    tensorboard: Annotated[bool, Tag.OPERATIONAL] = True
    """Also write the metrics as TensorBoard events."""


@dataclass(frozen=True)
class RunSettings(LaunchSettings, _TrainingSettings):
    """The settings of a training run that no algorithm owns. A default of None is derived from the others."""

    def __post_init__(self) -> None:
        if len(set(self.seeds)) < len(self.seeds):
            raise InputError(f"seeds must be distinct, but are {list(self.seeds)}")
        for name in get_tagged_settings(Tag.INPUT_PATH):
            if getattr(self, name) == "":
                raise InputError(f"{name} cannot be empty. Give a path or URL, or omit the setting.")
        if self.target_return is not None and math.isnan(self.target_return):
            raise InputError("target_return cannot be NaN")
        if self.worker_gpus > 1 and self.worker_gpus % 1:
            raise InputError(f"worker_gpus cannot be {self.worker_gpus}: above 1 it must be an integer")
        _check_custom_resources("worker_resources", self.worker_resources)
        _check_custom_resources("learner_resources", self.learner_resources)


def get_setting_names(*settings_classes: type[Any]) -> list[str]:
    """Return the field names of the settings dataclasses, in order."""
    return [setting.name for cls in settings_classes for setting in dataclasses.fields(cls)]


def get_tagged_settings(tags: Tag, settings: Any = None) -> tuple[str, ...]:
    """Look up settings by tag.

    The tags are those that `RunSettings` and the built-in algorithms declare. They apply by name, so a user's
    settings class that declares `hidden` without a tag is treated like a built-in one.

    Args:
        tags: One tag, or several combined with `|`.
        settings: A settings object. If given, only the settings that it has are returned.

    Returns:
        The names of the settings that have any of the `tags`, in order of declaration.
    """
    names = [name for name, declared_tags in _collect_tags().items() if declared_tags & tags]
    return tuple(name for name in names if settings is None or hasattr(settings, name))


@functools.cache
def get_stored_defaults() -> dict[str, Any]:
    """Return the value that a stored config or policy implies for each setting that format 1 lacks."""
    algorithm_settings = (algorithm.Settings for algorithm in ALGORITHMS.values())
    return collect_stored_defaults(RunSettings, SwarmExplorationSettings, *algorithm_settings)


@functools.cache
def _collect_tags() -> dict[str, Tag]:
    tags_by_name: dict[str, Tag] = {}
    settings_classes: list[type] = [RunSettings, *(algorithm.Settings for algorithm in ALGORITHMS.values())]
    for settings_class in settings_classes:
        # Visit every base, because a subclass that redeclares a field to change its default omits the tag.
        for base in reversed(settings_class.__mro__):
            for name, annotation in inspect.get_annotations(base).items():
                for metadata in getattr(annotation, "__metadata__", ()):
                    if isinstance(metadata, Tag):
                        tags_by_name[name] = tags_by_name.get(name, metadata) | metadata
    return tags_by_name


def _check_custom_resources(setting_name: str, resources: dict[str, float]) -> None:
    if built_in_names := resources.keys() & _BUILT_IN_RAY_RESOURCES:
        raise InputError(
            f"{setting_name} takes only custom resources, but {min(built_in_names)} is built into Ray"
        )
