"""An env that is recreated from config.toml receives the arguments of its run, or they are requested."""

from pathlib import Path

import numpy as np
import pytest

import covey
from covey import InputError
from covey.config.stored_config import merge_env_kwargs
from covey.runs.run_directory import format_config, read_config
from guessing_envs import GuessEnv


class TableEnv(GuessEnv):
    def __init__(self, table=(1.0,), factor=1.0):
        super().__init__(factor * table[0])


@pytest.mark.parametrize("extra_arguments", [{}, {"limit": None}])
def test_stored_arguments_keep_their_types(extra_arguments):
    arguments = {"goal": (3, 3), "maze": {"walls": [(0, (1, 2)), [3]]}, "scale": np.float64(0.5)}
    arguments |= extra_arguments
    Path("config.toml").write_text(format_config({"env": "Maze-v0", "env_kwargs": arguments}))

    config = read_config(".")

    assert config == {"env": "Maze-v0", "env_kwargs": arguments}
    assert type(config["env_kwargs"]["scale"]) is np.float64


@pytest.mark.parametrize("value", [np.int64(4), np.float32(0.5), Path("levels"), {1: "a"}, [{"a": {1}}]])
def test_argument_that_toml_cannot_hold_is_requested_again(value):
    Path("config.toml").write_text(
        format_config({"env": "Maze-v0", "env_kwargs": {"level": value, "size": 3}})
    )
    config = read_config(".")

    with pytest.raises(InputError, match=r"lacks env_kwargs\.level\."):
        merge_env_kwargs(config, None)
    assert merge_env_kwargs(config, {"level": value}) == {"level": value, "size": 3}
    assert config["env"] == "Maze-v0"


@pytest.mark.parametrize("env", [TableEnv, f"{__name__}:TableEnv"])
def test_object_argument_is_requested_again_and_plain_ones_are_kept(train, env):
    table = {"table": np.array([2.0])}
    run = train(env, env_kwargs=table | {"factor": 3.0}, out="run")
    expected_return = covey.evaluate(run, episodes=4).mean_return

    for function in (covey.resume, covey.evaluate):
        with pytest.raises(InputError, match=r"lacks env_kwargs\.table\. Pass each again"):
            function("run", TableEnv)
    default_return = covey.evaluate(run.policy, TableEnv, episodes=4).mean_return

    assert expected_return == 6 * default_return > 0
    assert covey.evaluate("run", TableEnv, env_kwargs=table, episodes=4).mean_return == expected_return
    assert covey.resume("run", TableEnv, env_kwargs=table, steps=320, workers=0).summary["exact"]
    assert covey.resume(run, TableEnv, steps=384, workers=0).summary["exact"]
