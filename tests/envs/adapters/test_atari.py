import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

import covey
from covey.envs import Atari, EnvFactory, FrameStack
from covey.envs.probing import probe_env
from covey.envs.restore_probe import probe_restore
from covey.envs.state.snapshot import RestoreMethod


def test_atari_steps_match_gymnasium_wrappers():
    env = Atari("PongNoFrameskip-v4")
    reference_env = FrameStackObservation(AtariPreprocessing(gymnasium.make("PongNoFrameskip-v4")), 4)

    np.testing.assert_array_equal(env.reset(seed=3)[0], reference_env.reset(seed=3)[0])
    for action in np.random.default_rng(0).integers(6, size=200):
        np.testing.assert_equal(env.step(action)[:4], reference_env.step(action)[:4])


def test_atari_frameskip_stops_at_episode_end():
    env = Atari("ALE/Pong-v5", noop_max=0, max_num_frames_per_episode=6)
    env.reset(seed=0)

    *_, first_truncated, first_info = env.step(0)
    *_, second_truncated, second_info = env.step(0)

    assert not first_truncated
    assert first_info["episode_frame_number"] == 4
    assert second_truncated
    assert second_info["episode_frame_number"] == 6


@pytest.mark.parametrize(
    "env_id",
    [
        pytest.param("ALE/Breakout-v5", id="sticky_actions", marks=pytest.mark.slow),
        pytest.param("Pong-v4", id="random_frameskip"),
    ],
)
def test_atari_game_is_restored_from_state(env_id):
    env_factory = EnvFactory(env_id)

    env_properties = probe_env(env_factory)
    restore_method = probe_restore(env_factory, env_properties, env_properties.make_probe_chunk_spec()).method

    assert env_properties.is_atari
    assert env_properties.frame_stack == FrameStack(4, -3, ("",))
    assert restore_method is RestoreMethod.STATE


def test_atari_obs_type_disables_preprocessing():
    assert probe_env(EnvFactory("ALE/Pong-v5", {"obs_type": "ram"})).observation_space.shape == (128,)


def test_atari_game_with_time_limit_is_detected():
    assert probe_env(EnvFactory("ALE/Pong-v5", {"max_episode_steps": 50})).is_atari


@pytest.mark.slow
def test_atari_run_reports_unclipped_returns_of_whole_games(train):
    run = train(
        "ALE/MsPacman-v5",
        "dqn",
        steps=1024,
        num_envs=1,
        rollout_steps=64,
        warm_up=1016,
        replay_capacity="8 MB",
        exploration_fraction=1,
        preprocess={"*": "scale"},  # a CNN would take much longer to compile
    )

    assert run.config["clip_rewards"]
    assert run.summary["mean_return"] > 100  # the reward for one pellet is 10
    assert run.metrics[-1]["mean_length"] > 350  # one life of a random policy lasts under 300 steps


def test_atari_without_ale_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)

    with pytest.raises(covey.InputError, match=r"covey\[atari\]"):
        EnvFactory("ALE/Unregistered-v5").load_constructor()


@pytest.mark.parametrize(
    "kwargs", [{"frameskip": 0}, {"noop_max": -1}, {"repeat_action_probability": 2}, {"noop": 1}], ids=str
)
def test_atari_invalid_argument_raises_input_error(kwargs):
    (name,) = kwargs

    with pytest.raises(covey.InputError, match=name):
        EnvFactory("ALE/Pong-v5", kwargs).make_env()
