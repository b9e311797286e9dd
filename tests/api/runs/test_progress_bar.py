"""A run's progress output on a terminal and on a closed pipe."""

import os
import pty
import subprocess
import sys

import pytest

from endless_runs import make_flags
from processes import read_summary

pytestmark = pytest.mark.slow


def make_command(steps):
    flags = make_flags("ppo", steps=steps, workers=0)
    return [sys.executable, "-m", "covey", "train", "ppo", "jax/CartPole", *flags]


def test_progress_on_closed_pipe_does_not_fail_run():
    with subprocess.Popen(make_command(steps=1), stdout=subprocess.PIPE) as driver:
        driver.stdout.close()

    assert driver.returncode == 0
    assert read_summary()["status"] == "done"


def test_progress_on_terminal_updates_one_line():
    master_fd, terminal_fd = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    output = b""

    with subprocess.Popen(make_command(steps=640), stdout=terminal_fd, env=environment):
        os.close(terminal_fd)
        while b"Done" not in output:
            output += os.read(master_fd, 4096)
    os.close(master_fd)

    assert output.count(b"left\r\x1b[2K") > 1  # each update erases the previous one
