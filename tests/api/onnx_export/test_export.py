"""An exported model gives the policy's actions, in a process that can import neither JAX nor Ray."""

import pickle
from pathlib import Path

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium import spaces

import covey
from covey.cli.commands import main
from covey.core.pytree import flatten_with_paths
from processes import PythonProcess
from random_policies import make_random_policy
from toy_envs import CounterEnv
from toy_tasks import JaxMaskedChoiceEnv, JaxRecallEnv, MaskedChoiceEnv, make_taxi_env

BATCH_SIZE = 37
ISOLATED_INFERENCE_SCRIPT = """
import pathlib, pickle, sys
sys.modules.update(dict.fromkeys(["jax", "jaxlib", "ray", "covey", "gymnasium", "onnx"]))
import onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
outputs = session.run(None, pickle.loads(pathlib.Path("inputs").read_bytes()))
names = [output.name for output in session.get_outputs()]
pathlib.Path("outputs").write_bytes(pickle.dumps(dict(zip(names, outputs))))
"""

OFFSET_BOX = spaces.Box(990, 1010, (3,), np.float64)
OFFSET_BOX_STATISTICS = (1000, 33)  # mean and variance
OFFSET_DISCRETE = spaces.Discrete(5, start=-1)
NESTED_OBSERVATION_SPACE = spaces.Dict(
    b=spaces.Tuple([spaces.Discrete(3, start=4), spaces.MultiBinary(2)]),
    a=spaces.MultiDiscrete([[2], [3]]),
    image=spaces.Box(0, 255, (8, 8), np.uint8),
    x=OFFSET_BOX,
)
ENTITY_OBSERVATION_SPACE = spaces.Dict(entities=spaces.Box(-1, 1, (5, 2)), kind=spaces.Discrete(4))
MIXED_ACTION_SPACE = spaces.Dict(
    narrow=spaces.Box(-0.1, 0.1, (2,), np.float64),
    unbounded=spaces.Box(np.float32([300, 0, -np.inf]), np.float32([500, np.inf, np.inf])),
    integer=spaces.Box(-3, 3, (), np.int16),
    choices=spaces.MultiDiscrete([2, 4], start=[5, -2]),
    bits=spaces.MultiBinary(3),
)
EQUINOX_NETWORK = (
    lambda key, x: eqx.nn.MLP(3, 8, 8, 1, jax.nn.silu, key=key),
    lambda model, x: jax.vmap(model)(x),
)


class AttentionEncoder(nn.Module):
    @nn.compact
    def __call__(self, obs):
        tokens = nn.LayerNorm()(nn.Dense(8)(obs["entities"])) + nn.Embed(4, 8)(obs["kind"])[:, None]
        return nn.gelu(nn.MultiHeadDotProductAttention(2)(tokens)).mean(1)


def make_env_class(observation_space, action_space):
    class SamplingEnv(CounterEnv):
        def get_observation(self):
            return self.observation_space.sample()

    observation_space.seed(0)
    SamplingEnv.observation_space = observation_space
    SamplingEnv.action_space = action_space
    return SamplingEnv


def sample_batch(space):
    samples = [space.sample() for _ in range(BATCH_SIZE)]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *samples)


def run_isolated_model(model_path, inputs):
    onnx.checker.check_model(model_path, full_check=True)
    Path("inputs").write_bytes(pickle.dumps(inputs))
    process = PythonProcess("-c", ISOLATED_INFERENCE_SCRIPT, model_path).wait()
    assert process.exit_status == 0, process.stderr
    return pickle.loads(Path("outputs").read_bytes())


def assert_model_matches_policy(model_path, policy, observation_space, action_space):
    obs = sample_batch(observation_space)
    actual = run_isolated_model(model_path, flatten_with_paths({"observation": obs}))
    expected = flatten_with_paths({"action": policy(obs)})
    assert actual.keys() == expected.keys()
    assert any(len(np.unique(leaf, axis=0)) > 1 for leaf in actual.values()), "the action is constant"
    for name, leaf in expected.items():
        np.testing.assert_allclose(actual[name], leaf, rtol=2e-4, atol=2e-4, strict=True)
    for action in policy.action_transform.layout.iterate_rows(list(actual.values())):
        assert action in action_space


@pytest.mark.slow
def test_export_of_trained_run_to_new_directory_matches_policy(train):
    run = train("Pendulum-v1")

    model_path = covey.export(run, out="new_directory/model.onnx")

    assert Path(model_path).samefile("new_directory/model.onnx")
    assert_model_matches_policy(model_path, run.policy, run.policy.observation_space, run.policy.action_space)


