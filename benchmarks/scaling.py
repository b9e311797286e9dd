"""Measure how throughput scales with workers, and the coordinator's CPU cost for them.

    python benchmarks/scaling.py [steady] [uneven] [costs] [simulated]

The envs sleep instead of computing, so two cores can simulate many. Run it on an otherwise idle machine.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple
from unittest import mock

import gymnasium
import numpy as np
from inference_overhead import FrameStackEnv, ThresholdPolicy, VectorEnv
from tables import print_header, print_row, run_sections

from covey.core.compilation import configure_jax
from covey.distributed.cluster.connection import keep_connection_open
from covey.distributed.cluster.resources import ResourceRequest
from covey.distributed.workers import pool
from covey.distributed.workers.ray_backend import RayBackend
from covey.distributed.workers.worker import Worker
from covey.experiments.factory import make_coordinator
from covey.experiments.resolver import resolve_experiment
from covey.learners import Replay

MEAN_STEP_SECONDS = 0.01
MEAN_EPISODE_STEPS = 100
SLOW_RESET_SECONDS = 0.25
LOGNORMAL_SIGMA = 1.5  # one step in a hundred takes ten times the mean
ENVS_PER_WORKER = 2
ROLLOUT_STEPS = 32
WORKER_COUNTS = (1, 4, 16, 32)

type LatencyProfile = Literal["steady", "heavy-tailed", "slow resets", "instant"]


class SleepingEnv(gymnasium.Env):
    """An env whose mean step time, including resets, is `MEAN_STEP_SECONDS`, or 0 if it is "instant"."""

    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, latency: LatencyProfile, obs_size: int = 4) -> None:
        self.latency = latency
        self.obs_size = obs_size
        self.observation_space = gymnasium.spaces.Box(0, 1, (obs_size,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        time.sleep(SLOW_RESET_SECONDS if self.latency == "slow resets" else 0)
        return self.sample_observation(), {}

    def step(self, action: Any) -> Any:
        time.sleep(self.sample_step_seconds())
        obs = self.sample_observation()
        terminated = self.np_random.random() < 1 / MEAN_EPISODE_STEPS
        return obs, 1.0, terminated, False, {}

    def sample_step_seconds(self) -> float:
        match self.latency:
            case "steady":
                return MEAN_STEP_SECONDS
            case "heavy-tailed":  # the factor has a mean of 1
                return MEAN_STEP_SECONDS * self.np_random.lognormal(
                    -(LOGNORMAL_SIGMA**2) / 2, LOGNORMAL_SIGMA
                )
            case "slow resets":
                return MEAN_STEP_SECONDS - SLOW_RESET_SECONDS / MEAN_EPISODE_STEPS
            case "instant":
                return 0.0

    def sample_observation(self) -> np.ndarray:
        return np.full(self.obs_size, self.np_random.random(), np.float32)


class ReplayThresholdPolicy(ThresholdPolicy):
    """Fills a replay buffer, and almost never samples it."""

    reads = Replay(updates_per_step=1e-6, batch_size=1, capacity="500 MB")


SIMULATED_WORKLOADS = {  # the algorithm, the env, rollout_steps and the worker counts
    "4 numbers, to a replay buffer": (ReplayThresholdPolicy, VectorEnv, 32, (64, 256)),
    "4 × 84 × 84 pixels, to the learner": (ThresholdPolicy, FrameStackEnv, 16, (256,)),
    "4 × 84 × 84 pixels, to a replay buffer": (ReplayThresholdPolicy, FrameStackEnv, 16, (256,)),
}


class SharedActorBackend:
    """A `WorkerBackend` whose workers are on long-lived Ray actors, and share them if there are too few.

    Each worker's calls still go to a real actor one by one, so they cost the coordinator what they would on a
    cluster. Reusing the actors saves starting them for each measurement.
    """

    is_external_cluster = False

    def __init__(self, actors: RayBackend, worker_count: int, actor_count: int) -> None:
        self._actors = actors
        self._worker_count = worker_count
        self._actor_count = min(actor_count, worker_count)
        self.put_shared = actors.put_shared

    def call(self, worker_index: int, *args: Any) -> Callable[[], Any]:
        return self._actors.call(worker_index % self._actor_count, *args)

    def wait_for_ready_workers(self, *_: Any) -> list[int]:
        return list(range(self._worker_count))

    def close(self) -> None:
        chunk_indices = list(range(self._worker_count))
        waits = [
            self.call(index, Worker.close_chunks, None, chunk_indices) for index in range(self._actor_count)
        ]
        for wait in waits:
            wait()


@contextlib.contextmanager
def share_actors(actor_count: int) -> Iterator[None]:
    """Run all pools of the block on the same `actor_count` actors."""
    with contextlib.closing(RayBackend(actor_count, None, ResourceRequest())) as actors:

        def make_backend(worker_count: int, *_: Any) -> SharedActorBackend:
            return SharedActorBackend(actors, worker_count, actor_count)

        with mock.patch.object(pool, "_make_backend", make_backend):
            yield


class SteadyState(NamedTuple):
    steps_per_second: float
    cpu_seconds_per_round: float  # of this process, which runs the coordinator
    received_bytes_per_round: int


def measure_steady_state(
    algorithm: str | type, worker_count: int, seconds: float, env: type = SleepingEnv, **overrides: Any
) -> SteadyState:
    """Run the training loop, and measure it for `seconds` after its startup."""
    settings = {
        "steps": 10**9,
        "workers": worker_count,
        "num_envs": worker_count * ENVS_PER_WORKER,
        "chunks": worker_count,
        "rollout_steps": ROLLOUT_STEPS,
    }
    experiment = resolve_experiment(algorithm, env, settings | overrides)
    coordinator = make_coordinator(experiment)
    with coordinator.run(worker_count) as rounds:
        for _ in range(experiment.run_settings.lag + 2):  # skip the rollouts that were queued during startup
            result = next(rounds)
        start_time = time.perf_counter()
        start_cpu_time = time.process_time()
        start_env_steps = coordinator.env_steps
        start_round_count = coordinator.round_count
        elapsed_seconds = 0.0
        while elapsed_seconds < seconds:
            next(rounds)
            elapsed_seconds = time.perf_counter() - start_time
        cpu_seconds = time.process_time() - start_cpu_time
        return SteadyState(
            steps_per_second=(coordinator.env_steps - start_env_steps) / elapsed_seconds,
            cpu_seconds_per_round=cpu_seconds / (coordinator.round_count - start_round_count),
            received_bytes_per_round=result.transfer_bytes["rollout_bytes"],
        )


def measure_efficiency(latency: LatencyProfile, worker_count: int, lag: int, seconds: float) -> float:
    """Return PPO's throughput as a fraction of the ideal, at which no worker ever waits."""
    result = measure_steady_state("ppo", worker_count, seconds, lag=lag, env_kwargs={"latency": latency})
    return result.steps_per_second * MEAN_STEP_SECONDS / worker_count


