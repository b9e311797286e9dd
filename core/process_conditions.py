"""The properties of a process that affect a run's result: versions, JAX options and the processor.

Conditions are strings under keys of the form `kind/name`, as in `version/jax`. Checkpoints store them.
"""

import functools
import os
import platform
from collections.abc import Iterable

import jax
import numpy as np

from covey.core.code_locations import find_distribution

type Conditions = dict[str, str]

# These options change results, so Ray actors inherit them from the driver.
RESULT_AFFECTING_JAX_OPTIONS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
    "jax_random_seed_offset",
    "jax_high_dynamic_range_gumbel",
    "jax_disable_jit",
    "jax_disable_most_optimizations",
    "jax_optimization_level",
    "jax_memory_fitting_level",
    "jax_exec_time_optimization_effort",
    "jax_memory_fitting_effort",
)

_CORE_PACKAGES = ("covey", "jax", "jaxlib", "optax", "gymnasium", "numpy")
_NAME_PREFIXES = {
    "version": "the version of",
    "option": "the JAX option",
    "learner": "the learner's",
    "workers": "the workers'",
}
# The number of devices that a run uses is a condition of its own.
_IGNORED_XLA_FLAGS = ("--xla_dump", "--xla_force_host_platform_device_count")


def get_process_conditions(role: str) -> Conditions:
    """Return the conditions of this process. Those that may differ between roles have the kind `role`."""
    xla_flags = [
        flag for flag in os.environ.get("XLA_FLAGS", "").split() if not flag.startswith(_IGNORED_XLA_FLAGS)
    ]
    return {
        "version/Python": platform.python_version(),
        **get_package_versions(_CORE_PACKAGES),
        **{f"option/{name}": str(value) for name, value in get_jax_options().items()},
        f"{role}/instruction set": get_cpu_features(),
        f"{role}/XLA_FLAGS": " ".join(sorted(xla_flags)) or "none",
        f"{role}/NVIDIA_TF32_OVERRIDE": os.environ.get("NVIDIA_TF32_OVERRIDE", "none"),
    }


def get_jax_options() -> dict[str, object]:
    """Return the value of each option in `RESULT_AFFECTING_JAX_OPTIONS` that this version of JAX has."""
    values = jax.config.values
    return {name: values[name] for name in RESULT_AFFECTING_JAX_OPTIONS if name in values}


def get_package_versions(package_names: Iterable[str]) -> Conditions:
    """Return the version of each of these top-level packages that is installed."""
    distributions = {name: find_distribution(name) for name in sorted(package_names)}
    return {f"version/{name}": found.version for name, found in distributions.items() if found is not None}


def select_versions(conditions: Conditions) -> dict[str, str]:
    """Return the versions among `conditions`, by package name."""
    versions = {key: value for key, value in conditions.items() if key.startswith("version/")}
    return {key.removeprefix("version/"): value for key, value in versions.items()}


def describe_condition_changes(earlier: Conditions, later: Conditions) -> list[str]:
    """Describe each condition that both have, with different values."""
    changes = []
    for key, value in later.items():
        if earlier.get(key, value) == value:
            continue
        kind, _, name = key.partition("/")
        if kind == "code":
            changes.append("the code of the env changed")
        elif kind == "file":
            changes.append(f"the file that {name} names changed")
        else:
            changes.append(f"{_NAME_PREFIXES[kind]} {name} changed from {earlier[key]} to {value}")
    return list(dict.fromkeys(changes))


@functools.cache
def get_cpu_features() -> str:
    """Return the CPU's architecture and its SIMD extensions."""
    simd_extensions = np.show_config(mode="dicts")["SIMD Extensions"].get("found", [])
    return " ".join([platform.machine(), *simd_extensions])
