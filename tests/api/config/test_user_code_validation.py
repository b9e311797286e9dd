"""Invalid user algorithms and networks are rejected before a run directory is created."""

from dataclasses import dataclass
from pathlib import Path

import flax.linen as nn
import jax.numpy as jnp
import pytest

import covey
from covey.learners import PPO, Algorithm


class AbstractAlgorithm(Algorithm):
    def init(self, key): ...


class UndecoratedSettingsPPO(PPO):
    class Settings(PPO.Settings):
        extra: int = 1


class UnannotatedSettingPPO(PPO):
    @dataclass(frozen=True)
    class Settings(PPO.Settings):
        epochs = 1


class UnserializableSettingPPO(PPO):
    @dataclass(frozen=True)
    class Settings(PPO.Settings):
        shaping: object = print


class DictStatePPO(PPO):
    def init(self, key):
        return {"weights": jnp.zeros(1)}


UNBATCHED_NETWORK = (lambda key, x: (), lambda params, x: x.sum(axis=0))
INTEGER_PARAMS_NETWORK = (lambda key, x: {"counts": jnp.arange(2)}, lambda params, x: x)


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (AbstractAlgorithm, "AbstractAlgorithm must define act, noise, update"),
        (UndecoratedSettingsPPO, "need the decorator @dataclass"),
        (UnannotatedSettingPPO, "epochs in the Settings of UnannotatedSettingPPO needs a type"),
        (
            UnserializableSettingPPO,
            "the setting shaping is a builtin_function_or_method, which a config cannot store",
        ),
        (DictStatePPO, "must return a NamedTuple with the field params"),
        (print, "must be a name or a subclass of covey.learners.Algorithm"),
        ("missing.py:UserAlgorithm", "there is no file"),
    ],
)
def test_train_invalid_algorithm_raises(algorithm, message):
    with pytest.raises(covey.InputError, match=message):
        covey.train(algorithm, "jax/CartPole")
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("role", "network", "message"),
    [
        ("network", nn.Dropout(0.5, deterministic=False), "raised InvalidRngError .* no dropout"),
        ("network", "resnet", "network must be an object, file.py:name or module:name"),
        ("network", "flax.linen:Dens", "has no 'Dens'. Did you mean 'Dense'"),
        ("network", jnp.tanh, r"must have init\(key, x\) and apply\(params, x\)"),
        ("network", UNBATCHED_NETWORK, r"for 3 rows it returned \[4\]"),
        ("encoder", INTEGER_PARAMS_NETWORK, "counts in the encoder is not a floating-point array"),
    ],
)
def test_train_invalid_network_raises(role, network, message):
    with pytest.raises(covey.InputError, match=message):
        covey.train("ppo", "jax/CartPole", **{role: network})
    assert not Path("runs").exists()
