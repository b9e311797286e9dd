"""RL algorithms, the components that they are built from, and the data-parallel learner that runs them.

`algorithm` defines the interface of an algorithm, and `batch_specs` the batches that it can ask for.
`learner` compiles an algorithm's update for a set of devices. The built-in algorithms are in `algorithms`.
"""

from covey.core.setting_types import Code
from covey.learners import parallel
from covey.learners.algorithm import Algorithm, Decision, PolicyInterface
from covey.learners.algorithms.apg import APG
from covey.learners.algorithms.bc import BC
from covey.learners.algorithms.dqn import DQN
from covey.learners.algorithms.impala import IMPALA
from covey.learners.algorithms.iql import IQL
from covey.learners.algorithms.ppo import PPO
from covey.learners.algorithms.sac import SAC
from covey.learners.batch_specs import BatchSpec, Gradients, Logged, Newest, Replay
from covey.learners.learner import Learner
from covey.learners.networks.distributions import ActionDistribution
from covey.learners.networks.feature_extractor import Inputs
from covey.learners.networks.settings import NetworkSettings
from covey.learners.returns import gae
from covey.learners.reward_normalization import RewardNormalizer

__all__ = [
    "APG",
    "BC",
    "DQN",
    "IMPALA",
    "IQL",
    "PPO",
    "SAC",
    "ActionDistribution",
    "Algorithm",
    "BatchSpec",
    "Code",
    "Decision",
    "Gradients",
    "Inputs",
    "Learner",
    "Logged",
    "NetworkSettings",
    "Newest",
    "PolicyInterface",
    "Replay",
    "RewardNormalizer",
    "gae",
    "parallel",
]
