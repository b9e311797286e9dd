"""The lock that allows one writer per run directory."""

import signal
from pathlib import Path

import pytest

import covey
from covey import InputError, RunError
from covey.core.storage import Directory
from covey.runs import directory_lock
from endless_runs import assert_matches_uninterrupted_run, start_run, wait_for_rounds
from toy_envs import CounterEnv


@pytest.mark.slow
def test_resume_of_live_run_raises_and_leaves_it_exact():
    driver = start_run("ppo", "jax/CartPole", workers=0)
    wait_for_rounds(driver)

    with pytest.raises(InputError, match=rf"live run \(process {driver.process.pid} on"):
        covey.resume("run", quiet=True)

    wait_for_rounds(driver)
    driver.process.send_signal(signal.SIGINT)
    assert driver.wait().exit_status == 130
    assert_matches_uninterrupted_run("ppo", "jax/CartPole")


def test_lock_of_other_machine_holds_until_stale_and_takeover_stops_run(train, monkeypatch):
    monkeypatch.setattr(directory_lock, "_HEARTBEAT_SECONDS", 0.05)
    with monkeypatch.context() as patch:
        patch.setattr(directory_lock, "_get_machine_id", lambda: ["other-host", 0])
        remote_lock = directory_lock.DirectoryLock(Directory("run"))
    with pytest.raises(InputError, match="on other-host"):
        train(CounterEnv, out="run")

    # The lock file remains without a heartbeat, as if its holder had been killed.
    lock_file = Path("run/writer.json")
    remote_content = lock_file.read_bytes()
    remote_lock.release()
    lock_file.write_bytes(remote_content)
    monkeypatch.setattr(directory_lock, "_STALE_TIMEOUT_SECONDS", 0.2)

    class LockOverwritingEnv(CounterEnv):
        def compute_reward(self, action):
            if self.total_steps > 20:
                lock_file.write_bytes(remote_content)
            return 1.0

    with pytest.raises(RunError, match="another run has taken over"):
        train(LockOverwritingEnv, out="run", steps=10**6, checkpoint_every=0)
