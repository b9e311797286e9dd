"""A trained policy, as a function from an env's observations to its actions."""

import math
import operator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from gymnasium import Space

from covey.config.registry import get_algorithm_name
from covey.config.user_code import UserCode, get_fingerprints, merge_code_entries
from covey.config.validation import build_settings
from covey.core.compilation import configure_jax, jit
from covey.core.errors import EnvError, InputError
from covey.core.pytree import Array, PyTree, flatten_with_paths, to_host, unflatten_from_paths
from covey.envs.base.action_mask import OBSERVATION_KEY
from covey.envs.base.action_transform import ActionTransform
from covey.envs.base.casting import cast_to_storage
from covey.envs.base.rescaling import apply_rescaling_setting
from covey.envs.base.seeding import wrap_key_data
from covey.envs.base.spaces import SpaceLayout
from covey.envs.base.validation import validate_observations
from covey.envs.factory import EnvOptions
from covey.experiments.experiment import Experiment
from covey.learners import Algorithm
from covey.learners.learner import get_weight_shapes
from covey.learners.networks.observation_selection import ObservationSelection
from covey.runs.policy_file import PolicyFile


class Policy:
    """A trained policy, which runs on the CPU. Get one from `covey.load`, `Run.policy` or `Moment.policy`.

    `policy(obs)` returns the greedy action, ready for `env.step`, and `policy.sample(obs)` a random one. A
    recurrent policy keeps its `carry` from call to call, so `reset` it at the start of each episode.

    Attributes:
        observation_space: The space of one observation.
        action_space: The space of one action.
        settings: The settings of the algorithm that trained it.
        weights: The parameters, and the observation statistics, which no longer change.
        carry: The recurrent state, a pytree of [B, ...] arrays, or None at the start of the episodes. It may
            be read and set, for example to keep one for each agent.
    """

    def __init__(
        self, algorithm: Algorithm, weights: PyTree, code: UserCode, env_options: EnvOptions | None = None
    ) -> None:
        self.algorithm = algorithm
        self.settings = algorithm.settings
        self.code = code
        self.env_options = env_options or EnvOptions()
        self.observation_space, self.action_space = algorithm.spaces
        self.weights = jax.device_put(weights, jax.devices("cpu")[0])
        self.carry: PyTree = None
        self.observation_layout = SpaceLayout(self.observation_space, "observation")
        selection = ObservationSelection(self.settings, self.observation_space, algorithm.mask)
        self.unused_leaves = selection.unused_leaves
        self.action_transform = ActionTransform(self.action_space)
        self._rng = np.random.default_rng()
        self._jitted_select_actions = jit(self.select_actions, on_cpu=True)

    @classmethod
    def from_experiment(cls, experiment: Experiment, weights: PyTree) -> Policy:
        """Build the policy of an experiment's algorithm with `weights`."""
        return cls(experiment.algorithm, weights, experiment.user_code, experiment.env_factory.options)

    def __call__(self, obs: Any, info: Any = None) -> Any:
        """Return the greedy action.

        Args:
            obs: One observation, or a batch of them with any leading axes. Leaves that the policy does not
                read may be omitted.
            info: The env's `info`. It is required if the policy takes its action mask from there.

        Returns:
            An action in the env's action space, or a batch with the leading axes of `obs`.

        Raises:
            InputError: `obs` does not match the observation space or is not finite, the action mask is
                missing or allows no action, or a recurrent policy's batch size changed without a `reset`.
        """
        return self._select_action(obs, info, key_data=None)

    def sample(self, obs: Any, rng: np.random.Generator | None = None, info: Any = None) -> Any:
        """Sample an action as in training.

        Args:
            obs: One observation or a batch, as for calling the policy.
            rng: The source of randomness. The default is an unseeded generator.
            info: The env's `info`. It is required if the policy takes its action mask from there.

        Returns:
            An action in the env's action space, or a batch with the leading axes of `obs`.

        Raises:
            InputError: `rng` is not a NumPy generator, or the inputs are invalid as for calling the policy.
        """
        if not isinstance(rng, np.random.Generator | None):
            raise InputError(
                f"rng, the second argument of sample, must be a NumPy generator, not a {type(rng).__name__}. "
                "Pass an info as info=..."
            )
        key_data = (rng or self._rng).integers(2**32, size=2, dtype=np.uint32)
        return self._select_action(obs, info, key_data)

    def reset(self, rows: Any = None) -> None:
        """Reset the recurrent state for a new episode. A policy that is not recurrent has none.

        Args:
            rows: A boolean for each observation in the batch, true where a new episode starts. By default,
                all are reset, and the next batch may have another size.

        Raises:
            InputError: `rows` does not have one element for each row of `carry`.
        """
        if rows is None or self.carry is None:
            self.carry = None
            return
        reset_mask = np.asarray(rows, bool).ravel()
        row_count = _count_carry_rows(self.carry)
        if len(reset_mask) != row_count:
            raise InputError(f"reset needs a flag for each of {row_count} rows, but got {len(reset_mask)}")
        self.carry = jax.tree.map(np.array, self.carry)  # a writable copy
        initial_leaves = jax.tree.leaves(self.initial_carry(row_count))
        for leaf, initial_leaf in zip(jax.tree.leaves(self.carry), initial_leaves):
            leaf[reset_mask] = np.asarray(initial_leaf)[reset_mask]

    def with_weights(self, weights: PyTree) -> Policy:
        """Return a policy with other weights, which shares this one's compiled code."""
        policy = Policy(self.algorithm, weights, self.code, self.env_options)
        policy._jitted_select_actions = self._jitted_select_actions
        return policy

    def initial_carry(self, row_count: int) -> PyTree:
        """Return the carry at the start of `row_count` episodes, each as in the env with index 0."""
        return self.algorithm.initial_carry(np.zeros(row_count, np.int32))

    def select_actions(
        self, weights: PyTree, observation_leaves: list[Array], key_data: jax.Array | None, carry: PyTree
    ) -> tuple[PyTree, PyTree]:
        """Apply the algorithm to a batch, as a pure function that JAX can trace.

        Args:
            weights: The policy's weights.
            observation_leaves: A [B, ...] array for each leaf of the observation space.
            key_data: The data of a PRNG key for sampling, or None for greedy actions.
            carry: The recurrent state, or None at the start of the episodes.

        Returns:
            The actions before their transformation into the env's action space, and the next carry. That is
            None if the algorithm passes its carry through unchanged.
        """
        row_count = len(observation_leaves[0])
        noise = None if key_data is None else self.algorithm.noise(wrap_key_data(key_data), (row_count,))
        if carry is None:
            carry = self.initial_carry(row_count)
        obs = self.observation_layout.unflatten(observation_leaves)
        action, _, next_carry = self.algorithm.act(weights, obs, noise, carry)
        is_carry_constant = all(map(operator.is_, jax.tree.leaves(carry), jax.tree.leaves(next_carry)))
        return action, None if is_carry_constant else next_carry

    # Serialization

    def to_bytes(self) -> bytes:
        """Encode a policy file. It omits the optimizers, so that loading does not need a user's."""
        code = {
            role: reference for role, reference in self.code.items() if not role.startswith("optimizers/")
        }
        setting_values = {name: value for name, value in vars(self.settings).items() if name != "optimizers"}
        setting_values |= self.env_options._asdict()
        code_names = {role: Path(reference.name).name for role, reference in code.items()}
        algorithm_name = code_names.pop("algorithm", get_algorithm_name(type(self.algorithm)))
        policy_file = PolicyFile(
            algorithm=algorithm_name,
            settings=merge_code_entries(setting_values, code_names),
            code_fingerprints=get_fingerprints(code),
            spaces=self.algorithm.spaces,
            weights_by_path=self._flatten_weights(),
        )
        return policy_file.to_bytes()

    def __reduce__(self) -> tuple[Any, ...]:
        return build_policy, (
            type(self.algorithm),
            vars(self.settings) | self.env_options._asdict(),
            self.algorithm.spaces,
            self._flatten_weights(),
            self.code,
        )

    def _flatten_weights(self) -> dict[str, np.ndarray]:
        return flatten_with_paths(jax.device_get(self.weights))

    # Acting

    def _select_action(self, obs: Any, info: Any, key_data: np.ndarray | None) -> Any:
        observation_leaves, batch_shape = self._flatten_observations(obs, info)
        row_count = len(observation_leaves[0])
        if self.carry is not None and _count_carry_rows(self.carry) != row_count:
            raise InputError(
                f"the policy's carry holds {_count_carry_rows(self.carry)} episodes, but obs has {row_count} "
                "observations. Call policy.reset() first."
            )
        outputs = self._jitted_select_actions(self.weights, observation_leaves, key_data, self.carry)
        action, self.carry = to_host(outputs)
        action_leaves = self.action_transform.transform_leaves(jax.tree.leaves(action))
        action_layout = self.action_transform.layout
        if not batch_shape:
            return next(action_layout.iterate_rows(action_leaves))
        return action_layout.unflatten([leaf.reshape(batch_shape + leaf.shape[1:]) for leaf in action_leaves])

    def _flatten_observations(self, obs: Any, info: Any) -> tuple[list[np.ndarray], tuple[int, ...]]:
        """Validate the input, and return its leaves as [B, ...] arrays, with its original batch shape."""
        mask = self.algorithm.mask
        if mask and mask.info_key and info is None:
            raise InputError(f"this policy reads its action mask from {mask.name}. Call policy(obs, info).")
        batch_shape = self._infer_batch_shape(obs)
        row_count = math.prod(batch_shape)
        if not row_count:
            raise InputError(f"the batch of observations is empty: its shape is {batch_shape}")
        if mask:
            obs = mask.add_to_observation(obs, info, batch_shape)

        arrays = []
        for leaf in self.observation_layout.leaves:
            if leaf in self.unused_leaves:
                arrays.append(leaf.make_placeholder(row_count))
            else:
                array = cast_to_storage(leaf.extract_checked(obs, batch_shape), leaf.dtype, leaf.name)
                arrays.append(array.reshape(row_count, *leaf.shape))
        self._validate_observations(arrays)
        return arrays, batch_shape

    def _infer_batch_shape(self, obs: Any) -> tuple[int, ...]:
        mask = self.algorithm.mask
        if mask and mask.info_key:
            obs = {OBSERVATION_KEY: obs}
        # A mask from `info` sorts before the observation, so the last used leaf is always in `obs`.
        leaf = next(
            leaf for leaf in reversed(self.observation_layout.leaves) if leaf not in self.unused_leaves
        )
        shape = leaf.get_value_shape(leaf.extract(obs))
        batch_rank = max(len(shape) - len(leaf.shape), 0)
        return shape[:batch_rank]

    def _validate_observations(self, arrays: list[np.ndarray]) -> None:
        try:
            time_major_arrays = [array[None] for array in arrays]
            validate_observations(self.observation_layout, time_major_arrays, _format_input_location)
        except EnvError as error:
            raise InputError(str(error)) from None
        if mask := self.algorithm.mask:
            has_no_legal_action = mask.has_no_legal_action(self.observation_layout.unflatten(arrays))
            if has_no_legal_action.any():
                location = _format_input_location(0, int(has_no_legal_action.argmax()))
                raise InputError(mask.format_error(location))


def build_policy(
    algorithm_class: type[Algorithm],
    setting_values: dict[str, Any],
    spaces: tuple[Space, Space],
    weights_by_path: dict[str, Any],
    code: UserCode,
) -> Policy:
    """Build a policy from its stored parts, for loading and unpickling."""
    configure_jax()
    settings = build_settings(algorithm_class.Settings, setting_values)
    observation_space, action_space = spaces
    algorithm = algorithm_class(settings, apply_rescaling_setting(observation_space, settings), action_space)
    weights = unflatten_from_paths(get_weight_shapes(algorithm), weights_by_path)
    return Policy(algorithm, weights, code, EnvOptions.from_settings(setting_values))


def _count_carry_rows(carry: PyTree) -> int:
    return len(jax.tree.leaves(carry)[0])


def _format_input_location(_time_index: int, row_index: int) -> str:
    return f"row {row_index} of the policy's input"
