"""Resolving a user's arguments into a complete, validated experiment."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from covey.config import batch_sizes, deployment, offline
from covey.config.env_fingerprint import compute_env_fingerprint
from covey.config.inference import resolve_inference
from covey.config.privacy_accountant import calibrate_noise, is_private
from covey.config.registry import (
    check_action_space,
    get_algorithm_name,
)
from covey.config.settings import RunSettings, get_setting_names, get_stored_defaults, get_tagged_settings
from covey.config.user_code import check_storable, collect_user_code, get_code_objects, merge_code_entries
from covey.config.validation import build_settings, normalize_overrides
from covey.core.credentials import register_credentials
from covey.core.devices import get_local_devices, get_platform
from covey.core.errors import InputError
from covey.core.setting_types import Tag
from covey.distributed import placement
from covey.distributed.cluster.resources import ResourceBundle
from covey.distributed.compression.tree_codec import CodecConfig, select_codecs
from covey.distributed.swarm.exploration import SwarmExplorationSettings
from covey.envs.base.action_mask import NO_MASK
from covey.envs.base.frame_stack import FrameStack
from covey.envs.base.spaces import SpaceLayout
from covey.envs.factory import EnvFactory, EnvLike, EnvOptions
from covey.experiments.compatibility import check_batch_spec, check_data_sources, uses_swarm_exploration
from covey.experiments.env_adjustments import check_omitted_leaves, take_over_normalization
from covey.experiments.env_probing import probe_evaluation_env, probe_training_env
from covey.experiments.experiment import Experiment
from covey.experiments.observation_settings import resolve_observation_settings
from covey.experiments.presets import merge_presets
from covey.experiments.size_limits import check_action_size
from covey.experiments.warm_start import WarmStart
from covey.learners import Algorithm
from covey.learners.learner import get_weight_shapes

_OFFLINE_EVALUATION_COUNT = 10  # the default for an offline run, which has no training episodes to report


def resolve_experiment(
    algorithm: Any,
    env: EnvLike | None,
    overrides: Mapping[str, Any],
    *,
    stored_config: Mapping[str, Any] | None = None,
    allow_fewer_devices: bool = False,
    skip_warm_start: bool = False,
) -> Experiment:
    """Load the user's code, probe the env, and resolve and validate every setting.

    A setting is taken from the first of these that has it: `overrides`, the policy of `init_from`, the
    presets, and the defaults.

    Args:
        algorithm: A built-in name, a reference to user code, or a class.
        env: The env, or None for an offline run without one.
        overrides: The settings that the user gave. Those that are None are ignored.
        stored_config: The config of a resumed run. A setting that it lacks gets its `StoredDefault`.
        allow_fewer_devices: Whether to lower `devices` if there are too few, as for a stored run.
        skip_warm_start: Whether the run already has weights, so that `init_from` is not read.

    Raises:
        InputError: A setting is unknown or invalid, or the algorithm, env and settings do not fit together.
        EnvError: The env failed when it was probed.
    """
    algorithm_class, user_code = collect_user_code(algorithm, overrides)
    known_names = list(
        dict.fromkeys(get_setting_names(RunSettings, algorithm_class.Settings, SwarmExplorationSettings))
    )
    overrides = normalize_overrides(overrides, known_names, get_algorithm_name(algorithm_class))
    overrides = merge_code_entries(overrides, get_code_objects(user_code))
    if stored_config is not None:
        has_swarm = stored_config.get("explore") == "swarm"
        unused_names = () if has_swarm else get_setting_names(SwarmExplorationSettings)
        for name, value in get_stored_defaults().items():
            if name in known_names and name not in stored_config and name not in unused_names:
                overrides.setdefault(name, value)

    register_credentials({name: overrides.get(name) for name in get_tagged_settings(Tag.ENV_KWARGS)})

    # Validate the overrides on their own first, so that a bad value fails before the env is created.
    run_settings = build_settings(RunSettings, overrides)
    algorithm_settings = build_settings(algorithm_class.Settings, overrides)
    check_data_sources(algorithm_class, env, run_settings)
    placement.avoid_unreserved_gpus(run_settings.learner_gpus, run_settings.workers, run_settings.address)
    warm_start = None
    if run_settings.init_from and not skip_warm_start and not is_private(algorithm_settings):
        warm_start = WarmStart(run_settings.init_from)
    uses_swarm = uses_swarm_exploration(algorithm_class, overrides)

    given_values = warm_start.merge_settings(overrides, known_names) if warm_start else dict(overrides)
    env_factory = EnvFactory(
        offline.raise_missing_env if env is None else env,
        run_settings.env_kwargs,
        getattr(algorithm_settings, "action_mask", NO_MASK),
        # A policy that was trained behind normalizers needs them in a warm start too.
        EnvOptions.from_settings(given_values),
    )
    env_fingerprint = compute_env_fingerprint(env_factory)
    if env is None:
        run_settings, env_properties = offline.resolve_dataset_spaces(run_settings)
        env_properties = offline.with_dataset_mask(env_properties, env_factory.mask_name)
    elif algorithm_class.is_offline:
        env_properties = probe_evaluation_env(env_factory, run_settings)
    else:
        env_properties = probe_training_env(env_factory, run_settings, uses_swarm)
    given_values |= {name: getattr(run_settings, name) for name in get_tagged_settings(Tag.SPACE)}
    check_action_space(algorithm_class, env_properties.action_space)
    check_action_size(env_properties.action_space)

    check_omitted_leaves(
        env_properties.omitted_leaves, vars(build_settings(algorithm_class.Settings, given_values))
    )
    given_values |= take_over_normalization(env_properties, env_factory.options, known_names)
    given_values |= resolve_observation_settings(
        algorithm_class, given_values, env_properties, stored_config, warm_start is not None
    )

    learner_bundle = deployment.make_learner_bundle(run_settings)
    has_accelerator = deployment.has_accelerator(learner_bundle)

    # The presets depend on the env, so the final settings can be built only now.
    values, preset_name = merge_presets(
        algorithm_class,
        env_factory.task_id,
        env_properties,
        given_values,
        is_private(algorithm_settings),
        has_accelerator,
        stored_config,
    )
    values |= given_values
    run_settings = build_settings(RunSettings, values)
    swarm_settings = build_settings(SwarmExplorationSettings, values) if uses_swarm else None

    if env_properties.is_jax and not run_settings.device_replay:
        env_properties = env_properties._replace(frame_stack=FrameStack())  # as in checkpoints of format 1

    num_envs, chunk_count = batch_sizes.resolve_env_sizes(run_settings, env_properties, overrides)
    if uses_swarm and chunk_count < 2:
        raise InputError(
            "explore=swarm needs at least 2 envs in 2 chunks, since odd-numbered chunks run the swarm search"
        )
    run_settings = dataclasses.replace(run_settings, num_envs=num_envs)
    if algorithm_class.is_offline and env is not None and run_settings.eval_every is None:
        eval_every = max(run_settings.steps // _OFFLINE_EVALUATION_COUNT, 1)
        run_settings = dataclasses.replace(run_settings, eval_every=eval_every)

    # An algorithm may declare a run setting among its own, and then receives the resolved value.
    values |= vars(run_settings) | {"action_mask": env_properties.mask_name}
    algorithm_settings = build_settings(algorithm_class.Settings, values)
    if is_private(algorithm_settings):
        algorithm_settings = calibrate_noise(algorithm_settings, run_settings, user_code)
    env_properties = env_properties.with_rescaling(algorithm_settings)

    available_device_count = _count_learner_devices(run_settings, learner_bundle)
    explicit_names = set(overrides)
    if allow_fewer_devices and (run_settings.devices or 0) > available_device_count:
        run_settings = dataclasses.replace(run_settings, devices=None)
        explicit_names.discard("devices")
    algorithm_settings, device_count = _resolve_device_sizes(
        algorithm_class, algorithm_settings, run_settings, available_device_count, explicit_names
    )

    algorithm_instance = algorithm_class(algorithm_settings, *env_properties.spaces)
    if "algorithm" in user_code:
        check_storable(algorithm_instance)
    check_batch_spec(algorithm_instance, env_factory, env_properties, run_settings)
    run_settings, chunk_count = resolve_inference(
        run_settings,
        algorithm_instance,
        env_properties,
        chunk_count,
        has_accelerator=has_accelerator,
        uses_swarm=uses_swarm,
        explicit_names=explicit_names,
        stored_config=stored_config,
    )
    planned_deployment = deployment.plan_deployment(
        run_settings, chunk_count, None if algorithm_class.is_offline else env_properties, learner_bundle
    )
    experiment = Experiment(
        algorithm=algorithm_instance,
        user_code=user_code,
        env_factory=env_properties.apply_mask_name(env_factory),
        env_fingerprint=env_fingerprint,
        env_properties=env_properties,
        run_settings=run_settings,
        chunk_count=chunk_count,
        device_count=device_count,
        deployment=planned_deployment,
        preset_name=preset_name,
        swarm_settings=swarm_settings,
        compression=_select_compression(algorithm_instance, run_settings),
        initial_weights=warm_start.get_weights(algorithm_instance, user_code) if warm_start else None,
    )
    return experiment.replace_run_settings(vectorize_seeds=_resolve_vectorize_seeds(experiment))


def _resolve_vectorize_seeds(experiment: Experiment) -> bool:
    run_settings = experiment.run_settings
    if not run_settings.seeds:
        return False
    can_vectorize = experiment.trains_on_device and not experiment.deployment.resource_request.learner_bundles
    if run_settings.vectorize_seeds is None:
        return can_vectorize and get_platform() != "cpu"
    if run_settings.vectorize_seeds and not can_vectorize:
        raise InputError(
            "vectorize_seeds is true, but needs an online algorithm on a JAX env in this process, without "
            "workers, compress, explore=swarm or device_replay=false. Set it to false."
        )
    return run_settings.vectorize_seeds


def _count_learner_devices(run_settings: RunSettings, learner_bundle: ResourceBundle | None) -> int:
    """Return the number of devices that each learner host has."""
    if not learner_bundle:
        return len(get_local_devices())
    if gpu_count := int(learner_bundle.get("GPU", 0)):
        return gpu_count
    return run_settings.devices or 1  # a host without GPUs creates as many CPU devices as requested


def _resolve_device_sizes(
    algorithm_class: type[Algorithm],
    algorithm_settings: Any,
    run_settings: RunSettings,
    available_count: int,
    explicit_names: Collection[str],
) -> tuple[Any, int]:
    """Return the algorithm's settings with `minibatches` fitted, and the number of devices on each host."""
    size_constraints = algorithm_class.get_batch_size_constraints(algorithm_settings)
    device_count = batch_sizes.resolve_device_count(
        run_settings, size_constraints.batch_size, available_count, explicit_names
    )
    if size_constraints.minibatches is not None:
        minibatch_count = batch_sizes.resolve_minibatch_count(
            size_constraints.minibatches,
            run_settings,
            device_count * run_settings.learner_hosts,
            size_constraints.needs_trajectories,
            explicit_names,
        )
        algorithm_settings = dataclasses.replace(algorithm_settings, minibatches=minibatch_count)
    return algorithm_settings, device_count


def _select_compression(algorithm: Algorithm, run_settings: RunSettings) -> CodecConfig:
    weight_shapes = get_weight_shapes(algorithm) if run_settings.compress else {}
    gradient_shapes = weight_shapes.get("params") if algorithm.reads.needs_env_gradients else None
    observation_layout = SpaceLayout(algorithm.spaces[0], "observation")
    return select_codecs(run_settings.compress, observation_layout, weight_shapes, gradient_shapes)
