"""Envs that fail, hang, print, start processes or run slowly on demand."""

import ctypes
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import ClassVar

import numpy as np

from toy_envs import CounterEnv, RandomObservationEnv, WallClockEnv


class FaultyEnv(CounterEnv):
    """Env 2 has the named `fault` at its 21st step."""

    def __init__(self, fault, env_index=0):
        super().__init__(max_steps=50, env_index=env_index)
        self.fault = fault

    def get_current_fault(self):
        return self.fault if self.env_index == 2 and self.total_steps == 21 else None

    def get_observation(self):
        match self.get_current_fault():
            case "obs_shape":
                return np.float32(1)
            case "infinite_obs":
                return np.array([np.inf], np.float32)
        return super().get_observation()

    def compute_reward(self, action):
        match self.get_current_fault():
            case "raise":
                raise ZeroDivisionError("injected fault")
            case "sys_exit":
                sys.exit(0)
            case "process_exit":
                os._exit(3)
            case "reward_shape":
                return np.ones(1)
            case "nan_reward":
                return np.nan
            case "huge_reward":
                return 3e38
        return 1.0


class ResourceTrackingEnv(FaultyEnv):
    """Keeps a marker file in `directory` while it is open.

    After 20 steps it creates the file `sleeping`, and sleeps for `sleep_seconds` at each step. If its index
    is in `parent_indices`, it starts two child processes and never ends them.
    """

    def __init__(self, directory, fault=None, sleep_seconds=0.0, parent_indices=(), env_index=0):
        super().__init__(fault, env_index)
        self.sleep_seconds = sleep_seconds
        if fault == "constructor" and env_index == 3:
            raise OSError("no license")
        self.marker_file = Path(directory, f"open-{os.getpid()}-{id(self)}")
        self.marker_file.touch()
        if env_index in parent_indices:
            command = [sys.executable, "-c", "import time; time.sleep(200)"]
            subprocess.Popen(command, start_new_session=True, env={})
            if os.fork() == 0:
                time.sleep(200)
                os._exit(0)

    def compute_reward(self, action):
        if self.total_steps > 20 and self.sleep_seconds:
            self.marker_file.with_name("sleeping").touch()
            time.sleep(self.sleep_seconds)
        return super().compute_reward(action)

    def close(self):
        self.marker_file.unlink()


class FileTriggeredEnv(RandomObservationEnv):
    """Env 1 acts once on each file in the working directory named hang, raise, print or breakpoint."""

    def __init__(self, env_index=0):
        super().__init__(max_steps=5, env_index=env_index)

    def consume_trigger(self, name):
        is_triggered = self.env_index == 1 and self.t == 3 and Path(name).exists()
        if is_triggered:
            Path(name).unlink()
        return is_triggered

    def compute_reward(self, action):
        if self.consume_trigger("hang"):
            time.sleep(200)
        if self.consume_trigger("raise"):
            raise ConnectionError("the simulator disconnected")
        if self.consume_trigger("print"):
            print("hello")
            os.write(2, b"from native code\n")
        if self.consume_trigger("breakpoint"):
            local_value = 6 * 7  # noqa: F841
            breakpoint()
        return float(action)


class RandomFailureEnv(RandomObservationEnv):
    """Env 3 raises about once in a thousand steps, reproducibly."""

    def compute_reward(self, action):
        sample = self.np_random.random()
        time.sleep(0.001)
        if self.env_index == 3 and sample < 0.001:
            raise ValueError(f"failed at sample {sample}")
        return 1.0


class TrackedRandomFailureEnv(RandomFailureEnv, ResourceTrackingEnv):
    """Fails as `RandomFailureEnv` does, with the arguments and resources of `ResourceTrackingEnv`."""


class TrackedWallClockEnv(WallClockEnv, ResourceTrackingEnv):
    """Has one endless episode that cannot be replayed, and the resources of `ResourceTrackingEnv`."""

    def reset(self, *, seed=None, options=None):
        self.max_steps = 10**9
        return super().reset(seed=seed)


class DeadlockEnv(CounterEnv):
    """Deadlocks in native code after 40 steps."""

    def compute_reward(self, action):
        if self.total_steps > 40:
            mutex = ctypes.create_string_buffer(64)
            while True:
                ctypes.CDLL(None).pthread_mutex_lock(mutex)
        return 1.0


class PrintingEnv(RandomObservationEnv):
    """Env 1 prints one line in each process."""

    printing_process_id = None

    def compute_reward(self, action):
        if self.env_index == 1 and self.printing_process_id != os.getpid():
            self.printing_process_id = os.getpid()
            print("hello from an env")
        return float(action)


class ResourceReportingEnv(CounterEnv):
    """In a Ray actor, prints the actor's resources and `CUDA_VISIBLE_DEVICES` as JSON."""

    def __init__(self):
        super().__init__()
        if "ray" not in sys.modules:
            return
        context = sys.modules["ray"].get_runtime_context()
        if context.get_actor_id():
            report = [context.get_assigned_resources(), os.environ.get("CUDA_VISIBLE_DEVICES")]
            print(f"resources: {json.dumps(report)}")


class StragglerEnv(RandomObservationEnv):
    """Sleeps at each step while the file `slow-PID` for its process exists in the home directory."""

    def compute_reward(self, action):
        if Path.home().joinpath(f"slow-{os.getpid()}").exists():
            time.sleep(0.01)
        return float(action)


class LongMemoryStragglerEnv(StragglerEnv):
    """Has hidden state that affects its observations only after more steps than a probe takes."""

    def __init__(self):
        super().__init__()
        self.observation_numbers = iter(range(10**9))

    def get_observation(self):
        return super().get_observation() + (next(self.observation_numbers) > 1300)


class BarrierEnv(RandomObservationEnv):
    """Off the main thread, each step blocks until `party_count` envs are in a step."""

    barriers: ClassVar = {}
    has_passed_barrier = False

    def __init__(self, party_count=1, env_index=0):
        super().__init__(max_steps=3 + env_index, env_index=env_index)
        self.party_count = party_count

    def compute_reward(self, action):
        if threading.current_thread() is not threading.main_thread():
            self.barriers.setdefault(self.party_count, threading.Barrier(self.party_count)).wait(20)
            BarrierEnv.has_passed_barrier = True
        return float(action)
