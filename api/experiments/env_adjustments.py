"""The settings and notices that follow from what Covey bypasses or omits in an env."""

import logging
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any

from covey.core.errors import InputError
from covey.envs.adapters.custom_normalizers import Quantity
from covey.envs.base.unsupported_leaves import OmittedLeaf
from covey.envs.factory import EnvOptions
from covey.envs.properties import EnvProperties

logger = logging.getLogger("covey")

_SETTINGS_BY_QUANTITY = {
    Quantity.OBSERVATION: ("normalize_obs",),
    Quantity.REWARD: ("normalize_rewards", "normalize_returns"),
}


def take_over_normalization(
    env_properties: EnvProperties, env_options: EnvOptions, known_names: Collection[str]
) -> dict[str, bool]:
    """Tell the user about the env's normalizers, and return the settings that replace them.

    Args:
        env_properties: The probed properties.
        env_options: The run's options, which may keep the normalizers.
        known_names: The settings of the run and its algorithm.
    """
    if not env_properties.normalizers:
        return {}
    names = " and ".join(dict.fromkeys(normalizer.name for normalizer in env_properties.normalizers))
    if env_options.keep_normalizers:
        logger.warning(
            "keep_normalizers is set, so the statistics of %s stay in each copy of the env, and are not part "
            "of the policy.",
            names,
        )
        return {}
    quantities = sorted({normalizer.quantity for normalizer in env_properties.normalizers})
    settings = {
        name: True
        for quantity in quantities
        for name in _SETTINGS_BY_QUANTITY[quantity]
        if name in known_names
    }
    effects = []
    if Quantity.OBSERVATION in quantities:
        effects.append("the policy takes raw observations")
        if "normalize_obs" not in settings:
            effects[-1] += ", which this algorithm must normalize itself"
    if Quantity.REWARD in quantities:
        effects.append("returns are the env's own")
    logger.warning("Covey takes over from %s: %s.", names, ", and ".join(effects))
    return settings


def check_omitted_leaves(omitted_leaves: Collection[OmittedLeaf], values: Mapping[str, Any]) -> None:
    """Check that no network reads a leaf whose space is unsupported. Name those that are omitted by default.

    Args:
        omitted_leaves: The leaves that probing removed from the observation space.
        values: The run's settings by name.

    Raises:
        InputError: A setting selects such a leaf, or `obs_keys` is unset and the leaf is numeric.
    """
    obs_keys = values.get("obs_keys") or ()
    patterns = [*obs_keys, *(values.get("critic_keys") or ()), *(values.get("preprocess") or ())]
    for leaf in omitted_leaves:
        if leaf.path in patterns or (leaf.is_numeric and not obs_keys):
            raise InputError(f"{leaf.error_message.rstrip('.')}. Or leave it out of the leaves in obs_keys.")
    names = [
        f"{leaf.path} ({leaf.space_type})"
        for leaf in omitted_leaves
        if not obs_keys
        or any(fnmatchcase(leaf.path, key) or fnmatchcase(leaf.path, f"{key}/*") for key in obs_keys)
    ]
    if names:
        logger.warning(
            "The policy does not read these observation leaves, which are not numeric arrays: %s.",
            ", ".join(names),
        )
