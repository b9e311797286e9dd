"""Detecting random envs whose copies do not follow their seeds, and so repeat each other's episodes."""

from contextlib import closing

import jax
import numpy as np

from covey.core.pytree import tree_equal, tree_index
from covey.envs.base.transition import Transition
from covey.envs.factory import EnvFactory
from covey.envs.instantiation import make_env_batch
from covey.envs.probing import run_random_rollout
from covey.envs.properties import EnvProperties

_REMEDY = (
    "call super().reset(seed=seed) and sample only from self.np_random, or, if the env is seeded when it is "
    "constructed, give its factory a seed parameter and leave seed out of env_kwargs"
)


def find_ignored_seeds(
    env_factory: EnvFactory, env_properties: EnvProperties, seed: int, step_count: int
) -> str | None:
    """Return a warning if a Python env is random, but its episodes do not depend on the seeds.

    Args:
        env_factory: The factory, with a resolved mask name.
        env_properties: The result of `probe_env`.
        seed: The first of the two run seeds to compare.
        step_count: The number of steps of each copy, all of which receive the same actions.
    """
    rollouts = []
    for run_seed in (seed, seed + 1):
        with closing(make_env_batch(env_factory, env_properties.make_probe_chunk_spec(run_seed))) as batch:
            buffer = run_random_rollout(batch, step_count, seed=0, share_actions=True).buffer
            rollouts.append(buffer.to_transition(batch.observation_layout, (), (), include_valid=True))

    # Agents, and copies that know their index, may differ without being random.
    are_copies_alike = not (env_properties.agent_count or env_properties.accepts_env_index)
    if tree_equal(*rollouts):
        if _has_random_starts(rollouts[0], are_copies_alike):
            return f"the env ignores its seed, so every chunk and every run has the same episodes; {_REMEDY}"
        return None
    if are_copies_alike and all(map(_has_identical_random_copies, rollouts)):
        return f"the copies of the env ignore their own seeds, and all have the same episodes; {_REMEDY}"
    return None


def _has_random_starts(rollout: Transition, compare_copies: bool) -> bool:
    """Return whether the episodes of a [T, B] rollout start with different observations."""
    is_start = np.ones_like(rollout.done)
    is_start[1:] = (rollout.done | ~rollout.valid_mask)[:-1]
    is_start &= rollout.valid_mask
    if not compare_copies:
        is_start[:, 1:] = False
    return any((leaf[is_start] != leaf[is_start][:1]).any() for leaf in jax.tree.leaves(rollout.obs))


def _has_identical_random_copies(rollout: Transition) -> bool:
    first_copy, *other_copies = (
        tree_index(rollout, np.s_[:, index]) for index in range(rollout.reward.shape[1])
    )
    are_identical = bool(other_copies) and all(tree_equal(first_copy, other) for other in other_copies)
    return are_identical and _has_random_starts(rollout, compare_copies=False)
