import pytest
from gymnasium.spaces import Dict, Discrete, Text, Tuple

from covey import InputError
from covey.envs.base.spaces import SpaceLayout


def test_space_layout_with_unsupported_leaf_names_its_path():
    with pytest.raises(InputError, match="observation/a/1 has an unsupported space, Text"):
        SpaceLayout(Dict(a=Tuple([Discrete(2), Text(5)])), "observation")
