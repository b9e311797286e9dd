from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import covey
from covey.core.pytree import flatten_with_paths
from covey.learners import PPO
from covey.learners.optimizers import Optimizer
from jax_helpers import assert_trees_close, call_jitted
from shop_env import ShopEnv


def apply_first_gradients(optimizer, params, grads, progress):
    def apply_gradients(params, grads, progress):
        return optimizer.apply_gradients(params, grads, optimizer.init(params), progress)

    return call_jitted(apply_gradients, params, grads, progress)


def test_optimizer_with_overrides_applies_rule_of_each_path():
    overrides = {
        "*": {"learning_rate": 0.1},
        "frozen": {"freeze": True},
        "frozen/exempt": {"freeze": False},
        "decayed": {"weight_decay": 0.5},
        "cosine": {"schedule": "cosine"},
        "warming_up": {"schedule": "constant", "warm_up": 0.5},
        "custom": optax.sgd(2.0),
    }
    params = dict.fromkeys(["default", "decayed", "cosine", "warming_up", "custom"], np.float32(1))
    params["frozen"] = dict.fromkeys(["inherited", "exempt"], np.float32(1))
    grads = jax.tree.map(lambda leaf: 3 * leaf, params)
    optimizer = Optimizer(PPO.Settings(optimizers=overrides))

    new_params, _ = apply_first_gradients(optimizer, params, grads, progress=0.25)

    step_sizes = {path: 1 - float(leaf) for path, leaf in flatten_with_paths(new_params).items()}
    expected_step_sizes = {
        "default": 0.075,
        "frozen/inherited": 0,
        "frozen/exempt": 0.075,
        "decayed": 0.1125,
        "cosine": 0.1 * (0.05 + 0.95 * (1 + 0.5**0.5) / 2),
        "warming_up": 0.05,
        "custom": 6,
    }
    assert step_sizes == pytest.approx(expected_step_sizes, abs=1e-5)


def test_optimizer_with_subtree_max_grad_norm_clips_subtree_separately():
    grads = jax.tree.map(np.float32, {"a": {"x": 30, "y": 40}, "b": 6, "c": 8})
    params = jax.tree.map(np.zeros_like, grads)
    optimizer = Optimizer(PPO.Settings(optimizers={"a": {"max_grad_norm": 5}}), max_grad_norm=1.0)

    _, group_states = apply_first_gradients(optimizer, params, grads, progress=0.0)

    clipped_grads = {}
    for group_state in group_states:
        # After one step, Adam's first moment is 0.1 × the gradient.
        for path, first_moment in optax.tree.get(group_state, "mu").items():
            clipped_grads[path] = 10 * float(first_moment)
    assert clipped_grads == pytest.approx({"a/x": 3, "a/y": 4, "b": 0.6, "c": 0.8})


@pytest.mark.parametrize(
    ("optimizers", "message"),
    [
        ({"actr": {"freeze": True}}, "'actr' matches no path. The paths are: actor/log_std, .*critic/1/w"),
        ({"actor": {"lr": 1}}, "unknown field lr"),
        ({"actor": {"learning_rate": -1}}, ">= 0"),
        ({"actor": optax.adam}, "must be an Optax transformation"),
        ({"actor": optax.lbfgs()}, "only gradients and parameters"),
    ],
)
def test_train_with_invalid_optimizers_raises_before_creating_directory(train, optimizers, message):
    with pytest.raises(covey.InputError, match=message):
        train(ShopEnv, optimizers=optimizers, out="run")
    assert not Path("run").exists()


@pytest.mark.slow
def test_train_with_overrides_equal_to_defaults_gives_same_weights(train):
    default_run = train("jax/CartPole")
    overridden_run = train("jax/CartPole", optimizers={"*/b": {"weight_decay": 0}})
    assert_trees_close(overridden_run.policy.weights, default_run.policy.weights, atol=1e-5)


@pytest.mark.slow
def test_optax_object_is_required_for_resume_but_not_for_load(train):
    run = train("jax/CartPole", optimizers={"*": optax.lion(1e-4)})

    assert covey.load(run.path)(np.zeros(4)) in (0, 1)
    with pytest.raises(covey.InputError, match=r"optimizers=\{'\*': ...\}"):
        covey.resume(run.path, steps=512)
    with pytest.raises(covey.InputError, match="changed_code"):
        covey.resume(run.path, steps=512, optimizers={"*": optax.lion(1e-3)})
    resumed_run = covey.resume(run.path, steps=512, optimizers={"*": optax.lion(1e-4)}, quiet=True)
    assert resumed_run.summary["exact"]
