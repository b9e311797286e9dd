"""Search for an env's best action sequence with a swarm: `covey.plan`."""

import contextlib
import dataclasses
import functools
import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from covey.config.deployment import Deployment, choose_default_worker_count
from covey.config.experiment_files import merge_experiment_file
from covey.config.paths import resolve_relative_to
from covey.config.settings import LaunchSettings, get_setting_names
from covey.config.toml_files import is_toml_path, load_preset
from covey.config.validation import build_settings, normalize_overrides
from covey.core.compilation import configure_jax
from covey.core.errors import InputError
from covey.core.pytree import Array, PyTree
from covey.core.setting_types import NonNegativeFloat
from covey.core.signals import interrupt_on_sigterm
from covey.distributed import placement
from covey.distributed.cluster.connection import keep_connection_open
from covey.distributed.cluster.resources import ResourceRequest, make_bundle
from covey.distributed.swarm.distances import balanced_distance
from covey.distributed.swarm.epoch import SwarmEpochRunner
from covey.distributed.swarm.memory_limits import check_swarm_fits
from covey.distributed.swarm.restorability import check_restorable
from covey.distributed.swarm.search import SearchSettings, make_search
from covey.distributed.swarm.selection import Distance
from covey.distributed.swarm.simulator import SimulatorPool, make_simulator
from covey.distributed.workers.stateless_pool import StatelessTaskPool
from covey.envs.adapters.atari import RAW_EMULATOR_KWARGS
from covey.envs.base.action_mask import NO_MASK
from covey.envs.base.action_transform import ActionTransform
from covey.envs.base.spaces import SpaceLayout
from covey.envs.factory import EnvFactory, EnvLike
from covey.envs.properties import EnvProperties
from covey.runs.progress_bar import ProgressBar
from covey.runs.run_directory import RunDirectory, create_run_directory
from covey.runs.status import format_start_message
from covey.search.search_logger import SearchLogger
from covey.search.search_result import Plan

logger = logging.getLogger("covey")


@dataclass(frozen=True)
class PlanSettings(LaunchSettings, SearchSettings):
    """The settings of `covey.plan`."""

    checkpoint_every: NonNegativeFloat = 5.0
    """Interval in seconds between writes of the best trajectory so far."""
    action_mask: Literal["auto", "none"] = "auto"
    """A search cannot apply an action mask, so auto rejects an env that has one. none ignores the mask."""


def plan(
    env: EnvLike | os.PathLike[str],
    *,
    distance: Distance = balanced_distance,
    allowed: Callable[[PyTree], Array] | None = None,
    **overrides: Any,
) -> Plan:
    """Search an env for the action sequence with the highest return.

    For a JAX env, `distance` and `allowed` are compiled, so they must use `jax.numpy`.

    Args:
        env: The env, in any form that `covey.train` accepts, or the path of a TOML file with `env` and
            settings. Its state must be restorable.
        distance: Maps two batches of observations to the distance between each pair of rows.
        allowed: Maps a batch of observations to a flag for each row, which is False outside the region that
            the search may enter.
        **overrides: Search settings, such as `steps`, `walkers`, `mode` and `out`.

    Returns:
        The best trajectory, which is also written to trajectory.json in the output directory.

    Raises:
        InputError: A setting is invalid, or the env cannot be searched.
        EnvError: The env failed, or the best trajectory does not reproduce in a new env.
        RunError: `allowed` was False after every first action.
    """
    configure_jax()
    env_factory, settings = _resolve_env_and_settings(env, overrides)
    epoch_runner = SwarmEpochRunner(settings.make_selection(distance), settings.mind_lives, allowed)
    resource_request = ResourceRequest(make_bundle(settings.worker_cpus, 0, settings.worker_resources))
    retry_policy = settings.make_retry_policy()
    check_unmasked_env = functools.partial(check_restorable, env_factory, seed=settings.seed)
    with keep_connection_open(), contextlib.ExitStack() as stack:
        env_properties = placement.probe_env_on_cluster(
            dataclasses.replace(env_factory, mask_name=settings.action_mask),
            settings.workers,
            settings.address,
            resource_request,
            timeout=retry_policy.get_timeout(is_startup=True),
            check=lambda _: check_unmasked_env(),
        )
        if env_properties.mask_name != NO_MASK:
            raise InputError(
                f"a search cannot apply the action mask {env_properties.mask_name}, and would return illegal "
                "actions. If the env accepts those, set action_mask=none."
            )
        env_factory = env_properties.apply_mask_name(env_factory)
        for normalizer in env_properties.normalizers:
            logger.warning("The search bypasses %s, and uses the env's raw %s.", *normalizer)
        is_jax = env_properties.is_jax
        _check_search_fits(settings, env_properties)
        worker_count = _get_worker_count(settings, env_properties, resource_request)
        progress_bar = ProgressBar(settings.steps, settings.quiet)
        output_path = settings.out or create_run_directory(f"plan-{Path(env_factory.label).name}")
        run_directory = stack.enter_context(RunDirectory(output_path, must_be_empty=True))
        stack.enter_context(interrupt_on_sigterm())
        has_user_functions = distance is not balanced_distance or allowed is not None
        run_directory.write_config(_make_config(env_factory, settings, has_user_functions))
        progress_bar.print_message(_format_start_message(env_factory, settings, worker_count, run_directory))

        start_time = time.perf_counter()
        make_handler = functools.partial(make_simulator, env_factory, is_jax, epoch_runner)
        task_pool = stack.enter_context(
            StatelessTaskPool(make_handler, worker_count, settings.address, resource_request, retry_policy)
        )
        simulator_pool = SimulatorPool(task_pool, epoch_runner, is_jax)
        search = make_search(simulator_pool, settings, ActionTransform(env_properties.action_space))
        search_logger = SearchLogger(
            search, task_pool, run_directory, progress_bar, settings.seed, settings.env_kwargs, start_time
        )
        with search_logger.save_on_exit():
            with progress_bar:
                while not search.is_done:
                    search.advance()
                    search_logger.record_progress(settings.checkpoint_every)
            search_logger.validate_best_path(replay=not is_jax)
        return search_logger.make_plan()


