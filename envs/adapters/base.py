"""The base class of the adapters for other libraries' JAX envs."""

from abc import abstractmethod

import jax
import jax.numpy as jnp

from covey.core.pytree import PyTree
from covey.envs.base.action_transform import ActionTransform
from covey.envs.jax_envs.base import JaxEnv


class JaxEnvAdapter(JaxEnv):
    """A `JaxEnv` that casts a library's initial state to the shapes and dtypes that its steps return.

    Many envs initialize a field with the integer 0 and later store a float or an array in it, which
    `jax.lax.scan` does not allow.
    """

    @abstractmethod
    def reset_wrapped_env(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        """Return the initial state and the observation as the library produces them."""

    def reset(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        state, obs = self.reset_wrapped_env(key)
        action_transform = ActionTransform(self.action_space)
        action = action_transform(action_transform.make_zero_action())
        step_shapes = jax.eval_shape(lambda state: self.step(state, action, key).state, state)

        def cast_leaf(leaf: PyTree, template: jax.ShapeDtypeStruct) -> jax.Array:
            return jnp.asarray(leaf, template.dtype).reshape(template.shape)

        return jax.tree.map(cast_leaf, state, step_shapes), obs
