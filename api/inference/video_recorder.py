"""Recording one episode of a policy as an MP4 or a GIF."""

import dataclasses
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import jax
import numpy as np

from covey.core.errors import InputError
from covey.core.imports import require_extra
from covey.core.job_paths import resolve_output_path
from covey.core.pytree import to_host
from covey.core.storage import Directory
from covey.envs import adapters
from covey.envs.base.constructor_arguments import get_constructor_signature
from covey.envs.base.rescaling import keep_precision
from covey.envs.factory import EnvFactory
from covey.envs.instantiation import allow_forking
from covey.envs.jax_envs.base import AutoReset, EpisodeState, JaxEnv
from covey.inference.evaluator import EvalSettings, Evaluator
from covey.inference.policy import Policy

_MAX_STEPS_BY_SUFFIX = {".mp4": 100_000, ".gif": 2_000}  # all frames of a GIF are held in memory
_DEFAULT_FPS = 30
_MAX_GIF_FPS = 50  # browsers play a faster GIF at 10 frames a second


def record_video(policy: Policy, env_factory: EnvFactory, settings: EvalSettings) -> None:
    """Run one episode in this process, and write its frames to the file `settings.video`.

    A built-in JAX env cannot render, so the equivalent Gymnasium env is used instead.

    Raises:
        InputError: The path is not that of an .mp4 or .gif file, the `video` extra is not installed, or
            the env cannot render RGB arrays.
    """
    output_file = Directory(resolve_output_path(str(settings.video)))
    suffix = Path(str(output_file)).suffix.lower()
    if suffix not in _MAX_STEPS_BY_SUFFIX:
        raise InputError(f"video must be a file that ends in .mp4 or .gif, not {settings.video!r}")
    require_extra("video", "a video", "imageio", "imageio_ffmpeg")
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, f"video{suffix}")
        try:
            _record_episode(policy, env_factory, settings, path)
        finally:
            if path.exists():  # the frames before an env's error are of use too
                output_file.copy_from(path, "")


def _record_episode(policy: Policy, env_factory: EnvFactory, settings: EvalSettings, path: Path) -> None:
    if env_factory.task_id != env_factory.label:
        env_factory = dataclasses.replace(env_factory, env=env_factory.task_id)
    env_factory = _enable_rendering(env_factory)
    writer = _VideoWriter(path)
    recording_factory = dataclasses.replace(
        env_factory, env=_make_recording_constructor(env_factory, writer), kwargs={}
    )
    max_steps = min(settings.max_steps or sys.maxsize, _MAX_STEPS_BY_SUFFIX[path.suffix])
    episode_settings = dataclasses.replace(settings, episodes=1, workers=0, max_steps=max_steps)
    evaluator = Evaluator(policy.algorithm, recording_factory, episode_settings)
    try:
        # Start recording after Evaluator's constructor has probed the env. The reset adds one frame.
        writer.remaining_frames = max_steps + 1
        evaluator.evaluate(policy.weights)
    finally:
        writer.close()


class _VideoWriter:
    """Encodes the frames of one episode, while `remaining_frames` is positive."""

    def __init__(self, path: Path) -> None:
        self.remaining_frames = 0
        self._path = path
        self._imageio_writer: Any = None

    def capture_frame(self, env: gymnasium.Env, is_reset: bool) -> None:
        if is_reset and self._imageio_writer:  # a second episode starts
            self.remaining_frames = 0
        if not self.remaining_frames:
            return
        self.remaining_frames -= 1
        frame = np.asarray(env.render())
        if frame.ndim not in (2, 3) or frame.dtype != np.uint8:
            raise InputError(
                "for a video, render must return a uint8 array of shape [height, width, 3], not "
                f"{frame.dtype} of shape {list(frame.shape)}. An env factory should take render_mode, and "
                "pass it to the env"
            )
        with allow_forking():  # imageio starts ffmpeg
            if not self._imageio_writer:
                self._imageio_writer = self._open_file(env.metadata.get("render_fps") or _DEFAULT_FPS)
            self._imageio_writer.append_data(frame)

    def close(self) -> None:
        if self._imageio_writer:
            self._imageio_writer.close()

    def _open_file(self, fps: float) -> Any:
        import imageio.v2

        if self._path.suffix == ".gif":
            return imageio.v2.get_writer(self._path, duration=1000 / min(fps, _MAX_GIF_FPS), loop=0)
        pad_to_even_size = ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2"]  # as H.264 requires
        return imageio.v2.get_writer(self._path, fps=fps, macro_block_size=1, output_params=pad_to_even_size)


class _RecordVideoWrapper(gymnasium.Wrapper):
    """Captures a frame after each reset and step."""

    def __init__(self, env: gymnasium.Env, writer: _VideoWriter) -> None:
        super().__init__(env)
        self._writer = writer

    def reset(self, **kwargs: Any) -> Any:
        result = self.env.reset(**kwargs)
        self._writer.capture_frame(self.env, is_reset=True)
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._writer.capture_frame(self.env, is_reset=False)
        return result


class _JaxToGymnasiumEnv(gymnasium.Env):
    """Steps a JAX env from Python, so that each state can be rendered."""

    def __init__(self, env: JaxEnv) -> None:
        self.observation_space = env.observation_space
        self.action_space = env.action_space
        self._env = env
        auto_reset = AutoReset(env, 1, observation_space=keep_precision(env.observation_space))
        self._jitted_reset = jax.jit(auto_reset.reset_one)
        self._jitted_step = jax.jit(auto_reset.step_one)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._episode = self._jitted_reset(self._sample_key())
        return to_host(self._episode.obs), {}

    def step(self, action: Any) -> Any:
        step = self._jitted_step(self._episode, action, self._sample_key())
        self._episode = EpisodeState(step.state, step.obs, self._episode.step_count + 1)
        return to_host(step.obs), float(step.reward), bool(step.terminated), bool(step.truncated), {}

    def render(self) -> Any:
        return self._env.render(self._episode.state)

    def _sample_key(self) -> jax.Array:
        return jax.random.key(self.np_random.integers(2**31))


def _enable_rendering(env_factory: EnvFactory) -> EnvFactory:
    """Add `render_mode="rgb_array"` to the env's arguments, if its constructor accepts that."""
    if adapters.find_constructor(env_factory.label):  # it would forward the argument to its library
        return env_factory
    parameters = get_constructor_signature(env_factory.load_constructor()).parameters
    accepts_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if "render_mode" in parameters or accepts_any_keyword:
        return dataclasses.replace(env_factory, kwargs={**env_factory.kwargs, "render_mode": "rgb_array"})
    return env_factory


def _make_recording_constructor(env_factory: EnvFactory, writer: _VideoWriter) -> Callable[[], gymnasium.Env]:
    def make_env() -> gymnasium.Env:
        env = env_factory.make_env()
        if isinstance(env, gymnasium.vector.VectorEnv):
            env.close()
            raise InputError(f"{env_factory.label} is a vector env. For a video, pass a single env as env")
        if isinstance(env, JaxEnv):
            env = _JaxToGymnasiumEnv(env)
        return _RecordVideoWrapper(env, writer)

    make_env.__name__ = env_factory.label  # error messages name an env by its constructor
    return make_env
