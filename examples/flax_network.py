"""Replace the hidden layers with a Flax Linen module. Covey adds a linear head for each output."""

import flax.linen as nn

import covey


class Residual(nn.Module):
    """A linear projection, followed by one residual block."""

    width: int = 64

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(self.width)(x)
        residual = nn.Dense(self.width)(nn.gelu(nn.LayerNorm()(x)))
        return nn.tanh(x + residual)


if __name__ == "__main__":
    run = covey.train("ppo", "jax/CartPole", network=Residual(width=32))
    # A policy file contains no code, so loading it requires the network.
    policy = covey.load(run.path, network=Residual(width=32))
    print(covey.evaluate(policy, "CartPole-v1"))
