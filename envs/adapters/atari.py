"""Atari games with the preprocessing of Mnih et al. 2015, and with a state that can be saved."""

from typing import Any, ClassVar, TypedDict

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import OrderEnforcing

from covey.core.errors import InputError
from covey.core.imports import require_extra
from covey.envs.base.wrapper_inspection import get_env_layers

# With these, a step of ale-py's env is one deterministic frame, and the observation is the console's RAM.
RAW_EMULATOR_KWARGS: dict[str, Any] = {"frameskip": 1, "repeat_action_probability": 0.0, "obs_type": "ram"}

_FRAME_SIZE = 84
_STACK_SIZE = 4
_DEFAULT_FRAMESKIP = 4


class AtariState(TypedDict):
    """The state of an `Atari` env. The keys are part of the snapshot format."""

    emulator: bytes
    held: Any  # the last action applied, which a sticky action repeats
    stack: np.ndarray  # [4, 84, 84]


class Atari(gymnasium.Wrapper):
    """An Atari game whose observation is a [4, 84, 84] stack of grayscale frames.

    An episode is a whole game, and rewards are not clipped. A step repeats its action for `frameskip`
    frames, and observes the pixelwise maximum of the last two.

    Args:
        name: The game's Gymnasium id, such as "ALE/Pong-v5", or its `EnvSpec`.
        noop_max: An episode starts with 1 to `noop_max` no-op frames, or with none if this is 0.
        **kwargs: Arguments of ale-py's env, such as `frameskip` and `repeat_action_probability`.

    Raises:
        InputError: The atari extra is not installed, `name` is not a game, or an argument is out of range.
    """

    # The names under which snapshots store the fingerprints of these attributes.
    _STORED_ATTRIBUTE_NAMES: ClassVar = {
        "_frames_per_step": "_skip",
        "_sticky_action_probability": "_stickiness",
        "_noop_max": "_noop_max",
        "_noop_action": "_idle",
        "_sticky_action": "_held",
        "_stacked_frames": "_stack",
    }

    def __init__(self, name: str | EnvSpec, /, noop_max: int = 30, **kwargs: Any) -> None:
        require_extra("atari", "an Atari game", "ale_py", "cv2")
        register_atari_envs()
        spec = gymnasium.spec(name) if isinstance(name, str) else name
        if not is_atari_spec(spec):
            raise InputError(f"{spec.id} is not an Atari game")
        default_frameskip = spec.kwargs["frameskip"]
        if default_frameskip == 1:  # a NoFrameskip id leaves frame skipping to its wrapper
            default_frameskip = _DEFAULT_FRAMESKIP
        # An int, or a range to sample from.
        self._frames_per_step = kwargs.get("frameskip", default_frameskip)
        # Sticky actions are implemented here, because the emulator's state omits the action to repeat.
        self._sticky_action_probability = (spec.kwargs | kwargs)["repeat_action_probability"]
        if np.min(self._frames_per_step) < 1 or noop_max < 0 or not 0 <= self._sticky_action_probability <= 1:
            raise InputError(
                "frameskip must be at least 1, noop_max at least 0, and repeat_action_probability 0 to 1, "
                f"but they are {self._frames_per_step}, {noop_max} and {self._sticky_action_probability}"
            )
        super().__init__(gymnasium.make(spec, disable_env_checker=True, **(kwargs | RAW_EMULATOR_KWARGS)))
        stack_shape = (_STACK_SIZE, _FRAME_SIZE, _FRAME_SIZE)
        self.observation_space = gymnasium.spaces.Box(0, 255, stack_shape, np.uint8)
        self._noop_max = noop_max
        self._ale_env: Any = self.unwrapped
        is_continuous = self.get_wrapper_attr("continuous")
        self._noop_action: Any = np.zeros(3, np.float32) if is_continuous else 0
        self._sticky_action = self._noop_action
        self._stacked_frames = np.zeros(stack_shape, np.uint8)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        """Start a game, play the no-op frames, and fill the stack with the resulting frame."""
        _, info = self.env.reset(seed=seed, options=options)
        noop_count = self.np_random.integers(1, self._noop_max + 1) if self._noop_max else 0
        for _ in range(noop_count):
            *_, terminated, truncated, info = self._ale_env.step(self._noop_action)
            if terminated or truncated:
                _, info = self.env.reset()
        self._sticky_action = self._noop_action
        self._stacked_frames = _resize_screen(self._read_screen()).repeat(_STACK_SIZE, axis=0)
        return self._stacked_frames.copy(), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        """Apply `action` for `frameskip` frames, or until the game ends, and sum the rewards."""
        frame_count = self._frames_per_step
        if not isinstance(frame_count, int):
            frame_count = self.np_random.integers(*frame_count)
        sticky_probability = self._sticky_action_probability
        total_reward = 0.0
        previous_screen = 0
        for remaining_frames in reversed(range(frame_count)):
            if not sticky_probability or self.np_random.random() >= sticky_probability:
                self._sticky_action = action
            _, reward, terminated, truncated, info = self._ale_env.step(self._sticky_action)
            total_reward += reward
            if terminated or truncated:
                break
            if remaining_frames == 1:
                previous_screen = self._read_screen()
        frame = _resize_screen(np.maximum(previous_screen, self._read_screen()))
        self._stacked_frames = np.concatenate([self._stacked_frames[1:], frame])
        return self._stacked_frames.copy(), total_reward, terminated, truncated, info

    def get_state(self) -> AtariState:
        """Return the state of the emulator, the sticky action and the frame stack."""
        return {
            "emulator": save_emulator_state(self._ale_env),
            "held": self._sticky_action,
            "stack": self._stacked_frames,
        }

    def set_state(self, state: AtariState) -> None:
        """Restore a state that `get_state` returned."""
        restore_emulator_state(self._ale_env, state["emulator"])
        self._sticky_action = state["held"]
        self._stacked_frames = state["stack"]

    def _read_screen(self) -> Any:
        return self._ale_env.ale.getScreenGrayscale()


