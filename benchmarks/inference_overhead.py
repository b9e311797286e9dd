"""Measure the time that learner inference adds to a group's step on one node.

    python benchmarks/inference_overhead.py

The envs and the policy do almost nothing. One worker steps one group, so nothing overlaps, and a step pays
for the whole exchange. The added time is the learner's wait for a rollout with inference=learner, less the
worker's time in the envs and the policy with inference=worker. That includes the device's programs, which
build the frame stacks and store the rollout. With inference=worker the coordinator does this after the
transfer, so the last column compares the learner's whole wait. Run it on an otherwise idle machine.
"""

import itertools
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from tables import format_median_and_range, print_header, print_row

from covey.core.compilation import configure_jax
from covey.distributed.cluster.connection import keep_connection_open
from covey.distributed.interfaces import RoundTimings
from covey.experiments.factory import make_coordinator
from covey.experiments.resolver import resolve_experiment
from covey.learners import Algorithm, Decision

REPEAT_COUNT = 3
ROUND_COUNT = 8
WARM_UP_ROUND_COUNT = 2
COLUMNS = ("on the worker", "added", "of that, on the device", "added to the learner's wait")


class VectorEnv(gymnasium.Env):
    """Observes four zeros, in an endless episode."""

    observation_space = spaces.Box(-1, 1, (4,))
    action_space = spaces.Discrete(2)

    def __init__(self) -> None:
        self.obs = np.zeros(self.observation_space.shape, self.observation_space.dtype)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        return self.obs, {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        return self.obs, 0.0, False, False, {}


class FrameStackEnv(VectorEnv):
    """Observes a stack of four frames, as an Atari game does."""

    observation_space = spaces.Box(0, 255, (4, 84, 84), np.uint8)

    def __init__(self) -> None:
        super().__init__()
        self.frames = np.random.default_rng(0).integers(256, size=(8, 84, 84), dtype=np.uint8)
        self.frames = np.concatenate([self.frames, self.frames])
        self.step_count = 0
        self.obs = self.frames[:4]

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.step_count += 1
        self.obs = self.frames[self.step_count % 8 :][:4]
        return super().step(action)


class State(NamedTuple):
    params: jax.Array


class ThresholdPolicy(Algorithm):
    """Compares one entry of the observation with noise, and learns nothing."""

    def init(self, key: jax.Array) -> State:
        return State(jnp.ones(()))

    def noise(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return jax.random.uniform(key, shape)

    def act(self, weights: jax.Array, obs: jax.Array, noise: Any, carry: Any) -> Decision:
        return Decision((weights * obs.reshape(len(obs), -1)[:, 0] < noise).astype(jnp.int32))

    def update(self, state: State, batch: Any, key: jax.Array, progress: jax.Array) -> tuple[State, dict]:
        return state, {}


WORKLOADS = {
    "16 envs with 4 numbers": (VectorEnv, {"num_envs": 16, "rollout_steps": 1024}),
    "8 envs with 4 × 84 × 84 pixels": (FrameStackEnv, {"num_envs": 8, "rollout_steps": 128}),
}


def measure_step_timings(env: type, settings: dict[str, int], inference: str) -> RoundTimings:
    """Return the median timings of a step of all envs, in microseconds."""
    experiment = resolve_experiment(
        ThresholdPolicy, env, settings | {"chunks": 1, "workers": 1, "steps": 10**9, "inference": inference}
    )
    with make_coordinator(experiment).run(worker_count=1) as rounds:
        results = itertools.islice(rounds, WARM_UP_ROUND_COUNT, WARM_UP_ROUND_COUNT + ROUND_COUNT)
        timings = [result.timings for result in results]
    return RoundTimings(*(1e6 * np.median(timings, axis=0) / settings["rollout_steps"]))


def measure_overheads(env: type, settings: dict[str, int]) -> list[float]:
    """Return one measurement of each of `COLUMNS`."""
    worker = measure_step_timings(env, settings, "worker")
    learner = measure_step_timings(env, settings, "learner")
    return [
        worker.stepping,
        learner.waiting - worker.stepping,
        learner.inference,
        learner.waiting - worker.waiting,
    ]


def main() -> None:
    configure_jax()
    print_header("µs for a step", *COLUMNS)
    with keep_connection_open():
        for name, (env, settings) in WORKLOADS.items():
            measurements = [measure_overheads(env, settings) for _ in range(REPEAT_COUNT)]
            print_row(name, *(format_median_and_range(column, ".0f") for column in zip(*measurements)))


if __name__ == "__main__":
    main()
