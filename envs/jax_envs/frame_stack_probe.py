"""Detecting how a JAX env stacks frames, so that each frame can be stored once."""

import jax
import numpy as np

from covey.core.compilation import jit
from covey.core.pytree import PyTree, flatten_with_paths, to_host
from covey.envs.base.action_transform import ActionTransform
from covey.envs.base.frame_stack import FrameStack, detect_frame_stack
from covey.envs.base.spaces import SpaceLayout, is_image
from covey.envs.jax_envs.base import AutoReset, JaxEnv

_STEP_COUNT = 64


def probe_frame_stack(env: JaxEnv) -> FrameStack:
    """Infer the frame stack from steps with random actions. An env without images is not run."""
    if not any(is_image(leaf.space) for leaf in SpaceLayout(env.observation_space, "observation").leaves):
        return FrameStack()
    auto_reset = AutoReset(env, size=1)
    action_transform = ActionTransform(env.action_space)
    action_leaves = action_transform.sample_leaves(np.random.default_rng(0), (_STEP_COUNT, 1))
    actions = action_transform(SpaceLayout(env.action_space, "action").unflatten(action_leaves))

    def run_step(carry: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
        episodes, reset_pool = carry
        next_episodes, reset_pool, step = auto_reset.step(episodes, reset_pool, *inputs)
        return (next_episodes, reset_pool), (episodes.obs, step.obs)

    def collect_observations() -> tuple[PyTree, PyTree]:
        reset_key, step_key = jax.random.split(jax.random.key(0))
        episodes = auto_reset.reset(reset_key)
        carry = (episodes, auto_reset.make_empty_reset_pool(episodes))
        _, pairs = jax.lax.scan(
            run_step, carry, (actions, auto_reset.split_rollout_keys(step_key, _STEP_COUNT))
        )
        return pairs

    obs, next_obs = map(flatten_with_paths, to_host(jit(collect_observations, optimize=False)()))
    # A constant image is consistent with any frame stack.
    changed_images = {
        path: (images, next_obs[path])
        for path, images in sorted(obs.items())
        if images.dtype == np.uint8 and not np.array_equal(images, next_obs[path])
    }
    return detect_frame_stack(changed_images)