@pytest.mark.parametrize(
    ("algorithm", "observation_space", "action_space", "settings"),
    [
        pytest.param("dqn", spaces.Box(0, 255, (2, 44, 40), np.uint8), OFFSET_DISCRETE, {}, id="dqn-cnn"),
        pytest.param(
            "sac",
            OFFSET_BOX,
            spaces.Box(-2, 5, (2, 2)),
            {"obs_statistics": {"": OFFSET_BOX_STATISTICS}},
            id="sac-mlp",
        ),
        pytest.param(
            "ppo",
            NESTED_OBSERVATION_SPACE,
            MIXED_ACTION_SPACE,
            {"obs_statistics": {"x": OFFSET_BOX_STATISTICS}},
            id="ppo-nested",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "impala",
            OFFSET_BOX,
            OFFSET_DISCRETE,
            {"obs_statistics": {"": OFFSET_BOX_STATISTICS}, "network": EQUINOX_NETWORK},
            id="impala-equinox",
        ),
        pytest.param(
            "ppo",
            ENTITY_OBSERVATION_SPACE,
            MIXED_ACTION_SPACE,
            {"encoder": AttentionEncoder()},
            id="ppo-flax",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_export_matches_policy(algorithm, observation_space, action_space, settings):
    policy = make_random_policy(make_env_class(observation_space, action_space), algorithm, **settings)

    assert_model_matches_policy(covey.export(policy), policy, observation_space, action_space)


@pytest.mark.slow
def test_export_of_recurrent_policy_takes_carry_and_episode_starts():
    policy = make_random_policy(JaxRecallEnv, recurrent=True, carry_size=8)
    session = onnxruntime.InferenceSession(covey.export(policy))
    rng = np.random.default_rng(0)
    carry = np.ones((BATCH_SIZE, 8), np.float32)
    episode_start = np.ones(BATCH_SIZE, bool)
    selected_actions = set()

    for _ in range(12):
        obs = rng.normal(size=(BATCH_SIZE, 2)).astype(np.float32)
        policy.reset(episode_start)
        inputs = {"observation": obs, "carry": carry, "episode_start": episode_start}
        action, carry = session.run(None, inputs)
        np.testing.assert_array_equal(action, policy(obs))
        np.testing.assert_allclose(carry, policy.carry, atol=1e-5)
        episode_start = rng.random(BATCH_SIZE) < 0.2
        selected_actions.update(action)

    assert selected_actions == {0, 1}


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_export_command_with_mask_in_info_selects_only_legal_actions(algorithm):
    policy_path = Path("run/checkpoints/policy.safetensors")
    policy_path.parent.mkdir(parents=True)
    policy_path.write_bytes(make_random_policy(make_taxi_env, algorithm).to_bytes())
    rng = np.random.default_rng(0)
    rows = np.arange(BATCH_SIZE)
    mask = (rng.random((BATCH_SIZE, 6)) < 0.3).astype(np.int8)
    mask[rows, rng.integers(6, size=BATCH_SIZE)] = 1
    obs = rng.integers(500, size=BATCH_SIZE)
    inputs = {"observation": obs, "action_mask": mask}

    assert main(["export", "run"]) == 0

    action = run_isolated_model("run/policy.onnx", inputs)["action"]
    assert mask[rows, action].all()
    np.testing.assert_array_equal(action, covey.load("run")(obs, {"action_mask": mask}))
    mask[5] = 0
    with pytest.raises(Exception, match="a row has no legal action"):
        onnxruntime.InferenceSession("run/policy.onnx").run(None, inputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "action_mask", "mask_key"),
    [(MaskedChoiceEnv, "legal", "legal"), (JaxMaskedChoiceEnv, "auto", "action_mask")],
)
def test_export_with_mask_in_observation_matches_policy(env, action_mask, mask_key):
    policy = make_random_policy(env, action_mask=action_mask)
    obs = sample_batch(env.observation_space)
    obs[mask_key][:, [1, -1]] = 1  # so that every choice has a legal action

    actual = run_isolated_model(covey.export(policy), flatten_with_paths({"observation": obs}))

    for name, leaf in flatten_with_paths({"action": policy(obs)}).items():
        np.testing.assert_allclose(actual[name], leaf, atol=1e-5)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ((lambda *_: (), lambda _, x: jnp.sort(x)), "it uses JAX's sort, which has no conversion to ONNX"),
        (nn.Dense(4, dtype=jnp.bfloat16), "in bfloat16"),
    ],
    ids=["sort", "bfloat16"],
)
def test_export_with_unsupported_operation_names_it(network, message):
    policy = make_random_policy("CartPole-v1", network=network)

    with pytest.raises(covey.InputError, match=message):
        covey.export(policy)


def test_export_to_other_file_type_is_rejected():
    with pytest.raises(covey.InputError, match=r"ends in \.onnx"):
        covey.export(make_random_policy(CounterEnv), out="run/checkpoints/policy.safetensors")