@share_actors(WORKER_COUNTS[-1])
def benchmark_steady_envs() -> None:
    print_header("workers", *WORKER_COUNTS)
    for lag in (0, 1):
        efficiencies = [measure_efficiency("steady", count, lag, seconds=3) for count in WORKER_COUNTS]
        print_row(f"lag {lag}", *(f"{efficiency:.0%}" for efficiency in efficiencies))


@share_actors(WORKER_COUNTS[-1])
def benchmark_uneven_envs() -> None:
    worker_count = WORKER_COUNTS[-1]
    print_header(f"{worker_count} workers", "lag 0", "lag 1", "lag 4")
    for latency in ("heavy-tailed", "slow resets"):
        efficiencies = [measure_efficiency(latency, worker_count, lag, seconds=8) for lag in (0, 1, 4)]
        print_row(latency, *(f"{efficiency:.0%}" for efficiency in efficiencies))

    print_header("32 envs on one worker", "env steps/s")
    for is_concurrent in (False, True):
        result = measure_steady_state(
            "ppo",
            worker_count=1,
            seconds=4,
            env_kwargs={"latency": "steady"},
            num_envs=32,
            rollout_steps=32 if is_concurrent else 4,  # sequential rounds of 32 steps would take 10 s
            concurrent_envs=is_concurrent,
        )
        print_row("concurrent_envs" if is_concurrent else "in turn", f"{result.steps_per_second:,.0f}")


