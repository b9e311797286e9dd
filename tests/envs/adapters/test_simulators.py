"""The adapters for gymnax, Brax and MuJoCo Playground. Only `make test-simulators` installs those."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import covey
from counting_algorithm import collect_rollout
from covey.envs import EnvFactory
from covey.envs.adapters import Brax
from covey.envs.probing import probe_env


@pytest.fixture
def gymnax():
    return pytest.importorskip("gymnax")


@pytest.fixture
def brax_envs():
    return pytest.importorskip("brax.envs")


@pytest.fixture
def playground():
    return pytest.importorskip("mujoco_playground")


@pytest.mark.slow
def test_gymnax_registered_envs_are_traceable(gymnax):
    for name in sorted(set(gymnax.registered_envs) - {"MNISTBandit-bsuite"}):  # which downloads a dataset
        assert probe_env(EnvFactory(f"gymnax/{name}")).is_jax, name


def test_gymnax_time_limit_truncates_and_keeps_final_observation(gymnax):
    rollout = collect_rollout("gymnax/Pendulum-v1", chunk_size=2, rollout_steps=7, max_steps_in_episode=3)

    assert rollout.truncated[:, 0].tolist() == [False, False, True, False, False, True, False]
    assert not rollout.terminated.any()
    is_consecutive = (rollout.next_obs[:-1] == rollout.obs[1:]).all(-1)
    np.testing.assert_array_equal(is_consecutive, ~rollout.truncated[:-1])


def test_gymnax_env_and_params_pair_steps_like_library(gymnax):
    library_env, params = gymnax.make("Breakout-MinAtar")
    env = EnvFactory(lambda: (library_env, params)).make_env()

    @jax.jit
    def step_both_envs(key):
        state, _ = env.reset(key)
        _, library_state = library_env.reset(key)
        expected_obs, _, expected_reward, *_ = library_env.step(key, library_state, 1)
        return env.step(state, 1, key), expected_obs, expected_reward

    step, expected_obs, expected_reward = step_both_envs(jax.random.key(0))

    np.testing.assert_array_equal(step.obs, expected_obs, strict=True)
    np.testing.assert_array_equal(step.reward, expected_reward, strict=True)


@pytest.mark.slow
def test_gymnax_cartpole_is_solved_by_ppo(gymnax):
    run = covey.train("ppo", "gymnax/CartPole-v1", steps=200_000, devices=1, quiet=True)

    assert covey.evaluate(run.path, quiet=True).mean_return > 400


@pytest.mark.slow
def test_gymnax_pendulum_gives_apg_nonzero_gradient(gymnax, train):
    assert train("gymnax/Pendulum-v1", "apg").metrics[-1]["grad_norm"] > 0


def test_gymnax_misspelled_parameter_gets_suggestion(gymnax):
    with pytest.raises(covey.InputError, match="Did you mean 'gravity'"):
        EnvFactory("gymnax/CartPole-v1", {"gravty": 1}).make_env()


def test_brax_misspelled_name_gets_suggestion(brax_envs):
    with pytest.raises(covey.InputError, match="Did you mean 'halfcheetah'"):
        EnvFactory("brax/half_cheetah").make_env()


@pytest.mark.slow
def test_brax_episodes_have_distinct_initial_states(brax_envs):
    rollout = collect_rollout(
        "brax/inverted_pendulum", chunk_size=2, rollout_steps=9, max_episode_steps=3, backend="positional"
    )

    assert rollout.done[2::3].all()
    initial_obs = rollout.obs[::3].reshape(6, -1)
    assert len(np.unique(initial_obs, axis=0)) == 6
    assert (rollout.reward == 1).all()
    assert not (rollout.next_obs[2] == rollout.obs[3]).all()


def test_brax_action_repeat_stops_at_termination(brax_envs):
    class SixStepEnv(brax_envs.fast.Fast):
        def step(self, state, action):
            return state.replace(obs=state.obs + 1, reward=jnp.float32(1), done=(state.obs[0] >= 5) * 1.0)

    rollout = collect_rollout(Brax(SixStepEnv(), action_repeat=4), rollout_steps=3)

    assert rollout.reward[:, 0].tolist() == [4, 2, 4]
    assert rollout.terminated[:, 0].tolist() == [False, True, False]


def test_brax_auto_reset_wrapper_is_rejected(brax_envs):
    with pytest.raises(covey.InputError, match="wrapped in AutoResetWrapper"):
        EnvFactory(lambda: brax_envs.create("fast")).make_env()


def test_brax_unpickled_env_has_same_rollout(brax_envs):
    env = Brax(brax_envs.fast.Fast(), max_episode_steps=2, action_repeat=3)
    expected = collect_rollout(env, rollout_steps=3)

    rollout = collect_rollout(pickle.loads(pickle.dumps(env)), rollout_steps=3)

    assert rollout.truncated[:, 0].tolist() == [False, True, False]
    np.testing.assert_equal(rollout, expected)


@pytest.mark.slow
def test_brax_constant_reward_is_rejected_by_apg(brax_envs, train):
    with pytest.raises(covey.InputError, match="is not differentiable: "):
        train("brax/inverted_pendulum", "apg")


@pytest.mark.slow
def test_playground_run_applies_time_limit_and_resumes_exactly(playground, train):
    settings = {"env_kwargs": {"episode_length": 20}, "anneal_steps": 256}
    uninterrupted = train("playground/PendulumSwingup", steps=256, **settings)
    first_half = train("playground/PendulumSwingup", steps=128, **settings)

    resumed = covey.resume(first_half.path, steps=256, quiet=True)

    assert uninterrupted.metrics[-1]["mean_length"] == 20
    assert resumed.summary["params_sha256"] == uninterrupted.summary["params_sha256"]


def test_playground_unpickled_env_keeps_class_and_label(playground):
    env = EnvFactory("playground/PendulumSwingup", {"episode_length": 20}).make_env()

    unpickled_factory = pickle.loads(pickle.dumps(EnvFactory(env)))

    assert unpickled_factory.label == "Playground"
    assert type(unpickled_factory.env) is type(env)
    assert unpickled_factory.env.max_episode_steps == 20
    assert unpickled_factory.env.observation_space == env.observation_space


def test_playground_missing_menagerie_is_not_downloaded(playground):
    if pytest.importorskip("mujoco_playground._src.mjx_env").MENAGERIE_PATH.exists():
        pytest.skip("the MuJoCo Menagerie is installed")

    with pytest.raises(covey.InputError, match="MuJoCo Menagerie, which Covey does not download"):
        EnvFactory("playground/Go1Getup").make_env()
