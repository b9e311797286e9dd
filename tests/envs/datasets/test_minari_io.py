import json
from pathlib import Path

import fsspec
import h5py
import minari
import pytest
from gymnasium.envs.registration import EnvSpec

from covey import InputError
from covey.envs.datasets import DatasetReader
from dataset_envs import ENV_CONSTRUCTORS, collect_random_steps, get_spaces
from dataset_files import assert_matches_env_steps, read_transitions, write_file


@pytest.fixture(params=["nested", "pendulum", "lake"])
def env(request):
    return ENV_CONSTRUCTORS[request.param]()


@pytest.fixture(params=["hdf5", "arrow", "parquet"])
def env_steps(request, env, tmp_path, monkeypatch):
    """The steps that Minari collected into datasets/user/random-v0."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    collector = minari.DataCollector(env, data_format=request.param)
    steps = collect_random_steps(collector)
    collector.create_dataset("user/random-v0")
    *last_values, terminated, truncated = steps[-1]
    steps[-1] = [*last_values, terminated, truncated or not terminated]  # Minari truncates an open episode
    return steps


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minari_dataset_matches_env_steps_locally_and_by_url(env, env_steps, tmp_path):
    spaces = get_spaces(env)
    url = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").put("datasets/user/random-v0", url, recursive=True)

    for path in ("datasets", "datasets/user/random-v0", "datasets/user/random-v0/data", url):
        assert DatasetReader(path).read_spaces() == spaces
        assert_matches_env_steps(read_transitions(path, *spaces), env_steps, *spaces)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("env", ["lake"], indirect=True)
def test_minari_metadata_with_inconsistent_counts_is_rejected(env, env_steps):
    metadata_file = Path("datasets/user/random-v0/data/metadata.json")
    metadata = json.loads(metadata_file.read_text())
    metadata_file.write_text(json.dumps(metadata | {"total_episodes": 1}))

    with pytest.raises(InputError, match="declares 30 steps, but the episodes have"):
        read_transitions("datasets/user", *get_spaces(env))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("env", "env_steps"), [("lake", "hdf5")], indirect=True)
def test_minari_external_link_is_not_followed(env, env_steps):
    with h5py.File("datasets/user/random-v0/data/main_data.hdf5", "a") as file:
        del file["episode_0/rewards"]
        file["episode_0/rewards"] = h5py.ExternalLink("other.hdf5", "rewards")

    with pytest.raises(InputError, match="episode_0/rewards is a link"):
        read_transitions("datasets", *get_spaces(env))


def test_minari_metadata_without_spaces_does_not_import_env():
    env_spec = EnvSpec("Untrusted-v0", "untrusted_module:make_env").to_json()
    write_file(json.dumps({"env_spec": env_spec, "data_format": "hdf5"}), "dataset/metadata.json")
    write_file("", "dataset/main_data.hdf5")

    with pytest.raises(InputError, match="has no observation_space, and Covey does not import an env"):
        read_transitions("dataset")
