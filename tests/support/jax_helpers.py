"""Helpers for unit tests of JAX functions."""

import jax
import numpy as np

from covey.core.compilation import jit
from covey.core.pytree import to_host


def call_jitted(function, *arguments):
    """Compile `function` as one program, call it, and return NumPy arrays.

    An eager call would compile each operation separately, which takes many times longer.
    """
    return to_host(jit(function, optimize=False)(*arguments))


def make_initial_state(algorithm):
    return call_jitted(lambda: algorithm.init(jax.random.key(0)))


def assert_trees_close(actual, expected, *, rtol=1e-7, atol=0):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=rtol, atol=atol), actual, expected)
