"""Tags decide what a run stores and what may change when it is resumed, so each tag's members are pinned."""

from dataclasses import dataclass

import pytest

from covey.config.settings import get_tagged_settings
from covey.core.setting_types import Tag
from covey.learners import DQN

EXPECTED_SETTINGS = {
    Tag.LAUNCH: {"workers", "address", "out", "resume", "changed_code", "quiet"},
    Tag.OPERATIONAL: {
        "callback",
        "callback_every",
        "checkpoint_every",
        "checkpoint_memory",
        "concurrent_envs",
        "eval_env_kwargs",
        "eval_episodes",
        "eval_every",
        "learner_gpus",
        "learner_resources",
        "log_every",
        "max_restarts",
        "rollout_timeout",
        "startup_timeout",
        "target_return",
        "tensorboard",
        "worker_cpus",
        "worker_gpus",
        "worker_resources",
    },
    Tag.CHANGEABLE: {
        "steps",
        "vectorize_seeds",
        "devices",
        "env_kwargs",
        "data",
        "workers",
        "address",
        "changed_code",
        "quiet",
    },
    Tag.IGNORED_IN_RESUME_MATCH: {"steps", "anneal_steps", "devices", "vectorize_seeds"},
    Tag.ALWAYS_STORED: {"steps", "seed", "num_envs", "chunks", "rollout_steps", "lag", "devices"},
    Tag.ENV_KWARGS: {"env_kwargs", "eval_env_kwargs"},
    Tag.TABLE: {"preprocess", "optimizers"},
    Tag.INPUT_PATH: {"data", "init_from"},
    Tag.SPACE: {"observation_space", "action_space"},
    Tag.ONLINE_ONLY: {"lag", "clip_rewards", "compress", "log_info"},
    Tag.ARCHITECTURE: {
        "hidden",
        "activation",
        "cnn",
        "normalize_obs",
        "recurrent",
        "carry_size",
        "duelling",
        "adaptive_inputs",
        "code_grids",
        "obs_rescaling",
    },
    Tag.POLICY_INPUT: {"obs_keys", "critic_keys", "preprocess", "keep_normalizers"},
}


@pytest.mark.parametrize("tag", list(Tag), ids=lambda tag: tag.name)
def test_get_tagged_settings_single_tag_returns_its_members(tag):
    assert set(get_tagged_settings(tag)) == EXPECTED_SETTINGS[tag]


def test_get_tagged_settings_combined_tags_returns_union_in_declaration_order():
    names = get_tagged_settings(Tag.SPACE | Tag.INPUT_PATH)
    assert names == ("data", "observation_space", "action_space", "init_from")


def test_get_tagged_settings_with_settings_object_omits_those_of_other_algorithms():
    names = get_tagged_settings(Tag.ARCHITECTURE, DQN.Settings())
    assert names == (
        "hidden",
        "activation",
        "cnn",
        "normalize_obs",
        "adaptive_inputs",
        "obs_rescaling",
        "code_grids",
        "duelling",
    )


def test_get_tagged_settings_untagged_user_field_is_matched_by_name():
    @dataclass(frozen=True)
    class UserSettings:
        hidden: tuple[int, ...] = (8,)
        width: int = 8

    assert get_tagged_settings(Tag.ARCHITECTURE, UserSettings()) == ("hidden",)
