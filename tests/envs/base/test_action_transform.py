import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from covey.envs.base.action_transform import ActionTransform

PARTLY_BOUNDED_BOX = Box(np.float32([-2, 3, -np.inf, -np.inf]), np.float32([4, np.inf, 5, np.inf]))


@pytest.mark.parametrize(
    ("space", "policy_action", "expected"),
    [
        (Discrete(3, start=-1), 0, -1),
        (MultiDiscrete([[2], [3]], start=[[5], [-1]]), [[1], [2]], [[6], [1]]),
        (MultiBinary(2), [1, 0], [1, 0]),
        (Box(-0.1, 0.1, (3,), np.float64), [-7.0, 0.5, 7.0], [-0.1, 0.05, 0.1]),
        (Box(300, 500, (3,)), [-1.0, 0.0, 9.0], [300, 400, 500]),
        (PARTLY_BOUNDED_BOX, [0.0, 0.0, 0.0, 0.0], [1, 4, 4, 0]),
        (PARTLY_BOUNDED_BOX, [9.0, -9.0, 9.0, 9.0], [4, 3, 5, 9]),
        (Box(np.finfo(np.float32).min, np.finfo(np.float32).max, (1,)), [2.5], [2.5]),
        (Box(0, 10, (2,), np.int64), [0.13, -3.0], [6, 0]),
    ],
)
def test_action_transform_maps_into_space_in_numpy_and_jax(space, policy_action, expected):
    action_transform = ActionTransform(space)
    policy_action = np.asarray(policy_action, action_transform.layout.leaves[0].dtype)

    env_action = action_transform(policy_action)

    assert space.contains(env_action)
    np.testing.assert_array_equal(env_action, expected)
    np.testing.assert_allclose(jax.jit(action_transform)(policy_action), expected, rtol=1e-6)
