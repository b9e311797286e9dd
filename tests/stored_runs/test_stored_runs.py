"""Run directories that release 0.1.0 wrote load and resume, and new ones keep their keys."""

import json
import re
import shutil
import tomllib
from pathlib import Path

import gymnasium
import jax
import numpy as np
import pytest

import covey
from covey.core import serialization
from processes import read_metrics, read_summary
from stored_cases import CASES, DATA_FILE, OFFLINE_STEPS, TOTAL_STEPS, run_search, train_case
from stored_code import PenalizedPPO, Reinforce, TanhLayer

FORMAT_1 = Path(__file__).with_name("format_1")
QUICK_CASES = {"dqn_frames", "bc", "user_subclass"}
USER_CODE = {
    "user_subclass": {"algorithm": PenalizedPPO, "network": TanhLayer},
    "user_algorithm": {"algorithm": Reinforce},
}
# Another machine or library version changes rounding, and nothing else may make a resumed run inexact.
MACHINE_CHANGE = re.compile(r"(instruction set|number of cores|version of \w+) changed from")
# Their content depends on how many batches were prefetched, and on when the last snapshot was taken.
TIMING_DEPENDENT_KEYS = ("waiting", "origins")


def mark_cases(names):
    return [name if name in QUICK_CASES else pytest.param(name, marks=pytest.mark.slow) for name in names]


def resume_stored_run(name):
    shutil.copytree(FORMAT_1 / name / "run", "run")
    overrides = {}
    if "data" in CASES[name][2]:
        overrides = {"data": FORMAT_1 / DATA_FILE, "steps": OFFLINE_STEPS}
    return covey.resume("run", workers=0, quiet=True, **overrides)


def collect_keys(value, path=""):
    """Return the path of every dict key in `value`, without list indices, round numbers or pending rounds."""
    if isinstance(value, bytes):
        return collect_keys(serialization.loads(value), path)  # a chunk's snapshot
    keys = set()
    if isinstance(value, dict):
        for key, child in value.items():
            child_path = f"{path}/{key if isinstance(key, str) else '*'}"
            keys.add(child_path)
            if key not in TIMING_DEPENDENT_KEYS:
                keys |= collect_keys(child, child_path)
    elif isinstance(value, list | tuple):
        for child in value:
            keys |= collect_keys(child, path)
    return keys


def collect_stored_keys(run_directory):
    keys = set()
    for file in Path(run_directory).rglob("*.*"):
        file_type = re.sub(r"-\d+", "", file.name)
        if file_type in ("policy.safetensors", "best.safetensors"):
            content = serialization.decode_safetensors(file.read_bytes())
        elif file.suffix == ".safetensors":
            content = serialization.loads(file.read_bytes())
        elif file.suffix == ".json":
            content = json.loads(file.read_text())
        elif file.suffix == ".jsonl":
            content = read_metrics(run_directory)
        elif file.suffix == ".toml":
            content = tomllib.loads(file.read_text())
        else:
            continue
        keys |= collect_keys(content, file_type)
    return keys


@pytest.mark.parametrize("name", mark_cases(name for name in CASES if name != "private_bc"))
def test_stored_run_resumes_to_the_uninterrupted_result(name):
    stored_metrics = read_metrics(FORMAT_1 / name / "run")
    expected = covey.load(FORMAT_1 / name / "expected.safetensors", **USER_CODE.get(name, {}))

    run = resume_stored_run(name)

    assert run.summary["env_steps"] >= TOTAL_STEPS
    assert run.summary["cut_episodes"] == 0
    assert run.metrics[: len(stored_metrics)] == stored_metrics
    assert [reason for reason in run.summary["inexact_because"] if not MACHINE_CHANGE.search(reason)] == []
    tolerance = 0 if run.summary["exact"] else 1e-4
    leaf_pairs = zip(jax.tree.leaves(run.policy.weights), jax.tree.leaves(expected.weights), strict=True)
    for actual_leaf, expected_leaf in leaf_pairs:
        np.testing.assert_allclose(actual_leaf, expected_leaf, rtol=tolerance, atol=tolerance)


