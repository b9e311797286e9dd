"""The replay buffer in device memory against `TransitionMemory`."""

import functools

import jax
import numpy as np
import pytest

from covey.core.pytree import flatten_with_paths, tree_index
from covey.distributed.device import priority_tree
from covey.distributed.device.replay_sampler import DeviceReplaySampler
from covey.distributed.replay.batch_sampler import ReplaySampler
from covey.envs.base.frame_stack import FrameStack
from covey.envs.base.transition import Transition
from covey.learners.batch_specs import Replay
from covey.learners.parallel import Host

STEP_COUNT = 5
ENV_COUNT = 3
UNIFORM = (Replay(1 / 15, 4096, capacity=40), FrameStack())
# A rollout takes three writes, and the buffer wraps around every few rounds.
PRIORITIZED_FRAMES = (
    Replay(1 / 15, 4096, 45, n_step=3, discount=0.9, priority_exponent=0.7, importance_exponent=0.5),
    FrameStack(3, axis=-1, leaves=("frames",)),
)
both_buffers = pytest.mark.parametrize("case", [UNIFORM, PRIORITIZED_FRAMES], ids=["uniform", "prioritized"])


@functools.cache
def make_rollouts():
    """Return consecutive rollouts with short episodes, whose stacks sometimes share no frames."""
    rng = np.random.default_rng(0)
    frames = rng.integers(256, size=(ENV_COUNT, 3), dtype=np.uint8)
    steps = []
    for _ in range(12 * STEP_COUNT):
        terminated, truncated, has_jumped = rng.random((3, ENV_COUNT)) < 0.1
        new_frames, reset_frames = rng.integers(256, size=(2, ENV_COUNT, 3), dtype=np.uint8)
        next_frames = np.where(has_jumped[:, None], new_frames, np.c_[frames[:, 1:], new_frames[:, 0]])
        obs, next_obs = ({"frames": x, "mean": x.mean(-1, dtype=np.float32)} for x in (frames, next_frames))
        action = rng.integers(9, size=ENV_COUNT, dtype=np.int32)
        steps.append(
            Transition(obs, action, rng.random(ENV_COUNT, np.float32), terminated, truncated, next_obs)
        )
        frames = np.where((terminated | truncated)[:, None], reset_frames, next_frames)
    rollouts = jax.tree.map(lambda *leaves: np.stack(leaves), *steps)
    return [
        tree_index(rollouts, np.s_[start : start + STEP_COUNT]) for start in range(0, len(steps), STEP_COUNT)
    ]


def make_sampler(sampler_class, case, prefill=None):
    spec, stack = case
    return sampler_class(spec, make_rollouts()[0], stack, 0, 1000, Host(), prefill)


def iterate_rounds(sampler, rollouts, reference=None):
    """Yield each round's sample. Priorities arrive two rounds late, when some rows have been overwritten."""
    priority_updates = [None, None]
    for rollout in rollouts:
        priority_update = priority_updates.pop(0)
        sample = sampler.sample_batch(rollout, None, priority_update)
        if reference is not None:
            reference.sample_batch(rollout, None, priority_update)
        priorities = np.random.default_rng(sampler.rollout_count).exponential(size=sample.row_ids.shape)
        has_priorities = sample.batch.weight is not None
        priority_updates.append((sample.row_ids, priorities.astype(np.float32)) if has_priorities else None)
        yield sample


def get_contents(sampler):
    record, segments = sampler.replay_buffer.snapshot(0)
    return flatten_with_paths([record, segments])


@both_buffers
def test_ring_holds_the_same_rows_and_priorities_as_host_buffer(case):
    prefill = [tree_index(make_rollouts()[-1], np.s_[:, 0])]
    sampler = make_sampler(DeviceReplaySampler, case, prefill)
    reference = make_sampler(ReplaySampler, case, prefill)

    for _ in iterate_rounds(sampler, make_rollouts(), reference):
        contents = get_contents(sampler)
        expected = get_contents(reference)
        assert contents.keys() == expected.keys()
        for path, value in contents.items():
            np.testing.assert_allclose(value, expected[path], rtol=1e-6, err_msg=path)
    assert sampler.replay_buffer.appended_count > 4 * sampler.replay_buffer.capacity


@both_buffers
def test_ring_samples_the_same_transitions_as_often_as_host_buffer(case):
    sampler = make_sampler(DeviceReplaySampler, case)
    reference = make_sampler(ReplaySampler, case)

    for sample in iterate_rounds(sampler, make_rollouts(), reference):
        expected, expected_ids = reference.replay_buffer.sample(2**16, np.random.default_rng(0))
        known_ids, first_indices, counts = np.unique(expected_ids, return_index=True, return_counts=True)
        row_ids = sample.row_ids[0]
        assert np.isin(row_ids, known_ids).all()
        positions = np.searchsorted(known_ids, row_ids)
        frequencies = np.bincount(positions, minlength=len(known_ids)) / len(row_ids)
        np.testing.assert_allclose(frequencies, counts / counts.sum(), atol=0.03)

        batch = tree_index(sample.batch._replace(valid=None), 0)
        expected = tree_index(expected, first_indices[positions])
        if expected.weight is not None:
            expected = expected._replace(weight=expected.weight / expected.weight.max())
        jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5), batch, expected)


@both_buffers
def test_ring_restored_from_snapshot_samples_the_same_batches(case):
    sampler = make_sampler(DeviceReplaySampler, case)
    list(iterate_rounds(sampler, make_rollouts()[:6]))
    restored = make_sampler(DeviceReplaySampler, case)

    assert restored.restore(*sampler.snapshot(0))

    samples, expected = (list(iterate_rounds(entry, make_rollouts()[6:])) for entry in (restored, sampler))
    jax.tree.map(np.testing.assert_array_equal, samples, expected)


@pytest.mark.parametrize("slot_count", [1, 33, 4096])
def test_priority_tree_after_updates_equals_rebuilt_tree_and_skips_empty_slots(slot_count):
    rng = np.random.default_rng(0)
    set_weights = jax.jit(priority_tree.set_weights)
    build_tree = jax.jit(priority_tree.build_tree)
    expected = np.zeros(slot_count, np.float32)
    tree = build_tree(expected)
    for _ in range(20):
        slots = rng.integers(slot_count, size=16, dtype=np.int32)
        weights = (10 ** rng.uniform(-6, 6, 16)).astype(np.float32)
        mask = rng.random(16) < 0.7
        tree = set_weights(tree, slots, weights, mask)
        expected[slots[mask]] = weights[mask]

    uniforms = rng.choice(np.float32([0, 0.5, 1 - 2**-24]), (len(tree), 64))
    jax.tree.map(np.testing.assert_array_equal, tree, build_tree(expected))
    assert expected[jax.jit(priority_tree.sample_slots)(tree, uniforms)].all()
