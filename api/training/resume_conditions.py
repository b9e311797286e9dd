"""The conditions that affect a run's result and may differ when it is resumed, which makes it inexact."""

import importlib.metadata
import json
import re
from typing import Any, NamedTuple

from covey.config.env_fingerprint import DIGEST_SEPARATOR
from covey.core.credentials import redact_value
from covey.core.process_conditions import Conditions, get_process_conditions
from covey.core.schema import from_record, storage_keys, to_record
from covey.envs.code_dependencies import CodeDependencies
from covey.experiments.experiment import Experiment
from covey.learners.learner import HardwareInfo

_OBJECT_DIGEST = re.compile(rf'{DIGEST_SEPARATOR}[0-9a-f]{{16}}(?=")')
_MAX_VALUE_LENGTH = 200  # in a message


@storage_keys(
    "env_kwargs",
    env_name="the env",
    worker_device="the workers' device",
    cpu_features="the processor",
    core_count="the number of cores",
    learner_devices="the learner's devices",
    covey_version="the version of covey",
    jax_version="the version of jax",
    gymnasium_version="the version of gymnasium",
    numpy_version="the version of numpy",
)
class ResumeConditions(NamedTuple):
    """The conditions under which a checkpoint was written. Its storage keys are not used in messages."""

    env_name: str  # without its module or file, which may move
    env_kwargs: str  # as in `EnvFingerprint`. Format 1 has credentials, and no hashes of objects
    worker_device: str  # "CPU" or "GPU"
    cpu_features: str
    core_count: int
    learner_devices: str  # as in "1 × cpu"
    covey_version: str
    jax_version: str
    gymnasium_version: str
    numpy_version: str

    def describe_conditions(self) -> dict[str, object]:
        """Return each condition under the name that messages give it."""
        return {
            "the env": self.env_name,
            "env_kwargs": _normalize_env_kwargs(self.env_kwargs),
            "the workers' device": self.worker_device,
            "the learner's instruction set": self.cpu_features,
            "the number of cores": self.core_count,
            "the learner's devices": self.learner_devices,
            "the version of covey": self.covey_version,
            "the version of jax": self.jax_version,
            "the version of gymnasium": self.gymnasium_version,
            "the version of numpy": self.numpy_version,
        }


def get_resume_conditions(experiment: Experiment, hardware: HardwareInfo) -> ResumeConditions:
    """Return the current conditions of a run whose learner has `hardware`."""
    deployment = experiment.deployment
    acts_on_learner_device = experiment.env_properties.is_jax and not deployment.worker_count
    acts_on_gpu = deployment.resource_request.act_on_gpu or (acts_on_learner_device and not hardware.is_cpu)
    versions = {name: importlib.metadata.version(name) for name in ("covey", "jax", "gymnasium", "numpy")}
    return ResumeConditions(
        env_name=experiment.env_factory.label.rpartition(":")[2],
        env_kwargs=experiment.env_fingerprint.kwargs,
        worker_device="GPU" if acts_on_gpu else "CPU",
        cpu_features=hardware.cpu_features,
        core_count=hardware.core_count,
        learner_devices=hardware.learner_devices,
        covey_version=versions["covey"],
        jax_version=versions["jax"],
        gymnasium_version=versions["gymnasium"],
        numpy_version=versions["numpy"],
    )


def get_driver_conditions(experiment: Experiment) -> Conditions:
    """Return the conditions of this process, in each role that it has, and those of the user's code."""
    conditions = get_process_conditions("learner") | experiment.env_fingerprint.conditions
    dependencies = CodeDependencies()  # of networks and algorithms, whose own code has a fingerprint
    for reference in experiment.user_code.values():
        dependencies.add_env(reference.value[0] if isinstance(reference.value, tuple) else reference.value)
    conditions |= dependencies.get_versions()
    deployment = experiment.deployment
    if deployment.resource_request.learner_bundles:  # the learner hosts report their own
        return {key: value for key, value in conditions.items() if not key.startswith("learner/")}
    if not deployment.worker_count and not experiment.algorithm.is_offline:
        conditions |= get_process_conditions("workers")
    return conditions


def describe_changes(
    stored_record: dict[str, Any], current: ResumeConditions, is_format_1: bool
) -> list[str]:
    """Describe each condition that differs from a checkpoint's. One that it lacks counts as unchanged."""
    if is_format_1:
        current = current._replace(env_kwargs=_OBJECT_DIGEST.sub("", current.env_kwargs))
    stored_values = from_record(ResumeConditions, to_record(current) | stored_record).describe_conditions()
    return [
        f"{name} changed from {_shorten_value(stored_values[name])} to {_shorten_value(value)}"
        for name, value in current.describe_conditions().items()
        if stored_values[name] != value
    ]


def redact_conditions(record: dict[str, Any]) -> dict[str, Any]:
    """Return a stored `ResumeConditions` record without the credentials that format 1 has."""
    return record | {"env_kwargs": _normalize_env_kwargs(record["env_kwargs"])}


def _normalize_env_kwargs(env_kwargs: str) -> str:
    return json.dumps(redact_value(json.loads(env_kwargs)), sort_keys=True)


def _shorten_value(value: object) -> str:
    text = str(value)
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:_MAX_VALUE_LENGTH]}…"
