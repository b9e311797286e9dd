"""Training on datasets: BC and IQL, and prefilling the replay buffer of DQN and SAC."""

import gzip
import json
import shutil
from pathlib import Path

import jax
import minari
import numpy as np
import pytest

import covey
from covey.config.offline import make_dataset_reader
from covey.config.settings import get_stored_defaults
from covey.core.pytree import tree_concatenate
from covey.experiments.factory import make_coordinator
from covey.experiments.resolver import resolve_experiment
from dataset_files import make_sample_batch, write_jsonl
from processes import PythonProcess
from toy_datasets import CARTPOLE_SPACES, select_expert_action, write_cartpole_dataset

PENDULUM_SPACES = {"observation_space": "Box(-8, 8, (3,))", "action_space": "Box(-2, 2, (1,))"}
MEMORY_SCRIPT = """
import threading

import numpy as np
import psutil
import pyarrow.parquet

import covey.training

obs = pyarrow.FixedSizeListArray.from_arrays(np.zeros(1000 * 1000, np.float32), 1000)
done = np.zeros(1000, bool)
table = pyarrow.table(dict(obs=obs, next_obs=obs, action=done * 1, reward=done * 1.0, done=done))  # 8 MB


def measure_peak_private_bytes(row_group_count):
    with pyarrow.parquet.ParquetWriter("log.parquet", table.schema, use_dictionary=False) as writer:
        for _ in range(row_group_count):
            writer.write_table(table)
    samples = [0]
    finished = threading.Event()

    def sample_memory():
        while not finished.wait(0.01):
            memory = psutil.Process().memory_info()
            samples.append(memory.rss - getattr(memory, "shared", 0))

    threading.Thread(target=sample_memory, daemon=True).start()
    spaces = {"observation_space": "Box(0, 1, (1000,))", "action_space": "Discrete(2)"}
    covey.train("bc", data="log.parquet", steps=200, batch_size=8, hidden=4, quiet=True, **spaces)
    finished.set()
    return max(samples)


baseline_bytes = measure_peak_private_bytes(5)
print((measure_peak_private_bytes(80) - baseline_bytes) / 1e6)
"""


@pytest.fixture
def dataset_path():
    return write_cartpole_dataset()


def get_initial_replay_buffer(algorithm, env, **settings):
    experiment = resolve_experiment(algorithm, env, settings | {"devices": 1})
    return make_coordinator(experiment).source.replay_buffer


def select_swing_up_torque(angle, velocity):
    """Pump energy into the pendulum, and stabilize it with a PD controller once it is nearly upright."""
    energy = 0.5 * velocity**2 + 15 * (np.cos(angle) - 1)
    is_nearly_upright = np.cos(angle) > 0.85
    return np.where(is_nearly_upright, -10 * np.sin(angle) - 2 * velocity, -energy * velocity).clip(-2, 2)


def write_mixed_quality_pendulum_dataset(episode_count=100):
    """Write episodes of a noisy swing-up controller, with its torque negated in 0% to 100% of the steps."""
    rng = np.random.default_rng(0)
    angle = rng.uniform(-np.pi, np.pi, episode_count)
    velocity = rng.uniform(-1, 1, episode_count)
    error_probability = np.linspace(0, 1, episode_count)
    with Path("pendulum.jsonl").open("w") as file:
        for t in range(200):
            obs = np.stack([np.cos(angle), np.sin(angle), velocity], axis=1)
            sign = np.where(rng.random(episode_count) < error_probability, -1, 1)
            noise = rng.normal(0, 0.3, episode_count)
            torque = (sign * select_swing_up_torque(angle, velocity) + noise).clip(-2, 2)
            cost = np.arccos(np.cos(angle)) ** 2 + 0.1 * velocity**2 + 0.001 * torque**2
            velocity = (velocity + 0.05 * (15 * np.sin(angle) + 3 * torque)).clip(-8, 8)
            angle = angle + 0.05 * velocity
            sample_batch = {
                "obs": obs.tolist(),
                "actions": torque[:, None].tolist(),
                "rewards": (-cost).tolist(),
                "new_obs": np.stack([np.cos(angle), np.sin(angle), velocity], axis=1).tolist(),
                "terminateds": [False] * episode_count,
                "truncateds": [t == 199] * episode_count,
            }
            file.write(json.dumps(sample_batch) + "\n")
    return file.name


@pytest.mark.slow
def test_iql_outperforms_bc_on_mixed_quality_dataset(train):
    settings = {
        "data": write_mixed_quality_pendulum_dataset(),
        "steps": 2500,
        "hidden": (64, 64),
        "activation": "relu",
        "eval_every": 10**6,
        "eval_episodes": 100,
    }

    bc_run = train("jax/Pendulum", "bc", **settings)
    iql_run = train("jax/Pendulum", "iql", **settings)

    assert iql_run.summary["eval_return"] > bc_run.summary["eval_return"] + 100


