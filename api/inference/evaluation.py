"""`covey.evaluate`, and how it finds a run's policy and env."""

import contextlib
import dataclasses
import json
import logging
import os
import re
from typing import Any

from covey.config.deployment import make_worker_request
from covey.config.settings import RunSettings, get_setting_names
from covey.config.stored_config import is_stored_env, merge_env_kwargs
from covey.config.validation import build_settings
from covey.core.storage import Directory
from covey.distributed.cluster.connection import keep_connection_open
from covey.envs.factory import EnvFactory, EnvLike
from covey.experiments.resumption import get_stored_env
from covey.inference.evaluator import (
    EpisodeSettings,
    EvalSettings,
    Evaluation,
    Evaluator,
    make_eval_env_factory,
)
from covey.inference.policy import Policy
from covey.inference.policy_loader import check_override_names, load_policy
from covey.inference.run import Run
from covey.inference.video_recorder import record_video
from covey.runs.run_directory import METRICS_FILE, get_run_path, read_config

PolicySource = Run | Policy | str | os.PathLike[str]

_POLICY_FILE_IN_RUN = re.compile(r"(^|/)checkpoints/[^/]+\.safetensors$")

logger = logging.getLogger("covey")


def evaluate(run: PolicySource, env: EnvLike | None = None, **settings: Any) -> Evaluation:
    """Run a trained policy for a number of episodes, and return their statistics.

    Each env runs a fixed share of the episodes, so short episodes are not over-represented. The start states
    differ from those of training.

    Args:
        run: A `Run`, a `Policy`, or the path or URL of a run directory or a policy file.
        env: The env to evaluate in, which must have the policy's spaces. The default is the run's env, so it
            is required for a `Policy`, or for a policy file outside a run directory.
        **settings: The settings of `covey eval`, such as `episodes` (100), `sample`, `seed`, `max_steps`,
            `workers` and `video`. User code that cannot be imported by the name in the run's config is
            passed as for `load`.

    Returns:
        The statistics of the episodes.

    Raises:
        InputError: A setting is invalid, the policy cannot be loaded, or the env is unknown or has other
            spaces.
        EnvError: The env raised an exception or returned an invalid value.
    """
    eval_settings = build_settings(EvalSettings, settings)
    policy, config = load_policy_and_config(run, settings, EvalSettings, "eval")
    env_factory = resolve_env_factory(run, policy, config, env, eval_settings)
    with keep_connection_open():
        evaluator = make_evaluator(policy, config, env_factory, eval_settings, run)
        if eval_settings.video is not None:
            record_video(
                policy, env_factory, dataclasses.replace(eval_settings, max_steps=evaluator.get_step_limit())
            )
        return evaluator.evaluate(policy.weights)


def load_policy_and_config(
    run: PolicySource, overrides: dict[str, Any], settings_class: type[Any], command: str
) -> tuple[Policy, dict[str, Any]]:
    """Get the policy that a command was given, and the config of its run.

    Args:
        run: The command's first argument.
        overrides: The command's keyword arguments. Any that is not a setting must be the policy's user code.
        settings_class: The dataclass of the command's settings.
        command: The command's name, for error messages.

    Returns:
        The policy and the config, which is empty if the policy belongs to no run directory.
    """
    setting_names = get_setting_names(settings_class)
    if isinstance(run, Run):
        check_override_names(overrides, setting_names, run.policy.code, command)
        return run.policy, run.config | run.unstored_arguments
    if isinstance(run, Policy):
        check_override_names(overrides, setting_names, run.code, command)
        return run, {}
    path = get_run_path(run)
    config: dict[str, Any] = read_config(_get_run_directory(path)) or {}
    return load_policy(path, overrides, config, setting_names, command), config


def resolve_env_factory(
    run: PolicySource, policy: Policy, config: dict[str, Any], env: EnvLike | None, settings: EpisodeSettings
) -> EnvFactory:
    """Return the factory for `env`, or by default for the run's env.

    The run's env_kwargs apply only if `env` is the training env.
    """
    env = env or get_stored_env(config, settings.quiet or isinstance(run, Run), settings.address)
    is_training_env = is_stored_env(config, env)
    env_kwargs = merge_env_kwargs(config if is_training_env else {}, settings.env_kwargs)
    if ignored_names := [name for name in config.get("env_kwargs", ()) if name not in env_kwargs]:
        logger.warning(
            "This env is not the run's, so it does not receive the run's env_kwargs: %s.",
            ", ".join(ignored_names),
        )
    return make_eval_env_factory(policy.algorithm, env, env_kwargs, policy.env_options)


def make_evaluator(
    policy: Policy,
    config: dict[str, Any],
    env_factory: EnvFactory,
    settings: EpisodeSettings,
    run: PolicySource | None = None,
) -> Evaluator:
    """Build an evaluator whose workers request the same resources as the run's did."""
    resource_request = make_worker_request(build_settings(RunSettings, config))
    # The lengths of the training episodes say nothing about another env, or one with other arguments.
    is_training_env = is_stored_env(config, env_factory.env) and not settings.env_kwargs
    training_length = _read_training_length(run) if run and config and is_training_env else None
    return Evaluator(
        policy.algorithm,
        env_factory,
        settings,
        config.get("num_envs"),
        resource_request,
        training_length=training_length,
    )


def _get_run_directory(path: str | os.PathLike[str]) -> str:
    """Return the directory of the run that `path` names, or in which the policy file `path` lies."""
    return _POLICY_FILE_IN_RUN.sub(r"\1", os.fspath(path)) or "."


def _read_training_length(run: PolicySource) -> float | None:
    """Return the mean length of the run's last training episodes, or None if none has ended."""
    if isinstance(run, Policy):
        return None
    content = Directory(_get_run_directory(get_run_path(run))).read(METRICS_FILE) or b""
    for line in reversed(content.splitlines()):
        with contextlib.suppress(ValueError, LookupError, TypeError):  # the last line may be incomplete
            return float(json.loads(line)["mean_length"])
    return None
