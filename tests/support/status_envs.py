"""An env that limits the speed of a run."""

import time

from toy_envs import CounterEnv


class SlowEnv(CounterEnv):
    step_seconds = 0.01

    def compute_reward(self, action):
        time.sleep(self.step_seconds)
        return 1.0
