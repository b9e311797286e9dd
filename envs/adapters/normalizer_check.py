"""Checking that no wrapper outside a normalizer transforms the normalized values.

Such a wrapper was written for values of unit scale, and would receive raw ones. Each normalizer's output is
replaced by synthetic values of many magnitudes, so that the check also notices clipping that rarely applies.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import VectorEnv

from covey.core.errors import InputError
from covey.envs.adapters.custom_normalizers import Quantity
from covey.envs.adapters.function_state import copy_with_state
from covey.envs.adapters.normalizers import (
    FUNCTION_WRAPPER_CLASSES,
    find_sub_env_normalizers,
    get_normalized_quantities,
)
from covey.envs.base.wrapper_inspection import get_inner_env, split_wrappers

CHECK_STEP_COUNT = 40

_TERMINATION_STEP = 16  # of a single env, for wrappers that change only an episode's last step
_MAX_EXPONENT = 6
_REMEDIES = {
    Quantity.OBSERVATION: "Covey normalizes the observations itself, and clips the result",
    Quantity.REWARD: "Covey scales the rewards itself, and clip_rewards clips them",
}


class OuterWrapperCheck:
    """Instruments an env whose normalizers are not bypassed. Step the env, and then call `raise_conflict`."""

    def __init__(self, env: Any) -> None:
        self._rng = np.random.default_rng(0)
        self._conflict: InputError | None = None
        layers, base_env = split_wrappers(env)
        names = {normalizer.quantity: normalizer.name for normalizer in find_sub_env_normalizers(base_env)}
        quantities_by_layer = [get_normalized_quantities(wrapper) for wrapper in layers]
        for quantity in names:
            self._inject_values(base_env, quantity)
        for wrapper, quantities in zip(layers, quantities_by_layer):
            for quantity in names.keys() - quantities:
                self._watch_wrapper(wrapper, quantity, names[quantity])
            if (
                quantities and type(wrapper) in FUNCTION_WRAPPER_CLASSES
            ):  # other copies may share its statistics
                wrapper.func = copy_with_state(
                    wrapper.func, {id(layer): layer for layer in (*layers, base_env)}
                )
            for quantity in quantities:
                names[quantity] = type(wrapper).__name__
                self._inject_values(wrapper, quantity)

    def raise_conflict(self) -> None:
        """Raise an `InputError` if a wrapper has transformed a normalized quantity."""
        if self._conflict:
            raise self._conflict

    def _inject_values(self, layer: Any, quantity: Quantity) -> None:
        step_count = 0

        def replace_values(result: list[Any]) -> None:
            result[quantity.result_index] = jax.tree.map(self._sample_like, result[quantity.result_index])

        def replace_step_values(result: list[Any]) -> None:
            nonlocal step_count
            step_count += 1
            replace_values(result)
            if step_count == _TERMINATION_STEP and not isinstance(layer, VectorEnv):
                result[2] = True

        _intercept_results(layer, "step", replace_step_values)
        if quantity is Quantity.OBSERVATION:
            _intercept_results(layer, "reset", replace_values)

    def _sample_like(self, leaf: Any) -> Any:
        """Sample values that float32 holds exactly. A leaf that is not a float is returned unchanged."""
        array = np.asarray(leaf)
        if array.dtype.kind != "f":
            return leaf
        magnitudes = 10 ** self._rng.uniform(-_MAX_EXPONENT / 2, _MAX_EXPONENT, array.shape)
        values = magnitudes * self._rng.choice([-1, 1], array.shape)
        return np.asarray(values, np.float32).astype(array.dtype)[()]

    def _watch_wrapper(self, wrapper: Any, quantity: Quantity, normalizer_name: str) -> None:
        inputs: list[np.ndarray] = []  # from each call of the inner env
        compared_count = 0

        def record_input(result: list[Any]) -> None:
            inputs.append(_flatten_values(result[quantity.result_index]))

        def compare_output(result: list[Any]) -> None:
            nonlocal compared_count
            new_inputs = inputs[compared_count:]
            compared_count = len(inputs)
            output = _flatten_values(result[quantity.result_index])
            if not new_inputs or self._conflict:
                return
            if quantity is Quantity.REWARD:
                is_transformed = _is_reward_transformed(new_inputs, output)
            else:
                is_transformed = _is_observation_transformed(inputs, output)
            if is_transformed:
                self._conflict = _make_conflict_error(type(wrapper).__name__, normalizer_name, quantity)

        if type(wrapper) is wrappers.DelayObservation:  # it starts with zeros, which look like a transform
            return
        for method_name in ("step", "reset") if quantity is Quantity.OBSERVATION else ("step",):
            _intercept_results(get_inner_env(wrapper), method_name, record_input)
            _intercept_results(wrapper, method_name, compare_output)


def _intercept_results(layer: Any, method_name: str, handle_result: Callable[[list[Any]], None]) -> None:
    """Pass each result of a method to `handle_result`, which may change it."""
    method = getattr(layer, method_name)

    def call_method(*args: Any, **kwargs: Any) -> Any:
        result = list(method(*args, **kwargs))
        handle_result(result)
        return tuple(result)

    setattr(layer, method_name, call_method)


def _flatten_values(tree: Any) -> np.ndarray:
    arrays = [np.ravel(leaf) for leaf in jax.tree.leaves(tree)]
    numeric_arrays = [array for array in arrays if array.dtype.kind in "biuf"]
    return np.concatenate([[], *numeric_arrays]).astype(np.float32)


def _is_reward_transformed(inputs: list[np.ndarray], output: np.ndarray) -> bool:
    """A wrapper that repeats an action may return the sum of the rewards."""
    tolerance = 1e-6 * np.abs(inputs).sum(axis=0)
    return bool((np.abs(output - np.sum(inputs, axis=0)) > tolerance).any())


def _is_observation_transformed(inputs: list[np.ndarray], output: np.ndarray) -> bool:
    """Selecting only removes values, and stacking or appending only adds some. A transform does both."""
    has_lost_values = not np.isin(inputs[-1], output).all()
    return has_lost_values and not np.isin(output, np.concatenate(inputs)).all()


def _make_conflict_error(wrapper_name: str, normalizer_name: str, quantity: Quantity) -> InputError:
    return InputError(
        f"{wrapper_name} transforms the {quantity} that {normalizer_name} has normalized, so Covey cannot "
        f"take over the normalization. Remove both wrappers: {_REMEDIES[quantity]}. If {wrapper_name} should "
        f"apply to the env's raw {quantity}, move it inside {normalizer_name}."
    )
