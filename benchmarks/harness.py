"""Installing the peer libraries, and measuring one run of a workload in a new process.

A peer is a library that Covey is compared with. Peers have their own virtual environments, in `.peers`.
"""

import importlib.metadata
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from runners.workloads import LAUNCH_TIME_VARIABLE, RESULT_PREFIX, Measurement, Workload
from tables import format_median_and_range

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
RUNNERS_DIRECTORY = REPOSITORY_ROOT / "benchmarks" / "runners"
PEERS_DIRECTORY = REPOSITORY_ROOT / "benchmarks" / ".peers"

type Options = dict[str, Any]  # what a runner gets besides the workload, such as a thread count


class RunnerError(Exception):
    """A runner exited without a result."""


class System(NamedTuple):
    """Covey or a peer, as it appears in a table."""

    runner: str  # selects the script `run_{runner}.py`, and the virtual environment if it is a peer's
    candidate_options: list[Options]  # the fastest is used


SYSTEMS = {
    "Covey": System("covey", [{}]),
    "Covey without lag": System("covey", [{"workers": 0}]),
    "RLlib": System(
        "rllib", [{"runners": runners, "threads": threads} for runners in (0, 2) for threads in (1, 2)]
    ),
    "SB3": System("sb3", [{"threads": 1}, {"threads": 2}, {"threads": 1, "subprocesses": True}]),
    "SBX": System("sb3", [{"sbx": True}, {"sbx": True, "subprocesses": True}]),
    "SBX stepwise": System("sb3", [{"sbx": True, "stepwise": True}]),  # its default: an update per step
    "bare JAX": System("bare_jax", [{}]),
    "bare Sebulba": System("sebulba", [{}]),
    "Rejax": System("rejax", [{}]),
    "cpprb": System("cpprb", [{"calls": "each round"}, {"calls": "each batch"}]),
}


def pin_installed_versions(*packages: str) -> list[str]:
    """Return requirements for the versions of those `packages` that are installed with Covey."""
    return [
        f"{name}=={distribution.version}"
        for name in packages
        for distribution in itertools.islice(importlib.metadata.distributions(name=name), 1)
    ]


def find_cuda_plugins() -> list[str]:
    """Return the installed packages with which JAX uses a GPU, so that a peer gets them too."""
    names = [distribution.name for distribution in importlib.metadata.distributions()]
    return sorted(name for name in names if name.replace("_", "-").startswith(("jax-cuda", "nvidia-")))


# For each virtual environment, the arguments of each `pip install` call.
PEER_REQUIREMENTS = {
    "sb3": [
        ["torch==2.16.0", "stable-baselines3==2.9.2", "sbx-rl==0.28.0", "gymnasium[box2d,mujoco]"],
        pin_installed_versions("jax", "ml-dtypes", "gymnasium", "mujoco", "ale-py", "opencv-python-headless"),
    ],
    "rllib": [
        ["torch==2.16.0", "ray[rllib]==2.61.0", "gymnasium[mujoco]", *pin_installed_versions("mujoco")],
    ],
    "rejax": [
        ["rejax==0.1.3", *pin_installed_versions("jax", "ml-dtypes", *find_cuda_plugins())],
        ["--no-deps", "gymnax==0.0.9"],
    ],
    "cpprb": [["cpprb==11.0.0", *pin_installed_versions("numpy")]],
}
PEER_BASE_PYTHONS = {"cpprb": "python3.12"}  # the newest Python for which it has a wheel


def get_python(runner: str) -> Path:
    """Return the interpreter of the runner's virtual environment, or this one if it has none."""
    if runner in PEER_REQUIREMENTS:
        return PEERS_DIRECTORY / runner / "bin" / "python"
    return Path(sys.executable)


def install_peer(runner: str) -> None:
    """Create the runner's virtual environment, unless it exists with the same requirements."""
    directory = PEERS_DIRECTORY / runner
    requirements_json = json.dumps(PEER_REQUIREMENTS[runner])
    stamp_file = directory / "installed.json"
    if stamp_file.exists() and stamp_file.read_text() == requirements_json:
        return
    base_python = PEER_BASE_PYTHONS.get(runner, sys.executable)
    subprocess.run([base_python, "-m", "venv", "--clear", directory], check=True)
    for arguments in PEER_REQUIREMENTS[runner]:
        subprocess.run([get_python(runner), "-m", "pip", "install", "--quiet", *arguments], check=True)
    stamp_file.write_text(requirements_json)


def make_runner_environment(cache_directory: str) -> dict[str, str]:
    """Return a runner's environment variables, without this process's limits on BLAS threads."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
    return environment | {"XDG_CACHE_HOME": cache_directory}


def measure_workload(
    system: str,
    workload: Workload,
    options: Options,
    cache_directory: str | None = None,
    timeout: float | None = None,
) -> Measurement:
    """Run the workload once in a new process. Without `cache_directory`, the compilation cache is empty.

    Raises:
        subprocess.TimeoutExpired: The run took over `timeout` seconds, and was killed.
        RunnerError: The run failed.
    """
    runner = SYSTEMS[system].runner
    script_name = "run_replay.py" if workload.algorithm == "replay" else f"run_{runner}.py"
    command = [get_python(runner), RUNNERS_DIRECTORY / script_name, json.dumps([workload, options])]
    with tempfile.TemporaryDirectory() as working_directory:
        environment = make_runner_environment(cache_directory or working_directory)
        if runner == "rllib":
            # Keep its Ray on the loopback interface, and from querying cloud metadata services.
            Path(working_directory, "ray_bootstrap_config.yaml").write_text("{}")
            environment |= {"HOME": working_directory, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        environment[LAUNCH_TIME_VARIABLE] = str(time.time())
        process = subprocess.run(
            command, env=environment, cwd=working_directory, capture_output=True, text=True, timeout=timeout
        )
    result_lines = [line for line in process.stdout.splitlines() if line.startswith(RESULT_PREFIX)]
    if not result_lines:
        raise RunnerError(f"{system} failed:\n{process.stderr}")
    result = Measurement(**json.loads(result_lines[0].removeprefix(RESULT_PREFIX)))
    print(
        f"  {system} {options}: {result.steps_per_second:,.0f} steps/s after {result.startup_seconds:.1f} s",
        file=sys.stderr,
    )
    return result


def compute_median_speed(measurements: Iterable[Measurement]) -> float:
    return statistics.median(measurement.steps_per_second for measurement in measurements)


def format_speeds(measurements: Iterable[Measurement]) -> str:
    return format_median_and_range([measurement.steps_per_second for measurement in measurements], ",.0f")
