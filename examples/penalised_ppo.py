"""Add a KL penalty to PPO's loss, with a new setting and a new metric. The subclass keeps PPO's presets."""

from dataclasses import dataclass

import covey
from covey.learners import PPO


class PenalisedPPO(PPO):
    @dataclass(frozen=True)
    class Settings(PPO.Settings):
        kl_weight: float = 1.0
        """The coefficient of the penalty on the KL divergence from the behavior policy."""

    def policy_loss(self, log_prob, rows):
        loss, metrics = super().policy_loss(log_prob, rows)
        penalty = self.settings.kl_weight * metrics["approx_kl"]
        return loss + penalty, metrics | {"kl_penalty": penalty}


if __name__ == "__main__":
    run = covey.train(PenalisedPPO, "jax/CartPole", kl_weight=0.5)
    print(f"kl_penalty {run.metrics[0]['kl_penalty']:.2g};", covey.evaluate(run))
