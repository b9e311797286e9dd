"""Determining an env's spaces, speed and determinism by running it with random actions."""

import dataclasses
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.vector import VectorEnv

from covey.core.errors import EnvError, InputError
from covey.core.memory import check_available_memory
from covey.core.pytree import flatten_with_paths, tree_equal
from covey.core.working_directory import preserve_working_directory
from covey.envs.adapters.atari import Atari, uses_ale
from covey.envs.adapters.normalizer_check import CHECK_STEP_COUNT, OuterWrapperCheck
from covey.envs.adapters.normalizers import find_normalizers, find_sub_env_normalizers
from covey.envs.base.action_mask import NO_MASK, is_info_mask, resolve_mask_name
from covey.envs.base.action_transform import ActionTransform
from covey.envs.base.captured_arguments import ModificationProbe, replace_variables
from covey.envs.base.directory_isolation import isolate_working_directory
from covey.envs.base.frame_stack import FrameStack, detect_frame_stack
from covey.envs.base.multi_agent import get_envs_per_instance, is_multi_agent
from covey.envs.base.seeding import preserve_global_rng
from covey.envs.base.spaces import SpaceLayout
from covey.envs.base.unsupported_leaves import remove_unsupported_leaves
from covey.envs.base.wrapper_inspection import get_env_layers, get_time_limit, split_wrappers
from covey.envs.factory import EnvFactory
from covey.envs.instantiation import (
    batch_and_reset_envs,
    import_env_code,
    make_env_batch,
    make_standalone_env,
)
from covey.envs.jax_envs.base import AutoReset, JaxEnv, Step
from covey.envs.jax_envs.frame_stack_probe import probe_frame_stack
from covey.envs.observation_probe import probe_jax_observations, probe_observations
from covey.envs.properties import EnvProperties
from covey.envs.vector.chunk_spec import ChunkSpec
from covey.envs.vector.env_batch import EnvBatch
from covey.envs.vector.env_calls import make_env_error
from covey.envs.vector.rollout_buffer import RolloutBuffer

_FRAME_STACK_MAX_ROLLOUTS = 16
_FRAME_STACK_ROLLOUT_STEPS = 8
_MIN_PROBE_ROWS = 128  # the observations that the longest rollout of a single env holds
_PROBE_ROWS_PER_ENV = 9  # those of the first three steps, which every env takes


class RandomRollout(NamedTuple):
    """The result of stepping a batch with random actions."""

    buffer: RolloutBuffer
    seconds: float


def probe_env(env_factory: EnvFactory) -> EnvProperties:
    """Construct the env once, check its spaces, resolve its action mask, and take a few steps.

    Raises:
        InputError: The env, its spaces or its action mask are unsupported.
        EnvError: The env raised an exception or returned an invalid value.
    """
    import_env_code(env_factory)
    modification_probe = ModificationProbe(env_factory.load_constructor())
    start_time = time.perf_counter()
    with replace_variables(env_factory.load_constructor(), modification_probe.copies):
        env = make_standalone_env(env_factory)
    construction_seconds = time.perf_counter() - start_time
    if isinstance(env, JaxEnv):
        env_properties = _probe_jax_env(env_factory, env)
    else:
        env_properties = _probe_python_env(env_factory, env, construction_seconds)
    modified_variables = modification_probe.find_modified_names() or env_factory.modified_variables
    env_properties = env_properties._replace(modified_variables=modified_variables)
    if env_properties.normalizers and not env_factory.options.keep_normalizers:
        _check_outer_wrappers(env_properties.apply_mask_name(env_factory))
    return env_properties


def measure_steps_per_second(env_factory: EnvFactory, chunk_spec: ChunkSpec, step_count: int) -> float:
    """Measure the env steps per second on one core, including resets and without a policy."""
    with closing(make_env_batch(env_factory, chunk_spec)) as batch:
        return step_count * chunk_spec.size / run_random_rollout(batch, step_count, seed=0).seconds


def is_repeatable(env_factory: EnvFactory, chunk_spec: ChunkSpec, step_count: int) -> bool:
    """Return whether two batches with the same seed and actions produce the same rollout."""
    buffers = []
    for _ in range(2):
        with closing(make_env_batch(env_factory, chunk_spec)) as batch:
            buffers.append(run_random_rollout(batch, step_count, seed=0).buffer)
    return tree_equal(*buffers)


