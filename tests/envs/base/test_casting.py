import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from covey import EnvError, InputError
from covey.envs.base.casting import cast_to_storage
from covey.envs.base.space_io import parse_space, space_from_json, space_to_json
from covey.envs.base.spaces import SpaceLayout
from covey.envs.factory import EnvFactory
from covey.envs.probing import probe_env

IMAGE = spaces.Box(0, 255, (1, 2), np.uint8)
LOSSY_CASES = [
    (IMAGE, np.array([[0, 256]]), "is 256, outside the range of uint8"),
    (IMAGE, np.int8([[-1, 0]]), "is -1, outside the range of uint8"),
    (IMAGE, np.array([[0, 0.5]]), "non-integer values, such as 0.5"),
    (IMAGE, np.array([[0, np.nan]]), "such as nan"),
    (spaces.Box(0, 9, (2,), np.int64), np.array([1, 2.5]), "such as 2.5"),
    (spaces.Box(0, 9, (2,), np.int8), np.array([1, 300]), "is 300, outside the range of int8"),
    (spaces.Box(0, 1, (2,), np.bool_), np.array([1, 2]), "is 2, outside the range of bool"),
    (spaces.Box(0, 1, (2,)), np.array([1, None]), "is None, but must be a real number"),
    (spaces.Box(0, 1, (2,)), np.array([1j, 0]), "is 1j, but must be a real number"),
    (spaces.Box(0, 1, (2,)), ["0.5", 0], "is '0.5', but must be a real number"),
    (spaces.Discrete(3), np.int64(2**32 + 1), r"is 4294967297, outside Discrete\(3\)"),
    (spaces.Discrete(3), 2**32 + 1, r"is 4294967297, outside Discrete\(3\)"),
    (spaces.MultiDiscrete([3]), np.array([2**32]), "is 4294967296, outside MultiDiscrete"),
    (spaces.MultiBinary(1), np.array([2.0**32]), "is 4294967296.0, outside MultiBinary"),
]


class FixedStepEnv(gymnasium.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, space, obs, reward=0.0):
        self.observation_space = space
        self._step_result = obs, reward, False, False, {}

    def reset(self, *, seed=None, options=None):
        return np.zeros(self.observation_space.shape, self.observation_space.dtype), {}

    def step(self, action):
        return self._step_result


@pytest.mark.parametrize(("space", "obs", "message"), LOSSY_CASES)
def test_step_with_lossy_observation_raises_with_the_value(space, obs, message):
    with pytest.raises(EnvError, match=f"{message}.* in env 0"):
        probe_env(EnvFactory(lambda: FixedStepEnv(space, obs)))


@pytest.mark.parametrize(
    ("space", "obs"),
    [
        (IMAGE, np.array([[0.0, 255.0]])),
        (spaces.Box(0, 9, (2,), np.int8), [-128, 100]),
        (spaces.Box(0, 1, (2,)), np.array([1, 0.5], object)),
        (spaces.Discrete(3), 2.0),
    ],
)
def test_extract_checked_with_lossless_cast_keeps_the_values(space, obs):
    (leaf,) = SpaceLayout(space, "observation").leaves
    np.testing.assert_array_equal(np.asarray(leaf.extract_checked(obs), leaf.dtype), obs)


@pytest.mark.parametrize("is_vector", [False, True])
def test_step_with_reward_of_none_names_it(is_vector):
    def make_env():
        if not is_vector:
            return FixedStepEnv(spaces.Discrete(2), 0, reward=None)
        env = gymnasium.vector.SyncVectorEnv([lambda: FixedStepEnv(spaces.Discrete(2), 0)])
        env.step = lambda _: (np.array([0]), [None], [False], [False], {})
        return env

    with pytest.raises(EnvError, match="reward is None, but must be a real number"):
        probe_env(EnvFactory(make_env))


def test_cast_to_storage_with_overflow_raises_with_the_value():
    with pytest.raises(InputError, match=r"x is 1e\+100, beyond the range of the float32"):
        cast_to_storage(np.array([np.inf, 1e100]), np.dtype(np.float32), "x")


@pytest.mark.parametrize("space", [spaces.Discrete(2**32 + 4), spaces.MultiDiscrete([2, 2**32 + 4])])
def test_discrete_space_beyond_int32_is_rejected_and_never_truncated(space):
    assert space_from_json(space_to_json(space)) == space
    with pytest.raises(InputError, match="n is 4294967300"):
        SpaceLayout(space, "observation")


def test_parse_space_keeps_float64_bounds():
    space = parse_space("Box([1800000001, 0], [1800000031, 1e100], (2,), float64)", "observation_space")
    assert space.high.tolist() == [1800000031, 1e100]
