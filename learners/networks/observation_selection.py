"""The split of an observation's leaves between the policy and the critics."""

from typing import Any

from gymnasium import Space

from covey.core.errors import InputError
from covey.core.pytree import match_path_rules
from covey.envs.base.action_mask import ActionMask
from covey.envs.base.spaces import SpaceLayout


class ObservationSelection:
    """The observation leaves that the settings `obs_keys` and `critic_keys` select.

    Args:
        settings: An algorithm's settings, which may lack either field.
        space: The observation space, including an action mask that was added from `info`.
        mask: The action mask, if there is one.

    Attributes:
        leaves_by_path: The leaves of the env's observation, under the paths that settings refer to.
        policy_leaves: The leaves that the policy reads.
        critic_leaves: The leaves that only the critics read.
        unused_leaves: The leaves that action selection needs neither as an input nor as the mask.

    Raises:
        InputError: A pattern matches no leaf, or no leaf remains for the policy.
    """

    def __init__(self, settings: Any, space: Space, mask: ActionMask | None) -> None:
        all_leaves = SpaceLayout(space, "observation").leaves
        mask_leaves = mask.leaves if mask else []
        if mask and mask.info_key:
            # A mask from `info` nests the env's observation one level down, beside the mask.
            self.leaves_by_path = {leaf.get_path(1): leaf for leaf in all_leaves if leaf not in mask_leaves}
        else:
            self.leaves_by_path = {leaf.get_path(): leaf for leaf in all_leaves}

        selected_paths = self._match_paths(getattr(settings, "obs_keys", ()), "obs_keys")
        critic_paths = self._match_paths(getattr(settings, "critic_keys", ()), "critic_keys")
        if not selected_paths:
            selected_paths = list(self.leaves_by_path)
        self.critic_leaves = [self.leaves_by_path[path] for path in critic_paths]
        self.policy_leaves = [
            self.leaves_by_path[path] for path in selected_paths if path not in critic_paths
        ]
        if not self.policy_leaves:
            raise InputError(
                f"critic_keys matches every selected observation leaf ({selected_paths}), so the policy has "
                "no input. Exclude at least one leaf from critic_keys."
            )
        required_leaves = self.policy_leaves + mask_leaves
        self.unused_leaves = [leaf for leaf in all_leaves if leaf not in required_leaves]

    def _match_paths(self, patterns: tuple[str, ...], setting_name: str) -> list[str]:
        return list(match_path_rules(self.leaves_by_path, dict.fromkeys(patterns), setting_name))
