"""Fitting sizes that must divide one another: envs, chunks, hosts, devices and minibatches.

A default that does not divide is adjusted. A value that the user set is rejected, so each function takes the
`explicit_names` of the settings that the user set.
"""

import dataclasses
import math
from collections.abc import Collection
from typing import NamedTuple

from covey.config.settings import RunSettings
from covey.core.errors import InputError
from covey.envs.properties import EnvProperties

# By default, Python envs form a limited number of small chunks. With more envs the chunks grow to the large
# size, and only then does their number grow. Sizes are in envs.
_MIN_CHUNK_COUNT = 2
_MAX_SMALL_CHUNK_COUNT = 8
_SMALL_CHUNK_SIZE = 4
_LARGE_CHUNK_SIZE = 16

_MAX_SIZE = 2**31 - 1  # rows are indexed with int32


class EnvSizes(NamedTuple):
    """The number of envs, and of the equal chunks that they form."""

    num_envs: int
    chunk_count: int


def resolve_env_sizes(
    run_settings: RunSettings, env_properties: EnvProperties, explicit_names: Collection[str]
) -> EnvSizes:
    """Choose `num_envs` and `chunks`. They affect the result, so their defaults never depend on the machine.

    Raises:
        InputError: A size that the user set does not fit the other sizes or the env.
    """
    explicit_chunk_count = _get_explicit_chunk_count(run_settings, explicit_names)
    if explicit_chunk_count:
        _resolve_divisor(
            "learner_hosts", run_settings.learner_hosts, explicit_chunk_count, "chunks", explicit_names
        )
    if env_properties.agent_count:
        return _resolve_multi_agent_envs(run_settings, env_properties, explicit_names)
    if env_properties.fixed_batch_size:
        return _resolve_vector_envs(run_settings, env_properties.fixed_batch_size, explicit_names)
    return _resolve_independent_envs(run_settings, env_properties, explicit_names, "num_envs")


def resolve_device_count(
    run_settings: RunSettings, batch_size: int | None, available_count: int, explicit_names: Collection[str]
) -> int:
    """Choose the number of devices on each learner host.

    Args:
        run_settings: The run's settings.
        batch_size: The size that the hosts and devices split evenly, or None if they split `num_envs`.
        available_count: The number of devices that each host has.
        explicit_names: The settings that the user set.

    Raises:
        InputError: `devices` or `learner_hosts` does not divide the batch, or there are too few devices.
    """
    if batch_size is None:
        batch_size = run_settings.num_envs
        label = "num_envs"
    else:
        label = "batch_size"
    host_count = _resolve_divisor(
        "learner_hosts", run_settings.learner_hosts, batch_size, label, explicit_names
    )
    if run_settings.learner_hosts > 1:
        label += " / learner_hosts"
    requested_count = run_settings.devices or available_count
    device_count = _resolve_divisor(
        "devices", requested_count, batch_size // host_count, label, explicit_names
    )
    if device_count > available_count:
        raise InputError(f"devices is {device_count}, but the learner has only {available_count}")
    return device_count


