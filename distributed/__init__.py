"""The distributed runtime: the training loop, its batch sources, the workers and the replay buffers.

`interfaces` declares the two central Protocols. `Coordinator` (`coordinator`) is the `TrainingLoop`. In each
round it takes a batch from a `BatchSource`, updates the learner, and hands the new weights back. `multihost`
runs one such loop on each learner host.

The path of a rollout goes down to the envs:

1. `online_source` keeps a `PendingRound` for each round in flight.
2. `rollout/collection/rollout_collector` encodes the weights, and concatenates and validates the results.
3. `rollout/collection/scheduler` submits one call to each worker of the `Pool`.
4. `rollout/rollout_tasks` holds the task that the workers run.
5. `rollout/python_env_runner` (or `jax_env_runner`) steps the envs with the policy.
6. `covey.envs.vector.single_env_batch` calls `env.step` of a Python env.

The rollout returns by the same path to `online_source`, and then goes to the learner:

7. `replay/batch_sampler` makes a batch from the rollout, or from the replay buffer after appending to it.
8. `prefetcher` copies the batch to the learner's devices, and `Coordinator` passes it to `Learner.update`.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from covey.distributed.prefetcher import Prefetcher
    from covey.distributed.replay.replay_buffer import TransitionMemory
    from covey.distributed.replay.ring_buffer import ReplayMemory
    from covey.distributed.workers.pool import Pool

__all__ = ["Pool", "Prefetcher", "ReplayMemory", "TransitionMemory"]

# Exports are imported on first use, so that the command line can import a submodule without importing JAX.
_MODULES_BY_EXPORT = {
    "Pool": "workers.pool",
    "Prefetcher": "prefetcher",
    "ReplayMemory": "replay.ring_buffer",
    "TransitionMemory": "replay.replay_buffer",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_EXPORT:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES_BY_EXPORT[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