def run_random_rollout(
    batch: EnvBatch, step_count: int, seed: int, share_actions: bool = False
) -> RandomRollout:
    """Take `step_count` steps with random legal actions, sampled from `seed`.

    With `share_actions`, all envs receive the same actions, unless they have an action mask.
    """
    buffer = RolloutBuffer.allocate(batch.observation_layout, step_count, batch.chunk_spec.size)
    batch.begin_rollout(buffer)
    action_transform = ActionTransform(batch.action_layout.space)
    rng = np.random.default_rng(seed)
    policy_actions = action_transform.sample_leaves(rng, (step_count, batch.chunk_spec.size))
    if share_actions:
        policy_actions = [leaf[:, :1].repeat(batch.chunk_spec.size, axis=1) for leaf in policy_actions]
    env_actions = action_transform.transform_leaves(policy_actions)
    with preserve_global_rng(), preserve_working_directory():
        start_time = time.perf_counter()
        for t in range(step_count):
            if batch.action_mask:
                obs = batch.observation_layout.unflatten(batch.obs)
                action = batch.action_mask.sample_legal_action(obs, [leaf[t] for leaf in policy_actions], rng)
                batch.step(action_transform.transform_leaves(action), buffer, t)
            else:
                batch.step([leaf[t] for leaf in env_actions], buffer, t)
        return RandomRollout(buffer, time.perf_counter() - start_time)


def _probe_python_env(env_factory: EnvFactory, env: Any, construction_seconds: float) -> EnvProperties:
    column_count = get_envs_per_instance(env)
    has_agents = is_multi_agent(env)
    chunk_spec = ChunkSpec(chunk_index=0, size=column_count, seed=0)
    visited_directories = isolate_working_directory(env, Path.cwd())
    with closing(env):
        normalizers = find_normalizers(env)
        batch = batch_and_reset_envs([env], chunk_spec, NO_MASK)
        _check_observations_fit(batch)
        spaces = batch.observation_layout.space, batch.action_layout.space
        mask_name = resolve_mask_name(env_factory.mask_name, *spaces, batch.last_info)
        if mask_name != NO_MASK:
            batch = batch_and_reset_envs([env], chunk_spec, mask_name)
        rollouts = [run_random_rollout(batch, 1, seed) for seed in range(3)]
        batch_step_seconds = min(rollout.seconds for rollout in rollouts)
        if (
            mask_name == NO_MASK
            and resolve_mask_name(env_factory.mask_name, *spaces, batch.last_info) != NO_MASK
        ):
            raise InputError(
                f"{env_factory.label} has an action mask in the info of step, but not in that of reset"
            )
        frame_stack = _probe_frame_stack(batch)
        observation_summary = probe_observations(
            batch,
            [rollout.buffer for rollout in rollouts],
            lambda step_count: run_random_rollout(batch, step_count, seed=3).buffer,
        )
        max_episode_steps = get_time_limit(env)
        is_ale_game = uses_ale(env)
    declared_space = env.single_observation_space if isinstance(env, VectorEnv) else env.observation_space
    _, omitted_leaves = remove_unsupported_leaves(declared_space)
    has_fixed_size = has_agents or (
        isinstance(env, VectorEnv) and not env_factory.accepts_argument("num_envs")
    )
    return EnvProperties(
        batch.observation_layout.space,
        batch.action_layout.space,
        fixed_batch_size=column_count if has_fixed_size else None,
        has_invalid_steps=batch.has_invalid_steps,
        step_seconds=batch_step_seconds / column_count,
        accepts_env_index=env_factory.accepts_argument("env_index"),
        frame_stack=frame_stack,
        is_atari=any(isinstance(layer, Atari) for layer in get_env_layers(env)),
        construction_seconds=construction_seconds,
        agent_count=column_count if has_agents else 0,
        mask_name=mask_name,
        max_episode_steps=max_episode_steps,
        uses_ale=is_ale_game,
        changes_directory=visited_directories != {Path.cwd()},
        normalizers=normalizers,
        omitted_leaves=omitted_leaves,
        observation_summary=observation_summary,
    )


def _check_observations_fit(batch: EnvBatch) -> None:
    """Raise an `InputError` if the probe's rollouts would not fit in memory."""
    row_bytes = batch.observation_layout.row_bytes
    row_count = max(_MIN_PROBE_ROWS, _PROBE_ROWS_PER_ENV * batch.chunk_spec.size)
    check_available_memory(
        row_count * row_bytes,
        f"probing an env whose observations take {row_bytes / 1e6:,.1f} MB each",
        "Make the observations smaller, for example with a wrapper.",
    )