@pytest.mark.parametrize("algorithm", ["bc", pytest.param("iql", marks=pytest.mark.slow)])
def test_offline_run_without_env_resumes_exactly_until_data_changes(train, dataset_path, algorithm):
    settings = {"data": dataset_path, "anneal_steps": 350, **CARTPOLE_SPACES}
    uninterrupted = train(None, algorithm, steps=350, **settings)
    first_part = train(None, algorithm, steps=200, **settings)
    assert uninterrupted.summary["updates"] == 350
    assert uninterrupted.summary["env_steps"] == 350
    assert uninterrupted.summary["env"] is None

    shutil.move(dataset_path, "moved.jsonl")
    resumed = covey.resume(first_part.path, steps=350, data="moved.jsonl", quiet=True)
    assert resumed.summary["params_sha256"] == uninterrupted.summary["params_sha256"]
    assert resumed.summary["exact"]
    assert covey.evaluate(resumed.path, "CartPole-v1", episodes=5).mean_return > 60  # a random policy gets 22

    write_cartpole_dataset("moved.jsonl", episode_count=3)
    resumed = covey.resume(first_part.path, steps=400, quiet=True)
    assert resumed.summary["inexact_because"] == ["the data changed"]


@pytest.mark.parametrize("algorithm", ["bc", pytest.param("iql", marks=pytest.mark.slow)])
def test_offline_run_extended_inside_round_matches_uninterrupted_run(train, dataset_path, algorithm):
    settings = {"data": dataset_path, "anneal_steps": 350, **CARTPOLE_SPACES}
    uninterrupted = train(None, algorithm, steps=350, **settings)
    run = train(None, algorithm, steps=130, **settings)  # a round has 100 updates

    for steps in (170, 170, 350):
        run = covey.resume(run.path, steps=steps, quiet=True)

    assert run.summary["params_sha256"] == uninterrupted.summary["params_sha256"]
    assert run.summary["updates"] == 350
    assert run.summary["exact"]


def test_format_1_checkpoint_extended_inside_round_is_inexact(dataset_path):
    experiment = resolve_experiment("bc", None, {"data": dataset_path, "steps": 350, **CARTPOLE_SPACES})
    source = make_coordinator(experiment).source
    record, _ = source.snapshot(None)

    source.restore({"done": 130, "data": record["data"], "mishaps": record["mishaps"]}, None)

    assert source.fault_stats.inexact_because == ["it was extended from a checkpoint inside a round"]


def read_experiment_dataset(algorithm, env, settings):
    experiment = resolve_experiment(algorithm, env, settings)
    reader = make_dataset_reader(experiment.run_settings, experiment.algorithm, experiment.env_properties)
    return tree_concatenate([batch.transitions for batch in reader.read_batches(experiment.algorithm.spaces)])


@pytest.fixture
def old_rllib_path():
    """Two Pendulum episodes, whose `dones` are at its time limit."""
    obs = [[1.0, 0.0, 0.0]] * 200
    columns = {"obs": obs, "new_obs": obs, "actions": [[0.5]] * 200, "rewards": [-1.0] * 200}
    return write_jsonl([make_sample_batch(**columns, dones=[False] * 199 + [True])] * 2)


@pytest.mark.parametrize(("algorithm", "env"), [("iql", "Pendulum-v1"), ("sac", "jax/Pendulum")])
def test_dones_at_time_limit_of_env_are_truncations(old_rllib_path, algorithm, env):
    transitions = read_experiment_dataset(algorithm, env, {"data": old_rllib_path, "data_actions": "env"})

    assert not transitions.terminated.any()
    assert np.flatnonzero(transitions.truncated).tolist() == [199, 399]


def test_dones_without_env_need_time_limit_except_for_bc(old_rllib_path):
    settings = {"data": old_rllib_path, "data_actions": "env", **PENDULUM_SPACES}

    with pytest.raises(covey.InputError, match=r"has 200 steps.*Set data_time_limit"):
        read_experiment_dataset("iql", None, settings)
    assert not read_experiment_dataset("iql", None, settings | {"data_time_limit": 200}).terminated.any()
    assert read_experiment_dataset("iql", None, settings | {"data_time_limit": 0}).terminated.sum() == 2
    assert len(read_experiment_dataset("bc", None, settings).reward) == 400


def test_format_1_config_reads_dataset_as_it_did(old_rllib_path):
    settings = get_stored_defaults() | {"data": old_rllib_path}
    settings = {name: value for name, value in settings.items() if name.startswith("data")}

    transitions = read_experiment_dataset("iql", "Pendulum-v1", settings)

    assert transitions.terminated.sum() == 2
    assert set(transitions.action.ravel()) == {0.25}


