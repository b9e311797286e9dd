"""Resolving the settings `obs_rescaling` and `code_grids` from a sample of a run's observations."""

import contextlib
import inspect
import logging
from annotationlib import Format
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from covey.config.offline import make_dataset_reader
from covey.config.privacy_accountant import is_private
from covey.config.registry import ALGORITHMS, get_base_algorithm_name
from covey.config.settings import RunSettings
from covey.config.validation import build_settings, convert_setting
from covey.core.errors import InputError
from covey.envs.base.action_mask import make_action_mask
from covey.envs.base.action_transform import is_bounded
from covey.envs.base.observation_summary import (
    FLOAT32_TOLERANCE,
    PRIVATE_TOLERANCE,
    FeatureRanges,
    ObservationSummary,
    choose_rescaling,
    is_small_grid,
    summarize_observations,
)
from covey.envs.base.rescaling import Rescaling, keep_precision
from covey.envs.base.spaces import SpaceLayout, SpaceLeaf, is_image
from covey.envs.properties import EnvProperties
from covey.learners import Algorithm, NetworkSettings
from covey.learners.networks.feature_extractor import match_preprocess_rules
from covey.learners.networks.observation_selection import ObservationSelection
from covey.learners.networks.preprocessors import is_rescalable, reads_raw_values

_DETECTED_SETTINGS = ("obs_rescaling", "code_grids")
_RAW_OBSERVATION_PARAMETERS = frozenset({"obs", "batch", "transitions"})

logger = logging.getLogger("covey")


def resolve_observation_settings(
    algorithm_class: type[Algorithm],
    values: Mapping[str, Any],
    env_properties: EnvProperties,
    stored_config: Mapping[str, Any] | None,
    is_warm_start: bool,
) -> dict[str, Any]:
    """Return the values of `obs_rescaling` and `code_grids`, or nothing if `values` already determine them.

    Args:
        algorithm_class: The run's algorithm.
        values: The user's settings, with any that `init_from` provides.
        env_properties: The result of probing the env.
        stored_config: The config of a resumed run. Its weights and stored observations depend on its values.
        is_warm_start: Whether the run starts from a saved policy, whose values it inherits.

    Raises:
        InputError: A given value does not fit the observation space.
    """
    if not issubclass(algorithm_class.Settings, NetworkSettings):
        return {}
    if stored_config is not None:
        return {name: stored_config[name] for name in _DETECTED_SETTINGS if name in stored_config}
    settings = build_settings(algorithm_class.Settings, values)
    layout = SpaceLayout(env_properties.observation_space, "observation")
    _check_code_grids(settings.code_grids, layout)
    if is_warm_start or not settings.adaptive_inputs:
        return {}

    summary = env_properties.observation_summary
    if is_private(settings):  # anything derived from the dataset would be disclosed
        summary = summary._replace(ranges={**_get_declared_ranges(layout), **summary.ranges})
    elif algorithm_class.is_offline:
        summary = _summarize_dataset(build_settings(RunSettings, values), env_properties) or summary
    keeps_images = env_properties.uses_ale or settings.encoder is not None
    return {
        "obs_rescaling": _choose_rescalings(algorithm_class, settings, env_properties, summary),
        "code_grids": settings.code_grids or (() if keeps_images else summary.code_grids),
    }


def has_image(env_properties: EnvProperties, values: Mapping[str, Any]) -> bool:
    """Return whether the preset for images applies: there is one that is not a small grid of codes."""
    code_grids = convert_setting("code_grids", values.get("code_grids", ()), tuple[str, ...])
    for leaf in SpaceLayout(env_properties.observation_space, "observation").leaves:
        if is_image(leaf.space) and not (leaf.name in code_grids and is_small_grid(leaf)):
            return True
    return False


