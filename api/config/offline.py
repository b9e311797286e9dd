"""The dataset of a run, and the env properties of an offline run, which may have no env."""

import dataclasses
from typing import Any, NoReturn

from gymnasium import Space

from covey.config.settings import RunSettings, get_tagged_settings
from covey.core.errors import InputError
from covey.core.setting_types import Tag
from covey.envs.base.action_mask import resolve_mask_name
from covey.envs.base.space_io import parse_space, space_to_json
from covey.envs.base.spaces import SpaceLayout
from covey.envs.base.unsupported_leaves import remove_unsupported_leaves
from covey.envs.datasets import DatasetReader
from covey.envs.datasets.timeouts import NO_TIME_LIMIT, TimeLimit
from covey.envs.properties import EnvProperties
from covey.learners.algorithm import Algorithm
from covey.learners.algorithms.bc import BC


def raise_missing_env(**_env_kwargs: Any) -> NoReturn:
    """Raise an `InputError`. This is the env constructor of a run that has no env."""
    raise InputError("the run has no env to evaluate its policy in. Pass an env as the second argument.")


def make_dataset_reader(
    run_settings: RunSettings, algorithm: Algorithm | None = None, env_properties: EnvProperties | None = None
) -> DatasetReader | None:
    """Return a reader for the `data` setting, or None if it is not set.

    Without an `algorithm`, the reader is for a preview of the observations: it infers no timeouts, and leaves
    warnings to the run's own reader.
    """
    if not run_settings.data:
        return None
    ignores_episode_ends = algorithm is None or type(algorithm).update is BC.update
    if run_settings.data_time_limit is not None:
        time_limit = TimeLimit(run_settings.data_time_limit)
    elif ignores_episode_ends or run_settings.data_reader == "v1":
        time_limit = TimeLimit(NO_TIME_LIMIT)
    else:
        env_time_limit = env_properties.max_episode_steps if env_properties else None
        time_limit = TimeLimit(env_time_limit, is_confirmed=False)
    return DatasetReader(
        run_settings.data,
        run_settings.data_actions,
        time_limit,
        run_settings.data_reader,
        warn_if_skipped=algorithm is not None,
    )


def resolve_dataset_spaces(run_settings: RunSettings) -> tuple[RunSettings, EnvProperties]:
    """Determine the spaces of a run without an env: from its settings, or else from its dataset.

    Returns:
        The settings with both spaces in their stored JSON form, and env properties with those spaces.

    Raises:
        InputError: A space is unknown, invalid or unsupported.
    """
    setting_names = get_tagged_settings(Tag.SPACE)
    spaces: dict[str, Space] = {}
    for name in setting_names:
        if getattr(run_settings, name) is not None:
            spaces[name] = parse_space(getattr(run_settings, name), name)

    if missing_names := [name for name in setting_names if name not in spaces]:
        dataset_spaces = DatasetReader(str(run_settings.data)).read_spaces()
        if dataset_spaces is None:
            listing = " and ".join(missing_names)
            raise InputError(
                f"the dataset does not declare its spaces. Name an env, or set {listing}, "
                'as in "Box(-inf, inf, (4,))" or "Discrete(2)".'
            )
        spaces.setdefault("observation_space", remove_unsupported_leaves(dataset_spaces[0])[0])
        spaces.setdefault("action_space", dataset_spaces[1])

    # A layout rejects an unsupported space.
    observation_space = SpaceLayout(spaces["observation_space"], "observation").space
    action_space = SpaceLayout(spaces["action_space"], "action").space
    run_settings = dataclasses.replace(
        run_settings,
        observation_space=space_to_json(observation_space),
        action_space=space_to_json(action_space),
    )
    return run_settings, EnvProperties(observation_space, action_space)


def with_dataset_mask(env_properties: EnvProperties, mask_setting: str) -> EnvProperties:
    """Resolve the `action_mask` setting against the observation alone, since a dataset holds no `info`."""
    observation_space, action_space = env_properties.spaces
    mask_name = resolve_mask_name(mask_setting, observation_space, action_space, None)
    return env_properties._replace(mask_name=mask_name)
