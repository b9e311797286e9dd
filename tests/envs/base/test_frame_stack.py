"""Detecting frame stacks, and storing each frame only once in packed rollouts and in the replay buffer."""

import gymnasium
import jax
import numpy as np
import pytest

from counting_algorithm import collect_rollout
from covey import InputError
from covey.core.pytree import tree_equal, tree_index
from covey.distributed import TransitionMemory
from covey.distributed.compression.rollout_packing import pack_rollout, unpack_rollout
from covey.envs import EnvFactory, FrameStack, Transition
from covey.envs.probing import probe_env
from toy_envs import MixedObservationEnv, MovingDotEnv, make_stacked_dot_env


def make_zero_padded_env():
    return gymnasium.wrappers.FrameStackObservation(MovingDotEnv(16), 4, padding_type="zero")


EXPECTED_STACKS = {
    make_stacked_dot_env: FrameStack(3, -3, ("",)),
    make_zero_padded_env: FrameStack(4, -3, ("",)),
    MixedObservationEnv: FrameStack(3, -1, ("camera",)),
    MovingDotEnv: FrameStack(leaves=()),
}


@pytest.fixture(scope="module")
def stacked_rollout():
    """Twelve episodes of 5 steps, whose observations stack 3 frames of 40 × 40 pixels."""
    return collect_rollout(make_stacked_dot_env, chunk_size=3, rollout_steps=20)


def make_random_stacked_rollout(rng, step_count, env_count):
    """Return stacks of 3 frames of 2 numbers, with random episode ends and stacks that do not overlap.

    The action and the observation's `index` are `t * env_count + env_index`.
    """
    obs = {"stack": rng.integers(99, size=(env_count, 6)), "index": np.arange(env_count)}
    steps = []
    for _ in range(step_count):
        next_stack = np.concatenate([obs["stack"][:, 2:], rng.integers(99, size=(env_count, 2))], axis=1)
        next_stack[rng.random(env_count) < 0.1] += 1
        next_obs = {"stack": next_stack, "index": obs["index"] + env_count}
        done = rng.random(env_count) < 0.15
        steps.append(Transition(obs, obs["index"], np.ones(env_count, np.float32), done, done, next_obs))
        reset_stack = rng.integers(99, size=(env_count, 6))
        obs = next_obs | {"stack": np.where(done[:, None], reset_stack, next_stack)}
    return jax.tree.map(lambda *leaves: np.stack(leaves), *steps)


@pytest.mark.parametrize("env", EXPECTED_STACKS)
def test_probe_env_detects_frame_stack(env):
    assert probe_env(EnvFactory(env)).frame_stack == EXPECTED_STACKS[env]


@pytest.mark.parametrize("env", EXPECTED_STACKS)
def test_pack_rollout_round_trip_stores_one_full_stack_per_episode(env):
    frame_stack = EXPECTED_STACKS[env]
    rollout = collect_rollout(env, chunk_size=3, rollout_steps=20)

    packed = pack_rollout(rollout, frame_stack, codecs={})

    assert tree_equal(unpack_rollout(packed), rollout)
    if frame_stack.frames > 1:
        assert packed.is_new_stack.sum() == 3 * 4


@pytest.mark.parametrize("priority_exponent", [0, 1])
@pytest.mark.parametrize(("capacity", "n_step"), [(12, 1), (41, 2), (5000, 3)])
def test_replay_buffer_reconstructs_appended_stacks(capacity, n_step, priority_exponent):
    rng = np.random.default_rng(capacity)
    rollout = make_random_stacked_rollout(rng, step_count=120, env_count=2)
    replay_buffer = TransitionMemory(
        capacity, n_step=n_step, priority_exponent=priority_exponent, stack=FrameStack(3, -1, ("stack",))
    )

    for start in range(0, 120, 5):
        replay_buffer.append(tree_index(rollout, slice(start, start + 5)))
        sampled = replay_buffer.sample((4, 50), rng).transitions
        first_t, env_index = np.divmod(sampled.action, 2)
        last_t = first_t if n_step == 1 else first_t + sampled.duration.astype(int) - 1
        assert tree_equal(sampled.obs, tree_index(rollout.obs, (first_t, env_index)))
        assert tree_equal(sampled.next_obs, tree_index(rollout.next_obs, (last_t, env_index)))

    if capacity == 5000:  # no step was overwritten
        assert len(set(replay_buffer.sample(9000, rng).transitions.action)) == 240


def test_replay_buffer_stores_each_frame_once_across_appends(stacked_rollout):
    replay_buffer = TransitionMemory(999, stack=FrameStack(3))

    for time_slice in np.s_[:1, 1:7, 7:]:
        replay_buffer.append(tree_index(stacked_rollout, time_slice))

    assert replay_buffer.appended_count == 12 * (5 + 3)
    assert replay_buffer.nbytes / 999 < 40 * 40 + 50


@pytest.mark.parametrize(
    ("frame_stack", "message"),
    [
        (FrameStack(2), "does not fit"),
        (FrameStack(3, -4), "does not fit"),
        (FrameStack(3, 0), "does not fit"),
        (FrameStack(3, -3, ("x",)), "no leaf"),
    ],
)
def test_replay_buffer_with_incompatible_stack_raises_input_error(stacked_rollout, frame_stack, message):
    with pytest.raises(InputError, match=message):
        TransitionMemory(99, stack=frame_stack).append(stacked_rollout)
