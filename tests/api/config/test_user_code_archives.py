"""Code that was unpacked beside someone else's run is not the user's own."""

import shutil
import sys
import tarfile
import time
import tomllib
from pathlib import Path

import pytest
import tomli_w

from covey.cli.commands import main
from covey.config import safety_rules
from covey.config.stored_config import check_reference
from covey.runs.run_directory import read_config
from processes import REPOSITORY_ROOT

MARKER_SOURCE = "open('marker', 'w').close()\nmake = None\n"


@pytest.fixture(autouse=True)
def isolated_import_path(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])  # as the command line does


def write_run(directory, **values):
    shutil.copytree(REPOSITORY_ROOT / "tests/stored_runs/format_1/crash/run", directory)
    path = Path(directory, "config.toml")
    path.write_text(tomli_w.dumps(tomllib.loads(path.read_text()) | {"env_kwargs": {}} | values))


@pytest.mark.parametrize("command", ["eval", "resume"])
@pytest.mark.parametrize(
    "values",
    [
        {"env": "planted:make"},
        {"env": "{cwd}/planted.py:CartPole-v1"},
        {"env": "planted_package.module:make"},
        {"env": "CartPole-v1", "env_kwargs": {"reward": "planted:make"}},
    ],
    ids=str,
)
def test_command_refuses_code_from_the_archive_of_the_run(command, values, capsys):
    write_run("source/runs/a", **values | {"env": values["env"].format(cwd=Path.cwd())})
    Path("source/planted_package").mkdir()
    for name in ("planted.py", "planted_package/__init__.py", "planted_package/module.py"):
        Path("source", name).write_text(MARKER_SOURCE)
    with tarfile.open("a.tar", "w") as archive:
        archive.add("source", ".", filter=lambda member: member.replace(mtime=0, deep=False))
    shutil.unpack_archive("a.tar")

    assert main([command, "runs/a"]) == 2
    assert "unpacked or copied together with the run" in capsys.readouterr().err
    assert not Path("marker").exists()


def test_check_reference_accepts_code_that_predates_a_run_without_a_record(monkeypatch):
    monkeypatch.setattr(safety_rules, "_MIN_LAUNCH_SECONDS", 0.1)
    Path("own.py").write_text(MARKER_SOURCE)
    time.sleep(0.2)
    write_run("run", env=f"{Path.cwd()}/own.py:make")

    check_reference(read_config("run"), "env")

    assert Path("marker").exists()
