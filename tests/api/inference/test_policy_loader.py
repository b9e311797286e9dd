import json
from pathlib import Path

import pytest
import safetensors.numpy

import covey
from processes import REPOSITORY_ROOT, PythonProcess

STORED_RUN = REPOSITORY_ROOT / "tests/stored_runs/format_1/policy_only/run"
STORED_POLICY = STORED_RUN / "checkpoints/policy.safetensors"


@pytest.mark.slow
def test_load_of_format_1_policy_gives_stored_behavior_without_importing_ray():
    script = f"""
import sys, covey
run_directory = {str(STORED_RUN)!r}
actions = covey.load(run_directory)([[0, 0, 0.1, 0.5], [0, 0, -0.1, -0.5]])
print(actions.tolist())
print(covey.evaluate(run_directory).mean_return > 475)
print("ray" in sys.modules)
"""
    process = PythonProcess("-c", script).wait()

    assert process.stdout.splitlines() == ["[1, 0]", "True", "False"], process.stderr


def increment_bias(metadata, arrays):
    arrays["actor/network/0/b"] = arrays["actor/network/0/b"] + 1


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda metadata, _: metadata.update(format_version=3), "needs a newer Covey"),
        (lambda metadata, _: metadata.update(algorithm="os:system"), "unknown algorithm"),
        (lambda metadata, _: metadata["settings"].update(activation="__class__"), "activation cannot be"),
        (lambda metadata, _: metadata["settings"].update(hidden=[3]), "do not match the settings"),
        (increment_bias, "checksum"),
    ],
)
def test_load_of_modified_file_raises(modify, message):
    with safetensors.safe_open(STORED_POLICY, "numpy") as file:
        metadata = json.loads(file.metadata()["covey"])
    arrays = safetensors.numpy.load_file(STORED_POLICY)
    modify(metadata, arrays)
    safetensors.numpy.save_file(arrays, "policy.safetensors", {"covey": json.dumps(metadata)})

    with pytest.raises(covey.InputError, match=message):
        covey.load("policy.safetensors")


def test_load_of_truncated_file_raises():
    Path("truncated").write_bytes(STORED_POLICY.read_bytes()[:-9])

    with pytest.raises(covey.InputError, match="cannot load truncated"):
        covey.load("truncated")


def test_load_of_directory_without_policy_raises():
    with pytest.raises(covey.InputError, match="there is no policy"):
        covey.load(".")