def _check_outer_wrappers(env_factory: EnvFactory) -> None:
    """Raise an `InputError` if a wrapper transforms what a normalizer returns, in the env or a sub-env."""
    options = env_factory.options._replace(keep_normalizers=True)
    env_factory = dataclasses.replace(env_factory, options=options)
    env = make_standalone_env(env_factory)
    with closing(env):
        _, base_env = split_wrappers(env)
        has_sub_env_normalizers = bool(find_sub_env_normalizers(base_env))
        check = OuterWrapperCheck(env)
        chunk_spec = ChunkSpec(chunk_index=0, size=get_envs_per_instance(env), seed=0)
        with suppress(EnvError):  # a wrapper may reject the synthetic values
            batch = batch_and_reset_envs([env], chunk_spec, env_factory.mask_name)
            run_random_rollout(batch, CHECK_STEP_COUNT, seed=0)
        check.raise_conflict()
    if has_sub_env_normalizers:
        _check_outer_wrappers(EnvFactory(base_env.env_fns[0], mask_name=env_factory.mask_name))


def _probe_frame_stack(batch: EnvBatch) -> FrameStack:
    """Step until every uint8 leaf has changed, since a constant image is consistent with any frame stack."""
    layout = batch.observation_layout
    zeros_by_path = flatten_with_paths(layout.unflatten(layout.make_zeros()))
    constant_paths = {path for path, leaf in zeros_by_path.items() if leaf.dtype == np.uint8}
    changed_images = {}
    for seed in range(_FRAME_STACK_MAX_ROLLOUTS):
        if not constant_paths:
            break
        buffer = run_random_rollout(batch, _FRAME_STACK_ROLLOUT_STEPS, seed).buffer
        rollout = buffer.to_transition(layout, action=(), extras=(), include_valid=True)
        obs_by_path = flatten_with_paths(rollout.obs)
        next_obs_by_path = flatten_with_paths(rollout.next_obs)
        for path in constant_paths:
            images = obs_by_path[path][rollout.valid][None]
            next_images = next_obs_by_path[path][rollout.valid][None]
            if not tree_equal(images, next_images):
                changed_images[path] = images, next_images
        constant_paths -= changed_images.keys()
    return detect_frame_stack(dict(sorted(changed_images.items())))


def _probe_jax_env(env_factory: EnvFactory, env: JaxEnv) -> EnvProperties:
    if env_factory.accepts_argument("env_index"):
        raise InputError(f"{env_factory.label} takes env_index, but all copies of a JAX env are one object")
    info = _trace_jax_env(env)
    mask_name = resolve_mask_name(env_factory.mask_name, env.observation_space, env.action_space, info)
    if is_info_mask(mask_name):
        raise InputError(
            f"{env_factory.label} has its action mask in info, but a JAX env's must be in its observation"
        )
    return EnvProperties(
        env.observation_space,
        env.action_space,
        is_jax=True,
        mask_name=mask_name,
        frame_stack=probe_frame_stack(env),
        max_episode_steps=env.max_episode_steps,
        observation_summary=probe_jax_observations(env),
    )


def _trace_jax_env(env: JaxEnv) -> Any:
    """Trace a reset and a step, which finds most errors without compiling. Return the step's `info`."""
    for name in ("observation_space", "action_space"):
        if not hasattr(env, name):
            raise InputError(f"{type(env).__name__} has no {name}")
    auto_reset = AutoReset(env, 1)
    action_layout = SpaceLayout(env.action_space, "action")
    info = None  # not returned by the traced function, because it may hold values that are not arrays

    def reset_and_step() -> Any:
        nonlocal info
        key = jax.random.key(0)
        actions = ActionTransform(env.action_space)(action_layout.unflatten(action_layout.make_zeros(1)))
        episodes = auto_reset.reset(key)
        state, action = jax.tree.map(lambda leaf: jnp.asarray(leaf)[0], (episodes.state, actions))
        info = Step(*env.step(state, action, key)).info
        return auto_reset.step(
            episodes, auto_reset.make_empty_reset_pool(episodes), actions, (key[None], key)
        )

    try:
        jax.eval_shape(reset_and_step)
    except Exception as error:
        raise make_env_error(error, type(env).__name__, "when traced") from error
    return info
