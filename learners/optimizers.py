"""The optimizer of the built-in algorithms: Adam, with overrides for any parameter path."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import optax

from covey.core.errors import InputError, format_validation_error
from covey.core.pytree import PyTree, flatten_with_paths, match_path_rules
from covey.core.setting_types import NonNegativeFloat, PositiveFloat, Tag, UnitInterval

_FLATTEN_THRESHOLD = 100_000  # parameters
_MIN_LEARNING_RATE_SCALE = 0.05  # at zero, a finished run that is extended would learn nothing

# Schedules take the run's progress. Those of `optax.scale_by_schedule` would take an update count instead.
_SCHEDULES: dict[str, Callable[[jax.Array], Any]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: jnp.maximum(1 - progress, _MIN_LEARNING_RATE_SCALE),
    "cosine": optax.cosine_decay_schedule(1.0, 1, _MIN_LEARNING_RATE_SCALE),
}


@dataclass(frozen=True)
class OptimizerSettings:
    optimizers: Annotated[dict[str, Any], Tag.TABLE] = field(default_factory=dict)
    """Optimizer overrides by parameter path: a table of learning_rate, schedule, warm_up, weight_decay,
    freeze and max_grad_norm, or an Optax transformation as file.py:name."""


class OptimizerRule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The AdamW configuration of a group of parameters. Its fields are the keys of an `optimizers` table."""

    learning_rate: NonNegativeFloat
    schedule: Literal["constant", "linear", "cosine"]
    max_grad_norm: PositiveFloat | None
    warm_up: UnitInterval = 0.0  # the fraction of the run over which the learning rate rises
    weight_decay: NonNegativeFloat = 0.0
    freeze: bool = False


type _GroupOptimizer = OptimizerRule | optax.GradientTransformation


class _ClipGroup(NamedTuple):
    """Identifies a set of parameters whose gradients are clipped by their joint norm."""

    pattern: str | None  # the `optimizers` entry that sets `max_grad_norm`. None: the algorithm's setting
    max_grad_norm: float


class _ParameterGroups(NamedTuple):
    """The paths of the parameters that are not frozen, grouped in two ways."""

    by_optimizer: dict[_GroupOptimizer, list[str]]
    by_clip_group: dict[_ClipGroup, list[str]]


