"""The interface of an algorithm: frozen settings and pure functions, with no Ray, files or logging."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
from gymnasium import Space

from covey.core.pytree import Array, PyTree
from covey.envs.base.action_mask import NO_MASK, make_action_mask
from covey.envs.base.transition import Transition
from covey.learners.batch_specs import BatchSizeConstraints, BatchSpec, Newest

Metrics = dict[str, jax.Array]


class Decision(NamedTuple):
    """The result of `act` for a batch of B envs.

    Attributes:
        action: The actions, [B, ...].
        extras: Values to record in `Transition.extras`, [B, ...].
        carry: The policy's recurrent state for the next call, [B, ...]. It is reset when an episode ends.
    """

    action: PyTree
    extras: PyTree = ()
    carry: PyTree = ()


# This must stay an ABC: Protocol adds class attributes, which would change the fingerprints of subclasses.
class PolicyInterface(ABC):
    """The part of an algorithm that selects actions during rollouts."""

    def initial_carry(self, envs: Array) -> PyTree:
        """Return the policy's recurrent state at the start of an episode.

        Args:
            envs: The indices of B envs, [B].

        Returns:
            A pytree with leaves of shape [B, ...]. By default it is empty.
        """
        return ()

    @abstractmethod
    def noise(self, key: jax.Array, shape: tuple[int, ...]) -> PyTree:
        """Sample the randomness that `act` needs. A rollout samples it for all its steps in one call.

        Args:
            key: A PRNG key.
            shape: The batch shape of the actions.

        Returns:
            A pytree with leaves of shape [*shape, ...].
        """

    @abstractmethod
    def act(self, weights: PyTree, obs: PyTree, noise: PyTree | None, carry: PyTree) -> Decision:
        """Select an action for each of B envs.

        Args:
            weights: The policy's weights, from `Algorithm.weights`.
            obs: The observations, [B, ...].
            noise: One step of the result of `noise`, [B, ...], or None to act greedily.
            carry: The recurrent state from the previous call or from `initial_carry`, [B, ...].

        Returns:
            The actions, with any extras and the next carry.
        """


@dataclass(frozen=True)
class NoSettings:
    """The settings of an algorithm that declares none."""


class Algorithm(PolicyInterface):
    """The base class of RL algorithms. Its methods are pure functions, which Covey compiles.

    Attributes:
        Settings: A frozen dataclass with a default for each field.
        is_offline: Whether the algorithm reads `Logged` batches, and so needs a dataset and no env.
        action_space_requirement: The action spaces that `fits` accepts, as a phrase for error messages.
        settings: The instance of `Settings` for this run.
        spaces: The observation space and the action space.
        mask: The action mask, or None. An algorithm with the setting `action_mask` must apply it.
    """

    Settings: ClassVar[type[Any]] = NoSettings
    is_offline: ClassVar[bool] = False
    action_space_requirement: ClassVar[str] = "a different action space"

    def __init__(self, settings: Any, observation_space: Space, action_space: Space) -> None:
        self.settings = settings
        self.spaces = (observation_space, action_space)
        mask_name = getattr(settings, "action_mask", NO_MASK)
        self.mask = make_action_mask(mask_name, observation_space, action_space)

    @staticmethod
    def fits(action_space: Space) -> bool:
        """Return whether the algorithm supports `action_space`. By default it supports all."""
        return True

    @staticmethod
    def needs_trajectories(settings: Any) -> bool:
        """Return whether minibatches hold whole trajectories, so that `minibatches` must divide the envs."""
        return False

    @classmethod
    def get_batch_size_constraints(cls, settings: Any) -> BatchSizeConstraints:
        """Return the sizes that must be compatible with the number of learner devices.

        They come from the settings named `batch_size` and `minibatches`, if the algorithm has them. `reads`
        cannot provide them, because it may depend on the adjusted settings.
        """
        minibatches = getattr(settings, "minibatches", None)
        return BatchSizeConstraints(
            batch_size=getattr(settings, "batch_size", None),
            minibatches=minibatches,
            needs_trajectories=minibatches is not None and cls.needs_trajectories(settings),
        )

    @property
    def reads(self) -> BatchSpec:
        """The batches that `update` receives: `Newest`, `Replay`, `Gradients` or `Logged`."""
        return Newest(updates=1)

    @property
    def independent_outputs(self) -> tuple[str, ...]:
        """The subtrees of `update`'s result that can be computed without the rest, and so concurrently.

        Each is a path that starts with `state/` or `metrics/` and continues with storage keys.
        """
        return ()

    @abstractmethod
    def init(self, key: jax.Array) -> PyTree:
        """Create the initial learner state.

        Args:
            key: A PRNG key.

        Returns:
            A NamedTuple of arrays, with the learned parameters in the field `params`.
        """

    def weights(self, state: PyTree) -> PyTree:
        """Return the part of `state` that `act` needs. By default that is `state.params`."""
        return state.params

    def with_weights(self, state: PyTree, weights: PyTree) -> PyTree:
        """Insert the weights of a saved policy into a state, for a run with `init_from`.

        Args:
            state: An initial learner state.
            weights: A pytree with the structure of `self.weights(state)`.

        Returns:
            The state with those weights. By default they replace the leaves that `self.weights` selects.
        """
        leaves, structure = jax.tree.flatten(state)
        leaf_indices = jax.tree.unflatten(structure, range(len(leaves)))
        weight_indices = jax.tree.leaves(self.weights(leaf_indices))
        weights_by_index = dict(zip(weight_indices, jax.tree.leaves(weights), strict=True))
        new_leaves = [weights_by_index.get(index, leaf) for index, leaf in enumerate(leaves)]
        return jax.tree.unflatten(structure, new_leaves)

    @abstractmethod
    def update(
        self, state: PyTree, batch: Transition, key: jax.Array, progress: jax.Array
    ) -> tuple[PyTree, Metrics]:
        """Run one round of learning on one device. `covey.learners.parallel` reduces over all devices.

        Args:
            state: The learner state, which is identical on all devices and must remain so.
            batch: This device's shard of the batch that `reads` specifies, split along axis 1.
            key: A PRNG key that differs between devices.
            progress: The completed fraction of the run, from 0 to 1.

        Returns:
            The next state, and a dict of scalar metrics to log.
        """
