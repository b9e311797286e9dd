"""Matching `env_kwargs` to the parameters of an env's constructor."""

import inspect
import re
from annotationlib import Format
from collections.abc import Callable, Mapping
from typing import Any

from covey.core.errors import InputError, format_suggestion

_CONFIG_NAME_PATTERN = re.compile(r"(\w*_)?(config|cfg|conf|context|ctx)|_")
_CONFIG_ANNOTATION_PATTERN = re.compile(r"\b(dict|Dict|Mapping|EnvContext|EnvConfigDict)\b")
_VARIADIC_KINDS = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class EnvConfig(dict[str, Any]):
    """`env_kwargs` as one dict, with the attributes of RLlib's `EnvContext`.

    A result must not depend on the workers, so the attributes describe one process that holds all envs.
    """

    worker_index = 0
    num_workers = 0
    vector_index = 0
    remote = False
    recreated_worker = False


def get_constructor_signature(constructor: Callable[..., Any]) -> inspect.Signature:
    """Return a signature with unevaluated annotations, which may name what only a type checker imports."""
    return inspect.signature(constructor, annotation_format=Format.STRING)


def fit_kwargs(
    constructor: Callable[..., Any], kwargs: Mapping[str, Any], label: str, env_index: int = 0
) -> dict[str, Any]:
    """Return the keyword arguments with which to call `constructor`.

    If `kwargs` do not fit and the first parameter takes a config dict, as in RLlib, that parameter receives
    all those that name no other parameter.

    Raises:
        InputError: `kwargs` do not match the constructor's parameters.
    """
    signature = get_constructor_signature(constructor)
    fitted_kwargs = dict(kwargs)
    config_name = _find_config_parameter(signature)
    if config_name and config_name not in kwargs and _find_binding_error(signature, kwargs):
        config = EnvConfig(
            {name: fitted_kwargs.pop(name) for name in kwargs if name not in signature.parameters}
        )
        config.vector_index = env_index
        fitted_kwargs[config_name] = config
    if error := _find_binding_error(signature, fitted_kwargs):
        unknown_name = next((name for name in fitted_kwargs if name not in signature.parameters), "")
        suggestion = format_suggestion(unknown_name, signature.parameters)
        raise InputError(f"env_kwargs are invalid for {label}: {error}.{suggestion}")
    return fitted_kwargs


def _find_config_parameter(signature: inspect.Signature) -> str | None:
    parameter = next(iter(signature.parameters.values()), None)
    if parameter is None or parameter.kind in _VARIADIC_KINDS:
        return None
    is_required_dict = parameter.default is parameter.empty and _CONFIG_ANNOTATION_PATTERN.search(
        str(parameter.annotation)
    )
    return parameter.name if is_required_dict or _CONFIG_NAME_PATTERN.fullmatch(parameter.name) else None


def _find_binding_error(signature: inspect.Signature, kwargs: Mapping[str, Any]) -> str | None:
    try:
        signature.bind(**kwargs)
    except TypeError as error:
        return str(error)
    return None
