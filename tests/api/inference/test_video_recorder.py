from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest

import covey
from covey.cli.commands import main
from random_policies import make_random_policy
from toy_envs import CounterEnv
from toy_tasks import JaxRecallEnv, VariableAgentsEnv


class RenderingEnv(CounterEnv):
    def render(self):
        return np.full((7, 5, 3), 60 * self.t, np.uint8)


class NonRenderingEnv(CounterEnv):
    def render(self):
        return None


def read_frames(path):
    with imageio.get_reader(path) as reader:
        return np.array(list(reader.iter_data()))[..., :3]


@pytest.mark.parametrize(
    ("env", "video_path", "expected_brightness"),
    [
        (RenderingEnv, "video.mp4", [0, 60, 120, 180]),
        (VariableAgentsEnv, "new_directory/video.GIF", [0, 50, 100, 150, 200]),
    ],
)
def test_video_has_one_episode_from_reset_to_final_state(env, video_path, expected_brightness):
    covey.evaluate(make_random_policy(env, num_envs=6), env, episodes=1, video=video_path)

    brightness = read_frames(video_path)[:, 2, 2].mean(-1)
    assert brightness == pytest.approx(expected_brightness, abs=4)


@pytest.mark.slow
def test_video_of_jax_env_uses_its_render_method():
    covey.evaluate(make_random_policy(JaxRecallEnv), JaxRecallEnv, episodes=1, video="video.gif")

    brightness = read_frames("video.gif")[:, 0, 0, 0].tolist()
    assert len(brightness) >= 6
    assert brightness == list(range(brightness[0], -1, -25))


@pytest.mark.slow
def test_eval_command_renders_built_in_jax_env_with_gymnasium(train, capsys):
    train("jax/CartPole", out="run")

    assert main(["eval", "run", "--episodes", "2", "--max-steps", "30", "--video"]) == 0

    frames = read_frames("run/video.mp4")
    assert frames.shape[1:] == (400, 600, 3)
    assert 8 < len(frames) <= 31
    assert (frames[0] != frames[-1]).any()
    assert "The video is run/video.mp4" in capsys.readouterr().out


def test_video_with_unsupported_suffix_is_rejected():
    with pytest.raises(covey.InputError, match=r"ends in \.mp4 or \.gif"):
        covey.evaluate(make_random_policy(RenderingEnv), RenderingEnv, video="video.avi")


def test_video_of_env_without_frames_raises_and_writes_no_file():
    policy = make_random_policy(NonRenderingEnv)
    message = r"render must return a uint8 array of shape \[height, width, 3\]"

    with pytest.raises(covey.EnvError, match=message):
        covey.evaluate(policy, NonRenderingEnv, video="video.mp4")

    assert not Path("video.mp4").exists()
