"""Kill workers and drivers at random times, and compare each run's result with an uninterrupted run's.

    python benchmarks/soak.py [--kills N] [--seed S]

The exit status is 1 if any run differs.
"""

import contextlib
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from tables import make_parser, print_header, print_row

import covey

UNREACHABLE_STEPS = 10**9
RECOVERY_ROUND_COUNT = 6  # more rounds than can be in flight at the time of a kill
WAIT_PROBABILITY = 0.8  # otherwise the next kill happens during the recovery from this one
POLL_SECONDS = 0.05


class Scenario(NamedTuple):
    algorithm: str
    env: str
    settings: dict[str, Any]


SCENARIOS = [
    Scenario("ppo", "CartPole-v1", {"lag": 0}),
    Scenario("ppo", "jax/CartPole", {"lag": 1}),
    Scenario("dqn", "CartPole-v1", {"lag": 1, "priority_exponent": 0.6, "replay_capacity": 20_000}),
    Scenario("dqn", "jax/CartPole", {"lag": 0, "priority_exponent": 0.6, "replay_capacity": 20_000}),
]


class KillTarget(StrEnum):
    ONE_WORKER = "a worker"
    ALL_WORKERS = "all workers"
    DRIVER = "the driver"


type RecoveryTimes = dict[KillTarget, list[float]]  # in seconds


class Job:
    """A training process that is relaunched whenever its driver is killed, like a job with retries."""

    def __init__(self, scenario: Scenario, output_directory: Path) -> None:
        job_settings = {"steps": UNREACHABLE_STEPS, "workers": 2, "checkpoint_every": 2, "log_every": 0}
        flags = [f"--{name}={value}" for name, value in (scenario.settings | job_settings).items()]
        arguments = [scenario.algorithm, scenario.env, f"--out={output_directory}", *flags, "--resume"]
        self.command = [sys.executable, "-m", "covey", "train", *arguments]
        self.metrics_path = output_directory / "metrics.jsonl"
        self.summary_path = output_directory / "summary.json"
        self.launch_driver()

    def launch_driver(self) -> None:
        self.driver = psutil.Popen(self.command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def stop_driver(self) -> None:
        """Send SIGTERM, on which the run writes its summary, and wait for the exit."""
        self.driver.terminate()
        self.driver.wait()

    def kill_target(self, target: KillTarget, rng: random.Random) -> None:
        if target is KillTarget.DRIVER:
            self.driver.kill()
            self.driver.wait()
            self.launch_driver()
            return
        while not (workers := self.find_workers()):
            self.wait_poll_interval()
        if target is KillTarget.ONE_WORKER:
            workers = [rng.choice(workers)]
        for worker in workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()

    def find_workers(self) -> list[psutil.Process]:
        workers = []
        for process in self.driver.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if "CoveyWorker" in "".join(process.cmdline()):
                    workers.append(process)
        return workers

    def wait_for_progress(self) -> None:
        """Wait until `RECOVERY_ROUND_COUNT` more rounds have been logged."""
        min_row_count = self.count_metrics_rows()
        while True:
            row_count = self.count_metrics_rows()
            if row_count >= min_row_count + RECOVERY_ROUND_COUNT:
                return
            min_row_count = min(min_row_count, row_count)  # a resume drops the rows after its checkpoint
            self.wait_poll_interval()

    def count_metrics_rows(self) -> int:
        return self.metrics_path.read_bytes().count(b"\n") if self.metrics_path.exists() else 0

    def wait_poll_interval(self) -> None:
        if self.driver.poll() is not None:
            raise ChildProcessError(f"the driver exited unexpectedly with status {self.driver.returncode}")
        time.sleep(POLL_SECONDS)


def inject_kills(job: Job, kill_count: int, rng: random.Random, recovery_times: RecoveryTimes) -> None:
    """Kill random targets, and add to `recovery_times` each recovery that no other kill overlapped."""
    has_recovered = False
    for _ in range(kill_count):
        time.sleep(rng.uniform(0, 2))
        target = rng.choice(list(KillTarget))
        kill_time = time.monotonic()
        job.kill_target(target, rng)
        if rng.random() >= WAIT_PROBABILITY:
            has_recovered = False
            continue
        job.wait_for_progress()
        if has_recovered:  # from the previous kill, before this one
            recovery_times[target].append(time.monotonic() - kill_time)
        has_recovered = True
    job.wait_for_progress()


def run_scenario(
    scenario: Scenario, kill_count: int, rng: random.Random, recovery_times: RecoveryTimes
) -> bool:
    """Return whether a run with kills has the same rounds and parameters as an uninterrupted run."""
    with tempfile.TemporaryDirectory() as directory:
        job = Job(scenario, Path(directory, "interrupted"))
        try:
            inject_kills(job, kill_count, rng, recovery_times)
        finally:
            job.stop_driver()
        summary = json.loads(job.summary_path.read_text())
        logged_steps = [json.loads(line)["env_steps"] for line in job.metrics_path.read_text().splitlines()]
        reference_run = covey.train(
            scenario.algorithm,
            scenario.env,
            steps=summary["env_steps"],
            anneal_steps=UNREACHABLE_STEPS,
            workers=0,
            log_every=0,
            out=Path(directory, "reference"),
            quiet=True,
            **scenario.settings,
        )
    has_same_rounds = logged_steps == [row["env_steps"] for row in reference_run.metrics]
    has_same_params = summary["params_sha256"] == reference_run.summary["params_sha256"]
    return has_same_rounds and has_same_params


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--kills", type=int, default=100, help="the total number, split among the scenarios")
    parser.add_argument("--seed", type=int, default=0, help="the seed for the times and targets of the kills")
    args = parser.parse_args()
    rng = random.Random(args.seed)
    kills_per_scenario = args.kills // len(SCENARIOS)
    recovery_times: RecoveryTimes = {target: [] for target in KillTarget}

    survived_count = 0
    for scenario in SCENARIOS:
        if run_scenario(scenario, kills_per_scenario, rng, recovery_times):
            survived_count += kills_per_scenario
    kill_count = kills_per_scenario * len(SCENARIOS)

    print(f"{survived_count} of {kill_count} kills were survived with nothing lost.")
    print_header("killed", "timed", "seconds to the next rounds, median", "longest")
    for target, seconds in recovery_times.items():
        if seconds:
            print_row(target, len(seconds), f"{statistics.median(seconds):.1f}", f"{max(seconds):.1f}")
    sys.exit(0 if survived_count == kill_count else 1)


if __name__ == "__main__":
    main()
