"""The platform on which this process computes, which is the CPU if it must leave its GPUs alone."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax


def get_platform() -> str:
    """Return "cpu", "gpu" or "tpu". Unlike `jax.default_backend`, this follows JAX's default device."""
    default_device = jax.config.values["jax_default_device"]
    if default_device is None:
        return jax.default_backend()
    return getattr(default_device, "platform", default_device)


def get_local_devices(process_index: int | None = None) -> list[Any]:
    """Return the devices of `get_platform()` that belong to a process, by default this one."""
    return jax.local_devices(process_index, backend=get_platform())


def select_cpu() -> None:
    """Make the CPU the default device of all threads. `restore_default_device` undoes this."""
    jax.config.update("jax_default_device", "cpu")


@contextlib.contextmanager
def restore_default_device() -> Iterator[None]:
    """Restore JAX's default device when the block exits."""
    default_device = jax.config.values["jax_default_device"]
    try:
        yield
    finally:
        jax.config.update("jax_default_device", default_device)