def resolve_minibatch_count(
    minibatch_count: int,
    run_settings: RunSettings,
    total_device_count: int,
    needs_trajectories: bool,
    explicit_names: Collection[str],
) -> int:
    """Choose the number of minibatches in a rollout.

    Args:
        minibatch_count: The algorithm's `minibatches` setting.
        run_settings: The run's settings.
        total_device_count: The number of devices on all learner hosts.
        needs_trajectories: Whether a minibatch consists of whole trajectories, and so must divide the envs.
        explicit_names: The settings that the user set.

    Raises:
        InputError: `minibatches` does not divide a device's shard, or a minibatch would have under 2 rows.
    """
    row_count = run_settings.num_envs * run_settings.rollout_steps
    if "minibatches" not in explicit_names:
        minibatch_count = max(min(minibatch_count, row_count // 4), 1)
    if needs_trajectories:
        envs_per_device = run_settings.num_envs // total_device_count
        minibatch_count = _resolve_divisor(
            "minibatches", minibatch_count, envs_per_device, "the envs per device", explicit_names
        )
    if row_count < 2 * minibatch_count:  # advantages are standardized within each minibatch
        raise InputError(
            f"a minibatch needs at least 2 rows, but a round has {row_count} for {minibatch_count} "
            "minibatches. Lower minibatches, or raise num_envs or rollout_steps."
        )
    label = "num_envs × rollout_steps"
    if total_device_count > 1:
        label += " / devices"
    rows_per_device = row_count // total_device_count
    return _resolve_divisor("minibatches", minibatch_count, rows_per_device, label, explicit_names)


def _get_explicit_chunk_count(run_settings: RunSettings, explicit_names: Collection[str]) -> int | None:
    return run_settings.chunks if "chunks" in explicit_names else None


def _resolve_independent_envs(
    run_settings: RunSettings, env_properties: EnvProperties, explicit_names: Collection[str], label: str
) -> EnvSizes:
    """Fit envs that can be grouped into chunks of any size. Error messages call their number `label`."""
    num_envs = run_settings.num_envs
    host_count = run_settings.learner_hosts
    explicit_chunk_count = _get_explicit_chunk_count(run_settings, explicit_names)
    if "num_envs" not in explicit_names:
        multiple = math.lcm(explicit_chunk_count or 1, host_count * (run_settings.devices or 1))
        num_envs = math.ceil(num_envs / multiple) * multiple
    if explicit_chunk_count:
        chunk_count = _resolve_divisor("chunks", explicit_chunk_count, num_envs, label, explicit_names)
        return EnvSizes(num_envs, chunk_count)

    # Each chunk adds overhead to every step. That matters most for a JAX env, whose steps are very cheap.
    default_chunk_count = _MIN_CHUNK_COUNT
    if not env_properties.is_jax:
        small_chunk_count = min(num_envs // _SMALL_CHUNK_SIZE, _MAX_SMALL_CHUNK_COUNT)
        default_chunk_count = max(_MIN_CHUNK_COUNT, small_chunk_count, num_envs // _LARGE_CHUNK_SIZE)
    envs_per_host = num_envs // _resolve_divisor("learner_hosts", host_count, num_envs, label, explicit_names)
    chunks_per_host = math.ceil((run_settings.chunks or default_chunk_count) / host_count)
    chunks_per_host = _resolve_divisor("chunks", chunks_per_host, envs_per_host, label, explicit_names)
    return EnvSizes(num_envs, host_count * chunks_per_host)


def _resolve_vector_envs(
    run_settings: RunSettings, chunk_size: int, explicit_names: Collection[str]
) -> EnvSizes:
    """Fit vector envs of a fixed size, each of which is one chunk."""
    num_envs = run_settings.num_envs
    host_count = run_settings.learner_hosts
    chunk_count = _get_explicit_chunk_count(run_settings, explicit_names)
    if chunk_count is None:
        chunk_count = math.ceil(num_envs / chunk_size / host_count) * host_count
    if "num_envs" in explicit_names and num_envs != chunk_count * chunk_size:
        raise InputError(
            f"num_envs is {num_envs}, but each chunk is one vector env of size {chunk_size}, so it must be "
            f"{chunk_count * chunk_size}. Or let the env factory take a num_envs argument."
        )
    return EnvSizes(chunk_count * chunk_size, chunk_count)


def _resolve_multi_agent_envs(
    run_settings: RunSettings, env_properties: EnvProperties, explicit_names: Collection[str]
) -> EnvSizes:
    """Fit a multi-agent env. Each possible agent counts as an env, and a chunk holds whole instances."""
    agent_count = env_properties.agent_count
    instance_count = math.ceil(run_settings.num_envs / agent_count)
    if "num_envs" in explicit_names and run_settings.num_envs % agent_count:
        raise InputError(
            f"num_envs is {run_settings.num_envs}, but it counts agents, and each instance of this env has "
            f"{agent_count}. Try {instance_count * agent_count}."
        )
    instance_settings = dataclasses.replace(run_settings, num_envs=instance_count)
    instance_count, chunk_count = _resolve_independent_envs(
        instance_settings, env_properties, explicit_names, "the number of env instances"
    )
    if (
        chunk_count == 1 and not run_settings.chunks
    ):  # a prime number of instances would allow only one worker
        if "num_envs" in explicit_names:
            chunk_count = instance_count
        else:
            instance_settings = dataclasses.replace(run_settings, num_envs=instance_count + 1)
            instance_count, chunk_count = _resolve_independent_envs(
                instance_settings, env_properties, explicit_names, "the number of env instances"
            )
    return EnvSizes(instance_count * agent_count, chunk_count)


def _resolve_divisor(
    setting_name: str, value: int, total: int, total_label: str, explicit_names: Collection[str]
) -> int:
    """Return the largest divisor of `total` up to `value`. Raise if that would change an explicit setting."""
    if total > _MAX_SIZE:
        raise InputError(f"{total_label} is {total:,}, but the limit is {_MAX_SIZE:,}")
    if total % value == 0:
        return value
    small_divisors = [divisor for divisor in range(1, math.isqrt(total) + 1) if total % divisor == 0]
    divisors = sorted({*small_divisors, *(total // divisor for divisor in small_divisors)})
    next_lower = max(divisor for divisor in divisors if divisor < value)
    if setting_name in explicit_names:
        higher_divisors = [divisor for divisor in divisors if divisor > value]
        suggestions = " or ".join(map(str, [next_lower, *higher_divisors[:1]]))
        raise InputError(
            f"{setting_name} is {value}, which does not divide {total_label} ({total}). Try {suggestions}."
        )
    return next_lower
