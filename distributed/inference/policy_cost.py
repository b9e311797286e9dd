"""The cost of a policy's forward pass, counted from its operations so that it is the same on any machine."""

import math

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from covey.core.pytree import PyTree
from covey.envs.base.spaces import SpaceLayout
from covey.learners.algorithm import Algorithm, Decision
from covey.learners.learner import get_weight_shapes


def count_policy_flops(algorithm: Algorithm) -> int:
    """Count the floating-point operations in the matrix products and convolutions for one action."""
    layout = SpaceLayout(algorithm.spaces[0], "observation")

    def act(weights: PyTree, obs: PyTree) -> Decision:
        noise = algorithm.noise(jax.random.key(0), (1,))
        return algorithm.act(weights, obs, noise, algorithm.initial_carry(jnp.arange(1)))

    traced = jax.make_jaxpr(act)(get_weight_shapes(algorithm), layout.unflatten(layout.make_zeros(1)))
    return _count_jaxpr_flops(traced.jaxpr)


def _count_jaxpr_flops(jaxpr: Jaxpr) -> int:
    return sum(map(_count_equation_flops, jaxpr.eqns))


def _count_equation_flops(equation: JaxprEqn) -> int:
    params = equation.params
    input_shapes = [getattr(variable.aval, "shape", ()) for variable in equation.invars]
    match equation.primitive.name:
        case "dot_general":
            (contracted_axes, _), _ = params["dimension_numbers"]
            term_count = math.prod(input_shapes[0][axis] for axis in contracted_axes)
        case "conv_general_dilated":
            _, *summed_axes = params["dimension_numbers"].rhs_spec
            term_count = math.prod(input_shapes[1][axis] for axis in summed_axes)
        case name:
            iteration_count = params["length"] if name == "scan" else 1
            return iteration_count * sum(map(_count_jaxpr_flops, jaxprs_in_params(params)))
    return 2 * term_count * math.prod(getattr(equation.outvars[0].aval, "shape", ()))
