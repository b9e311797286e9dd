"""XLA compiler options and the persistent compilation cache."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import jax
import platformdirs

from covey.core.concurrency import count_usable_cores, limit_xla_threads
from covey.core.devices import get_platform

_MAX_CACHE_BYTES = 256 * 2**20
_MAX_CACHE_ENTRIES = 500
_MIN_MULTITHREADED_FLOPS = 1e9  # XLA's cost analysis counts the body of a loop once

# By default XLA autotunes GPU kernels by timing them, and some kernels reduce in a nondeterministic order.
GPU_OPTIONS: dict[str, Any] = {"xla_gpu_deterministic_ops": True, "xla_gpu_autotune_level": 0}


def jit(function: Callable[..., Any], *, optimize: bool = True, on_cpu: bool = False, **options: Any) -> Any:
    """Apply `jax.jit` with Covey's compiler options for the backend.

    On a CPU, optimization level 1 compiles 25% faster than the default level and runs as fast, and 512-bit
    vectors, which XLA leaves unused by default, are enabled.

    Args:
        function: The function to compile.
        optimize: False selects optimization level 0 on a CPU, for a function that runs only once.
        on_cpu: Run on the CPU even if there is an accelerator, with the same result as on a CPU worker.
        **options: Further arguments of `jax.jit`.
    """
    if on_cpu:
        cpu = jax.local_devices(backend="cpu")[0]
        options["out_shardings"] = jax.sharding.make_single_device_sharding(cpu)
    cpu_options = {"xla_backend_optimization_level": int(optimize), "xla_cpu_prefer_vector_width": 512}
    backend = "cpu" if on_cpu else get_platform()
    if get_platform() != "cpu":
        function = _trace_for_backend(function, backend)
    compiler_options = {"cpu": cpu_options, "gpu": GPU_OPTIONS}.get(backend)
    return jax.jit(function, compiler_options=compiler_options, **options)


def _trace_for_backend(function: Callable[..., Any], backend: str) -> Callable[..., Any]:
    """Trace `function` as a CPU worker would, or else without an accelerator's default rounding to TF32."""

    @functools.wraps(function)
    def call_function(*arguments: Any, **keyword_arguments: Any) -> Any:
        with jax.default_device("cpu") if backend == "cpu" else jax.default_matmul_precision("float32"):
            return function(*arguments, **keyword_arguments)

    return call_function


def compile_lowered(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """Compile a lowered function, without intra-op parallelism if it is a small program for a CPU.

    For small operations, waking a second thread takes longer than the operation.
    """
    costs = lowered.cost_analysis() if get_platform() == "cpu" else None
    if costs is not None and costs["flops"] < _MIN_MULTITHREADED_FLOPS:
        return lowered.compile({"xla_disable_hlo_passes": "cpu-parallel-task-assigner"})
    return lowered.compile()


@functools.cache
def configure_jax() -> None:
    """Set the JAX options that do not affect results. Call this before JAX's first computation."""
    limit_xla_threads()
    platforms = jax.config.values["jax_platforms"]
    if platforms and "cpu" not in platforms.split(","):
        jax.config.update("jax_platforms", f"{platforms},cpu")  # a loaded policy always runs on the CPU
    # Asynchronous dispatch costs as much for each call as the forward pass of a small policy.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    # Write access to the cache allows code execution, so it is private to the user. XLA partitions work by
    # the core count, which changes rounding but is not in its cache key, so each count has a directory.
    cache_directory = Path(platformdirs.user_cache_dir("covey"), f"jax-{count_usable_cores()}-cores")
    try:
        cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return  # with a read-only home directory, compile without a cache
    trim_cache(cache_directory)
    jax.config.update("jax_compilation_cache_dir", str(cache_directory))
    jax.config.update("jax_compilation_cache_max_size", _MAX_CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)


def trim_cache(cache_directory: Path) -> None:
    """Delete the least recently used entries beyond the limit, and entries without an access-time file.

    On each write JAX reads the access time of every entry. That takes seconds for thousands of entries, and
    fails if one is missing.
    """
    with contextlib.suppress(OSError), filelock.FileLock(cache_directory / ".lockfile", timeout=0):
        access_time_files = sorted(cache_directory.glob("*-atime"), key=lambda file: file.stat().st_mtime_ns)
        retained_keys = {file.name.removesuffix("-atime") for file in access_time_files[-_MAX_CACHE_ENTRIES:]}
        for file in [*cache_directory.glob("*-cache"), *access_time_files]:
            if file.name.rpartition("-")[0] not in retained_keys:
                file.unlink()
