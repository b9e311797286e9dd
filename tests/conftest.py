import itertools
import os
import signal

import jax
import pytest

import covey
from covey.core.concurrency import count_usable_cores

pytest.register_assert_rewrite("endless_runs", "local_clusters", "processes")

from processes import PythonProcess  # noqa: E402

jax.config.update("jax_num_cpu_devices", 4)

# Under nohup or in a background job these signals are ignored, and subprocesses would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


def pytest_configure(config):
    """Share one compilation cache between all processes and sessions, since compiling dominates most tests.

    Covey's default cache is too small for the whole suite. `pytest --cache-clear` empties this one.
    """
    cache_directory = str(config.cache.mkdir(f"jax-{count_usable_cores()}-cores"))
    options = {"jax_compilation_cache_dir": cache_directory, "jax_persistent_cache_min_compile_time_secs": 0}
    for name, value in options.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)
    # JAX locks only a bounded cache. A process that reads a partial entry warns, and compiles it again.
    os.environ["PYTHONWARNINGS"] = "ignore:Error reading persistent compilation cache"


@pytest.fixture(autouse=True, scope="session")
def isolated_environment(tmp_path_factory):
    session_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        session_directory = session_directory.parent
    os.environ["XDG_CACHE_HOME"] = str(session_directory / "cache")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every process would compile Covey's source again
    os.environ.pop("RAY_ADDRESS", None)
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 (at Ray's default, parallel tests starve its workers)
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # or the S3 client may ask the cloud for credentials


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def subprocess_cleanup():
    """Kill the subprocesses that a failed test leaves, which would slow all later tests."""
    first_index = len(PythonProcess.instances)
    yield
    for instance in PythonProcess.instances[first_index:]:
        if not instance.has_exited():
            instance.process.kill()
    del PythonProcess.instances[first_index:]


@pytest.fixture
def train(tmp_path):
    """`covey.train` with small defaults, in this process. Tests that keep the sizes share compiled code."""
    sizes = {"steps": 256, "num_envs": 4, "rollout_steps": 16, "hidden": (16,)}
    off_policy_settings = {"warm_up": 64, "batch_size": 16}
    algorithm_settings = {"ppo": {"epochs": 2}, "dqn": off_policy_settings, "sac": off_policy_settings}
    output_directories = (tmp_path / f"run-{index}" for index in itertools.count())

    def train_small_run(env, algorithm="ppo", **overrides):
        launch_settings = {"workers": 0, "devices": 1, "quiet": True, "out": next(output_directories)}
        settings = sizes | algorithm_settings.get(algorithm, {}) | launch_settings | overrides
        return covey.train(algorithm, env, **settings)

    return train_small_run
