"""Compare Covey with its peers on one GPU and 16 cores, in under ten minutes.

    python benchmarks/gpu.py [jax] [pixels] [score] [scaling] [--installed-peers] [--rehearse]

It needs the atari, cuda and gymnax extras. Each case has a time limit. Within it, the systems run in turn, up
to three times each.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import harness
from harness import Options, compute_median_speed, format_speeds, measure_workload
from runners.workloads import Measurement, Workload, make_variant
from tables import make_parser, print_header, print_row

MAX_REPEAT_COUNT = 3
SCORE_TIMEOUT_SECONDS = 90
PONG_TARGET = 20
SCALING_WORKER_COUNTS = (1, 4, 14)
ENVS_PER_WORKER = 64

type Column = tuple[str, Workload, Options]  # a system, with what it runs


class Launch(NamedTuple):
    """The options that apply to every case."""

    cache_directory: str
    is_rehearsal: bool


def make_jax_workloads() -> dict[str, Workload]:
    cartpole = "jax/CartPole-v1"
    return {
        "ppo, CartPole, 64 envs": make_variant("ppo-jax", cartpole, 2**21),
        "ppo, CartPole, 4,096 envs": make_variant("ppo-jax", cartpole, 2**26, num_envs=4096),
        "ppo, MinAtar Breakout, 1,024 envs": make_variant(
            "ppo-jax", "gymnax/Breakout-MinAtar", 2**23, num_envs=1024
        ),
        "ppo, CartPole, 32 seeds": make_variant("ppo-jax", cartpole, 2**20, seeds=list(range(32))),
        "sac, Pendulum, 128 envs": make_variant(
            "sac", "jax/Pendulum-v1", 2**19, num_envs=128, rollout_steps=1, updates_per_step=1 / 128
        ),
    }


def shrink_workload(workload: Workload) -> Workload:
    """Return a version of `workload` that takes seconds on a CPU."""
    settings = workload.settings | {"num_envs": 4, "rollout_steps": 4}
    if "seeds" in settings:
        settings["seeds"] = [0, 1]
    step_count = 64 if workload.algorithm == "ppo" else 1024
    return workload._replace(steps=step_count, settings=settings)


def measure_columns(columns: list[Column], time_limit: float, launch: Launch) -> list[list[Measurement]]:
    """Run the columns in turn until `time_limit` seconds have passed. A column may get no measurement."""
    if launch.is_rehearsal:
        columns = [(system, shrink_workload(workload), options) for system, workload, options in columns]
        time_limit = 600
    deadline = time.monotonic() + time_limit
    results: list[list[Measurement]] = [[] for _ in columns]
    for _ in range(1 if launch.is_rehearsal else MAX_REPEAT_COUNT):
        for (system, workload, options), measurements in zip(columns, results):
            timeout = deadline - time.monotonic()
            try:
                measurements.append(
                    measure_workload(system, workload, options, launch.cache_directory, timeout)
                )
            except subprocess.TimeoutExpired:
                return results
            except harness.RunnerError as error:
                print(error, file=sys.stderr)
    return results


def format_result(measurements: list[Measurement]) -> str:
    if not measurements:
        return "timed out or failed"
    first = measurements[0]
    return_text = "" if first.mean_return is None else f", return {first.mean_return:.0f}"
    run_count = len(measurements)
    return (
        f"{format_speeds(measurements)}, n={run_count}, {first.startup_seconds:.0f} s to start{return_text}"
    )


def format_ratio(measurements: list[Measurement], baseline: list[Measurement]) -> str:
    if not (measurements and baseline):
        return ""
    return f"{compute_median_speed(measurements) / compute_median_speed(baseline):.2f}"


def benchmark_jax_envs(launch: Launch) -> None:
    print_header("workload", "Covey, steps/s", "Rejax", "ratio", "against XLA's own choice of kernels")
    for label, workload in make_jax_workloads().items():
        columns: list[Column] = [
            ("Covey", workload, {"workers": 0}),
            ("Rejax", workload, {}),
            ("Covey", workload, {"workers": 0, "nondeterministic_kernels": True}),
        ]
        covey, rejax, unrestricted = measure_columns(columns, 48, launch)
        ratios = format_ratio(covey, rejax), format_ratio(covey, unrestricted)
        print_row(label, format_result(covey), format_result(rejax), *ratios)


def benchmark_pixels(launch: Launch) -> None:
    print_header("ppo, Pong, 112 envs", "Covey, steps/s", "bare Sebulba", "ratio", "SB3", "ratio")
    for cnn in ("nature", "impala"):
        workload = make_variant("ppo-pixels", "PongNoFrameskip-v4", 12 * 112 * 128, num_envs=112, cnn=cnn)
        columns: list[Column] = [
            ("Covey", workload, {"inference": "learner", "lag": 1}),
            ("bare Sebulba", workload, {}),
        ]
        if cnn == "nature":  # the only CNN that SB3 has
            short_workload = workload._replace(steps=3 * 112 * 128)
            columns.append(("SB3", short_workload, {"subprocesses": True, "device": "auto"}))
        covey, *peers = measure_columns(columns, 100 if cnn == "nature" else 70, launch)
        cells = [cell for peer in peers for cell in (format_result(peer), format_ratio(covey, peer))]
        print_row(f"{cnn} CNN", format_result(covey), *cells)


def benchmark_score(launch: Launch) -> None:
    """Time the command line with its preset, from the launch to a mean training return of `PONG_TARGET`."""
    print_header("ppo, Pong", "seconds from launch", "steps", "mean return of the last episodes")
    with tempfile.TemporaryDirectory() as output_directory:
        command = [sys.executable, "-m", "covey", "train", "ppo", "PongNoFrameskip-v4", "--quiet"]
        command += [f"--out={output_directory}", f"--target-return={PONG_TARGET}"]
        if launch.is_rehearsal:
            command += ["--steps=64", "--num-envs=4", "--rollout-steps=4"]
        start_time = time.monotonic()
        process = subprocess.Popen(command, env=harness.make_runner_environment(launch.cache_directory))
        try:
            process.wait(SCORE_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            process.terminate()  # the run still writes its summary
        seconds = time.monotonic() - start_time
        process.wait()
        summary = json.loads(Path(output_directory, "summary.json").read_text())
    outcome = "reached" if summary.get("reached_target") else "not reached"
    print_row(
        f"{PONG_TARGET} {outcome}", f"{seconds:.0f}", f"{summary['env_steps']:,}", summary["mean_return"]
    )


def benchmark_scaling(launch: Launch) -> None:
    print_header("ppo, Python CartPole", "steps/s", "share of ideal scaling")
    worker_counts = (1, 2) if launch.is_rehearsal else SCALING_WORKER_COUNTS
    columns: list[Column] = []
    for count in worker_counts:
        env_count = count * ENVS_PER_WORKER
        workload = make_variant("ppo-gym", "CartPole-v1", 50 * 64 * env_count, num_envs=env_count)
        columns.append(("Covey", workload, {"workers": count, "chunks": count, "lag": 1}))
    results = measure_columns(columns, 70, launch)
    for count, measurements in zip(worker_counts, results):
        share = ""
        if measurements:
            share = f"{compute_median_speed(measurements) / compute_median_speed(results[0]) / count:.0%}"
        print_row(f"workers={count}", format_result(measurements), share)


def main() -> None:
    sections = {
        "jax": benchmark_jax_envs,
        "pixels": benchmark_pixels,
        "score": benchmark_score,
        "scaling": benchmark_scaling,
    }
    parser = make_parser(__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of: {', '.join(sections)}")
    parser.add_argument("--installed-peers", action="store_true", help="import the peers in this Python")
    parser.add_argument("--rehearse", action="store_true", help="run tiny sizes, to test the script on a CPU")
    arguments = parser.parse_args()
    if arguments.installed_peers:
        harness.PEER_REQUIREMENTS.clear()
    else:
        for runner in ("rejax", "sb3"):
            harness.install_peer(runner)
    with tempfile.TemporaryDirectory() as cache_directory:
        for name in arguments.sections or sections:
            sections[name](Launch(cache_directory, arguments.rehearse))


if __name__ == "__main__":
    main()
