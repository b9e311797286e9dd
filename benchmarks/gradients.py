"""Compare APG with the Riccati optimum and with PPO, and measure what the compression codecs save.

    python benchmarks/gradients.py [riccati] [reacher] [codecs] [pong]

It needs the atari and brax extras.
"""

import runpy
import statistics
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from tables import print_header, print_row, run_sections

import covey
from covey.distributed.compression.codecs import parse_codec
from covey.distributed.compression.tree_codec import decode_tree
from covey.distributed.rollout.rollout_tasks import collect_rollouts
from covey.experiments.factory import make_experiment_runner
from covey.experiments.resolver import resolve_experiment

CART_FILE = str(Path(__file__).parents[1] / "examples/linear_quadratic.py")
CART_ENV = f"{CART_FILE}:Cart"
PONG_ENV = "PongNoFrameskip-v4"
REACHER_TARGET_RETURN = -20

# The first of each is the uncompressed baseline.
GRADIENT_CODECS = ("identity", "bfloat16", "quantize:8", "quantize:4", "top_k:0.1", "top_k:0.1+quantize:8")
OBSERVATION_CODECS = ("identity", "lz4")

compute_excess_cost = runpy.run_path(CART_FILE)["excess_cost"]


def train_quietly(algorithm, env, **settings):
    with tempfile.TemporaryDirectory() as output_directory:
        return covey.train(algorithm, env, out=output_directory, quiet=True, **settings)


def benchmark_riccati():
    print_header("algorithm", "env steps", "cost above the optimum, by seed")
    for algorithm, steps in [("apg", 100_000), ("apg", 500_000), ("ppo", 500_000), ("ppo", 2_000_000)]:
        runs = train_quietly(algorithm, CART_ENV, steps=steps, seeds=range(5))
        print_row(
            algorithm, f"{steps:,}", ", ".join(f"{compute_excess_cost(run.policy):.1%}" for run in runs)
        )


def format_steps_to_target(run, target_return):
    """Format the env steps at the first evaluation that reached `target_return`."""
    for row in run.metrics:
        if row.get("eval_return", -np.inf) >= target_return:
            return f"{row['env_steps']:,}"
    return "never"


def benchmark_reacher():
    print_header(
        "algorithm",
        "env steps",
        "return by seed",
        f"env steps to {REACHER_TARGET_RETURN}",
        "steps/s",
        "start-up, s",
    )
    for algorithm in ("apg", "ppo"):
        runs = train_quietly(algorithm, "brax/reacher", seeds=range(3), eval_every=20_000, eval_episodes=4)
        summary = runs[0].summary
        steps_per_second = summary["env_steps"] / (summary["stepping_seconds"] + summary["learning_seconds"])
        print_row(
            algorithm,
            f"{summary['env_steps']:,}",
            ", ".join(f"{covey.evaluate(run, episodes=20).mean_return:.1f}" for run in runs),
            ", ".join(format_steps_to_target(run, REACHER_TARGET_RETURN) for run in runs),
            f"{steps_per_second:,.0f}",
            f"{summary['startup_seconds']:.0f}",
        )


def measure_cpu_ms(function):
    """Return the median CPU time of `function()`, in milliseconds."""
    durations = []
    for _ in range(50):
        start_time = time.process_time()
        function()
        durations.append(time.process_time() - start_time)
    return statistics.median(durations) * 1e3


def measure_round_trip_ms(codec, array, rng):
    """Return the CPU time to encode and decode `array`, after the codec's state has adapted to it."""
    state = codec.init_state()
    state = codec.update_state(state, [codec.encode(array, codec.get_params(state), rng)])
    params = codec.get_params(state)
    return measure_cpu_ms(lambda: codec.decode([codec.encode(array, params, rng)], params))


def benchmark_gradient_codecs():
    print_header(
        "gradients",
        "bytes",
        "fewer",
        "cost above the optimum",
        "steps/s",
        "ms to encode and decode 1M floats",
    )
    array = np.random.default_rng(0).normal(size=10**6).astype(np.float32)
    rng = np.random.default_rng(1)
    byte_counts = {}
    for codec_spec in GRADIENT_CODECS:
        run = train_quietly("apg", CART_ENV, workers=2, compress={"gradients": codec_spec})
        byte_counts[codec_spec] = run.summary["gradient_bytes"]
        round_trip_ms = measure_round_trip_ms(parse_codec(codec_spec), array, rng)
        print_row(
            codec_spec,
            f"{byte_counts[codec_spec]:,}",
            f"{byte_counts['identity'] / byte_counts[codec_spec]:.2f}×",
            f"{compute_excess_cost(run.policy):.1%}",
            f"{run.summary['steps_per_second']:,.0f}",
            f"{round_trip_ms:.2f}",
        )


def measure_packing_ms(settings):
    """Return the CPU times to pack one Pong rollout as a worker does, and to decode it."""
    experiment = resolve_experiment("ppo", PONG_ENV, settings | {"chunks": 1})
    runner = make_experiment_runner(experiment)
    algorithm = experiment.algorithm
    weights = algorithm.weights(algorithm.init(jax.random.key(0)))
    (rollout,) = collect_rollouts(is_remote=False, chunks=[runner.open_chunk(0)], weights=[weights])
    packed_rollout = runner.pack_rollout(rollout)
    pack_ms = measure_cpu_ms(lambda: runner.pack_rollout(rollout))
    decode_ms = measure_cpu_ms(lambda: decode_tree(packed_rollout))
    return pack_ms, decode_ms


def benchmark_observation_codecs():
    print_header(
        "observation", "bytes", "fewer", "return", "params", "steps/s", "ms to pack 1,024 steps", "to decode"
    )
    byte_counts = {}
    for codec_spec in OBSERVATION_CODECS:
        settings = {"compress": {"observation": codec_spec}, "steps": 12_288}
        summary = train_quietly("ppo", PONG_ENV, workers=2, **settings).summary
        byte_counts[codec_spec] = summary["rollout_bytes"]
        pack_ms, decode_ms = measure_packing_ms(settings)
        print_row(
            codec_spec,
            f"{byte_counts[codec_spec]:,}",
            f"{byte_counts['identity'] / byte_counts[codec_spec]:.1f}×",
            f"{summary['mean_return']:.1f}",
            summary["params_sha256"][:8],
            f"{summary['steps_per_second']:,.0f}",
            f"{pack_ms:.2f}",
            f"{decode_ms:.2f}",
        )


if __name__ == "__main__":
    run_sections(
        __doc__,
        riccati=benchmark_riccati,
        reacher=benchmark_reacher,
        codecs=benchmark_gradient_codecs,
        pong=benchmark_observation_codecs,
    )
