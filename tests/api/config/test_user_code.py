"""Training, loading and resuming with a user's algorithm, network or encoder, in this process."""

import contextlib
import pickle
from pathlib import Path

import cloudpickle
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import covey
from covey.core.pytree import flatten_with_paths
from covey.core.serialization import decode_safetensors, encode_safetensors
from covey.learners import PPO
from toy_envs import CounterEnv

NETWORK_SOURCE = """
import jax
import jax.numpy as jnp

SCALE = 0.5

def activate(x):
    return jnp.tanh(SCALE * x)

network = (lambda key, x: jax.random.normal(key, (x.shape[-1], 8))), (lambda w, x: activate(x @ w))
"""
NETWORK_REFERENCE = "networks.py:network"
IMPORT_MARKER_SOURCE = "open('imported', 'w').close()"
FLAX_MODULES = {
    "network": nn.Sequential([nn.Dense(4), nn.BatchNorm(use_running_average=True)]),
    "encoder": nn.Dense(3),
}
CARTPOLE_OBSERVATIONS = np.random.default_rng(0).normal(size=(50, 4))


@pytest.fixture
def network_file():
    file = Path("networks.py")
    file.write_text(NETWORK_SOURCE)
    return file


@pytest.mark.slow
def test_load_imports_network_only_if_caller_names_it(train, network_file, capsys):
    run = train("jax/CartPole", network=NETWORK_REFERENCE)
    network_file.write_text(NETWORK_SOURCE + IMPORT_MARKER_SOURCE)

    message = rf"trained with the network {NETWORK_REFERENCE}, .* Pass network=\.\.\."
    with pytest.raises(covey.InputError, match=message):
        covey.load(run.path)
    assert not Path("imported").exists()

    policy = covey.load(run.path, network=NETWORK_REFERENCE)
    np.testing.assert_array_equal(policy(CARTPOLE_OBSERVATIONS), run.policy(CARTPOLE_OBSERVATIONS))

    # Unlike `load`, `evaluate` imports what config.toml names, and says so.
    covey.evaluate(run.path, episodes=1)
    assert f"Importing the network {Path.cwd()}/{NETWORK_REFERENCE}" in capsys.readouterr().err


def test_load_policy_file_with_injected_reference_imports_nothing(train):
    Path("injected.py").write_text(IMPORT_MARKER_SOURCE)
    header, arrays = decode_safetensors(train("jax/CartPole").policy.to_bytes())
    modified_headers = [
        header | {"algorithm": "injected.py:name"},
        header | {"settings": header["settings"] | {"network": "injected.py:name"}},
    ]
    for modified_header in modified_headers:
        Path("policy").write_bytes(encode_safetensors(modified_header, arrays))
        with contextlib.suppress(covey.InputError):
            covey.load("policy")
        assert not Path("imported").exists()


@pytest.mark.slow
def test_resume_after_semantic_code_change_requires_changed_code(train, network_file, caplog):
    run = train("jax/CartPole", network=NETWORK_REFERENCE)
    network_file.write_text(f"# a comment\n{NETWORK_SOURCE}\nunused = 1")
    assert covey.resume(run.path, steps=320).summary["exact"]

    network_file.write_text(NETWORK_SOURCE.replace("0.5", "0.6"))
    message = "the code of the network, or the version of Python, has changed .* set changed_code"
    with pytest.raises(covey.InputError, match=message):
        covey.resume(run.path, steps=384)
    with pytest.raises(covey.InputError, match=message):
        train("jax/CartPole", network=NETWORK_REFERENCE, steps=384, out=run.path, resume=True)

    covey.load(run.path, network=NETWORK_REFERENCE)
    assert "The code of the network has changed since" in caplog.text

    resumed = covey.resume(run.path, steps=384, changed_code=True)
    assert resumed.summary["inexact_because"] == ["the code of the network changed"]


def test_resume_with_another_algorithm_raises(train):
    run = train("jax/CartPole", "ppo")
    with pytest.raises(covey.InputError, match="algorithm cannot change in mid-run"):
        covey.resume(run.path, algorithm="impala", steps=512)


@pytest.mark.slow
def test_stored_run_with_python_objects_requires_them_again(train):
    class UserPPO(PPO):
        pass

    run = train("jax/CartPole", UserPPO, epochs=2, **FLAX_MODULES)

    message = r"algorithm .*<UserPPO>.* Pass algorithm="
    for function in (covey.load, covey.resume, covey.evaluate):
        with pytest.raises(covey.InputError, match=message):
            function(run.path)
    with pytest.raises(covey.InputError, match=message):
        covey.train(run.path / "config.toml")
    with pytest.raises(covey.InputError, match=r"Pass network=\.\.\., encoder=\.\.\. again"):
        covey.resume(run.path, algorithm=UserPPO)

    assert covey.resume(run.path, steps=512, algorithm=UserPPO, **FLAX_MODULES).summary["env_steps"] == 512
    assert covey.resume(run, steps=768).summary["exact"]  # a `Run` holds the objects
    assert covey.evaluate(run.path, episodes=1, algorithm=UserPPO, **FLAX_MODULES).episodes == 1


@pytest.mark.slow
def test_flax_network_updates_only_params_collection_and_its_policy_pickles(train):
    policy = train("jax/CartPole", **FLAX_MODULES).policy

    variables = jax.device_get(policy.weights["actor"]["network"]["body"])
    assert (variables["batch_stats/layers_1/var"] == 1).all()
    assert (variables["params/layers_1/scale"] != 1).all()

    unpickled_policy = pickle.loads(cloudpickle.dumps(policy))
    np.testing.assert_array_equal(unpickled_policy(CARTPOLE_OBSERVATIONS), policy(CARTPOLE_OBSERVATIONS))


@pytest.mark.slow
def test_encoder_receives_nested_observation_and_is_trained(train):
    received_values = set()

    def record_values(obs):
        received_values.update(np.unique(obs["image"]), np.unique(obs["token"]))

    class ImageAndTokenEnv(CounterEnv):
        observation_space = spaces.Dict(
            image=spaces.Box(0, 255, (6, 6, 1), np.uint8), token=spaces.Discrete(3, start=7)
        )

        def get_observation(self):
            return {"image": np.full((6, 6, 1), 51, np.uint8), "token": 7 + self.t % 3}

    class Encoder(nn.Module):
        @nn.compact
        def __call__(self, obs):
            jax.debug.callback(record_values, obs)
            image_features = nn.Conv(2, (3, 3))(obs["image"]).reshape(len(obs["image"]), -1)
            return jnp.concatenate([image_features, nn.Embed(3, 4)(obs["token"])], axis=-1)

    params_by_round = []

    def record_params(moment):
        params_by_round.append(flatten_with_paths(moment.policy.weights["actor"]["encoder"]))

    train(ImageAndTokenEnv, encoder=Encoder(), steps=128, callback=record_params)

    # Pixels are scaled to [0, 1], and tokens are shifted to start at 0.
    assert sorted(received_values) == pytest.approx([0, 51 / 255, 1, 2])
    first_params, second_params = params_by_round
    assert first_params
    for path, leaf in first_params.items():
        assert not np.array_equal(leaf, second_params[path]), path
