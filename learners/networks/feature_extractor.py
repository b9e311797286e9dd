"""Feature extraction, from an observation to the vector that an algorithm's networks read."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space, spaces

from covey.core.errors import InputError
from covey.core.pytree import Array, PyTree, match_path_rules
from covey.envs.base.action_mask import OBSERVATION_KEY, ActionMask
from covey.envs.base.spaces import SpaceLayout, SpaceLeaf, get_discrete_range, is_image
from covey.learners.networks.gru import GRU
from covey.learners.networks.mlp import Network
from covey.learners.networks.observation_selection import ObservationSelection
from covey.learners.networks.preprocessors import Preprocessor, make_default_preprocessor, make_preprocessor
from covey.learners.networks.settings import NetworkSettings
from covey.learners.networks.user_network import UserNetwork
from covey.learners.running_statistics import (
    RunningMeanVariance,
    ScaledMeanVariance,
    Statistics,
    init_statistics,
    normalize_tree,
)

# Far above the indices that `jax.random.split` uses, so the caller can also split the same key.
_ENCODER_KEY_OFFSET = 2**16


class PreprocessedObservation(NamedTuple):
    """An observation after every preprocessing step that has no trainable parameters."""

    vectors: list[jax.Array]  # at most one [*batch, width]: the outputs of all fixed preprocessors
    encoder_inputs: list[PyTree]  # one for each network of the encoder. Images are still uint8
    action_mask: Array | None = None  # [*batch, categories] the legal actions
    carry: PyTree = ()  # [*batch, carry_size] a recurrent policy's carry before this observation
    episode_starts: Array | None = None  # [T, B] if the batch is a sequence, the first step of each episode
    critic_observation: PreprocessedObservation | None = None  # of the leaves that only critics read


class Inputs:
    """The feature extractor, which maps observations to flat feature vectors.

    The features are the concatenation of three parts: the outputs of the fixed preprocessors, the outputs of
    each leaf's network (a CNN, an embedding or a user's network), and the carry of a GRU. The trainable parts
    are together called the encoder. The setting `encoder` replaces all parts but the GRU.

    Args:
        settings: The algorithm's settings.
        observation_space: The observation space, which may be nested.
        mask: The action mask, if there is one.
        carry_size: The size of the GRU's carry, or 0 for no GRU.
        leaves: The observation leaves to read. The default is the policy's.

    Attributes:
        size: The number of features.
        has_encoder_params: Whether any part is trainable.
        critic_inputs: The feature extractor of the leaves that only critics read, or None.

    Raises:
        InputError: The settings conflict with each other or with the observation space.
    """

    def __init__(
        self,
        settings: NetworkSettings,
        observation_space: Space,
        mask: ActionMask | None = None,
        carry_size: int = 0,
        leaves: list[SpaceLeaf] | None = None,
    ) -> None:
        selection = ObservationSelection(settings, observation_space, mask)
        is_for_policy = leaves is None
        self._layout = SpaceLayout(observation_space, "observation")
        self._mask = mask
        self._statistics_class = ScaledMeanVariance if settings.adaptive_inputs else RunningMeanVariance
        self._leaves = leaves or selection.policy_leaves
        self._has_user_encoder = settings.encoder is not None and is_for_policy
        self._validate_settings(settings, selection)

        preprocessors = _make_preprocessors(settings, selection, self._leaves)
        self._normalized_leaves = [leaf for leaf, preprocessor in preprocessors if preprocessor.is_normalized]
        self._fixed_functions = []
        self._network_leaves = []
        self._networks: list[Network] = []
        if self._has_user_encoder:
            user_encoder = self._make_user_encoder(settings)
            self._networks.append(user_encoder)
            feedforward_size = user_encoder.size
        else:
            for leaf, preprocessor in preprocessors:
                if preprocessor.function is not None:
                    self._fixed_functions.append((leaf, preprocessor.function))
                if preprocessor.network is not None:
                    self._network_leaves.append(leaf)
                    self._networks.append(preprocessor.network)
            feedforward_size = sum(preprocessor.size for _, preprocessor in preprocessors)

        self._gru = GRU(feedforward_size, carry_size) if carry_size else None
        self.size = feedforward_size + carry_size
        self.has_encoder_params = bool(self._networks or self._gru)
        self.critic_inputs: Inputs | None = None
        if is_for_policy and selection.critic_leaves:
            self.critic_inputs = Inputs(settings, observation_space, mask, leaves=selection.critic_leaves)

    def init_statistics(self) -> Statistics:
        """Return empty running statistics for the normalized leaves, including the critics'."""
        paths = tuple(leaf.get_path() for leaf in self._normalized_leaves)
        example = self._layout.unflatten(self._layout.make_zeros())
        statistics = init_statistics(example, paths, self._statistics_class)
        if self.critic_inputs is None:
            return statistics
        return statistics | self.critic_inputs.init_statistics()

    def init_encoder(self, key: jax.Array) -> PyTree:
        """Return the encoder's initial parameters.

        Args:
            key: A PRNG key. The caller may also split it, or use it for another network.

        Returns:
            A list with the parameters of each trainable part. It is empty if there are none.
        """
        modules: list[Network | GRU] = list(self._networks)
        if self._gru is not None:
            modules.append(self._gru)
        return [
            module.init(jax.random.fold_in(key, _ENCODER_KEY_OFFSET + index))
            for index, module in enumerate(modules)
        ]

    def initial_carry(self, row_count: int) -> PyTree:
        """Return the [row_count, carry_size] carry at the start of an episode, or () without a GRU."""
        if self._gru is None:
            return ()
        return jnp.zeros((row_count, self._gru.size), jnp.float32)

    def __call__(self, encoder: PyTree, stats: Statistics, obs: PyTree, carry: PyTree = ()) -> jax.Array:
        """Compute the features of observations.

        Args:
            encoder: The parameters from `init_encoder`.
            stats: The running statistics of the observations. An empty dict disables normalization.
            obs: A pytree of [*batch, ...] observations.
            carry: The GRU's [*batch, carry_size] carry before `obs`, if there is a GRU.

        Returns:
            [*batch, size] features.
        """
        return self.encode(encoder, self.preprocess(stats, obs, carry))

    def preprocess(self, stats: Statistics, obs: PyTree, carry: PyTree = ()) -> PreprocessedObservation:
        """Apply the steps that have no trainable parameters, so that gradient steps can share the result."""
        critic_observation = None
        if self.critic_inputs is not None:
            critic_observation = self.critic_inputs.preprocess(stats, obs)._replace(action_mask=None)
        action_mask = self._mask.get_legal_actions(obs) if self._mask else None
        obs = normalize_tree(stats, obs)
        fixed_outputs = [function(leaf.extract(obs)) for leaf, function in self._fixed_functions]
        if self._has_user_encoder:
            encoder_inputs = [self._drop_unselected_leaves(obs)]
        else:
            encoder_inputs = [leaf.extract(obs) for leaf in self._network_leaves]
        return PreprocessedObservation(
            vectors=[jnp.concatenate(fixed_outputs, axis=-1)] if fixed_outputs else [],
            encoder_inputs=encoder_inputs,
            action_mask=action_mask,
            carry=carry,
            critic_observation=critic_observation,
        )

    def encode(self, encoder: PyTree, observation: PreprocessedObservation) -> jax.Array:
        """Apply the encoder to the result of `preprocess`, and return [*batch, size] features."""
        encoder_inputs = observation.encoder_inputs
        if self._has_user_encoder:
            encoder_inputs = [self._convert_for_user_encoder(obs) for obs in encoder_inputs]
        network_outputs = [
            network.apply(params, inputs)
            for network, params, inputs in zip(self._networks, encoder, encoder_inputs)
        ]
        features = jnp.concatenate([*observation.vectors, *network_outputs], axis=-1)
        if self._gru is None:
            return features
        carry = self._gru.apply(encoder[-1], features, observation.carry, observation.episode_starts)
        return jnp.concatenate([features, carry], axis=-1)

    def get_carry(self, features: Array) -> PyTree:
        """Return the carry for the next observation, which is part of `features`, or () without a GRU."""
        if self._gru is None:
            return ()
        return features[..., -self._gru.size :]

    def stop_carry_gradient(self, features: jax.Array) -> jax.Array:
        """Block gradients from `features` into the GRU, for use in a critic.

        Once all returns are equal, a critic no longer needs the carry, and its gradient would erase the
        information that the policy needs to earn those returns.
        """
        if self._gru is None:
            return features
        feedforward, carry = jnp.split(features, [self._gru.input_size], axis=-1)
        return jnp.concatenate([feedforward, jax.lax.stop_gradient(carry)], axis=-1)

    def _validate_settings(self, settings: NetworkSettings, selection: ObservationSelection) -> None:
        if settings.encoder is not None and settings.preprocess:
            raise InputError(
                "encoder and preprocess cannot be combined, because encoder reads the whole observation. "
                "Remove one of them."
            )
        if settings.cnn == "auto":
            return
        if self._has_user_encoder:
            raise InputError(f"cnn={settings.cnn!r} has no effect, because encoder replaces the CNN")
        if not any(is_image(leaf.space) for leaf in selection.leaves_by_path.values()):
            raise InputError(
                f"cnn={settings.cnn!r} has no effect, because the observation space has no image (a uint8 "
                f"Box from 0 to 255): {self._layout.space}"
            )

    def _make_user_encoder(self, settings: NetworkSettings) -> UserNetwork:
        zeros = self._layout.unflatten(self._layout.make_zeros(1))
        example_input = jax.tree.map(np.zeros_like, self._convert_for_user_encoder(zeros))
        return UserNetwork(settings.encoder, example_input, "encoder")

    def _drop_unselected_leaves(self, obs: PyTree) -> PyTree:
        """Replace each leaf that this extractor does not read by None."""
        leaves = [leaf.extract(obs) if leaf in self._leaves else None for leaf in self._layout.leaves]
        return self._layout.unflatten(leaves)

    def _convert_for_user_encoder(self, obs: PyTree) -> PyTree:
        """Return the env's `obs` with images in [0, 1], zero-based categories, and None where unread."""
        import tree  # Only a user's encoder needs it, and importing it would slow every worker's start.

        def convert_leaf(leaf: SpaceLeaf, values: Array) -> Array | None:
            if leaf not in self._leaves:
                return None
            if is_image(leaf.space):
                return values / np.float32(255)
            if isinstance(leaf.space, spaces.Box):
                return values
            return values - get_discrete_range(leaf.space).start

        # `structure` ends the traversal at each leaf of the space, where `space_leaves` has a NamedTuple
        # and `obs` may have None. It also determines the order of the result's dict keys.
        structure = self._layout.unflatten([0] * len(self._layout.leaves))
        space_leaves = self._layout.unflatten(self._layout.leaves)
        converted = tree.map_structure_up_to(structure, convert_leaf, space_leaves, obs)
        if self._mask and self._mask.info_key:
            return converted[OBSERVATION_KEY]
        return converted


def _make_preprocessors(
    settings: NetworkSettings, selection: ObservationSelection, leaves: list[SpaceLeaf]
) -> list[tuple[SpaceLeaf, Preprocessor]]:
    """Pair each of `leaves` with the preprocessor of its most specific `preprocess` rule, or the default."""
    specs_by_name = match_preprocess_rules(settings, selection)
    preprocessors = []
    for leaf in leaves:
        if leaf.name in specs_by_name:
            preprocessor = make_preprocessor(specs_by_name[leaf.name], leaf, leaf.name in settings.code_grids)
        else:
            preprocessor = make_default_preprocessor(leaf, settings)
        preprocessors.append((leaf, preprocessor))
    return preprocessors


def match_preprocess_rules(settings: NetworkSettings, selection: ObservationSelection) -> dict[str, Any]:
    """Return the most specific `preprocess` rule of each leaf that has one, by the leaf's name."""
    rules_by_path = match_path_rules(selection.leaves_by_path, settings.preprocess, "preprocess")
    return {selection.leaves_by_path[path].name: rules[-1] for path, rules in rules_by_path.items()}