@pytest.mark.slow
def test_iql_on_four_devices_matches_one_device(train, dataset_path):
    settings = {"data": dataset_path, "steps": 20, **CARTPOLE_SPACES}
    expected_weights = train(None, "iql", devices=1, **settings).policy.weights

    weights = train(None, "iql", devices=4, **settings).policy.weights

    for leaf, expected in zip(jax.tree.leaves(weights), jax.tree.leaves(expected_weights), strict=True):
        np.testing.assert_allclose(leaf, expected, rtol=1e-2, atol=1e-4)


@pytest.mark.slow
def test_offline_run_memory_does_not_grow_with_dataset():
    process = PythonProcess("-c", MEMORY_SCRIPT).wait()

    assert process.exit_status == 0, process.stderr
    assert float(process.stdout) < 200  # additional MB, for 600 MB of additional rows


def test_gzipped_toml_resolves_data_relative_to_its_directory():
    Path("configs").mkdir()
    dataset_path = Path(write_cartpole_dataset("configs/log.jsonl")).absolute()
    lines = [
        'algorithm = "bc"',
        'env = "CartPole-v1"',
        'data = "log.jsonl"',
        "steps = 10",
        "learning_rate = 1",
        "hidden = []",
    ]
    text_with_bom_and_crlf = "\ufeff" + "\r\n\r\n".join(lines)
    Path("configs/bc.toml.gz").write_bytes(gzip.compress(text_with_bom_and_crlf.encode()))

    run = covey.train("configs/bc.toml.gz", eval_every=10, devices=1, quiet=True)

    assert run.config["data"] == str(dataset_path)


def test_deeply_nested_toml_is_rejected():
    Path("nested.toml").write_text("hidden = " + "[" * 10**5)

    with pytest.raises(covey.InputError, match="nested too deeply"):
        covey.train("nested.toml")


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "message"),
    [
        ("bc", "CartPole-v1", {"data": None}, "--data PATH"),
        ("bc", None, {"action_space": "Discrete(2)"}, "Name an env, or set observation_space, as"),
        ("bc", None, CARTPOLE_SPACES | {"action_space": "__import__('os').mkdir('run')"}, "must be a space"),
        ("bc", None, CARTPOLE_SPACES | {"eval_every": 10}, "no env to evaluate"),
        ("bc", "CartPole-v1", CARTPOLE_SPACES, "for a dataset without an env"),
        ("bc", "Acrobot-v1", {}, r"line 1: obs has shape \(4,\), but its space has shape \(6,\)"),
        ("iql", "CartPole-v1", {"clip_rewards": True}, "clip_rewards applies to env steps"),
        ("ppo", "CartPole-v1", {}, "only from its own actions"),
        ("dqn", None, {}, "name the env"),
        ("dqn", "CartPole-v1", {"replay_capacity": 300}, "does not fit in the replay buffer"),
    ],
)
def test_invalid_dataset_settings_fail_before_run_directory_exists(
    train, dataset_path, algorithm, env, settings, message
):
    with pytest.raises(covey.InputError, match=message):
        train(env, algorithm, **{"data": dataset_path, "out": "run"} | settings)

    assert not Path("run").exists()


def test_dataset_prefills_replay_buffer_with_n_step_transitions(dataset_path):
    row_count = len(Path(dataset_path).read_text().splitlines())

    replay_buffer = get_initial_replay_buffer(
        "dqn", "CartPole-v1", data=dataset_path, n_step=3, priority_exponent=0.5
    )

    transitions = replay_buffer.sample(2000, np.random.default_rng(0)).transitions
    assert len(replay_buffer) == row_count + 20  # each episode has a row for its final observation
    assert set(transitions.duration) == {1, 2, 3}
    assert transitions.action.tolist() == [select_expert_action(obs) for obs in transitions.obs]


@pytest.mark.slow
def test_dataset_counts_towards_warm_up_and_run_resumes_exactly(train, dataset_path):
    settings = {
        "data": dataset_path,
        "warm_up": 100,
        "n_step": 3,
        "priority_exponent": 0.5,
        "anneal_steps": 256,
    }
    uninterrupted = train("CartPole-v1", "dqn", steps=256, **settings)
    first_half = train("CartPole-v1", "dqn", steps=128, **settings)

    resumed = covey.resume(first_half, steps=256, quiet=True)

    assert uninterrupted.summary["updates"] == 256 / 4
    assert resumed.summary["params_sha256"] == uninterrupted.summary["params_sha256"]


@pytest.mark.slow
def test_recorded_actions_are_normalized_in_sac_replay_buffer(train):
    dataset_path = covey.record(train("jax/Pendulum", "sac"), "Pendulum-v1", episodes=1, sample=True)
    (episode,) = minari.MinariDataset(f"{dataset_path}/data")

    replay_buffer = get_initial_replay_buffer("sac", "Pendulum-v1", data=dataset_path)

    transitions = replay_buffer.sample(50, np.random.default_rng(0)).transitions
    assert set(2 * transitions.action[:, 0]) <= set(episode.actions[:, 0])  # the env's bounds are ±2
