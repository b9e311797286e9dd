import pytest

from covey.envs.base.spaces import find_pixel_axes


@pytest.mark.parametrize(
    ("shape", "expected_axes"),
    [((12, 8, 8), (-2, -1)), ((5, 5, 26), (-3, -2)), ((4, 4, 60, 80), (-2, -1)), ((210, 160, 3), (-3, -2))],
)
def test_find_pixel_axes_distinguishes_height_and_width_from_channels(shape, expected_axes):
    assert find_pixel_axes(shape) == expected_axes