def is_atari_spec(spec: EnvSpec) -> bool:
    """Return whether `spec` describes one of ale-py's games."""
    return spec.entry_point == "ale_py.env:AtariEnv"


def register_atari_envs() -> bool:
    """Register ale-py's env ids with Gymnasium. Return whether ale-py is installed."""
    try:
        import ale_py
    except ImportError:
        return False
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # otherwise every process prints a banner
    return True


def uses_ale(env: Any) -> bool:
    """Return whether `env` is one of ale-py's games or a vector of them, with any preprocessing."""
    base_env = env.unwrapped
    if isinstance(base_env, SyncVectorEnv | AsyncVectorEnv):
        return all(base_env.call("has_wrapper_attr", "ale"))
    return any(cls.__module__.startswith("ale_py.") for cls in type(base_env).__mro__)


def has_sticky_actions(env: Any) -> bool:
    """Return whether `env` is a game whose emulator itself repeats actions at random."""
    return hasattr(env.unwrapped, "ale") and env.unwrapped.ale.getFloat("repeat_action_probability") > 0


def is_raw_emulator(env: Any) -> bool:
    """Return whether `env` is ale-py's unmodified env, with one frame per step and RAM observations."""
    *wrappers, base_env = get_env_layers(env)
    if type(base_env).__module__ != "ale_py.env":
        return False
    if not all(type(wrapper) is OrderEnforcing for wrapper in wrappers):
        return False
    return base_env._frameskip == 1 and base_env._obs_type == "ram" and not base_env.continuous


def save_emulator_state(ale_env: Any) -> bytes:
    """Return the serialized emulator state of an unwrapped ale-py env."""
    return ale_env.ale.cloneState().serialize()


def restore_emulator_state(ale_env: Any, state: bytes) -> None:
    """Restore a state that `save_emulator_state` returned."""
    from ale_py import ALEState

    ale_env.ale.restoreState(ALEState(state))


def _resize_screen(screen: np.ndarray) -> np.ndarray:
    """Return a grayscale screen as a [1, 84, 84] frame."""
    import cv2

    return cv2.resize(screen, (_FRAME_SIZE, _FRAME_SIZE), interpolation=cv2.INTER_AREA)[None]
