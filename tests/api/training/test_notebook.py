"""Training in the cells of a real Jupyter kernel."""

import time

import psutil
import pytest
from jupyter_client.manager import start_new_kernel

from processes import read_metrics, read_summary

TIMEOUT_SECONDS = 120
DEFINITIONS_CELL = """
import dataclasses

import flax.linen as nn
import gymnasium

import covey
from covey.learners import PPO

class UserEnv(gymnasium.Wrapper):
    def __init__(self, failure_step=10**9):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.remaining_steps = failure_step

    def step(self, action):
        self.remaining_steps -= 1
        assert self.remaining_steps, "injected fault"
        return self.env.step(action)

class UserNetwork(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.tanh(nn.Dense(8)(x))

class UserPPO(PPO):
    @dataclasses.dataclass(frozen=True)
    class Settings(PPO.Settings):
        extra: float = 1.0

def train(**settings):
    sizes = dict(num_envs=4, rollout_steps=16, epochs=2)
    return covey.train(UserPPO, UserEnv, network=UserNetwork(), log_every=0, **sizes, **settings)
"""


class JupyterKernel:
    def __init__(self):
        self.manager, self.client = start_new_kernel(startup_timeout=TIMEOUT_SECONDS)

    def start_cell(self, source):
        self._request_id = self.client.execute(source)

    def wait_for_cell(self):
        """Return the cell's output, including the type and message of any exception."""
        output = ""
        while True:
            message = self.client.get_iopub_msg(timeout=TIMEOUT_SECONDS)
            if message["parent_header"].get("msg_id") != self._request_id:
                continue
            content = message["content"]
            output += content.get("text", "")
            if "ename" in content:
                output += f"{content['ename']}: {content['evalue']}"
            if content.get("execution_state") == "idle":
                return output

    def run_cell(self, source):
        self.start_cell(source)
        return self.wait_for_cell()

    def find_ray_processes(self):
        descendants = psutil.Process(self.manager.provisioner.pid).children(recursive=True)
        return [process for process in descendants if "ray" in process.name()]


@pytest.fixture
def kernel():
    kernel = JupyterKernel()
    yield kernel
    kernel.client.stop_channels()
    kernel.manager.shutdown_kernel(now=True)


@pytest.mark.slow
def test_kernel_after_errors_and_interrupt_resumes_exactly(kernel):
    assert kernel.run_cell(DEFINITIONS_CELL) == ""
    assert "InputError: UserPPO has no setting 'extr'" in kernel.run_cell("train(extr=2)")
    output = kernel.run_cell("train(env_kwargs={'failure_step': 40}, workers=1, max_restarts=0)")
    assert "EnvError: env 0 (chunk 0) raised AssertionError at its step 40: injected fault" in output

    kernel.start_cell("train(steps=10**9, workers=1, out='run')")
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while len(read_metrics()) < 5:
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert kernel.find_ray_processes()
    kernel.manager.interrupt_kernel()
    assert "KeyboardInterrupt" in kernel.wait_for_cell()
    assert read_summary()["status"] == "interrupted"
    assert kernel.find_ray_processes() == []

    total_steps = read_summary()["env_steps"] + 64
    kernel.run_cell(DEFINITIONS_CELL)  # creates new classes with the same code
    assert "Done after" in kernel.run_cell(
        f"run = covey.resume('run', UserEnv, steps={total_steps}, algorithm=UserPPO, network=UserNetwork())"
    )
    kernel.run_cell(f"reference = train(steps={total_steps}, anneal_steps=10**9, workers=0)")
    reference_hash = kernel.run_cell("print(reference.summary['params_sha256'])").strip()
    assert read_summary()["params_sha256"] == reference_hash
    assert "over 2 episodes" in kernel.run_cell("print(covey.evaluate(run, episodes=2))")
