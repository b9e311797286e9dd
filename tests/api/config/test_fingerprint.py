import dataclasses
import importlib
import inspect
from typing import Annotated

import pytest

from covey.config.fingerprint import FINGERPRINT_NAMES, compute_fingerprint
from covey.core.setting_types import StoredDefault

SOURCE = """
import functools, types
import flax.linen as nn, jax, numpy as np

TABLE = np.array([1, 2])
CONFIG = types.SimpleNamespace(initializer=nn.initializers.orthogonal(7))

def scale_output(function): return functools.wraps(function)(lambda x: function(x) * 8)

@scale_output
def helper(x, power=2): return x[:1] ** power

identity = jax.custom_vjp(lambda x: x)
identity.defvjp(lambda x: (x, None), lambda _, gradient: (gradient / 4,))

def make_scaler(factor): return lambda x: factor * x

def make_class(a, b):
    class Inner: pass
    for a in b:
        if max(a, b): return Inner

class Base:
    @property
    def offset(self): return 3

class Network(Base):
    def __init__(self, width): self.width, self.layer = width, nn.Dense(4)
    def apply(self, params, x): return identity(helper(x)) + TABLE + self.offset + CONFIG.initializer

root = Network(5), make_scaler(6), [helper, identity, identity], make_class
"""
SEMANTIC_EDITS = {
    "global_array": ("[1, 2]", "[1, 9]"),
    "default_argument": ("power=2", "power=9"),
    "operator": ("** power", "* power"),
    "inherited_property": ("return 3", "return 9"),
    "flax_module_field": ("Dense(4)", "Dense(9)"),
    "instance_attribute": ("Network(5)", "Network(9)"),
    "closure": ("make_scaler(6)", "make_scaler(9)"),
    "library_closure": ("orthogonal(7)", "orthogonal(9)"),
    "decorator": ("* 8", "* 9"),
    "custom_gradient": ("/ 4", "/ 9"),
    "repeated_reference": ("identity, identity]", "identity, helper]"),
    "slice": ("x[:1]", "x[:9]"),
    "argument_order": ("max(a, b)", "max(b, a)"),
}
COSMETIC_EDITS = {
    "comment_and_unrelated_code": ("import functools", "unused = 1  # a comment\n\nimport functools"),
    "annotation_and_docstring": ("power=2):", "power: int = 2): 'A docstring.';"),
    "line_breaks": ("max(a, b)", "max(\na,\nb,\n)"),
}


def fingerprint_source(source):
    namespace = {"__name__": "user_module"}
    exec(source, namespace)
    return compute_fingerprint(namespace["root"])


def fingerprint_edited_source(old_text, new_text):
    assert old_text in SOURCE
    return fingerprint_source(SOURCE.replace(old_text, new_text))


def test_fingerprint_each_semantic_edit_gives_a_distinct_value():
    edits_by_fingerprint = {fingerprint_source(SOURCE): "original"}
    for name, edit in SEMANTIC_EDITS.items():
        fingerprint = fingerprint_edited_source(*edit)
        assert fingerprint not in edits_by_fingerprint, f"{name} equals {edits_by_fingerprint[fingerprint]}"
        edits_by_fingerprint[fingerprint] = name


@pytest.mark.parametrize("name", COSMETIC_EDITS)
def test_fingerprint_cosmetic_edit_is_ignored(name):
    assert fingerprint_edited_source(*COSMETIC_EDITS[name]) == fingerprint_source(SOURCE)


@pytest.mark.parametrize("package_name", ["covey", "covey.distributed", "covey.envs", "covey.learners"])
def test_fingerprint_names_cover_all_exported_classes_and_functions(package_name):
    package = importlib.import_module(package_name)
    exports = [getattr(package, name) for name in package.__all__]
    names = {value.__qualname__ for value in exports if inspect.isclass(value) or inspect.isfunction(value)}
    assert names
    assert names - FINGERPRINT_NAMES.keys() == set()


def test_fingerprint_renamed_covey_class_with_same_literal_is_unchanged(monkeypatch):
    def fingerprint_subclass(base_name):
        base = type(base_name, (), {"__module__": "covey.learners"})
        return compute_fingerprint(type("UserAlgorithm", (base,), {"__module__": "user_module"}))

    assert fingerprint_subclass("RenamedPPO") != fingerprint_subclass("PPO")
    monkeypatch.setitem(FINGERPRINT_NAMES, "RenamedPPO", FINGERPRINT_NAMES["PPO"])
    assert fingerprint_subclass("RenamedPPO") == fingerprint_subclass("PPO")


def test_fingerprint_setting_added_to_a_covey_base_class_is_ignored():
    def fingerprint_subclass(*added_fields):
        fields = [
            ("rate", float, 0.1),
            *added_fields,
            ("sizes", dict, dataclasses.field(default_factory=dict)),
        ]
        base = dataclasses.make_dataclass("Settings", fields, frozen=True, module="covey.learners")
        subclass = dataclasses.make_dataclass(
            "UserSettings", [("weight", float, 1.0)], bases=(base,), frozen=True, module=__name__
        )
        return compute_fingerprint(subclass), compute_fingerprint(subclass())

    assert (
        fingerprint_subclass(("scale", Annotated[bool, StoredDefault(False)], True)) == fingerprint_subclass()
    )
    assert fingerprint_subclass(("scale", bool, True))[0] != fingerprint_subclass()[0]
