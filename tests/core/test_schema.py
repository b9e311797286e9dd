from dataclasses import dataclass
from typing import NamedTuple

import pytest

from covey.core.schema import from_record, get_storage_keys, storage_keys, to_record


@storage_keys("params", step_count="steps")
class TupleRecord(NamedTuple):
    step_count: int
    params: tuple = ()


@storage_keys("params", step_count="steps")
@dataclass
class DataclassRecord:
    step_count: int
    params: tuple = ()


@pytest.fixture(params=[TupleRecord, DataclassRecord])
def record_class(request):
    return request.param


def test_get_storage_keys_returns_keys_in_field_order(record_class):
    assert list(get_storage_keys(record_class).items()) == [("step_count", "steps"), ("params", "params")]


def test_get_storage_keys_undeclared_class_returns_none():
    assert get_storage_keys(dict) is None


def test_to_record_renamed_field_keeps_its_key(record_class):
    assert to_record(record_class(step_count=3, params=(1,))) == {"steps": 3, "params": (1,)}


def test_to_record_nested_record_is_not_converted(record_class):
    nested = TupleRecord(step_count=1)
    assert to_record(record_class(step_count=3, params=nested))["params"] is nested


def test_from_record_reads_renamed_field_from_its_key(record_class):
    assert from_record(record_class, {"steps": 3, "params": (1,)}) == record_class(3, (1,))


def test_from_record_missing_key_takes_default(record_class):
    assert from_record(record_class, {"steps": 3}) == record_class(3, ())


def test_from_record_undeclared_keys_are_ignored(record_class):
    assert from_record(record_class, {"steps": 3, "step_count": 4, "other": 5}) == record_class(3)


@pytest.mark.parametrize(
    ("keys", "keys_by_field"),
    [
        pytest.param(["params"], {}, id="missing_field"),
        pytest.param(["params", "steps"], {}, id="renamed_field_without_keyword"),
        pytest.param(["params", "step_count", "other"], {}, id="unknown_field"),
        pytest.param(["params", "step_count"], {"step_count": "steps"}, id="field_declared_twice"),
        pytest.param(["params"], {"step_count": "params"}, id="duplicate_key"),
    ],
)
def test_storage_keys_invalid_declaration_raises(keys, keys_by_field):
    class Record(NamedTuple):
        step_count: int
        params: tuple

    with pytest.raises(TypeError, match=r"Record has the fields \['step_count', 'params'\], but declares"):
        storage_keys(*keys, **keys_by_field)(Record)
