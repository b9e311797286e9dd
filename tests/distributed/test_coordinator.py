import pytest
from gymnasium.vector import AutoresetMode

from counting_algorithm import make_coordinator, make_counting_runner
from covey.distributed.interfaces import TrainingSchedule
from covey.learners import Learner, Replay
from toy_envs import CounterEnv, JaxCounterEnv, make_counter_vector_env

STEPS_PER_ROUND = 32  # with the defaults of `run_coordinator`


def run_coordinator(env, total_steps, lag=0, chunk_count=2, device_count=1, **runner_options):
    """Run the counting algorithm to its end. Return the coordinator, and the metrics of each round."""
    runner = make_counting_runner(env, chunk_size=2, **runner_options)
    learner = Learner(runner.policy, seed=0, device_count=device_count)
    coordinator = make_coordinator(runner, learner, TrainingSchedule(chunk_count, total_steps, lag))
    with coordinator.run(worker_count=0) as rounds:
        return coordinator, [result.metrics for result in rounds]


def get_column(metrics, name):
    return [row[name] for row in metrics]


@pytest.mark.parametrize("env", [CounterEnv, JaxCounterEnv])
@pytest.mark.parametrize(("lag", "device_count"), [(0, 1), (1, 1), (3, 4)])
def test_coordinator_round_r_acts_with_weights_of_round_r_minus_lag(env, lag, device_count):
    total_steps = 6 * STEPS_PER_ROUND - 1
    coordinator, metrics = run_coordinator(env, total_steps, lag, device_count=device_count)
    expected_versions = [max(index - lag, 0) for index in range(6)]
    expected_progress = [index * STEPS_PER_ROUND / total_steps for index in range(6)]
    assert get_column(metrics, "oldest_version") == expected_versions
    assert get_column(metrics, "newest_version") == expected_versions
    assert get_column(metrics, "progress") == pytest.approx(expected_progress)
    assert get_column(metrics, "row_count") == [STEPS_PER_ROUND] * 6
    assert coordinator.env_steps == 192


@pytest.mark.parametrize("lag", [0, 2])
def test_coordinator_replay_batch_has_all_earlier_rounds_and_no_later_ones(lag):
    replay = Replay(0.25, batch_size=200, capacity=1000)
    coordinator, metrics = run_coordinator(CounterEnv, 6 * STEPS_PER_ROUND, lag, reads=replay)
    assert get_column(metrics, "oldest_version") == [0] * 6
    assert get_column(metrics, "newest_version") == [max(index - lag, 0) for index in range(6)]
    assert get_column(metrics, "row_count") == [1600] * 6
    assert coordinator.update_count == 48


@pytest.mark.parametrize(("replay_ratio", "update_count"), [(2, 512), (0.25, 64), (1 / 64, 4), (0.3, 76)])
def test_coordinator_update_count_is_replay_ratio_times_steps_after_warm_up(replay_ratio, update_count):
    replay = Replay(replay_ratio, batch_size=4, capacity=99, warm_up=64)
    coordinator, _ = run_coordinator(CounterEnv, total_steps=320, reads=replay)
    assert coordinator.update_count == update_count  # 0.3 × 256 = 76.8 is rounded down


def test_coordinator_autoreset_steps_are_neither_stored_nor_counted():
    coordinator, metrics = run_coordinator(
        make_counter_vector_env,
        total_steps=45,
        chunk_count=1,
        rollout_steps=12,
        reads=Replay(0.05, batch_size=500, capacity=100),
        autoreset_mode=AutoresetMode.NEXT_STEP,
    )
    assert coordinator.round_count == 3
    assert coordinator.env_steps == 3 * (8 + 9)
    assert coordinator.update_count == 2
    assert metrics[-1]["next_obs_error"] == 0  # a stored reset step would go from 2 or 3 to 0


def test_coordinator_step_count_is_exact_beyond_32_bits():
    runner = make_counting_runner(CounterEnv, chunk_size=1, rollout_steps=3)
    schedule = TrainingSchedule(chunk_count=1, total_steps=2**33 + 5)
    coordinator = make_coordinator(runner, Learner(runner.policy, seed=0), schedule)
    coordinator.env_steps = 2**33
    with coordinator.run(worker_count=0) as rounds:
        assert len(list(rounds)) == 2
    assert coordinator.env_steps == 2**33 + 6