def measure_coordinator_ms(worker_count: int, obs_size: int = 4, hidden: tuple[int, ...] = ()) -> float:
    """Return the CPU time of the coordinator for a round, in milliseconds.

    DQN almost never updates here, so the time is that of sending weights, concatenating rollouts and
    appending them to the replay buffer.
    """
    result = measure_steady_state(
        "dqn",
        worker_count,
        seconds=4,
        env_kwargs={"latency": "instant", "obs_size": obs_size},
        updates_per_step=1e-6,
        replay_capacity="200 MB",
        lag=1,
        hidden=hidden,
    )
    return 1e3 * result.cpu_seconds_per_round


@share_actors(10)
def benchmark_coordinator_costs() -> None:
    min_worker_count = 2
    worker_count = 10
    min_workers_ms = measure_coordinator_ms(min_worker_count)
    baseline_ms = measure_coordinator_ms(worker_count)
    print_header("the coordinator's CPU time in a round", "ms")
    print_row("for each worker", f"{(baseline_ms - min_workers_ms) / (worker_count - min_worker_count):.2f}")

    # Each worker sends 1 MB of float32 observations in a round.
    obs_size = 10**6 // 4 // (ENVS_PER_WORKER * (ROLLOUT_STEPS + 1))
    large_rollouts_ms = measure_coordinator_ms(worker_count, obs_size=obs_size)
    print_row("for each MB of rollouts", f"{(large_rollouts_ms - baseline_ms) / worker_count:.2f}")

    # Each worker receives 1 MB of weights in a round.
    large_weights_ms = measure_coordinator_ms(worker_count, hidden=(500, 500))
    print_row("for each MB of weights and worker", f"{(large_weights_ms - baseline_ms) / worker_count:.2f}")


@share_actors(2)
def benchmark_simulated_workers() -> None:
    """Measure the coordinator with a policy that costs nothing, and with frames that do not compress."""
    print_header(
        "rollouts",
        "workers",
        "CPU ms a round",
        "worker-rounds/s",
        "env steps/s",
        "MB/s received",
        "MB/s unpacked",
    )
    for name, (algorithm, env, rollout_steps, worker_counts) in SIMULATED_WORKLOADS.items():
        obs_bytes = env().reset()[0].nbytes
        for worker_count in worker_counts:
            result = measure_steady_state(algorithm, worker_count, 3, env, rollout_steps=rollout_steps, lag=1)
            rounds_per_second = 1 / result.cpu_seconds_per_round
            steps_per_second = rounds_per_second * worker_count * ENVS_PER_WORKER * rollout_steps
            print_row(
                name,
                worker_count,
                f"{1e3 * result.cpu_seconds_per_round:.1f}",
                f"{rounds_per_second * worker_count:,.0f}",
                f"{steps_per_second:,.0f}",
                f"{rounds_per_second * result.received_bytes_per_round / 1e6:,.0f}",
                f"{steps_per_second * obs_bytes / 1e6:,.0f}",
            )


if __name__ == "__main__":
    configure_jax()
    with keep_connection_open():
        run_sections(
            __doc__,
            steady=benchmark_steady_envs,
            uneven=benchmark_uneven_envs,
            costs=benchmark_coordinator_costs,
            simulated=benchmark_simulated_workers,
        )
