"""Replace the hidden layers with an Equinox model, which Covey takes as an (init, apply) pair."""

import equinox as eqx
import jax

import covey


def init(key, x):
    """Create the model for inputs like `x`, which is [batch_size, input_size]."""
    return eqx.nn.MLP(x.shape[-1], 64, width_size=64, depth=1, final_activation=jax.nn.tanh, key=key)


def apply(model, x):
    """Map [batch_size, input_size] inputs to [batch_size, 64] features."""
    return jax.vmap(model)(x)


network = (init, apply)

if __name__ == "__main__":
    run = covey.train("ppo", "jax/CartPole", network=network)
    print(covey.evaluate(run))
