import gymnasium
import pytest

import covey
from random_policies import make_random_policy
from toy_envs import CounterEnv


class FixedSeedWrapper(gymnasium.Wrapper):
    def reset(self, **_):
        return self.env.reset(seed=5)


@pytest.fixture(scope="module")
def counter_policy():
    return make_random_policy(CounterEnv)


@pytest.fixture(scope="module")
def pendulum_policy():
    return make_random_policy("Pendulum-v1")


def test_evaluate_with_unequal_episode_lengths_weights_envs_equally(counter_policy):
    def make_env(env_index):
        return CounterEnv(max_steps=99 if env_index % 2 else 1)

    evaluation = covey.evaluate(counter_policy, make_env, episodes=20)

    assert evaluation.episodes == 20
    assert evaluation.mean_return == 50
    assert evaluation.std_return == 49
    assert evaluation.mean_length == 50


def test_evaluate_with_odd_episode_count_runs_exactly_that_many(counter_policy):
    assert covey.evaluate(counter_policy, CounterEnv, episodes=7).returns == [3] * 7


@pytest.mark.slow
def test_evaluate_truncates_endless_episodes_at_max_steps(train):
    evaluation = covey.evaluate(train(CounterEnv), env_kwargs={"max_steps": 10**9}, episodes=2, max_steps=70)

    assert evaluation.returns == [70, 70]
    assert evaluation.unfinished == 2


@pytest.mark.slow
def test_evaluate_on_ray_workers_matches_in_process_result(pendulum_policy):
    in_process = covey.evaluate(pendulum_policy, "Pendulum-v1", episodes=10)
    on_workers = covey.evaluate(pendulum_policy, "Pendulum-v1", episodes=10, workers=2)

    assert on_workers == in_process


def test_evaluate_with_other_seed_gives_other_returns(pendulum_policy):
    default_seed = covey.evaluate(pendulum_policy, "Pendulum-v1", episodes=10)
    other_seed = covey.evaluate(pendulum_policy, "Pendulum-v1", episodes=10, seed=1)

    assert set(default_seed.returns).isdisjoint(other_seed.returns)


def test_evaluate_matches_manual_episode(pendulum_policy):
    def make_env():
        return FixedSeedWrapper(gymnasium.make("Pendulum-v1"))

    env = make_env()
    obs, _ = env.reset()
    expected_return = 0.0
    for _ in range(200):
        obs, reward, *_ = env.step(pendulum_policy(obs))
        expected_return += reward

    evaluation = covey.evaluate(pendulum_policy, make_env, episodes=1)

    assert evaluation.mean_return == pytest.approx(expected_return, rel=1e-4)


def test_evaluate_in_env_with_other_spaces_raises():
    with pytest.raises(covey.InputError, match="but the policy needs"):
        covey.evaluate(make_random_policy("CartPole-v1"), "Acrobot-v1")


@pytest.mark.slow
def test_evaluate_with_env_index_factory_uses_training_env_count(train):
    run = train(lambda env_index: CounterEnv(max_steps=[1, 2, 3, 10][env_index]))

    assert covey.evaluate(run).mean_return == 4


@pytest.mark.slow
def test_evaluate_restores_env_kwargs_only_for_training_env(train):
    # TOML has no null, so the None must not prevent the other argument from being stored.
    run = train("Pendulum-v1", env_kwargs={"render_mode": None, "max_episode_steps": 6})

    assert covey.evaluate(run.path, episodes=2).mean_length == 6
    assert covey.evaluate(run.path, "Pendulum-v1", episodes=2).mean_length == 6
    assert covey.evaluate(run.path, "jax/Pendulum", episodes=2).mean_length == 200
