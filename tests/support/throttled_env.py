"""An env whose speed a test controls from outside, on hosts that have their own home directories."""

import time
from pathlib import Path

from toy_envs import RandomObservationEnv

THROTTLE_FILE_NAME = "throttle"


class ThrottledEnv(RandomObservationEnv):
    """Sleeps at each step while the home directory has the file `THROTTLE_FILE_NAME`."""

    def compute_reward(self, action):
        if Path.home().joinpath(THROTTLE_FILE_NAME).exists():
            time.sleep(0.01)
        return float(action)