@pytest.mark.slow
def test_stored_private_run_keeps_its_spent_budget():
    stored_summary = read_summary(FORMAT_1 / "private_bc/run")

    run = resume_stored_run("private_bc")

    assert stored_summary["updates"] == OFFLINE_STEPS // 2
    assert run.summary["updates"] == OFFLINE_STEPS
    assert run.metrics[-1]["epsilon"] > stored_summary["epsilon"]
    shutil.copy(FORMAT_1 / DATA_FILE, DATA_FILE)
    uninterrupted = train_case("private_bc", "uninterrupted", stop_halfway=False)
    assert run.summary["epsilon"] == pytest.approx(uninterrupted.summary["epsilon"])


@pytest.mark.parametrize("name", mark_cases(CASES))
def test_new_run_keeps_the_keys_of_format_1(name):
    shutil.copy(FORMAT_1 / DATA_FILE, DATA_FILE)

    train_case(name, "run", stop_halfway=True)

    missing_keys = collect_stored_keys(FORMAT_1 / name / "run") - collect_stored_keys("run")
    if name == "private_bc":  # which stores no timings
        missing_keys = {key for key in missing_keys if not key.endswith(("seconds", "_per_second"))}
    # Snapshots hold the values of the attributes of which format 1 had fingerprints.
    assert {key for key in missing_keys if "/envs/changes" not in key} == set()


def test_stored_run_with_several_checkpoints_resumes_from_the_latest():
    shutil.copytree(FORMAT_1 / "prioritized_dqn/run", "run")
    stored_summary = read_summary()
    stored_metrics = read_metrics()
    Path("run/summary.json").unlink()

    restored = covey.resume("run", workers=0, quiet=True)
    extended = covey.resume("run", workers=0, quiet=True, steps=512, log_every=0)

    assert restored.summary["params_sha256"] == stored_summary["params_sha256"]
    assert extended.metrics[:4] == stored_metrics
    assert extended.summary["updates"] == (512 - 64) // 4
    assert extended.summary["cut_episodes"] == 0
    assert "replay" not in str(extended.summary["inexact_because"])


@pytest.mark.slow
def test_stored_recurrent_run_with_mask_and_evaluations_loads_and_resumes():
    shutil.copytree(FORMAT_1 / "recurrent/run", "run")
    stored_metrics = read_metrics()
    policy = covey.load("run")

    *_, action = (policy({"t": [t], "legal": [1, 1, 1, 0, 1]}) for t in range(2))
    run = covey.resume("run", "toy_tasks:MaskedChoiceEnv", workers=0, quiet=True, steps=180)

    assert action["b"].tolist() == [1, 12]
    assert action["a"] == pytest.approx([-0.499285], abs=1e-5)
    assert policy.carry[0] == pytest.approx([0.675203, 0.006291, -0.009466], abs=1e-5)
    assert run.metrics[:4] == stored_metrics
    assert run.summary["cut_episodes"] == 0
    assert [row["env_steps"] for row in run.metrics if "eval_return" in row] == [60, 120, 180]


def test_stored_search_replays_and_repeats():
    stored = json.loads((FORMAT_1 / "search/run/trajectory.json").read_text())
    env = gymnasium.make("CartPole-v1")
    env.reset(seed=stored["seed"])

    replayed_return = sum(env.step(action)[1] for action in stored["actions"])
    repeated = covey.plan(FORMAT_1 / "search/run/config.toml", out="repeated", workers=0, quiet=True)
    run_search("run")

    assert replayed_return == stored["return"]
    assert list(repeated.actions) == stored["actions"]
    assert collect_stored_keys("run") == collect_stored_keys(FORMAT_1 / "search/run") | {
        "config.toml/action_mask"
    }


def test_stored_crash_is_reproduced_by_debug(monkeypatch):
    tracebacks = []
    monkeypatch.setattr("pdb.post_mortem", tracebacks.append)
    shutil.copytree(FORMAT_1 / "crash/run", "run")

    covey.debug("run")

    (traceback,) = tracebacks
    while traceback.tb_next:
        traceback = traceback.tb_next
    assert traceback.tb_frame.f_locals["self"].step_count == 20


@pytest.mark.slow
def test_report_reads_every_stored_run():
    covey.report(FORMAT_1, out="report.html")

    page = Path("report.html").read_text()
    assert [name for name in CASES if name not in page] == []
