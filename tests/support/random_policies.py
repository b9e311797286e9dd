"""Policies with random weights, for tests that need no training and so need not compile a learner."""

import math

import jax
import numpy as np

from covey import Policy
from covey.experiments.resolver import resolve_experiment
from covey.learners.learner import get_weight_shapes


def make_random_policy(env, algorithm="ppo", obs_statistics=None, **overrides):
    """Return a policy whose action depends on the observation, unlike that of a newly initialized one.

    `obs_statistics` maps the path of an observation leaf to its mean and variance, by default 0 and 1.
    """
    settings = {"num_envs": 4, "hidden": (16,), "workers": 0, "devices": 1} | overrides
    experiment = resolve_experiment(algorithm, env, settings)
    zeros = jax.tree.map(
        lambda leaf: np.zeros(leaf.shape, leaf.dtype), get_weight_shapes(experiment.algorithm)
    )
    weights = _perturb_weights(zeros)
    for path, (mean, variance) in (dict.fromkeys(weights["obs"], (0, 1)) | (obs_statistics or {})).items():
        weights["obs"][path].mean.high[...] = mean
        weights["obs"][path].variance.high[...] = variance
        weights["obs"][path].factor[...] = 1
    return Policy.from_experiment(experiment, weights)


def _perturb_weights(weights):
    """Add Gaussian noise to all weights except the observation statistics."""
    rng = np.random.default_rng(0)

    def perturb_leaf(key_path, leaf):
        if key_path[0].key == "obs":
            return leaf
        if leaf.ndim > 1:
            std = math.prod(leaf.shape[:-1]) ** -0.5
        else:
            is_layer_norm_scale = "scale" in str(key_path[-1])
            std = 1.0 if is_layer_norm_scale else 0.05
        return np.asarray(leaf) + rng.normal(0, std, leaf.shape).astype(leaf.dtype)

    return jax.tree.map_with_path(perturb_leaf, weights)
