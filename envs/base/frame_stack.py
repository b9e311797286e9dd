"""Observations that stack their last few frames, and so repeat all but one of them at every step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from covey.core.errors import InputError
from covey.core.pytree import (
    PyTree,
    check_prefixes_exist,
    flatten_with_paths,
    has_path_prefix,
    map_with_paths,
)
from covey.envs.base.spaces import find_pixel_axes

_MAX_DETECTED_FRAMES = 16


class FrameStack(NamedTuple):
    """A description of how observations stack frames, with which each frame can be stored only once.

    It affects only the size of the storage. Observations that turn out not to overlap are stored whole.

    Attributes:
        frames: The number of frames in a stack, oldest first. 1 means that nothing is stacked.
        axis: The negative index of the axis that the frames divide into equal parts.
        leaves: The paths of the stacked leaves or subtrees, or None if all leaves are stacked.
    """

    frames: int = 1
    axis: int = -3
    leaves: tuple[str, ...] | None = None

    def check_compatible(self, obs: PyTree) -> None:
        """Raise an `InputError` unless the stack can describe the [B, ...] observations `obs`."""
        check_prefixes_exist(self.leaves or (), flatten_with_paths(obs))
        shapes = [leaf.shape[1:] for leaf in self.get_stacked_leaves(obs)]
        if self.frames < 1 or not all(map(self._is_shape_compatible, shapes)):
            raise InputError(
                f"{self} does not fit observations with the shapes {shapes}. frames must be at least 1, and "
                "axis must be the negative index of an axis whose size is a multiple of frames."
            )

    def get_stacked_paths(self, obs: PyTree) -> list[str]:
        """Return the paths of the stacked leaves."""
        return list(filter(self._is_stacked, flatten_with_paths(obs)))

    def get_stacked_leaves(self, obs: PyTree) -> list[np.ndarray]:
        """Return the leaves that hold stacks."""
        return [leaf for path, leaf in flatten_with_paths(obs).items() if self._is_stacked(path)]

    def get_unstacked_leaves(self, obs: PyTree) -> list[np.ndarray]:
        """Return the leaves that do not hold stacks."""
        return [leaf for path, leaf in flatten_with_paths(obs).items() if not self._is_stacked(path)]

    def split_frames(self, obs: PyTree) -> list[list[np.ndarray]]:
        """Return views of the frames, indexed by frame and then by stacked leaf."""
        frames_by_leaf = [np.split(leaf, self.frames, self.axis) for leaf in self.get_stacked_leaves(obs)]
        return [[leaf_frames[index] for leaf_frames in frames_by_leaf] for index in range(self.frames)]

    def get_newest_frame(self, obs: PyTree) -> PyTree:
        """Return `obs` with each stack reduced to its newest frame."""
        return self._map_leaves(obs, lambda leaf: np.split(leaf, self.frames, self.axis)[-1])

    def stack_frames(self, frames: PyTree, frame_axis: int) -> PyTree:
        """Stack the single frames along `frame_axis`. An unstacked leaf keeps its index 0 on that axis."""

        def merge_axes(leaf: np.ndarray) -> np.ndarray:
            moved = np.moveaxis(leaf, frame_axis, self.axis - 1)
            leading_shape = moved.shape[: self.axis - 1]
            _, *trailing_shape = moved.shape[self.axis :]
            return moved.reshape(*leading_shape, -1, *trailing_shape)

        first_index = (slice(None),) * frame_axis + (0,)
        return self._map_leaves(frames, merge_axes, lambda leaf: leaf[first_index])

    def is_shifted_by_one_frame(self, obs: PyTree, next_obs: PyTree) -> np.ndarray:
        """Return [T, B] flags that are set where `next_obs` starts with all but the oldest frame of `obs`."""
        batch_shape = jax.tree.leaves(obs)[0].shape[:2]
        return are_rows_equal(self.split_frames(obs)[1:], self.split_frames(next_obs)[:-1], batch_shape)

    def _is_shape_compatible(self, shape: tuple[int, ...]) -> bool:
        return -len(shape) <= self.axis < 0 and shape[self.axis] % self.frames == 0

    def _is_stacked(self, path: str) -> bool:
        return self.frames > 1 and (self.leaves is None or has_path_prefix(path, self.leaves))

    def _map_leaves(
        self,
        obs: PyTree,
        map_stacked: Callable[[Any], np.ndarray],
        map_unstacked: Callable[[Any], np.ndarray] = np.asarray,
    ) -> PyTree:
        def map_leaf(path: str, leaf: np.ndarray) -> np.ndarray:
            return map_stacked(leaf) if self._is_stacked(path) else map_unstacked(leaf)

        return map_with_paths(map_leaf, obs)


def are_rows_equal(first: PyTree, second: PyTree, batch_shape: tuple[int, ...]) -> np.ndarray:
    """Return [*batch_shape] flags that are set where two pytrees are equal in every leaf."""
    is_equal = np.ones(batch_shape, bool)
    for first_leaf, second_leaf in zip(jax.tree.leaves(first), jax.tree.leaves(second)):
        feature_axes = tuple(range(len(batch_shape), first_leaf.ndim))
        is_equal = np.logical_and(is_equal, (first_leaf == second_leaf).all(feature_axes))
    return is_equal


def detect_frame_stack(images_by_path: dict[str, tuple[np.ndarray, np.ndarray]]) -> FrameStack:
    """Infer the frame stack from [T, B, ...] images before and after steps that changed them.

    The result is the stack of the first stacked image, and covers all images that are stacked the same way.
    """
    stacks_by_path = {}
    for path, (images, next_images) in images_by_path.items():
        if stack := _detect_leaf_stack(images, next_images):
            stacks_by_path[path] = stack
    first_stack = next(iter(stacks_by_path.values()), FrameStack())
    paths = tuple(path for path, stack in stacks_by_path.items() if stack == first_stack)
    return first_stack._replace(leaves=paths)


def _detect_leaf_stack(images: np.ndarray, next_images: np.ndarray) -> FrameStack | None:
    """Return the stack with the most frames that is consistent with the images, if there is one."""
    shape = images.shape[2:]
    candidate_axes = [axis for axis in range(-len(shape), 0) if axis not in find_pixel_axes(shape)]
    for frame_count in range(_MAX_DETECTED_FRAMES, 1, -1):
        for axis in candidate_axes:
            stack = FrameStack(frame_count, axis)
            if shape[axis] % frame_count == 0 and stack.is_shifted_by_one_frame(images, next_images).all():
                return stack
    return None
