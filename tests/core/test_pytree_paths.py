"""The paths of leaves, under which checkpoints and policy files store them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest

from covey import InputError
from covey.core.pytree import flatten_with_paths, map_with_paths, unflatten_from_paths
from covey.core.schema import storage_keys


class OriginalState(NamedTuple):
    params: Any
    target: Any


@storage_keys("params", target_params="target")
class RenamedState(NamedTuple):
    params: Any
    target_params: Any


@storage_keys(step_count="steps")
@jax.tree_util.register_dataclass
@dataclass
class StepCounter:
    step_count: Any


def test_flatten_with_paths_undeclared_class_uses_field_names():
    assert flatten_with_paths(OriginalState(1, {"w": [2]})) == {"params": 1, "target/w/0": 2}


def test_flatten_with_paths_renamed_field_keeps_its_key():
    assert flatten_with_paths(RenamedState(1, {"w": [2]})) == {"params": 1, "target/w/0": 2}


def test_flatten_with_paths_applies_storage_keys_only_to_the_declaring_node():
    tree = {
        "empty": (None, ()),
        "states": [RenamedState(params={"target_params": 1}, target_params=StepCounter(2))],
    }
    assert flatten_with_paths(tree) == {"states/0/params/target_params": 1, "states/0/target/steps": 2}


def test_flatten_with_paths_custom_leaf_keeps_storage_keys_of_ancestors():
    state = RenamedState(StepCounter(1), StepCounter(2))
    leaves = flatten_with_paths(state, is_leaf=lambda node: isinstance(node, StepCounter))
    assert leaves == {"params": StepCounter(1), "target": StepCounter(2)}


def test_flatten_with_paths_duplicate_path_raises():
    with pytest.raises(InputError, match="two leaves have the same path"):
        flatten_with_paths({"a/b": 1, "a": {"b": 2}})


def test_map_with_paths_passes_storage_keys():
    paths = map_with_paths(lambda path, leaf: path, RenamedState(1, StepCounter(2)))
    assert paths == RenamedState("params", StepCounter("target/steps"))


def test_unflatten_from_paths_restores_arrays_stored_before_a_rename():
    stored_leaves = flatten_with_paths(OriginalState(np.float32(1), np.float32(2)))
    template = RenamedState(np.float32(0), np.float32(0))
    restored = unflatten_from_paths(template, stored_leaves)
    assert restored._asdict() == {"params": 1, "target_params": 2}


def test_unflatten_from_paths_missing_leaf_error_names_its_storage_key():
    template = RenamedState(np.float32(0), np.float32(0))
    with pytest.raises(InputError, match="'target' is missing"):
        unflatten_from_paths(template, {"params": np.float32(1)})
