"""An adapter from a user's `init` and `apply` pair to the `Network` interface."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey.core.errors import InputError
from covey.core.pytree import PyTree, flatten_with_paths
from covey.learners.precision import apply_network_precision

_PROBE_BATCH_SIZE = 3


class UserNetwork:
    """A user's network: `init(key, x)` returns variables, and `apply(variables, x)` maps N rows to [N, size].

    The parameters are a flat dict, by path, of the floating-point arrays among the variables, so no stored
    file depends on the user's classes. The other leaves, such as Equinox's activation functions, are kept
    here and reinserted for `apply`.

    Args:
        definition: An object with `init` and `apply`, a class of such objects, or a pair of functions.
        example_input: An input with one row, [1, ...].
        role: What the network is used as, for error messages.

    Raises:
        InputError: `definition` is invalid, raises when traced, or does not return [N, size].
    """

    def __init__(self, definition: Any, example_input: PyTree, role: str) -> None:
        self._definition = definition
        self._example_input = example_input
        self._role = role
        try:
            instance = definition() if isinstance(definition, type) else definition
            self._user_init, self._user_apply = _get_init_and_apply(instance, role)
            params = jax.eval_shape(self.init, jax.random.key(0))
            probe_batch = jax.tree.map(lambda leaf: leaf.repeat(_PROBE_BATCH_SIZE, 0), example_input)
            features = jax.eval_shape(self._apply_to_rows, params, probe_batch)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"the {role} raised {type(error).__name__} when it was first traced. A class must take no "
                "constructor arguments, and apply must accept a batch, with no dropout or running statistics."
            ) from error
        if getattr(features, "ndim", 0) != 2 or len(features) != _PROBE_BATCH_SIZE:
            shapes = jax.tree.map(lambda leaf: list(leaf.shape), features)
            raise InputError(
                f"the {role} must return one array of shape [rows, features], but for {_PROBE_BATCH_SIZE} "
                f"rows it returned {shapes}"
            )
        self.size: int = features.shape[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return UserNetwork, (self._definition, self._example_input, self._role)

    def init(self, key: jax.Array) -> dict[str, jax.Array]:
        """Return the parameters by path, and record what `apply` needs to rebuild the user's variables."""
        variables = self._user_init(key, jax.tree.map(jnp.asarray, self._example_input))
        leaves = flatten_with_paths(variables)
        params = {path: leaf for path, leaf in leaves.items() if _is_float_array(leaf)}
        # None reserves each parameter's position in the leaf order.
        static_leaves = {path: None if path in params else leaf for path, leaf in leaves.items()}
        for path, leaf in static_leaves.items():
            if isinstance(leaf, jax.core.Tracer):
                raise InputError(
                    f"{path} in the {self._role} is not a floating-point array, so it cannot be learned. "
                    "Make it a NumPy array, or compute it in apply."
                )
        self._structure = jax.tree.structure(variables)
        self._static_leaves = static_leaves
        return {path: jnp.asarray(leaf, jnp.float32) for path, leaf in params.items()}

    def apply(self, params: dict[str, jax.Array], inputs: PyTree) -> jax.Array:
        """Map [*batch, ...] inputs to [*batch, size]."""
        first_leaf = jax.tree.leaves(inputs)[0]
        row_ndim = jax.tree.leaves(self._example_input)[0].ndim - 1
        batch_shape = first_leaf.shape[: first_leaf.ndim - row_ndim]
        rows = jax.tree.map(
            lambda leaf, example: leaf.reshape(-1, *example.shape[1:]), inputs, self._example_input
        )
        return self._apply_to_rows(params, rows).astype(jnp.float32).reshape(*batch_shape, self.size)

    def _apply_to_rows(self, params: dict[str, jax.Array], rows: PyTree) -> jax.Array:
        variables = jax.tree.unflatten(self._structure, (self._static_leaves | params).values())
        if isinstance(variables, dict) and "params" in variables:
            # Of Flax's variable collections, only "params" is trainable.
            variables = {
                name: collection if name == "params" else jax.lax.stop_gradient(collection)
                for name, collection in variables.items()
            }
        with apply_network_precision():
            return self._user_apply(variables, rows)


def _get_init_and_apply(instance: Any, role: str) -> tuple[Callable[..., Any], ...]:
    if isinstance(instance, tuple | list):
        functions = tuple(instance)
    else:
        functions = (getattr(instance, "init", None), getattr(instance, "apply", None))
    if len(functions) != 2 or not all(map(callable, functions)):
        raise InputError(
            f"the {role} must have init(key, x) and apply(params, x), as a Flax module does, or be a pair "
            f"of such functions, but it is a {type(instance).__name__}"
        )
    return functions


def _is_float_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.floating)
