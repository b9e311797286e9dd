"""The critic network, which maps features to a state value or an action value."""

import jax
import jax.numpy as jnp

from covey.core.pytree import Array, PyTree
from covey.learners.networks.feature_extractor import Inputs, PreprocessedObservation
from covey.learners.networks.settings import NetworkSettings


class Critic:
    """A network from features to one value. It also encodes the leaves that only critics read.

    Args:
        settings: The algorithm's settings.
        inputs: The policy's feature extractor.
        extra_input_size: The number of inputs beyond the features, such as an action's.
        output_gain: The scale of the output layer's initial weights.
    """

    def __init__(
        self, settings: NetworkSettings, inputs: Inputs, extra_input_size: int = 0, output_gain: float = 1.0
    ) -> None:
        self._critic_inputs = inputs.critic_inputs
        input_size = inputs.size + extra_input_size
        if self._critic_inputs is not None:
            input_size += self._critic_inputs.size
        self._network = settings.head(input_size, 1, output_gain)

    def init(self, key: jax.Array) -> PyTree:
        """Return initial parameters."""
        network_params = self._network.init(key)
        if self._critic_inputs is None:
            return network_params
        return {"encoder": self._critic_inputs.init_encoder(key), "network": network_params}

    def apply(self, params: PyTree, observation: PreprocessedObservation, *features: Array) -> jax.Array:
        """Return [*batch] values. `features` are the policy's features, followed by any extra inputs."""
        network_inputs = list(features)
        if self._critic_inputs is not None and observation.critic_observation is not None:
            network_inputs.append(
                self._critic_inputs.encode(params["encoder"], observation.critic_observation)
            )
            params = params["network"]
        return self._network.apply(params, jnp.concatenate(network_inputs, axis=-1))[..., 0]
