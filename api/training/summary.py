"""The summary.json of a training run, and the messages that the run prints when it starts and ends."""

from typing import Any, NamedTuple

from covey.config.privacy_accountant import is_private
from covey.config.user_code import get_fingerprints
from covey.core.devices import get_local_devices
from covey.core.process_conditions import select_versions
from covey.core.schema import storage_keys, to_record
from covey.distributed.interfaces import TrainingLoop
from covey.envs.base.action_mask import NO_MASK
from covey.experiments.experiment import Experiment
from covey.runs.metrics_logger import MetricsLogger
from covey.runs.policy_file import compute_sha256
from covey.runs.progress_bar import format_number
from covey.runs.run_directory import RunDirectory
from covey.runs.status import RunStatus, format_end_message, format_start_message
from covey.training.callbacks import CallbackRunner
from covey.training.checkpoint_manager import CheckpointManager


@storage_keys(
    "status",
    "reached_target",
    "env_steps",
    "mean_return",
    "eval_return",
    "best_return",
    "steps_per_second",
    "startup_seconds",
    update_count="updates",
    episode_count="episodes",
    start_timestamp="started_at",
    elapsed_seconds="seconds",
)
class _Outcome(NamedTuple):
    """The entries of a summary that say how far the run got."""

    status: str
    reached_target: bool
    env_steps: int
    update_count: int
    episode_count: int
    mean_return: float | None  # of the last 100 training episodes, or offline, of the last evaluation
    eval_return: float | None
    best_return: float | None  # that of best.safetensors
    steps_per_second: float
    start_timestamp: float
    elapsed_seconds: float
    startup_seconds: float | None


@storage_keys(worker_count="workers", is_exact="exact")
class _Execution(NamedTuple):
    """The entries of a summary that say how the run was executed."""

    worker_count: int
    is_exact: bool  # whether the result equals that of a run with no faults


@storage_keys("params_sha256", env_label="env", code_fingerprints="code", package_versions="versions")
class _Provenance(NamedTuple):
    """The entries of a summary that identify the result and the code that produced it."""

    params_sha256: str | None  # None before the first round
    env_label: str | None
    code_fingerprints: dict[str, str]
    package_versions: dict[str, str]


def build_summary(
    status: RunStatus,
    experiment: Experiment,
    loop: TrainingLoop,
    metrics_logger: MetricsLogger,
    callback_runner: CallbackRunner,
    checkpoint_manager: CheckpointManager,
) -> dict[str, Any]:
    """Return the content of summary.json: the records above, the metrics' totals and the fault counts."""
    fault_stats = loop.fault_stats + checkpoint_manager.fault_stats
    eval_return = callback_runner.state.last_eval_return
    outcome = _Outcome(
        status=status.value,
        reached_target=callback_runner.has_reached_target,
        env_steps=loop.env_steps,
        update_count=loop.update_count,
        episode_count=metrics_logger.episode_count,
        mean_return=eval_return if experiment.algorithm.is_offline else metrics_logger.mean_return,
        eval_return=eval_return,
        best_return=checkpoint_manager.best_return,
        steps_per_second=metrics_logger.steps_per_second or loop.env_steps / metrics_logger.elapsed_seconds,
        start_timestamp=metrics_logger.start_timestamp,
        elapsed_seconds=metrics_logger.elapsed_seconds,
        startup_seconds=metrics_logger.startup_seconds,
    )
    execution = _Execution(experiment.deployment.worker_count, is_exact=not fault_stats.inexact_because)
    provenance = _Provenance(
        params_sha256=compute_sha256(loop.state.params) if loop.round_count and loop.state else None,
        env_label=experiment.env_factory.label if experiment.has_env else None,
        code_fingerprints=get_fingerprints(experiment.user_code),
        package_versions=select_versions(fault_stats.conditions),
    )
    return {
        **to_record(outcome),
        **metrics_logger.cost_totals,
        **metrics_logger.cumulative_metrics,
        **to_record(execution),
        **to_record(fault_stats),
        **to_record(provenance),
    }


