"""An env with a nested observation, for tests of the settings that select leaves by path."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete


class ShopEnv(gymnasium.Env):
    """One step, with the reward 10 × `privileged`, plus the action for an even `user` or minus it for odd."""

    observation_space = Dict(
        user=Discrete(50, start=1),
        shop=Dict(price=Box(10, 30, (2,)), shelves=MultiDiscrete([2, 3]), stock=Box(0, 3, (1,), np.int64)),
        map=Box(0, 1, (6, 6)),
        privileged=Box(-1, 1, (1,)),
    )
    action_space = Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = self.np_random
        shop = {
            "price": rng.uniform(10, 30, 2),
            "shelves": rng.integers([2, 3]),
            "stock": rng.integers(4, size=1),
        }
        self.obs = {
            "user": rng.integers(1, 51),
            "shop": shop,
            "map": rng.random((6, 6)),
            "privileged": rng.uniform(-1, 1, 1),
        }
        return self.obs, {}

    def step(self, action):
        reward = 10 * self.obs["privileged"][0] + np.sum(action) * (-1) ** self.obs["user"]
        return self.obs, reward, True, False, {}


def sample_shop_observation():
    obs, _ = ShopEnv().reset(seed=0)
    return obs
