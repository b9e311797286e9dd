"""Compare Covey's throughput and startup time with its peers'. Run it on an otherwise idle machine.

    python benchmarks/speed.py [WORKLOAD ...] [--repeats N] [--setup-only]

Each peer is installed in its own virtual environment under benchmarks/.peers. Two short trials of each
candidate select its fastest thread and worker counts. Then the systems run the full workload in rotation.
"""

import operator
import statistics
import tempfile

from harness import (
    PEER_REQUIREMENTS,
    SYSTEMS,
    Options,
    compute_median_speed,
    format_speeds,
    install_peer,
    measure_workload,
)
from runners.workloads import WORKLOADS, Measurement, Workload
from tables import format_median_and_range, make_parser, print_header, print_row

STARTUP_BENCHMARK = "start-up"
STARTUP_WORKLOAD = WORKLOADS["ppo-gym"]._replace(steps=3 * 64 * 64)  # three rounds
STARTUP_BASELINE = "RLlib, 2 workers"
MAX_SUBPROCESS_ENVS = 16


def find_fastest_options(system: str, workload: Workload) -> Options:
    """Return the system's fastest candidate options, by two trials of each on a shortened workload."""
    env_count = workload.settings.get("num_envs", 1)
    steps_per_round = env_count * workload.settings.get("rollout_steps", 1)
    # SB3 starts a process for each env. That cannot help with one env, or with many envs on a few cores.
    can_use_subprocesses = 1 < env_count <= MAX_SUBPROCESS_ENVS
    candidates = []
    for options in SYSTEMS[system].candidate_options:
        if options.get("subprocesses") and not can_use_subprocesses:
            continue
        if options.get("runners", 0) <= env_count:
            candidates.append(options)
    if len(candidates) == 1:
        return candidates[0]

    min_steps = workload.settings.get("warm_up", 0) + 3 * steps_per_round
    trial_workload = workload._replace(steps=max(workload.steps // 10, min_steps))
    trials = []
    for options in candidates * 2:
        trials.append((measure_workload(system, trial_workload, options).steps_per_second, options))
    _, fastest_options = max(trials, key=operator.itemgetter(0))
    return fastest_options


def benchmark_throughput(workload_name: str, repeat_count: int) -> None:
    """Measure Covey and the workload's peers, and print a row for each."""
    workload = WORKLOADS[workload_name]
    peer_steps = workload.peer_steps or {}
    workloads = {"Covey": workload}
    options = {"Covey": workload.covey_options}
    for peer in workload.peers:
        workloads[peer] = workload._replace(steps=peer_steps.get(peer, workload.steps))
        options[peer] = find_fastest_options(peer, workloads[peer])

    results: dict[str, list[Measurement]] = {system: [] for system in workloads}
    for _ in range(repeat_count):
        for system in workloads:
            results[system].append(measure_workload(system, workloads[system], options[system]))

    covey_speed = compute_median_speed(results["Covey"])
    for system, measurements in results.items():
        speedup = covey_speed / compute_median_speed(measurements)
        startup_seconds = statistics.median(measurement.startup_seconds for measurement in measurements)
        print_row(
            workload_name,
            format_system(system, options[system]),
            format_speeds(measurements),
            "" if system.startswith("Covey") else f"{speedup:.2f}×",
            format_median_return(measurements),
            f"{startup_seconds:.1f}",
        )


def format_system(system: str, options: Options) -> str:
    """Format the system's name, with the options that the name does not imply."""
    assignments = [f"{name}={value}" for name, value in options.items() if name not in ("sbx", "stepwise")]
    return f"{system} ({', '.join(assignments)})" if assignments else system


def format_median_return(measurements: list[Measurement]) -> str:
    returns = [measurement.mean_return for measurement in measurements if measurement.mean_return is not None]
    return f"{statistics.median(returns):,.0f}" if returns else ""


def benchmark_startup(repeat_count: int) -> None:
    """Print the time from launch to the first update, with a cold and with a warm compilation cache."""
    with tempfile.TemporaryDirectory() as warm_cache:
        cases: dict[str, tuple[str, Options, str | None]] = {
            STARTUP_BASELINE: ("RLlib", {"runners": 2, "threads": 1}, None),
            "Covey, 2 workers, cold cache": ("Covey", {"workers": 2}, None),
            "Covey, 2 workers, warm cache": ("Covey", {"workers": 2}, warm_cache),
            "Covey, in process, cold cache": ("Covey", {"workers": 0}, None),
            "Covey, in process, warm cache": ("Covey", {"workers": 0}, warm_cache),
        }
        startup_seconds: dict[str, list[float]] = {label: [] for label in cases}
        for repeat_index in range(1 + repeat_count):
            for label, (system, options, cache_directory) in cases.items():
                measurement = measure_workload(system, STARTUP_WORKLOAD, options, cache_directory)
                if repeat_index > 0:  # the first repeat only fills the cache
                    startup_seconds[label].append(measurement.startup_seconds)

    baseline_seconds = statistics.median(startup_seconds[STARTUP_BASELINE])
    print_header("system", "launch to first update, s", "share of RLlib's")
    for label, seconds in startup_seconds.items():
        ratio = statistics.median(seconds) / baseline_seconds
        print_row(label, format_median_and_range(seconds, ".1f"), f"{ratio:.2f}")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="WORKLOAD", help=f"{', '.join(WORKLOADS)} or {STARTUP_BENCHMARK}"
    )
    parser.add_argument("--repeats", type=int, default=3, help="the number of runs of each system")
    parser.add_argument("--setup-only", action="store_true", help="install the peers and exit")
    args = parser.parse_args()
    all_names = [*WORKLOADS, STARTUP_BENCHMARK]
    names = args.names or all_names
    if unknown_names := set(names) - set(all_names):
        parser.error(f"unknown workloads: {', '.join(unknown_names)}")

    runners: set[str] = set()
    for name in names:
        runners.update(SYSTEMS[peer].runner for peer in WORKLOADS.get(name, STARTUP_WORKLOAD).peers)
    for runner in runners & PEER_REQUIREMENTS.keys():
        install_peer(runner)
    if args.setup_only:
        return

    workload_names = [name for name in names if name in WORKLOADS]
    if workload_names:
        print_header("workload", "system", "steps/s", "Covey's lead", "return", "start-up, s")
    for name in workload_names:
        benchmark_throughput(name, args.repeats)
    if STARTUP_BENCHMARK in names:
        benchmark_startup(args.repeats)


if __name__ == "__main__":
    main()
