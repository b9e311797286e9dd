import numpy as np
import pytest
from gymnasium import spaces

from covey import InputError
from covey.envs.base.spaces import SpaceLayout
from covey.envs.base.underflow_monitor import make_underflow_monitors

LAYOUT = SpaceLayout(spaces.Dict(x=spaces.Box(-1, 1, (), np.float64), y=spaces.Discrete(2)), "observation")
NOISE = np.random.default_rng(0).uniform(-1, 1, 100)


def find_error_message(samples):
    (monitor,) = make_underflow_monitors(LAYOUT)
    try:
        for sample in samples:
            monitor.check_observation({"x": sample, "y": 0})
    except InputError as error:
        return str(error)
    return None


@pytest.mark.parametrize(
    "samples",
    [1e-60 * NOISE, 1e-60 * np.sign(NOISE), 1e-60 * (NOISE > 0), 1e-60 * NOISE[:, None].repeat(3, 1)],
    ids=["uniform", "sign", "flag", "batched"],
)
def test_monitor_with_changing_tiny_feature_suggests_its_scale(samples):
    assert "scale 1e-60 in obs_rescaling for observation/x" in find_error_message(samples)


@pytest.mark.parametrize(
    "samples",
    [0 * NOISE, 1e-30 * NOISE, [1, *(1e-60 * NOISE)], 1e-60 * 0.5 ** np.arange(100)],
    ids=["zero", "small", "once_large", "decaying"],
)
def test_monitor_accepts_feature_that_loses_no_information(samples):
    assert find_error_message(samples) is None
