"""Checking that an algorithm, its data sources and the run's settings fit together."""

import functools
from collections.abc import Mapping
from typing import Any

from covey.config import deployment, offline
from covey.config.registry import (
    get_algorithm_name,
)
from covey.config.settings import RunSettings, get_setting_names, get_tagged_settings
from covey.config.validation import build_settings
from covey.core.errors import InputError
from covey.core.setting_types import Tag
from covey.distributed import placement
from covey.distributed.swarm.exploration import SwarmExplorationSettings
from covey.envs.differentiability import check_differentiable
from covey.envs.factory import EnvFactory, EnvLike
from covey.envs.properties import EnvProperties
from covey.learners import Algorithm
from covey.learners.algorithms import off_policy


def check_data_sources(
    algorithm_class: type[Algorithm], env: EnvLike | None, run_settings: RunSettings
) -> None:
    """Check that the run has the env or dataset that it needs, and no setting for one that it lacks."""
    algorithm_name = get_algorithm_name(algorithm_class)
    if algorithm_class.is_offline and not run_settings.data:
        raise InputError(f"{algorithm_name} learns from a dataset. Give its location with --data PATH")
    if env is None and not algorithm_class.is_offline:
        raise InputError(f"name the env to train {algorithm_name} on, such as CartPole-v1")
    if env is not None:
        for name in get_tagged_settings(Tag.SPACE):
            if getattr(run_settings, name) is not None:
                raise InputError(f"{name} is for a dataset without an env. Omit either {name} or the env.")
    if algorithm_class.is_offline:
        for name in get_tagged_settings(Tag.ONLINE_ONLY):
            if getattr(run_settings, name):
                raise InputError(f"{name} applies to env steps, and {algorithm_name} reads only a dataset")
    if env is None and (run_settings.eval_every or run_settings.target_return is not None):
        offline.raise_missing_env()


def uses_swarm_exploration(algorithm_class: type[Algorithm], overrides: Mapping[str, Any]) -> bool:
    """Return whether `explore` is "swarm", and raise if the algorithm or the other settings contradict it."""
    if build_settings(SwarmExplorationSettings, overrides).explore == "policy":
        swarm_only_names = set(get_setting_names(SwarmExplorationSettings)) - {"explore"}
        if unused_names := overrides.keys() & swarm_only_names:
            raise InputError(f"{min(unused_names)} is a setting of the swarm, and needs explore=swarm")
        return False
    if not issubclass(algorithm_class.Settings, off_policy.Settings):
        raise InputError(
            f"{get_algorithm_name(algorithm_class)} cannot learn from the swarm's actions. explore=swarm "
            "needs an off-policy algorithm: dqn or sac."
        )
    return True


def check_batch_spec(
    algorithm: Algorithm, env_factory: EnvFactory, env_properties: EnvProperties, run_settings: RunSettings
) -> None:
    """Check that the run can supply the batches that `algorithm.reads` specifies."""
    algorithm_name = get_algorithm_name(type(algorithm))
    if run_settings.data and not (algorithm.is_offline or algorithm.reads.accepts_dataset):
        raise InputError(
            f"{algorithm_name} learns only from its own actions, so it cannot use data. Train bc on the "
            "dataset, and pass that run as init_from."
        )
    if algorithm.reads.needs_env_gradients:
        if run_settings.clip_rewards:
            raise InputError(f"clip_rewards would zero the reward gradient that {algorithm_name} learns from")
        placement.run_probe(
            functools.partial(check_differentiable, env_factory, env_properties.is_jax),
            run_settings.workers,
            run_settings.address,
            deployment.make_worker_request(run_settings),
            run_settings.make_retry_policy().get_timeout(is_startup=True),
        )
