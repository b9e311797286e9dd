"""Train a recurrent policy on a custom env with an action mask, up to a target return, and run it in ONNX."""

import gymnasium
import numpy as np
import onnxruntime
from gymnasium import spaces

import covey

WALK = 0
CARRY_SIZE = 64  # the default size of the recurrent state
EPISODE_COUNT = 100


class TwoDoors(gymnasium.Env):
    """A corridor that ends at two doors. A cue, visible only at the start, shows which door is rewarded."""

    observation_space = spaces.Box(-1, 1, (2,))  # the cue, and the fraction of the corridor covered
    action_space = spaces.Discrete(3)  # walk, open the left door, open the right door

    def __init__(self, length=12):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        self.cue = self.np_random.choice([-1, 1])  # -1 for left, 1 for right
        return self.observe()

    def step(self, action):
        if action == WALK:
            self.position += 1
        reward = (0, -1, 1)[action] * self.cue
        terminated = action != WALK
        obs, info = self.observe()
        return obs, reward, terminated, False, info

    def observe(self):
        """Return the observation, and an `info` whose action mask allows only the doors at the end."""
        visible_cue = self.cue if self.position == 0 else 0
        obs = np.float32([visible_cue, self.position / self.length])
        is_at_doors = self.position == self.length
        return obs, {"action_mask": [not is_at_doors, is_at_doors, is_at_doors]}


if __name__ == "__main__":
    run = covey.train("ppo", TwoDoors, recurrent=True, eval_every=10_000, target_return=1, workers=0)
    session = onnxruntime.InferenceSession(covey.export(run))

    env = TwoDoors()
    carry = np.zeros((1, CARRY_SIZE), np.float32)
    total_reward = 0
    for episode_index in range(EPISODE_COUNT):
        obs, info = env.reset(seed=episode_index)
        is_episode_start = True
        terminated = False
        while not terminated:
            inputs = {  # a batch of one
                "observation": [obs],
                "action_mask": np.int8([info["action_mask"]]),
                "carry": carry,
                "episode_start": [is_episode_start],
            }
            actions, carry = session.run(None, inputs)
            obs, reward, terminated, _, info = env.step(actions[0])
            total_reward += reward
            is_episode_start = False
    print(f"return {total_reward / EPISODE_COUNT} in onnxruntime")