def _check_search_fits(settings: PlanSettings, env_properties: EnvProperties) -> None:
    epoch_count = settings.horizon if settings.mode == "planner" else 1
    if settings.mode == "wave" and settings.islands > 1 and env_properties.is_jax:
        epoch_count = settings.exchange_every
    observation_bytes = SpaceLayout(env_properties.observation_space, "observation").row_bytes
    check_swarm_fits(settings.walkers, settings.islands, observation_bytes, epoch_count)


def _resolve_env_and_settings(env: Any, overrides: dict[str, Any]) -> tuple[EnvFactory, PlanSettings]:
    """Merge, in increasing precedence, the Atari preset if it applies, a TOML file, and `overrides`."""
    if is_toml_path(env):
        overrides = merge_experiment_file(Path(env).expanduser(), overrides)
        if "env" not in overrides:
            raise InputError(f'{env} must set env at its top level, as in: env = "CartPole-v1"')
        env = overrides.pop("env")
    overrides = normalize_overrides(overrides, get_setting_names(PlanSettings), "plan")
    if EnvFactory(env).is_atari_id:
        env_kwargs = RAW_EMULATOR_KWARGS | build_settings(PlanSettings, overrides).env_kwargs
        overrides = load_preset("plan", "Atari") | overrides | {"env_kwargs": env_kwargs}
    settings = build_settings(PlanSettings, overrides)
    return EnvFactory(env, settings.env_kwargs), settings


def _get_worker_count(
    settings: PlanSettings, env_properties: EnvProperties, resource_request: ResourceRequest
) -> int:
    has_islands = settings.islands > 1
    # Neither an island nor the swarm of a JAX env is split between workers.
    max_worker_count = settings.islands if env_properties.is_jax or has_islands else settings.walkers
    if settings.workers is not None:
        return min(settings.workers, max_worker_count)
    epochs_per_round = settings.islands * settings.exchange_every if has_islands else 1
    steps_per_round = epochs_per_round * settings.walkers * sum(settings.repeat) // len(settings.repeat)
    default_count = choose_default_worker_count(
        env_properties,
        resource_request,
        settings.address,
        total_steps=settings.steps,
        steps_per_round=steps_per_round,
    )
    return min(default_count, max_worker_count)


def _make_config(env_factory: EnvFactory, settings: PlanSettings, has_user_functions: bool) -> dict[str, Any]:
    """Return the content of config.toml.

    The file cannot hold a user's `distance` or `allowed`. If there is one, the file omits the env, so that it
    cannot be run as though it described the same search.
    """
    env = None if has_user_functions else resolve_relative_to(env_factory.env, Path.cwd())
    setting_names = (*get_setting_names(SearchSettings), "env_kwargs", "action_mask")
    return {"env": env} | {name: getattr(settings, name) for name in setting_names}


def _format_start_message(
    env_factory: EnvFactory, settings: PlanSettings, worker_count: int, run_directory: RunDirectory
) -> str:
    swarm_size = f"{settings.walkers} walkers"
    if settings.islands > 1:
        swarm_size = f"{settings.islands} islands of {swarm_size}"
    return format_start_message(
        headline=f"Searching {env_factory.label} with a {settings.mode}",
        workload=f"{settings.steps:,} steps, {swarm_size}",
        deployment=Deployment(worker_count, worker_count, ResourceRequest()),
        directory=run_directory,
    )
