"""Warm starts: initializing a run from the saved policy that the setting `init_from` names."""

import json
import types
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from covey.config.settings import get_tagged_settings
from covey.config.user_code import (
    UserCode,
    flatten_code_entries,
    format_missing_code_hint,
    is_code_entry,
    warn_if_code_changed,
)
from covey.core.errors import InputError
from covey.core.pytree import describe_first_difference, get_signatures, match_path_rules
from covey.core.setting_types import Tag
from covey.envs.base.action_mask import NO_MASK, ActionMask, make_action_mask
from covey.envs.base.spaces import are_spaces_compatible
from covey.learners import Algorithm
from covey.learners.learner import get_weight_shapes
from covey.learners.networks.observation_selection import ObservationSelection
from covey.runs.policy_file import read_policy_file, wrap_load_errors


class WarmStart:
    """A saved policy, from which a new run inherits its network settings and its weights."""

    def __init__(self, path: str) -> None:
        """Read the policy from a run directory or a policy file."""
        self._policy, self._file_path = read_policy_file(path)
        with wrap_load_errors(self._file_path):
            observation_space, action_space = self._policy.spaces
            mask_name = self._policy.settings.get("action_mask", NO_MASK)
            mask = make_action_mask(mask_name, observation_space, action_space)
            self._inputs = _describe_policy_inputs(self._policy.settings, observation_space, mask)

    def merge_settings(self, overrides: Mapping[str, Any], known_names: Collection[str]) -> dict[str, Any]:
        """Return the settings that the new run inherits, with the user's `overrides` applied on top.

        Args:
            overrides: The settings that the user gave.
            known_names: All the settings that the new run's algorithm accepts.
        """
        saved_values = flatten_code_entries(self._policy.settings)
        inherits_critic_keys = "critic_keys" in known_names and "critic_keys" not in overrides
        if saved_values.get("critic_keys") and not inherits_critic_keys:
            # The policy must still not read the leaves that the saved critic_keys hid from it.
            saved_values["obs_keys"] = list(self._inputs)
        inherited_names = get_tagged_settings(Tag.ARCHITECTURE | Tag.POLICY_INPUT)
        inherited = {name: saved_values[name] for name in inherited_names if name in saved_values}
        preprocess = inherited.get("preprocess", {}) | overrides.get("preprocess", {})
        return {**inherited, **overrides, "preprocess": preprocess}

    def get_weights(self, algorithm: Algorithm, user_code: UserCode) -> dict[str, np.ndarray]:
        """Return the saved weights by path, after checking that they fit the new run's `algorithm`.

        Raises:
            InputError: The user code, spaces, architecture, inputs or weight shapes differ.
        """
        network_roles = [role for role in self._policy.code_fingerprints if role != "algorithm"]
        if missing_roles := sorted(role for role in network_roles if role not in user_code):
            raise self._make_mismatch_error(
                f"it has a custom {' and '.join(missing_roles)}. {format_missing_code_hint(missing_roles)}"
            )
        if not are_spaces_compatible(self._policy.spaces, algorithm.spaces):
            raise self._make_mismatch_error(
                f"it has the spaces {self._policy.spaces}, not {algorithm.spaces}."
            )
        self._check_architecture(algorithm.settings)
        self._check_inputs(algorithm)
        networks = {role: user_code[role] for role in network_roles}
        warn_if_code_changed(networks, self._policy.code_fingerprints, self._file_path)
        self._check_weight_shapes(algorithm)
        return self._policy.weights_by_path

    def _check_architecture(self, algorithm_settings: Any) -> None:
        for name in get_tagged_settings(Tag.ARCHITECTURE, algorithm_settings):
            if name not in self._policy.settings:
                continue
            saved_value = self._policy.settings[name]
            value = getattr(algorithm_settings, name)
            if saved_value != json.loads(json.dumps(value)):  # a saved tuple has become a list
                raise self._make_mismatch_error(f"its {name} is {saved_value}, not {value}.")

    def _check_inputs(self, algorithm: Algorithm) -> None:
        inputs = _describe_policy_inputs(vars(algorithm.settings), algorithm.spaces[0], algorithm.mask)
        if difference := describe_first_difference(self._inputs, inputs):
            raise self._make_mismatch_error(
                f"it reads other inputs. With this run's obs_keys, critic_keys and preprocess, {difference}."
            )

    def _check_weight_shapes(self, algorithm: Algorithm) -> None:
        expected = get_signatures(get_weight_shapes(algorithm))
        actual = get_signatures(self._policy.weights_by_path)
        # Either side may lack the observation statistics of a leaf that only a critic reads, and the
        # units of DQN's Q.
        for path in expected.keys() ^ actual.keys():
            if path.startswith(("obs/", "reward_units/")):
                expected.pop(path, None)
                actual.pop(path, None)
        if difference := describe_first_difference(expected, actual):
            raise self._make_mismatch_error(
                f"it is from {self._policy.algorithm}, and {difference}. The policies of ppo, impala, bc and "
                "iql are interchangeable, and those of the other algorithms are not."
            )

    def _make_mismatch_error(self, reason: str) -> InputError:
        return InputError(f"the run cannot start from {self._file_path}: {reason}")


def _describe_policy_inputs(
    setting_values: dict[str, Any], observation_space: Space, mask: ActionMask | None
) -> dict[str, str]:
    """Describe the preprocessor of each observation leaf that the policy reads, by path."""
    selection = ObservationSelection(types.SimpleNamespace(**setting_values), observation_space, mask)
    preprocess = setting_values.get("preprocess", {})
    rules_by_path = match_path_rules(selection.leaves_by_path, preprocess, "preprocess")
    descriptions = {}
    for path, leaf in selection.leaves_by_path.items():
        if leaf not in selection.policy_leaves:
            continue
        if path not in rules_by_path:
            descriptions[path] = "the default"
            continue
        preprocessor = rules_by_path[path][-1]
        descriptions[path] = "user code" if is_code_entry(preprocessor) else f"{preprocessor} of {leaf.space}"
    return descriptions
