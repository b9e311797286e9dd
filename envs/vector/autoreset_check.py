"""Checking that a vector env whose metadata names no autoreset mode resets in the next step."""

from typing import Any

import numpy as np

from covey.core.errors import InputError

_FINAL_OBSERVATION_KEYS = {"final_obs", "final_observation", "terminal_observation"}


def check_next_step_reset(results: list[Any], info: Any, is_resetting: np.ndarray) -> None:
    """Raise an `InputError` if a step contradicts next-step mode.

    Args:
        results: The step's [B] rewards, terminations and truncations.
        info: The step's info, or a list with that of each sub-env.
        is_resetting: [B] Whether the sub-env's episode ended in the previous step.
    """
    keys = set().union(*info) if isinstance(info, list) else set(info or ())
    if final_keys := keys & _FINAL_OBSERVATION_KEYS:
        evidence = f"its info has {min(final_keys)!r}"
    elif np.asarray(results)[:, is_resetting].any():
        evidence = "the step after an episode's end has a reward or ends an episode"
    else:
        return
    raise InputError(
        f"the vector env's metadata has no autoreset_mode, and {evidence}, which contradicts the default of "
        'NEXT_STEP. Set metadata["autoreset_mode"]. SAME_STEP needs final observations in info["final_obs"]'
    )
