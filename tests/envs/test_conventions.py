"""Envs with unsupported leaves, a config dict, or a mask in an attribute."""

from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit

import covey
from covey import EnvError, InputError
from covey.core import memory
from covey.envs import EnvFactory
from covey.envs.base.spaces import SpaceLayout
from covey.envs.base.unsupported_leaves import remove_unsupported_leaves
from covey.envs.instantiation import make_env_batch
from covey.envs.probing import probe_env, run_random_rollout
from covey.envs.vector.chunk_spec import ChunkSpec
from guessing_envs import GuessEnv


class RequiredConfigEnv(GuessEnv):
    def __init__(self, env_config):
        super().__init__(env_config.get("prize", 1), offset=env_config.vector_index)


class OptionalConfigEnv(GuessEnv):
    def __init__(self, config=None, render_mode=None):
        super().__init__(**(config or {}))


class RestrictedEnv(GuessEnv):
    action_space = spaces.Discrete(3)

    def step(self, action):
        assert action != 2 - self.t % 2
        return super().step(action)

    def compute_mask(self):
        return np.arange(3) != 2 - self.t % 2


class PropertyMaskEnv(RestrictedEnv):
    action_masks = property(RestrictedEnv.compute_mask)


class AttributeMaskEnv(RestrictedEnv):
    def observe(self):
        self.action_mask = self.compute_mask()
        return super().observe()


@pytest.mark.parametrize(
    ("env", "kwargs", "expected"),
    [
        (RequiredConfigEnv, {}, 1),
        (RequiredConfigEnv, {"prize": 3}, 3),
        (OptionalConfigEnv, {"prize": 3, "render_mode": None}, 3),
        (OptionalConfigEnv, {"config": {"prize": 3}}, 3),
    ],
)
def test_make_env_passes_kwargs_as_config_dict(env, kwargs, expected):
    assert EnvFactory(env, kwargs).make_env().prize == expected


def test_make_env_from_id_passes_kwargs_as_config_dict(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Config-v0", OptionalConfigEnv, kwargs={"offset": 2})
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)

    env = EnvFactory(spec.id, {"prize": 3}).make_env().unwrapped

    assert (env.prize, env.offset) == (3, 2)


@pytest.mark.parametrize(
    ("make_env", "setting", "expected"),
    [
        (PropertyMaskEnv, "auto", "info/action_mask"),
        (lambda: TimeLimit(AttributeMaskEnv(), 3), "auto", "info/action_mask"),
        (RestrictedEnv, "compute_mask", "info/compute_mask"),
        (lambda: SyncVectorEnv([PropertyMaskEnv] * 2), "auto", "info/action_mask"),
        (lambda: AsyncVectorEnv([AttributeMaskEnv] * 2), "auto", "info/action_mask"),
    ],
)
def test_mask_in_attribute_prevents_illegal_actions(make_env, setting, expected):
    env_factory = EnvFactory(make_env, mask_name=setting)
    properties = probe_env(env_factory)

    with closing(
        make_env_batch(properties.apply_mask_name(env_factory), properties.make_probe_chunk_spec())
    ) as batch:
        run_random_rollout(batch, 40, seed=0)

    assert properties.mask_name == expected


@pytest.mark.parametrize("entry", [np.nan, -np.inf, None])
def test_mask_with_invalid_entry_raises(entry):
    class InvalidMaskEnv(GuessEnv):
        action_masks = (1, entry)

    with pytest.raises(EnvError, match=f"the action mask info/action_mask contains {entry}"):
        probe_env(EnvFactory(InvalidMaskEnv, mask_name="auto"))


def test_remove_unsupported_leaves_keeps_paths_of_other_leaves():
    pair = spaces.Tuple([spaces.Text(5), spaces.Discrete(2)])
    space = spaces.Dict(pair=pair, items=spaces.Dict(ids=spaces.Sequence(spaces.Discrete(2))))

    supported_space, omitted_leaves = remove_unsupported_leaves(space)

    assert [leaf.name for leaf in SpaceLayout(supported_space, "obs").leaves] == ["obs/pair/1"]
    assert {leaf.path for leaf in omitted_leaves} == {"pair/0", "items/ids"}


def test_probe_env_without_supported_leaf_raises():
    class TextEnv(GuessEnv):
        def __init__(self):
            self.observation_space = spaces.Dict(mission=spaces.Text(5))

    with pytest.raises(InputError, match="observation/mission has an unsupported space, Text"):
        probe_env(EnvFactory(TextEnv))


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ("CartPole-v1", 500),
        ("jax/Pendulum", 200),
        (GuessEnv, None),
        (lambda: gymnasium.make_vec("CartPole-v1", 2), 500),
        (lambda: gymnasium.make_vec("Pendulum-v1", 2), 200),
    ],
)
def test_probe_env_finds_time_limit(env, expected):
    assert probe_env(EnvFactory(env)).max_episode_steps == expected


@pytest.mark.parametrize("keeps_info", [True, False])
def test_same_step_vector_env_without_metadata_raises(keeps_info):
    class UndeclaredVectorEnv(SyncVectorEnv):
        def __init__(self):
            super().__init__([GuessEnv] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
            self.metadata = {}

        def step(self, actions):
            *results, info = super().step(actions)
            return *results, info if keeps_info else {}

    with (
        closing(make_env_batch(EnvFactory(UndeclaredVectorEnv), ChunkSpec(0, 2, seed=0))) as batch,
        pytest.raises(EnvError, match="has no autoreset_mode"),
    ):
        run_random_rollout(batch, 40, seed=0)


def test_plan_in_env_with_action_mask_raises():
    with pytest.raises(InputError, match=r"info/action_mask.* action_mask=none"):
        covey.plan("Taxi-v4", workers=0)


def test_scalar_attribute_named_like_a_mask_is_not_one():
    class OptionEnv(GuessEnv):
        action_mask = False

    assert probe_env(EnvFactory(OptionEnv, mask_name="auto")).mask_name == "none"


def test_probe_refuses_observations_that_do_not_fit_in_memory(monkeypatch):
    monkeypatch.setattr(memory, "get_available_memory", lambda: 1000)

    with pytest.raises(InputError, match="probing an env whose observations take"):
        probe_env(EnvFactory(GuessEnv))
