"""Where a Ray job reads and writes files. The job's environment is simulated."""

import shutil

import pytest

import covey
from covey.cli.commands import main

WORKING_DIRECTORY_COPY = "runtime_resources/working_dir_files/package"


@pytest.fixture
def home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.mark.parametrize(
    ("variables", "location"),
    [
        ({"RAY_ADDRESS": "192.0.2.1:6379"}, "on the disk of a worker node"),
        ({"RAY_ADDRESS": "127.0.0.1:6379", "KUBERNETES_SERVICE_HOST": "192.0.2.1"}, "inside a pod"),
    ],
    ids=["worker_node", "pod"],
)
def test_train_in_job_with_ephemeral_output_directory_raises(train, monkeypatch, variables, location):
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(covey.InputError, match=location):
        train("jax/CartPole", out="/covey-test-run")


@pytest.mark.slow
def test_run_uploaded_with_job_can_be_read_but_not_resumed(train, tmp_path, home_directory, monkeypatch):
    working_directory = tmp_path / WORKING_DIRECTORY_COPY
    shutil.copytree(train("jax/CartPole").path, working_directory / "runs/a")
    monkeypatch.chdir(working_directory)
    assert covey.evaluate("runs/a", episodes=2, quiet=True).episodes == 2
    assert covey.export("runs/a") == str(home_directory / "runs/a/policy.onnx")
    assert covey.record("runs/a", episodes=1, quiet=True).startswith(str(home_directory / "runs/a"))
    with pytest.raises(covey.InputError, match="temporary copy"):
        covey.resume("runs/a", steps=1000, quiet=True)


@pytest.mark.slow
def test_artifacts_of_job_are_written_to_home_directory(train, tmp_path, home_directory, monkeypatch):
    working_directory = tmp_path / WORKING_DIRECTORY_COPY
    working_directory.mkdir(parents=True)
    monkeypatch.chdir(working_directory)
    train("jax/CartPole", out="runs/a")
    for command in ("eval runs/a --episodes 1 --video", "report runs", "export runs/a --out model.onnx"):
        assert main(command.split()) == 0
    covey.evaluate("runs/a", episodes=1, video="short.gif", quiet=True)
    for artifact in ("runs/a/video.mp4", "report.html", "model.onnx", "short.gif"):
        assert (home_directory / artifact).stat().st_size > 0
    assert list(working_directory.iterdir()) == []
