import bdb

import pytest

from covey import EnvError
from covey.core.errors import TimeoutInterrupt, WorkerLostError
from covey.distributed.workers.error_origin import WorkerTraceback, find_error_origin
from covey.distributed.workers.retry_policy import RetryPolicy
from covey.distributed.workers.watchdog import Timeout


def make_env_error(message, cause_type=OSError, step=None):
    """Return an `EnvError` whose cause was raised at the same source line in every call."""
    error = EnvError(message)
    error.step = step
    try:
        raise cause_type
    except BaseException as cause:
        error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("rollout_timeout", "slowest_seconds", "load_factor", "startup_seconds", "rollout_seconds"),
    [
        (None, 0, 1, 900, 60),
        (None, 20, 1, 900, 200),
        (None, 50, 2, 1000, 500),
        (7, 20, 1, 900, 7),
        (400, 20, 3, 1200, 1200),
    ],
)
def test_get_timeout_follows_setting_or_slowest_rollout(
    rollout_timeout, slowest_seconds, load_factor, startup_seconds, rollout_seconds
):
    policy = RetryPolicy(rollout_timeout=rollout_timeout)
    policy.record_success(slowest_seconds)
    policy.record_success(0)
    assert policy.get_timeout(True, load_factor) == Timeout(startup_seconds, "startup_timeout")
    assert policy.get_timeout(False, load_factor) == Timeout(rollout_seconds, "rollout_timeout")


def test_retry_policy_counts_consecutive_failures_by_chunk():
    policy = RetryPolicy(max_restarts=1)
    policy.record_failure_or_raise([0, 1], WorkerLostError("worker 0 died"))
    policy.record_failure_or_raise([2, 3], WorkerLostError("worker 1 died"))
    with pytest.raises(WorkerLostError, match=r"worker 2 died \(consecutive failure 2; max_restarts is 1\)"):
        policy.record_failure_or_raise([1, 4], WorkerLostError("worker 2 died"))


def test_retry_policy_same_line_and_step_twice_without_success_raises_whatever_the_message():
    policy = RetryPolicy()
    policy.record_failure_or_raise([0], make_env_error("in process 1", step=5))
    policy.record_success(1)
    policy.record_failure_or_raise([0], make_env_error("in process 2", step=5))
    policy.record_failure_or_raise([0], make_env_error("in process 2", step=6))
    policy.record_failure_or_raise([1], make_env_error("in process 2", step=5))
    with pytest.raises(EnvError, match=r"^in process 3$"):
        policy.record_failure_or_raise([0], make_env_error("in process 3", step=5))


def test_retry_policy_errors_from_one_source_line_accumulate_across_successes():
    policy = RetryPolicy(max_restarts=2)
    for step in range(2):
        policy.record_failure_or_raise([0], make_env_error(f"at step {step}"))
        policy.record_success(1)
    with pytest.raises(EnvError, match=r"^at step 2$"):
        policy.record_failure_or_raise([0], make_env_error("at step 2"))


def test_retry_policy_timeouts_do_not_accumulate_across_successes():
    policy = RetryPolicy(max_restarts=1)
    for _ in range(3):
        policy.record_failure_or_raise([0], make_env_error("timed out", TimeoutInterrupt))
        policy.record_success(1)


@pytest.mark.parametrize("error", [EnvError("invalid reward"), make_env_error("debugger quit", bdb.BdbQuit)])
def test_retry_policy_failed_validation_or_debugger_quit_is_not_retried(error):
    with pytest.raises(EnvError) as raised:
        RetryPolicy().record_failure_or_raise([0], error)
    assert raised.value is error


def test_find_error_origin_of_remote_error_is_that_found_on_worker():
    origin = find_error_origin(make_env_error("on the worker"))
    remote_error = EnvError("on the driver")
    remote_error.__cause__ = WorkerTraceback("the traceback", origin)
    assert origin.source_line[2] == "make_env_error"
    assert find_error_origin(remote_error) == origin