def _choose_rescalings(
    algorithm_class: type[Algorithm],
    settings: NetworkSettings,
    env_properties: EnvProperties,
    summary: ObservationSummary,
) -> dict[str, Any]:
    """Return the given entries of `obs_rescaling` that suit the sample, and any others that it needs."""
    tolerance = PRIVATE_TOLERANCE if is_private(settings) else FLOAT32_TOLERANCE
    entries = dict(settings.obs_rescaling)
    for leaf, spec in _find_rescalable_leaves(settings, env_properties):
        ranges = summary.ranges.get(leaf.name)
        if ranges is None:
            continue
        if leaf.name in entries:
            # It may come from the `config.toml` of a run in another env.
            given_rescaling = Rescaling.from_setting(entries[leaf.name], leaf.space, leaf.name)
            if ranges.is_resolved_by(given_rescaling).all():
                continue
            logger.warning("obs_rescaling for %s does not suit its values, and is replaced.", leaf.name)
            del entries[leaf.name]
        rescaling = choose_rescaling(leaf.space, ranges, tolerance)
        if rescaling is None:
            continue
        is_unresolved = ~ranges.is_resolved_by(None)
        is_large = ranges.magnitude > FLOAT32_TOLERANCE.max_offset
        if reads_raw_values(spec) and not (is_unresolved | is_large).any():
            continue  # the rounding error does not justify running a user's code in 64 bits
        if _reads_raw_observations(algorithm_class):
            # It may rely on the env's units, so only the features that float32 would destroy are changed.
            if not is_unresolved.any():
                continue
            rescaling = rescaling.restrict(is_unresolved)
            logger.warning(
                "float32 cannot resolve the values of %s, so %s receives (value - origin) / scale, with "
                "%.200s. For the rounded raw values, set adaptive_inputs to false.",
                leaf.name,
                algorithm_class.__name__,
                rescaling.to_setting(),
            )
        entries[leaf.name] = rescaling.to_setting()
    return entries


def _find_rescalable_leaves(
    settings: NetworkSettings, env_properties: EnvProperties
) -> list[tuple[SpaceLeaf, Any]]:
    """Return the leaves whose stored values may differ from the env's, each with its preprocessor."""
    mask = make_action_mask(env_properties.mask_name, *env_properties.spaces)
    selection = ObservationSelection(settings, env_properties.observation_space, mask)
    specs_by_name = match_preprocess_rules(settings, selection)
    default_spec = "normalize" if settings.normalize_obs else "none"
    mask_names = [leaf.name for leaf in mask.leaves] if mask else []
    read_names = [leaf.name for leaf in selection.policy_leaves + selection.critic_leaves]
    rescalable_leaves = []
    for leaf in selection.leaves_by_path.values():
        spec = specs_by_name.get(leaf.name, default_spec) if leaf.name in read_names else "normalize"
        if leaf.name not in mask_names and is_rescalable(spec):
            rescalable_leaves.append((leaf, spec))
    return rescalable_leaves


def _reads_raw_observations(algorithm_class: type[Algorithm]) -> bool:
    """Return whether a user's class receives observations that no preprocessor has normalized."""
    base_class = ALGORITHMS.get(get_base_algorithm_name(algorithm_class))
    if base_class is None:
        return True
    for name, method in inspect.getmembers(base_class, inspect.isfunction):
        parameters = inspect.signature(method, annotation_format=Format.STRING).parameters
        is_overridden = getattr(algorithm_class, name) is not method
        if is_overridden and not _RAW_OBSERVATION_PARAMETERS.isdisjoint(parameters):
            return True
    return False


def _summarize_dataset(run_settings: RunSettings, env_properties: EnvProperties) -> ObservationSummary | None:
    """Summarize the first rows of the dataset. Return None if it is unreadable, which the run will report."""
    observation_space = keep_precision(env_properties.observation_space)
    layout = SpaceLayout(observation_space, "observation")
    reader = make_dataset_reader(run_settings)
    if reader is None or not any(isinstance(leaf.space, spaces.Box) for leaf in layout.leaves):
        return None
    batches = reader.read_batches((observation_space, env_properties.action_space))
    with contextlib.suppress(InputError):
        transitions = next(batches).transitions
        leaf_pairs = zip(layout.flatten(transitions.obs), layout.flatten(transitions.next_obs))
        return summarize_observations(layout, [np.concatenate(pair) for pair in leaf_pairs])
    return None


def _get_declared_ranges(layout: SpaceLayout) -> dict[str, FeatureRanges]:
    """Return the bounds of each bounded Box, which are public."""
    ranges = {}
    for leaf in layout.leaves:
        space = leaf.space
        if isinstance(space, spaces.Box) and not is_image(space) and is_bounded(space):
            ranges[leaf.name] = FeatureRanges.from_rows(np.stack([space.low, space.high]))
    return ranges


def _check_code_grids(names: tuple[str, ...], layout: SpaceLayout) -> None:
    image_names = [leaf.name for leaf in layout.leaves if is_image(leaf.space)]
    if unknown_names := set(names) - set(image_names):
        raise InputError(
            f"code_grids names {min(unknown_names)!r}, but the uint8 leaves from 0 to 255 with at least two "
            f"axes are: {', '.join(image_names) or 'none'}. Correct or remove that entry."
        )
