"""The settings of networks and of their inputs, which algorithms' settings inherit."""

from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np

from covey.core.setting_types import Code, PositiveInt, StoredDefault, Tag
from covey.envs.base.action_mask import AUTO_MASK
from covey.learners.networks.cnn import CNNName
from covey.learners.networks.mlp import MLP, Activation, Network, NetworkWithHead
from covey.learners.networks.user_network import UserNetwork


@dataclass(frozen=True)
class NetworkSettings:
    """The architecture of an algorithm's networks, and the preprocessing of their observations."""

    hidden: Annotated[tuple[PositiveInt, ...], Tag.ARCHITECTURE] = (64, 64)
    """Hidden layer sizes of each network. With none, the networks are linear."""
    activation: Annotated[Activation, Tag.ARCHITECTURE] = "tanh"
    """Activation function after each hidden layer."""
    network: Code = None
    """Custom network that replaces the hidden layers: an init and apply pair, as file.py:name."""
    cnn: Annotated[CNNName, Tag.ARCHITECTURE] = "auto"
    """CNN for image observations. auto is nature, or impala if the height or width is under 36 pixels."""
    encoder: Code = None
    """Custom encoder of the whole observation, shared by all networks: an init and apply pair."""
    normalize_obs: Annotated[bool, Tag.ARCHITECTURE] = True
    """Observation normalization by the running mean and standard deviation."""
    obs_keys: Annotated[tuple[str, ...], Tag.POLICY_INPUT] = ()
    """Paths of the observation leaves that the networks read. The default is all leaves."""
    preprocess: Annotated[dict[str, Any], Tag.POLICY_INPUT | Tag.TABLE] = field(default_factory=dict)
    """Preprocessor by leaf path: normalize, scale, scale:K, one_hot, embed:N, cnn, none or file.py:name."""
    adaptive_inputs: Annotated[bool, Tag.ARCHITECTURE, StoredDefault(False)] = field(
        default=True, kw_only=True
    )
    """Adapt the default preprocessing to any offset and unit, to grids of codes, and to large spaces."""
    obs_rescaling: Annotated[dict[str, Any], Tag.ARCHITECTURE, StoredDefault({})] = field(
        default_factory=dict, kw_only=True
    )
    """Origin and scale, by leaf name, of each Box that float32 cannot hold. The default is to detect them."""
    code_grids: Annotated[tuple[str, ...], Tag.ARCHITECTURE, StoredDefault([])] = field(
        default=(), kw_only=True
    )
    """Names of the uint8 leaves that hold integer codes and not pixels. The default is to detect them."""

    def head(self, inputs: int, outputs: int, output_gain: float = 1.0) -> Network:
        """Create a network from features to outputs: an MLP, or the custom `network` and a linear layer.

        Args:
            inputs: The number of input features.
            outputs: The number of outputs.
            output_gain: The scale of the output layer's initial weights.

        Returns:
            An object with `init(key)` and `apply(params, x)`.

        Raises:
            InputError: The custom `network` is not a valid `init` and `apply` pair.
        """
        if self.network is None:
            return MLP((inputs, *self.hidden, outputs), self.activation, output_gain, self.adaptive_inputs)
        body = UserNetwork(self.network, np.zeros((1, inputs), np.float32), "network")
        return NetworkWithHead(body, MLP((body.size, outputs), self.activation, output_gain))


@dataclass(frozen=True)
class MaskSettings:
    """The settings of an algorithm that supports action masks."""

    action_mask: str = AUTO_MASK
    """Key of the legal-action mask in the observation or in info, or none. auto looks for action_mask."""


@dataclass(frozen=True)
class CriticSettings:
    """The settings of an algorithm whose critics can read privileged observations."""

    critic_keys: Annotated[tuple[str, ...], Tag.POLICY_INPUT] = ()
    """Paths of privileged observation leaves, which the critics read and the policy does not."""
