"""Measure each feature on a small and a large input that Covey was not tuned for.

    python benchmarks/features.py [training] [inference] [loading] [search]

The baseline is a peer, or else the cost of the underlying env or library alone. It needs the atari, box2d,
data, export and mujoco extras. Run it on an otherwise idle machine.
"""

import gc
import itertools
import json
import operator
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium
import jax
import minari
import numpy as np
import pyarrow.parquet
from harness import RUNNERS_DIRECTORY, get_python, install_peer, measure_workload
from runners.workloads import UNTUNED_WORKLOADS
from scipy.optimize import differential_evolution, rosen
from tables import print_header, print_row, run_sections

import covey
from covey.distributed.replay.offline_dataset import OfflineDataset
from covey.envs.datasets import DatasetReader

NETWORK_WIDTHS = (1024, 64)
POLICY_CALL_COUNT = 1000
REPLAY_CAPACITIES = (1_000_000, 10_000_000)
DATASET_EPISODE_COUNTS = (100, 1000)
DATASET_COLUMNS = ("obs", "action", "reward", "terminated", "truncated", "next_obs")
WALKER_COUNTS = (16, 1024)
SEARCH_STEPS = 60_000
MINIMIZE_EVALUATIONS = 20_000
REPEAT_COUNT = 3

TEMPORARY_ROOT = tempfile.TemporaryDirectory()  # deleted at exit


def make_directory():
    return tempfile.mkdtemp(dir=TEMPORARY_ROOT.name)


def measure_seconds(function):
    """Return the median wall-clock time of `function()`."""
    durations = []
    for _ in range(REPEAT_COUNT):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def train_in_process(algorithm, env, **settings):
    return covey.train(algorithm, env, workers=0, out=make_directory(), quiet=True, **settings)


# Training


def benchmark_training():
    install_peer("sb3")
    print_header(
        "input", "Covey, steps/s", "lead on SB3", "on SBX", "start-up, s", "SB3's", "peak MB", "SB3's"
    )
    for label, workload in UNTUNED_WORKLOADS.items():
        covey_result = measure_workload("Covey", workload, workload.covey_options)
        sbx_result = measure_workload("SBX", workload, {"sbx": True})
        sb3_results = [measure_workload("SB3", workload, {"threads": threads}) for threads in (1, 2)]
        sb3_result = max(sb3_results, key=operator.attrgetter("steps_per_second"))
        print_row(
            label,
            f"{covey_result.steps_per_second:,.0f}",
            f"{covey_result.steps_per_second / sb3_result.steps_per_second:.1f}×",
            f"{covey_result.steps_per_second / sbx_result.steps_per_second:.1f}×",
            f"{covey_result.startup_seconds:.1f}",
            f"{sb3_result.startup_seconds:.1f}",
            f"{covey_result.peak_memory_mb:.0f}",
            f"{sb3_result.peak_memory_mb:.0f}",
        )


# Inference and the command line


def run_python(*arguments):
    subprocess.check_output([sys.executable, *map(str, arguments)], stderr=subprocess.DEVNULL)


def run_sb3_command(*arguments):
    script = RUNNERS_DIRECTORY / "run_sb3_command.py"
    return subprocess.check_output([get_python("sb3"), script, *map(str, arguments)])


def benchmark_policy(width, sb3_directory):
    """Time a policy with hidden layers of `width`. Return Covey's run, and save SB3's in `sb3_directory`."""
    run = train_in_process("ppo", "MountainCar-v0", steps=1, hidden=(width, width))
    obs = np.zeros(2, np.float32)
    sb3_call_seconds, sb3_eval_seconds = json.loads(run_sb3_command("time-policy", sb3_directory, width))

    total_seconds = measure_seconds(lambda: [run.policy(obs) for _ in range(POLICY_CALL_COUNT)])
    call_seconds = total_seconds / POLICY_CALL_COUNT
    print_row(
        f"`policy(obs)`, {width:,} wide", f"{call_seconds * 1e6:.0f} µs", f"{sb3_call_seconds * 1e6:.0f} µs"
    )
    eval_seconds = measure_seconds(lambda: covey.evaluate(run))
    print_row(f"100 episodes, {width:,} wide", f"{eval_seconds:.2f} s", f"{sb3_eval_seconds:.2f} s")
    export_seconds = measure_seconds(lambda: covey.export(run))
    print_row(f"export, {width:,} wide", f"{export_seconds:.2f} s", "")
    return run


def benchmark_launch(label, launch_covey, launch_sb3=None):
    """Print the time of functions that each run a process to its exit."""
    sb3_cell = f"{measure_seconds(launch_sb3):.2f}" if launch_sb3 else ""
    print_row(label, f"{measure_seconds(launch_covey):.2f}", sb3_cell)


def benchmark_resume(replay_capacity, sb3_directory):
    """Time resuming a DQN run with a full replay buffer, and training it for one more round."""
    env_count = 64
    rollout_steps = 256
    run = train_in_process(
        "dqn",
        "jax/MountainCar",
        steps=replay_capacity,
        num_envs=env_count,
        rollout_steps=rollout_steps,
        updates_per_step=1e-4,
        replay_capacity=replay_capacity,
    )
    step_limits = itertools.count(run.summary["env_steps"] + 1, env_count * rollout_steps)
    run_sb3_command("save-checkpoint", sb3_directory, replay_capacity)
    benchmark_launch(
        f"`covey resume` and a round, {replay_capacity:,} rows",
        lambda: run_python("-m", "covey", "resume", run.path, "--steps", next(step_limits)),
        lambda: run_sb3_command("resume", sb3_directory),
    )


