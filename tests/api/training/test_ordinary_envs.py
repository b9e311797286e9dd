"""Envs with normalizers, text leaves or side effects, from training to the saved policy."""

import os
from pathlib import Path

import gymnasium
import minari
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces, wrappers

import covey
from covey.config.batch_sizes import resolve_env_sizes
from covey.config.settings import RunSettings
from covey.envs.factory import EnvOptions
from covey.envs.properties import EnvProperties
from covey.experiments.resolver import resolve_experiment
from guessing_envs import ConsumingEnv, GuessEnv, make_seeded_env
from random_policies import make_random_policy


def make_raw_env():
    return GuessEnv(prize=3.0, offset=100.0)


def make_normalized_env():
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(make_raw_env()))


class TextEnv(GuessEnv):
    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Dict(mission=spaces.Text(9), values=self.observation_space)

    def observe(self):
        return {"mission": "guess", "values": super().observe()}


class TupleTextEnv(GuessEnv):
    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Tuple([spaces.Text(9), self.observation_space])

    def observe(self):
        return "guess", super().observe()


def test_normalizers_are_taken_over_with_one_notice(train, caplog):
    run = train(make_normalized_env, normalize_obs=False, eval_every=256)
    evaluation = covey.evaluate(run, make_normalized_env, episodes=10)
    notices = [message for message in caplog.messages if "takes over" in message]

    raw_run = train(make_raw_env, eval_every=256)

    assert len(notices) == 1
    assert "NormalizeObservation and NormalizeReward" in notices[0]
    assert run.summary["params_sha256"] == raw_run.summary["params_sha256"]
    assert run.summary["mean_return"] == raw_run.summary["mean_return"]
    assert run.summary["eval_return"] == raw_run.summary["eval_return"]
    assert evaluation == covey.evaluate(raw_run, make_raw_env, episodes=10)


def test_saved_policy_that_kept_its_normalizers_is_evaluated_behind_them():
    policy = make_random_policy(make_normalized_env, keep_normalizers=True)
    Path("policy.safetensors").write_bytes(policy.to_bytes())

    evaluation = covey.evaluate("policy.safetensors", make_normalized_env, episodes=10)
    warm_start = resolve_experiment("ppo", make_normalized_env, {"init_from": "policy.safetensors"})

    assert any(episode_return % 3 for episode_return in evaluation.returns)
    assert warm_start.env_factory.options.keep_normalizers


def test_format_1_policy_implies_normalizers_and_no_factory_seed():
    policy = covey.load(Path(__file__).parents[2] / "stored_runs/format_1/ppo/run")

    assert policy.env_options == EnvOptions(keep_normalizers=True, pass_seed=False)


@pytest.mark.parametrize("env", [TextEnv, TupleTextEnv])
def test_policy_for_env_with_text_leaf_acts_exports_and_records(env, caplog):
    policy = make_random_policy(env)
    obs, _ = env().reset(seed=0)
    values = obs["values"] if env is TextEnv else obs[1]

    session = onnxruntime.InferenceSession(covey.export(policy, out="policy.onnx"))
    (model_input,) = session.get_inputs()
    dtype = np.float32 if model_input.type == "tensor(float)" else np.float64
    exported_action, *_ = session.run(None, {model_input.name: values[None].astype(dtype)})
    dataset = minari.MinariDataset(Path(covey.record(policy, env, episodes=2), "data"))

    assert "(Text)" in caplog.text
    assert exported_action[0] == policy(obs)
    assert [len(episode.rewards) for episode in dataset] == [5, 5]


def test_obs_keys_that_select_text_leaf_raise():
    with pytest.raises(covey.InputError, match="observation/mission has an unsupported space, Text"):
        resolve_experiment("ppo", TextEnv, {"obs_keys": ["values", "mission"]})


def test_numeric_leaf_with_unsupported_range_needs_obs_keys():
    class IdentifierEnv(TextEnv):
        def __init__(self):
            super().__init__()
            self.observation_space["mission"] = spaces.Discrete(2, start=2**40)

    experiment = resolve_experiment("ppo", IdentifierEnv, {"obs_keys": ["values"]})

    assert list(experiment.algorithm.spaces[0]) == ["values"]
    with pytest.raises(covey.InputError, match=r"observation/mission .* obs_keys"):
        resolve_experiment("ppo", IdentifierEnv, {})


def test_env_that_consumes_its_argument_changes_neither_caller_nor_config(train):
    env_kwargs = {"options": {"prize": 3.0}}

    run = train("guessing_envs:ConsumingEnv", env_kwargs=env_kwargs)

    assert env_kwargs == {"options": {"prize": 3.0}}
    assert run.config["env_kwargs"] == env_kwargs
    assert run.summary["params_sha256"] == train(lambda: GuessEnv(3.0)).summary["params_sha256"]


@pytest.mark.slow
def test_mutable_argument_and_factory_seed_give_one_result_on_any_workers(train):
    def make_env(options, seed):
        options["history"].append(seed)
        return ConsumingEnv({"prize": make_seeded_env(sum(options["history"])).prize})

    env_kwargs = {"options": {"history": []}}

    runs = [train(make_env, env_kwargs=env_kwargs, workers=workers) for workers in (0, 2)]

    assert runs[0].summary["params_sha256"] == runs[1].summary["params_sha256"]


@pytest.mark.parametrize("first_change_step", [0, 30])
def test_relative_paths_keep_their_meaning_when_env_changes_directory(train, tmp_path, first_change_step):
    class WanderingEnv(GuessEnv):
        total_steps = 0

        def __init__(self):
            super().__init__()
            self.change_directory()

        def step(self, action):
            self.total_steps += 1
            self.change_directory()
            return super().step(action)

        def change_directory(self):
            if self.total_steps >= first_change_step:
                os.chdir(tmp_path / "elsewhere")

    Path("elsewhere").mkdir()

    train(WanderingEnv, out="run", callback=lambda moment: Path("callback.txt").touch())
    covey.record("run", WanderingEnv, episodes=2, out="dataset")

    assert sorted(path.name for path in Path().iterdir()) == ["callback.txt", "dataset", "elsewhere", "run"]
    assert list(Path("elsewhere").iterdir()) == []


@pytest.mark.parametrize(
    ("agent_count", "overrides", "expected"),
    [(3, {}, (36, 3)), (5, {}, (40, 2)), (3, {"num_envs": 9}, (9, 3))],
)
def test_prime_instance_count_gets_several_chunks(agent_count, overrides, expected):
    properties = EnvProperties(spaces.Discrete(2), spaces.Discrete(2), agent_count=agent_count)

    assert resolve_env_sizes(RunSettings(**overrides), properties, overrides) == expected


@pytest.mark.slow
def test_minigrid_trains_by_its_id(train):
    policy = train("minigrid:MiniGrid-Empty-5x5-v0").policy
    env = gymnasium.make("MiniGrid-Empty-5x5-v0")

    assert env.action_space.contains(policy(env.reset(seed=0)[0]))