class Optimizer:
    """Adam with gradient clipping and a learning rate schedule, overridden by the `optimizers` setting.

    It does not use `optax.partition`, which has a different state structure from the one in checkpoints, and
    cannot clip by a norm that spans several groups.

    Args:
        settings: Algorithm settings with `learning_rate`, `anneal` and `optimizers`.
        max_grad_norm: The default limit on the gradient's global norm, or None for no clipping.
        epsilon: Adam's ε.

    Raises:
        InputError: An entry of `optimizers` is invalid.
    """

    def __init__(self, settings: Any, max_grad_norm: float | None = None, epsilon: float = 1e-8) -> None:
        self._default_rule = OptimizerRule(
            settings.learning_rate, "linear" if settings.anneal else "constant", max_grad_norm
        )
        self._epsilon = epsilon
        self._overrides = settings.optimizers
        for pattern, override in self._overrides.items():
            if isinstance(override, optax.GradientTransformation):
                _check_no_extra_arguments(override, pattern)
            else:
                self._parse_rule(override, pattern)

    def init(self, params: PyTree, subtree: str | None = None) -> optax.OptState:
        """Return the initial optimizer state for `params`, or for `params[subtree]` only."""
        if not self._overrides:
            subtree_params = _select_subtree(params, subtree)
            return self._make_default_transformation(subtree_params).init(subtree_params)
        params_by_path = flatten_with_paths(params)
        states = []
        for optimizer, paths in self._group_parameters(params, subtree).by_optimizer.items():
            states.append(self._make_transformation(optimizer).init(_select_paths(params_by_path, paths)))
        return states

    def apply_gradients(
        self, params: PyTree, grads: PyTree, state: Any, progress: jax.Array, subtree: str | None = None
    ) -> tuple[PyTree, optax.OptState]:
        """Take one optimizer step.

        Args:
            params: All parameters.
            grads: The gradients of all parameters.
            state: The optimizer state, from `init` with the same `subtree`.
            progress: The completed fraction of the run, which drives the schedules.
            subtree: A top-level key of `params`. Only that subtree is updated, and it is clipped separately.

        Returns:
            The new `params`, or the new `params[subtree]`, and the new optimizer state.
        """
        if self._overrides:
            new_params, state = self._apply_gradients_by_group(params, grads, state, progress, subtree)
            return _select_subtree(new_params, subtree), state
        params = _select_subtree(params, subtree)
        transformation = self._make_default_transformation(params)
        updates, state = transformation.update(_select_subtree(grads, subtree), state, params)
        scale = _compute_learning_rate_scale(self._default_rule, progress)
        return optax.apply_updates(params, optax.tree.scale(scale, updates)), state

    def _apply_gradients_by_group(
        self,
        params: PyTree,
        grads: PyTree,
        states: list[optax.OptState],
        progress: jax.Array,
        subtree: str | None,
    ) -> tuple[PyTree, list[optax.OptState]]:
        params_by_path = flatten_with_paths(params)
        grads_by_path = flatten_with_paths(grads)
        groups = self._group_parameters(params, subtree)
        for clip_group, paths in groups.by_clip_group.items():
            clip = optax.clip_by_global_norm(clip_group.max_grad_norm)
            clipped_grads, _ = clip.update(_select_paths(grads_by_path, paths), ())
            grads_by_path |= clipped_grads

        new_states = []
        for (optimizer, paths), state in zip(groups.by_optimizer.items(), states):
            group_params = _select_paths(params_by_path, paths)
            group_grads = _select_paths(grads_by_path, paths)
            updates, new_state = self._make_transformation(optimizer).update(group_grads, state, group_params)
            scale = _compute_learning_rate_scale(optimizer, progress)
            params_by_path |= optax.apply_updates(group_params, optax.tree.scale(scale, updates))
            new_states.append(new_state)
        return jax.tree.unflatten(jax.tree.structure(params), params_by_path.values()), new_states

    def _group_parameters(self, params: PyTree, subtree: str | None) -> _ParameterGroups:
        """Resolve the overrides for each parameter.

        A table with a longer pattern overrides one with a shorter pattern field by field. If the longest
        pattern has an Optax transformation, only that applies.
        """
        paths = flatten_with_paths(params).keys()
        patterns_by_path = match_path_rules(
            paths, {pattern: pattern for pattern in self._overrides}, "optimizers"
        )
        groups = _ParameterGroups({}, {})
        for path in paths:
            if subtree and path.partition("/")[0] != subtree:
                continue
            patterns = patterns_by_path.get(path, [])
            most_specific = self._overrides[patterns[-1]] if patterns else None
            if isinstance(most_specific, optax.GradientTransformation):
                groups.by_optimizer.setdefault(most_specific, []).append(path)
                continue
            table, clip_pattern = self._merge_tables(patterns)
            rule = self._parse_rule(table, path)
            if rule.freeze:
                continue
            groups.by_optimizer.setdefault(rule, []).append(path)
            if rule.max_grad_norm:
                groups.by_clip_group.setdefault(_ClipGroup(clip_pattern, rule.max_grad_norm), []).append(path)
        return groups

    def _merge_tables(self, patterns: list[str]) -> tuple[dict[str, Any], str | None]:
        """Merge the tables of `patterns` in order. Also return the last pattern that sets `max_grad_norm`."""
        merged: dict[str, Any] = {}
        clip_pattern = None
        for pattern in patterns:
            override = self._overrides[pattern]
            if isinstance(override, dict):
                merged |= override
                if "max_grad_norm" in override:
                    clip_pattern = pattern
        return merged, clip_pattern

    def _make_default_transformation(self, params: PyTree) -> optax.GradientTransformation:
        max_grad_norm = self._default_rule.max_grad_norm
        clip = optax.clip_by_global_norm(max_grad_norm) if max_grad_norm else optax.identity()
        transformation = optax.chain(clip, optax.adam(self._default_rule.learning_rate, eps=self._epsilon))
        # One flat vector needs fewer operations, but for a large model the copy costs more than they do.
        if optax.tree.size(params) < _FLATTEN_THRESHOLD:
            return optax.flatten(transformation)
        return transformation

    def _make_transformation(self, optimizer: _GroupOptimizer) -> optax.GradientTransformation:
        if isinstance(optimizer, OptimizerRule):
            return optax.adamw(
                optimizer.learning_rate, eps=self._epsilon, weight_decay=optimizer.weight_decay
            )
        return optimizer

    def _parse_rule(self, table: Any, pattern: str) -> OptimizerRule:
        """Validate `table`, and fill in its missing fields from the default rule."""
        try:
            return msgspec.convert(
                msgspec.structs.asdict(self._default_rule) | table, OptimizerRule, strict=False
            )
        except (msgspec.ValidationError, TypeError) as error:
            reason = format_validation_error(error) if isinstance(table, dict) else f"got {table!r:.60}"
            raise InputError(
                f"optimizers[{pattern!r}] must be an Optax transformation, or a table (JSON on the command "
                f"line) of {', '.join(OptimizerRule.__struct_fields__)}: {reason}"
            ) from None


def _select_subtree(tree: PyTree, subtree: str | None) -> PyTree:
    return tree[subtree] if subtree else tree


def _select_paths(leaves_by_path: dict[str, jax.Array], paths: list[str]) -> dict[str, jax.Array]:
    return {path: leaves_by_path[path] for path in paths}


def _check_no_extra_arguments(transformation: optax.GradientTransformation, pattern: str) -> None:
    """Reject a transformation that needs more than gradients and parameters, such as a line search."""
    example = {"w": np.zeros((2, 2), np.float32)}
    try:
        jax.eval_shape(lambda tree: transformation.update(tree, transformation.init(tree), tree), example)
    except TypeError as error:
        if "required keyword" in str(error):  # only the message identifies a missing argument
            raise InputError(
                f"optimizers[{pattern!r}] receives only gradients and parameters, but it requires further "
                f"arguments: {error}. Use a transformation that does not."
            ) from None
    except ValueError:
        pass  # it may require the structure of the real parameters, as `optax.masked` does


def _compute_learning_rate_scale(optimizer: _GroupOptimizer, progress: jax.Array) -> jax.Array | float:
    """Return the factor that the schedule and the warm-up apply. A user's transformation has neither."""
    if not isinstance(optimizer, OptimizerRule):
        return 1.0
    scale = _SCHEDULES[optimizer.schedule](progress)
    if optimizer.warm_up:
        return scale * jnp.clip(progress / optimizer.warm_up, _MIN_LEARNING_RATE_SCALE, 1)
    return scale