def benchmark_inference():
    install_peer("sb3")
    print_header("from Python", "Covey", "SB3")
    for width in NETWORK_WIDTHS:
        sb3_directory = make_directory()
        run = benchmark_policy(width, sb3_directory)

    # The commands use the last, narrowest, policy of each system.
    print_header("from launch", "Covey, s", "SB3")
    benchmark_launch("Python, importing JAX and Gymnasium", lambda: run_python("-c", "import jax, gymnasium"))
    for command in ("--help", "train --help", "check MountainCar-v0"):
        benchmark_launch(f"`covey {command}`", lambda: run_python("-m", "covey", *command.split()))
    benchmark_launch("`covey export DIR`", lambda: run_python("-m", "covey", "export", run.path))
    benchmark_launch(
        "`covey eval DIR`",
        lambda: run_python("-m", "covey", "eval", run.path),
        lambda: run_sb3_command("evaluate", sb3_directory),
    )
    for replay_capacity in REPLAY_CAPACITIES:
        benchmark_resume(replay_capacity, sb3_directory)


# Loading datasets


def benchmark_formats(run, episode_count):
    """Record a dataset, write it in each format, and time loading each."""
    spaces = run.policy.algorithm.spaces
    minari_path = covey.record(run, episodes=episode_count, sample=True, out=f"{make_directory()}/logs-v0")
    batches = [batch.transitions for batch in DatasetReader(str(minari_path)).read_batches(spaces)]
    transitions = jax.tree.map(lambda *leaves: np.concatenate(leaves).tolist(), *batches)
    table = pyarrow.table({name: getattr(transitions, name) for name in DATASET_COLUMNS})
    directory = make_directory()
    parquet_path = f"{directory}/log.parquet"
    pyarrow.parquet.write_table(table, parquet_path)
    jsonl_path = Path(directory, "log.jsonl")
    jsonl_path.write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))

    def read_jsonl():
        return list(map(json.loads, jsonl_path.read_bytes().splitlines()))

    formats = [
        ("JSON lines", jsonl_path, "`json.loads`", read_jsonl),
        ("Parquet", parquet_path, "`read_table`", lambda: pyarrow.parquet.read_table(parquet_path)),
        ("Minari", minari_path, "`MinariDataset`", lambda: list(minari.MinariDataset(f"{minari_path}/data"))),
    ]
    gc.freeze()  # otherwise each garbage collection would traverse all the objects created above
    row_count = len(table)
    for format_name, path, baseline_name, read_baseline in formats:
        covey_seconds = measure_seconds(lambda: OfflineDataset(DatasetReader(str(path)).read_batches(spaces)))
        baseline_seconds = measure_seconds(read_baseline)
        print_row(
            format_name,
            f"{row_count:,}",
            f"{row_count / covey_seconds:,.0f}",
            f"{row_count / baseline_seconds:,.0f}",
            baseline_name,
        )


def benchmark_loading():
    print_header("format", "rows", "Covey, rows/s", "its library alone", "which is")
    run = train_in_process("ppo", "jax/MountainCar", steps=1)
    for episode_count in DATASET_EPISODE_COUNTS:
        benchmark_formats(run, episode_count)


# Search


def measure_vector_env_step(env_id, env_count):
    """Return the seconds per env step of Gymnasium's vector env, without a policy."""
    env_constructors = [lambda: gymnasium.make(env_id)] * env_count
    envs = gymnasium.vector.SyncVectorEnv(env_constructors, autoreset_mode="SameStep")
    envs.reset(seed=0)
    actions = envs.action_space.sample()
    call_count = max(8192 // env_count, 2)
    return measure_seconds(lambda: [envs.step(actions) for _ in range(call_count)]) / call_count / env_count


def benchmark_search():
    print_header("search of Pendulum-v1", "µs a step", "Gymnasium's vector env alone")
    for walker_count in WALKER_COUNTS:
        plan = covey.plan(
            "Pendulum-v1",
            walkers=walker_count,
            steps=SEARCH_STEPS,
            workers=0,
            out=make_directory(),
            quiet=True,
        )
        baseline_seconds = measure_vector_env_step("Pendulum-v1", walker_count)
        print_row(
            f"{walker_count:,} walkers",
            f"{1e6 / plan.summary['steps_per_second']:.1f}",
            f"{baseline_seconds * 1e6:.1f}",
        )

    print_header("`minimize`", "µs an evaluation", "SciPy's differential evolution")
    for dimension_count in (10, 100):
        bounds = [(-5, 5)] * dimension_count
        population_size = 15 * dimension_count  # SciPy's default
        scipy_options = {
            "maxiter": MINIMIZE_EVALUATIONS // population_size,
            "tol": 0,
            "polish": False,
            "rng": 0,
        }
        evaluation_count = differential_evolution(rosen, bounds, **scipy_options).nfev
        covey_seconds = measure_seconds(
            lambda: covey.minimize(rosen, bounds, evaluations=evaluation_count, polish=False)
        )
        scipy_seconds = measure_seconds(lambda: differential_evolution(rosen, bounds, **scipy_options))
        print_row(
            f"Rosenbrock, {dimension_count} dimensions",
            f"{covey_seconds / evaluation_count * 1e6:.0f}",
            f"{scipy_seconds / evaluation_count * 1e6:.0f}",
        )


if __name__ == "__main__":
    run_sections(
        __doc__,
        training=benchmark_training,
        inference=benchmark_inference,
        loading=benchmark_loading,
        search=benchmark_search,
    )
