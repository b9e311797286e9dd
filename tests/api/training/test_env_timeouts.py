"""Timeouts of envs that block in the driver's own process."""

import time

import pytest

from covey import EnvError
from endless_runs import start_run
from fault_envs import DeadlockEnv
from processes import get_reference
from toy_envs import CounterEnv


def test_env_blocked_in_reset_exceeds_startup_timeout(train):
    class BlockingResetEnv(CounterEnv):
        def get_observation(self):
            time.sleep(100)

    with pytest.raises(EnvError, match=r"timed out in reset.*increase startup_timeout"):
        train(BlockingResetEnv, startup_timeout=0.5)


def test_env_blocked_in_step_exceeds_rollout_timeout(train):
    class BlockingStepEnv(CounterEnv):
        def compute_reward(self, action):
            if self.total_steps > 40:
                time.sleep(100)
            return 1.0

    with pytest.raises(EnvError, match=r"timed out at its step 41.*increase rollout_timeout"):
        train(BlockingStepEnv, rollout_timeout=0.5)


@pytest.mark.slow
def test_env_blocked_in_native_code_ends_process_with_its_stack():
    driver = start_run("ppo", get_reference(DeadlockEnv), workers=0, rollout_timeout=0.5).wait()

    assert driver.exit_status == 1
    assert "pthread_mutex_lock" in driver.stderr
    assert "blocked in native code" in driver.stderr
