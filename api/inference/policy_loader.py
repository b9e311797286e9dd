"""`covey.load`."""

import os
from collections.abc import Iterable
from typing import Any

from covey.config import user_code
from covey.config.validation import check_known_settings
from covey.core.errors import InputError
from covey.inference.policy import Policy, build_policy
from covey.runs.policy_file import read_policy_file, wrap_load_errors


def load(path: str | os.PathLike[str], **code: Any) -> Policy:
    """Load a trained policy. This needs neither Ray nor the env, and runs no code from the file.

    Args:
        path: The path or URL of a policy file, or of a run directory, which stands for its latest policy.
        **code: Any user code that the policy was trained with: `algorithm`, `network`, `encoder`, or the
            functions in `preprocess`. Each is an object, or a name such as `file.py:name`. Code that has
            changed since training causes a warning.

    Returns:
        The policy.

    Raises:
        InputError: The file is missing, corrupt or in a newer format, or `code` lacks something that the
            policy needs, or has something that it does not.
    """
    return load_policy(path, code, config={}, setting_names=[], command="load")


def load_policy(
    path: str | os.PathLike[str],
    overrides: dict[str, Any],
    config: dict[str, Any],
    setting_names: list[str],
    command: str,
) -> Policy:
    """Load a policy for a command that has settings too.

    Args:
        path: As for `load`.
        overrides: The command's keyword arguments: its settings, and any user code.
        config: The run's config. User code that `overrides` lacks is imported by its name in here.
        setting_names: The names of the command's settings.
        command: The command's name, for error messages.
    """
    policy_file, file_path = read_policy_file(path)
    stored_names = user_code.flatten_code_entries(policy_file.settings) | {"algorithm": policy_file.algorithm}
    quiet = bool(overrides.get("quiet"))
    overrides = user_code.flatten_code_entries(overrides)
    config = user_code.flatten_code_entries(config)
    check_override_names(overrides, setting_names, policy_file.code_fingerprints, command)

    references = {
        role: overrides.get(role) or user_code.get_stored_reference(config, role, quiet)
        for role in policy_file.code_fingerprints
    }
    missing_roles = [role for role, reference in references.items() if reference is None]
    if missing_roles:
        missing_code = " and ".join(f"the {role} {stored_names.get(role)}" for role in missing_roles)
        raise InputError(
            f"{file_path} was trained with {missing_code}, but holds no code. "
            f"{user_code.format_missing_code_hint(missing_roles)}"
        )
    algorithm_reference = references.get("algorithm", policy_file.algorithm)
    algorithm_class, code = user_code.collect_user_code(algorithm_reference, references)
    user_code.warn_if_code_changed(code, policy_file.code_fingerprints, file_path)

    with wrap_load_errors(file_path):
        # Clear the names of code in the stored settings, so that the file can never cause an import.
        cleared_settings = policy_file.settings | dict.fromkeys(user_code.get_code_settings(algorithm_class))
        setting_values = user_code.merge_code_entries(cleared_settings, user_code.get_code_objects(code))
        return build_policy(
            algorithm_class, setting_values, policy_file.spaces, policy_file.weights_by_path, code
        )


def check_override_names(
    overrides: dict[str, Any], setting_names: list[str], code_roles: Iterable[str], command: str
) -> None:
    """Raise an `InputError` for an override that is neither a setting of `command` nor the policy's code."""
    code_settings = [role.partition("/")[0] for role in code_roles]  # `preprocess/x` is set by `preprocess`
    check_known_settings(overrides, [*setting_names, *code_settings], command)
