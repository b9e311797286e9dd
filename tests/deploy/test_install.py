"""deploy/install.py with real pip, on a small project and a package index that is a local directory."""

import shutil
import subprocess
import venv
import zipfile
from importlib.metadata import distributions
from pathlib import Path

import pip
import pytest

from processes import REPOSITORY_ROOT

# The build backend hands pip a finished wheel, so that the test needs no build tools from a registry.
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "api"\nbackend-path = ["."]\n'
BUILD_BACKEND = """
import os, shutil

def build_wheel(wheel_directory, *args, **kwargs):
    return os.path.basename(shutil.copy({wheel_path!r}, wheel_directory))
"""
COVEY_METADATA = """\
Provides-Extra: cluster
Provides-Extra: cuda
Requires-Dist: base
Requires-Dist: kernels; extra == "cuda"
"""


def write_wheel(directory, name, version, metadata=""):
    path = Path(directory, f"{name}-{version}-py3-none-any.whl").absolute()
    path.parent.mkdir(exist_ok=True)
    files = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{metadata}",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    with zipfile.ZipFile(path, "w") as wheel:
        for file_name, content in files.items():
            wheel.writestr(f"{name}-{version}.dist-info/{file_name}", content)
    return path


def publish_packages(version):
    for name in ("base", "kernels", "simulator"):
        write_wheel("index", name, version)


def install_node(name, *arguments):
    """Run install.py in a new environment, and return the process and the versions that it installed."""
    venv.create(name, symlinks=True)
    (site_packages,) = Path(name).glob("lib/*/site-packages")
    (site_packages / "pip").symlink_to(Path(pip.__file__).parent)
    process = subprocess.run(
        [f"{name}/bin/python", "checkout/deploy/install.py", *arguments], capture_output=True, text=True
    )
    return process, {package.name: package.version for package in distributions(path=[str(site_packages)])}


@pytest.mark.slow
def test_node_that_starts_after_new_releases_installs_the_head_versions(monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(Path("index").absolute()))
    Path("checkout/deploy").mkdir(parents=True)
    Path("checkout/api").mkdir()
    shutil.copy(REPOSITORY_ROOT / "deploy/install.py", "checkout/deploy")
    wheel_path = write_wheel("built", "covey", "1", COVEY_METADATA)
    Path("checkout/api/__init__.py").write_text(BUILD_BACKEND.format(wheel_path=str(wheel_path)))
    Path("checkout/pyproject.toml").write_text(PYPROJECT)
    Path("checkout/README.md").touch()
    Path("checkout/deploy/requirements.txt").write_text("simulator\n")
    publish_packages("1")

    early_worker, _ = install_node("early", "worker", "cluster")
    assert early_worker.returncode == 1
    assert "head-versions.txt is missing" in early_worker.stderr

    head, head_versions = install_node("head", "head", "cluster", "--worker-extras", "cuda")
    assert head.returncode == 0, head.stderr
    assert head_versions == {"covey": "1", "base": "1", "simulator": "1"}

    publish_packages("2")
    learner, learner_versions = install_node("learner", "worker", "cluster,cuda")
    assert learner.returncode == 0, learner.stderr
    assert learner_versions == head_versions | {"kernels": "1"}
