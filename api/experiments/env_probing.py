"""Probing the env of an experiment, where its workers will run."""

import dataclasses
from collections.abc import Callable

from covey.config import deployment, offline
from covey.config.settings import RunSettings
from covey.core.errors import InputError
from covey.distributed import placement
from covey.distributed.swarm.exploration import check_explorable
from covey.envs.base.action_mask import NO_MASK, is_info_mask
from covey.envs.factory import EnvFactory
from covey.envs.properties import EnvProperties


def probe_training_env(env_factory: EnvFactory, run_settings: RunSettings, uses_swarm: bool) -> EnvProperties:
    env_properties = _probe_env(env_factory, run_settings, check_explorable if uses_swarm else None)
    mask_name = env_properties.mask_name
    if uses_swarm and mask_name != NO_MASK:
        raise InputError(
            f"the swarm does not support the action mask {mask_name}. To search without it, set "
            "action_mask=none."
        )
    if run_settings.data and is_info_mask(mask_name):
        raise InputError(
            f"a dataset does not hold the action mask {mask_name}. To learn without it, set action_mask=none."
        )
    return env_properties


def probe_evaluation_env(env_factory: EnvFactory, run_settings: RunSettings) -> EnvProperties:
    """Probe the env of an offline run, which only evaluates in it, in this process."""
    env_properties = _probe_env(
        dataclasses.replace(env_factory, mask_name=NO_MASK), dataclasses.replace(run_settings, workers=0)
    )
    return offline.with_dataset_mask(env_properties, env_factory.mask_name)


def _probe_env(
    env_factory: EnvFactory, run_settings: RunSettings, check: Callable[[EnvFactory], None] | None = None
) -> EnvProperties:
    return placement.probe_env_on_cluster(
        env_factory,
        run_settings.workers,
        run_settings.address,
        deployment.make_worker_request(run_settings),
        run_settings.make_retry_policy().get_timeout(is_startup=True),
        check,
    )
