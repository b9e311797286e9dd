"""Checks that a planned allocation fits in RAM or on a device, so that a run is refused before it starts."""

import resource
from collections.abc import Sequence
from typing import Any

import jax
import psutil

from covey.core.cgroups import get_memory_headroom
from covey.core.errors import InputError


def get_available_memory() -> int:
    """Return the bytes of RAM that this process can allocate, within any container limit or ulimit."""
    usage = psutil.Process().memory_info()
    candidates = [psutil.virtual_memory().available, get_memory_headroom()]
    for resource_id, used_bytes in ((resource.RLIMIT_AS, usage.vms), (resource.RLIMIT_DATA, usage.rss)):
        limit, _ = resource.getrlimit(resource_id)
        if limit != resource.RLIM_INFINITY:
            candidates.append(limit - used_bytes)
    return int(max(min(candidates), 0))


def check_available_memory(required_bytes: float, description: str, hint: str, device: Any = None) -> None:
    """Raise an `InputError` if less than `required_bytes` of memory are available.

    Args:
        required_bytes: The size of the planned allocation.
        description: What is to be allocated, as the subject of the error message.
        hint: A sentence that says which settings reduce the size.
        device: The JAX device that is to hold it. With None or a CPU, that is RAM.
    """
    if statistics := device and device.memory_stats():
        available_bytes = statistics["bytes_limit"] - statistics["bytes_in_use"]
        location = f"on the {device.device_kind}"
    else:
        available_bytes = get_available_memory()
        location = "of RAM"
    if required_bytes > available_bytes:
        raise InputError(
            f"{description} needs {required_bytes / 1e9:,.1f} GB, "
            f"but only {available_bytes / 1e9:,.1f} GB {location} are available. {hint}"
        )


def check_programs_fit(
    programs: Sequence[jax.stages.Compiled], device: Any, description: str, hint: str, argument_bytes: int = 0
) -> None:
    """Apply `check_available_memory` to the outputs and intermediate values of concurrent `programs`.

    `argument_bytes` is the size of any arguments that are not yet allocated.
    """
    required_bytes = argument_bytes
    for program in programs:
        sizes: Any = program.memory_analysis()
        required_bytes += sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    check_available_memory(required_bytes, description, hint, device)
