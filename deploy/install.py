"""Install Covey and the packages in requirements.txt on a cluster's node, with the same versions on each.

The head resolves the versions, and records them in head-versions.txt beside this file. Ray's autoscaler
copies the head's checkout to every node that it starts, and those install only the recorded versions.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

DEPLOY_DIRECTORY = Path(__file__).resolve().parent
VERSIONS_PATH = DEPLOY_DIRECTORY / "head-versions.txt"


def run_pip(*arguments: str | Path) -> str:
    """Run pip in this Python environment, and return its output. Exit if it fails."""
    process = subprocess.run([sys.executable, "-m", "pip", *arguments], stdout=subprocess.PIPE, text=True)
    if process.returncode:
        sys.exit(f"{process.stdout}pip {arguments[0]} failed with exit status {process.returncode}")
    return process.stdout


def install_packages(source_directory: Path, extras: str, *options: str | Path) -> str:
    """Run `pip install` for Covey with `extras`, and for requirements.txt."""
    requirements = [f"{source_directory}[{extras}]", "--requirement", DEPLOY_DIRECTORY / "requirements.txt"]
    return run_pip("install", "--no-cache-dir", *requirements, *options)


def copy_source(source_directory: Path) -> None:
    """Copy what the build needs. pip writes into the directory that it builds, and reuses stale output."""
    checkout = DEPLOY_DIRECTORY.parent
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(checkout / name, source_directory)
    for path in checkout.glob("*/__init__.py"):
        shutil.copytree(path.parent, source_directory / path.parent.name)


def resolve_versions(source_directory: Path, worker_extras: str) -> str:
    """Return a constraints file with the installed versions, and those that `worker_extras` would add."""
    versions = run_pip("list", "--format=freeze", "--exclude=covey")
    if not worker_extras:
        return versions
    installed_path = source_directory / "installed.txt"
    installed_path.write_text(versions)
    options = ["--constraint", installed_path, "--dry-run", "--quiet", "--report=-"]
    for package in json.loads(install_packages(source_directory, worker_extras, *options))["install"]:
        metadata = package["metadata"]
        if metadata["name"] != "covey":
            versions += f"{metadata['name']}=={metadata['version']}\n"
    return versions


def write_versions(versions: str) -> None:
    """Write the file as the checkout's owner. In a container, that is the host's SSH user."""
    owner_id = DEPLOY_DIRECTORY.stat().st_uid
    sudo = [] if os.geteuid() in (0, owner_id) else ["sudo"]
    with tempfile.NamedTemporaryFile("w", delete_on_close=False) as file:
        file.write(versions)
        file.close()
        subprocess.run([*sudo, "install", "-m644", f"-o{owner_id}", file.name, VERSIONS_PATH], check=True)


def install_node() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=["head", "worker"], help="any node but the head is a worker")
    parser.add_argument("extras", help="Covey's extras for this node, as in cluster,s3")
    parser.add_argument("packages", nargs="*", help="further packages for this node")
    parser.add_argument("--worker-extras", default="", help="for the head: extras that only others install")
    arguments = parser.parse_args()
    is_head = arguments.role == "head"
    if not (is_head or VERSIONS_PATH.exists()):
        sys.exit(f"{VERSIONS_PATH} is missing. Run `install.py head` on the head, and copy the file here.")

    with tempfile.TemporaryDirectory() as temporary_directory:
        source_directory = Path(temporary_directory)
        copy_source(source_directory)
        constraints = [] if is_head else ["--constraint", VERSIONS_PATH]
        print(install_packages(source_directory, arguments.extras, *arguments.packages, *constraints))
        if is_head:
            write_versions(resolve_versions(source_directory, arguments.worker_extras))


if __name__ == "__main__":
    install_node()
