"""The wire format of a rollout, which holds each observation and each stacked frame only once."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import jax
import numpy as np

from covey.core.array_pool import ArrayPool
from covey.core.pytree import PyTree, map_with_paths, tree_index
from covey.distributed.compression.codecs import Codec
from covey.distributed.compression.tree_codec import encode_tree
from covey.envs.base.frame_stack import FrameStack
from covey.envs.base.transition import Transition


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedRollout:
    """A [T, B] rollout without duplicate observations.

    Rows that a [T, B] mask selects are stored as [1, N, ...], ordered by env and then by time. The packed
    rollouts of several chunks can therefore be concatenated along axis 1, like unpacked ones.
    """

    frame_stack: FrameStack = field(metadata={"static": True})
    # `obs` has only the newest frame of each stack, and `next_obs` only the rows that `obs` lacks.
    transitions: Transition
    # [T, B] where a stack is not the previous step's stack shifted by one frame. None without stacking.
    is_new_stack: np.ndarray | None = None
    older_frames: PyTree = ()  # for each older frame of those stacks, its rows by leaf path


def pack_rollout(rollout: Transition, frame_stack: FrameStack, codecs: Mapping[str, Codec]) -> PackedRollout:
    """Remove duplicate observations from a rollout on the host, and compress the rest.

    Args:
        rollout: [T, B, ...] transitions.
        frame_stack: How the observations stack frames.
        codecs: Lossless codecs, by the path of an observation leaf.
    """
    obs = rollout.obs
    is_new_stack = None
    older_frames = []
    if frame_stack.frames > 1:
        is_new_stack = np.ones(rollout.reward.shape, bool)
        is_new_stack[1:] = ~frame_stack.is_shifted_by_one_frame(
            tree_index(obs, np.s_[:-1]), tree_index(obs, np.s_[1:])
        )
        paths = frame_stack.get_stacked_paths(obs)
        for frame_leaves in _gather_rows(frame_stack.split_frames(obs)[:-1], is_new_stack):
            older_frames.append(dict(zip(paths, frame_leaves)))
        obs = frame_stack.get_newest_frame(obs)
    next_obs = _gather_rows(rollout.next_obs, _get_unique_next_obs_mask(rollout))
    if codecs:
        params = {path: codec.get_params(codec.init_state()) for path, codec in codecs.items()}
        obs = encode_tree(obs, codecs, params)
        next_obs = encode_tree(next_obs, codecs, params)
        older_frames = [encode_tree(frame, codecs, params) for frame in older_frames]
    obs, next_obs = jax.tree.map(_make_read_only, (obs, next_obs))
    return PackedRollout(
        frame_stack, rollout._replace(obs=obs, next_obs=next_obs), is_new_stack, older_frames
    )


def unpack_rollout(packed: PackedRollout, array_pool: ArrayPool | None = None) -> Transition:
    """Invert `pack_rollout`, in memory from `array_pool`. The caller must first apply `decode_tree`."""
    array_pool = array_pool or ArrayPool()
    rollout = packed.transitions
    if packed.is_new_stack is not None:
        rollout = rollout._replace(obs=_rebuild_stacks(packed, packed.is_new_stack, array_pool))

    def rebuild_next_obs(obs: np.ndarray, unique_rows: np.ndarray) -> np.ndarray:
        next_obs = array_pool.allocate_array(obs.shape, obs.dtype)
        next_obs[:-1] = obs[1:]
        _scatter_rows(next_obs, _get_unique_next_obs_mask(rollout), unique_rows)
        return next_obs

    return rollout._replace(next_obs=jax.tree.map(rebuild_next_obs, rollout.obs, rollout.next_obs))


def _rebuild_stacks(packed: PackedRollout, is_new_stack: np.ndarray, array_pool: ArrayPool) -> PyTree:
    """Return the [T, B, ...] observations, in which each frame is written once except after a new stack."""
    frame_stack = packed.frame_stack
    stacked_paths = frame_stack.get_stacked_paths(packed.transitions.obs)

    def rebuild_leaf(path: str, newest_frames: np.ndarray) -> np.ndarray:
        if path not in stacked_paths:
            return newest_frames
        shape = list(newest_frames.shape)
        shape[frame_stack.axis] *= frame_stack.frames
        stacks = array_pool.allocate_array(shape, newest_frames.dtype)
        frames_by_age = np.split(stacks, frame_stack.frames, frame_stack.axis)[::-1]  # views
        frames_by_age[0][...] = newest_frames
        is_inherited = np.zeros_like(is_new_stack)  # where a frame is one of a new stack's older frames
        for age in range(1, frame_stack.frames):
            frames = frames_by_age[age]
            frames[age:] = newest_frames[:-age]
            steps, columns = np.nonzero(is_inherited[:-1])
            frames[steps + 1, columns] = frames_by_age[age - 1][steps, columns]
            _scatter_rows(frames, is_new_stack, packed.older_frames[-age][path])
            is_inherited = is_new_stack | np.roll(is_inherited, 1, axis=0)
        return stacks

    return map_with_paths(rebuild_leaf, packed.transitions.obs)


def _make_read_only(leaf: np.ndarray) -> np.ndarray:
    """Return `leaf` as a contiguous, read-only array, which its receiver unpickles without a copy."""
    view = np.asarray(leaf, order="C").view()
    view.flags.writeable = False
    return view


def _get_unique_next_obs_mask(rollout: Transition) -> np.ndarray:
    """Return the [T, B] mask of the steps whose `next_obs` is not the following step's `obs`."""
    is_unique = np.asarray(rollout.done)  # `done` is computed on each access, so it can be modified
    is_unique[-1] = True
    return is_unique


def _gather_rows(tree: PyTree, mask: np.ndarray) -> PyTree:
    """Select the rows of [T, B, ...] leaves where `mask` is set, as [1, N, ...] in env-major order."""
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1)[mask.T][None], tree)


def _scatter_rows(leaf: np.ndarray, mask: np.ndarray, rows: np.ndarray) -> None:
    """Write the `rows` from `_gather_rows` back into `leaf`, in place."""
    leaf.swapaxes(0, 1)[mask.T] = rows[0]