def format_training_start(experiment: Experiment, directory: RunDirectory, resumed_step: int | None) -> str:
    """Format the start message. `resumed_step` is None for a new run."""
    task = f"{experiment.algorithm_name} on {experiment.source_label}"
    if resumed_step is not None:
        headline = f"Resuming {task} at step {resumed_step:,}"
    elif experiment.preset_name:
        headline = f"Training {task} with the {experiment.preset_name} preset"
    elif experiment.has_env:
        headline = f"Training {task} with default settings (no preset for this env)"
    else:
        headline = f"Training {task} with default settings"
    if experiment.env_properties.mask_name != NO_MASK:
        headline += f", taking the legal actions from {experiment.env_properties.mask_name}"
    message = format_start_message(headline, _format_workload(experiment), experiment.deployment, directory)
    return f"{message}\n{format_devices(experiment)}"


def format_devices(experiment: Experiment) -> str:
    """Say which devices run the updates, the policy and the envs."""
    deployment = experiment.deployment
    learner_bundles = deployment.resource_request.learner_bundles
    if learner_bundles:
        device_kind = "GPU" if learner_bundles[0].get("GPU") else "cpu"
    else:
        device_kind = get_local_devices()[0].device_kind
    device_count = experiment.device_count * experiment.run_settings.learner_hosts
    learner_devices = "the CPU" if device_kind == "cpu" else f"{device_count} × {device_kind}"

    tasks_by_device = {learner_devices: ["updates"]}
    if not experiment.algorithm.is_offline:
        env_devices = "the CPU"
        if deployment.resource_request.act_on_gpu:
            env_devices = "the workers' GPUs"
        elif experiment.env_properties.is_jax and not deployment.worker_count:
            env_devices = learner_devices
        policy_devices = learner_devices if experiment.run_settings.inference == "learner" else env_devices
        tasks_by_device.setdefault(policy_devices, []).append("policy")
        tasks_by_device.setdefault(env_devices, []).append("envs")
    assignments = [f"{', '.join(tasks)} on {device}" for device, tasks in tasks_by_device.items()]
    return f"Devices: {'; '.join(assignments)}"


def format_training_end(summary: dict[str, Any], directory: object) -> str:
    """Format the end message from a run's summary."""
    returns = format_returns(summary["mean_return"], summary.get("eval_return"))
    details = f"{returns}, {summary['steps_per_second']:,.0f} steps/s."
    if "epsilon" in summary:
        details += f" It has spent ε = {summary['epsilon']:.3g} at δ = {summary['delta']:.3g}."
    elif not summary["exact"]:
        details += " The run is not exactly reproducible; see inexact_because in summary.json."
    if summary["params_sha256"]:
        details += f" The policy is in {directory}"
    return format_end_message(summary, details)


def format_returns(training_return: float | None, eval_return: float | None) -> str:
    """Format the mean return of training episodes, that of the last evaluation, or both."""
    if eval_return is None:
        return f"return {format_number(training_return)}"
    if training_return in (None, eval_return):
        return f"return {format_number(eval_return)} when evaluated"
    return f"return {format_number(training_return)} ({format_number(eval_return)} when evaluated)"


def _format_workload(experiment: Experiment) -> str:
    settings = experiment.run_settings
    seed_prefix = f"{len(settings.seeds)} seeds of " if settings.seeds else ""
    if experiment.algorithm.is_offline:
        unit = "private updates" if is_private(experiment.algorithm.settings) else "updates"
        return f"{seed_prefix}{settings.steps:,} {unit}"
    unit = "agents" if experiment.env_properties.agent_count else "envs"
    envs = f"{settings.num_envs} {unit} in {experiment.chunk_count} chunks"
    workload = f"{seed_prefix}{settings.steps:,} steps, {envs}"
    if experiment.swarm_settings:
        workload += ", of which the odd-numbered ones run the swarm search,"
    return workload
