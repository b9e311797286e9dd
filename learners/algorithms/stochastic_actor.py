"""The actor that PPO, IMPALA, BC and IQL share, so that each can start from another's policy."""

import math
from typing import Any, NamedTuple

import jax
from gymnasium import Space

from covey.core.pytree import Array, PyTree
from covey.learners.algorithm import Algorithm, Decision
from covey.learners.networks.distributions import ActionDistribution
from covey.learners.networks.feature_extractor import Inputs


class DistributionParams(NamedTuple):
    """The parameters of an `ActionDistribution`, in the order in which its methods take them."""

    outputs: Array  # [*batch, size] masked logits of discrete actions, and means of continuous ones
    log_std: PyTree  # of the continuous actions, independent of the observation


class StochasticActorAlgorithm(Algorithm):
    """An algorithm that samples its actions from a distribution that an actor network parameterizes.

    Its state must have the fields `params`, with the result of `init_actor` under "actor", and `obs_stats`.
    """

    def __init__(
        self, settings: Any, observation_space: Space, action_space: Space, carry_size: int = 0
    ) -> None:
        super().__init__(settings, observation_space, action_space)
        self.inputs = Inputs(settings, observation_space, self.mask, carry_size)
        self.actions = ActionDistribution(action_space)
        self.actor = settings.head(self.inputs.size, self.actions.size, output_gain=0.01)

    def init_actor(
        self, network_key: jax.Array, encoder_key: jax.Array, initial_std: float
    ) -> dict[str, PyTree]:
        """Return the actor's initial parameters. They include the encoder, which critics share."""
        log_std = self.actions.init(math.log(initial_std))
        network = self.actor.init(network_key)
        return {"network": network, "log_std": log_std, "encoder": self.inputs.init_encoder(encoder_key)}

    def apply_actor(
        self, actor_params: PyTree, features: jax.Array, action_mask: Array | None
    ) -> DistributionParams:
        """Compute the action distribution from the encoder's features."""
        outputs = self.actor.apply(actor_params["network"], features)
        return DistributionParams(self.actions.apply_mask(outputs, action_mask), actor_params["log_std"])

    def weights(self, state: Any) -> PyTree:
        return {"actor": state.params["actor"], "obs": state.obs_stats}

    def initial_carry(self, envs: Array) -> PyTree:
        return self.inputs.initial_carry(len(envs))

    def noise(self, key: jax.Array, shape: tuple[int, ...]) -> PyTree:
        return self.actions.noise(key, shape)

    def act(self, weights: PyTree, obs: PyTree, noise: PyTree | None, carry: PyTree) -> Decision:
        preprocessed_obs = self.inputs.preprocess(weights["obs"], obs, carry)
        features = self.inputs.encode(weights["actor"]["encoder"], preprocessed_obs)
        distribution_params = self.apply_actor(weights["actor"], features, preprocessed_obs.action_mask)
        action = self.actions.sample(*distribution_params, noise)
        extras = self.compute_extras(distribution_params, action, carry)
        return Decision(action, extras, self.inputs.get_carry(features))

    def compute_extras(
        self, distribution_params: DistributionParams, action: PyTree, carry: PyTree
    ) -> PyTree:
        """Return the values that `act` records in `Transition.extras`. By default there are none."""
        return ()
