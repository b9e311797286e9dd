"""Write a dataset with RLlib's JSON writer, or time reading it.

Usage: python run_dataset_io.py write|read-covey|read-rllib DIRECTORY SPEC

SPEC is a JSON object with the fields of offline.py's `DatasetSpec`. A reader prints [row count, seconds].
Each function imports its own library, since Covey and RLlib are in different virtual environments.
"""

import json
import sys
import time

import numpy as np

ROWS_PER_LINE = 200
FLOAT_COLUMNS = (
    "rewards",
    "prev_rewards",
    "vf_preds",
    "action_prob",
    "action_logp",
    "values_bootstrapped",
    "advantages",
    "value_targets",
)
BINARY_COLUMNS = ("actions", "prev_actions", "agent_index")


def sample_observations(rng, obs_shape, count):
    if len(obs_shape) == 1:
        return rng.normal(size=(count, *obs_shape)).astype(np.float32)
    # An 84×84×4 image with a few bright 7×7 squares on black, which compresses like a game's screen.
    is_bright = rng.random((count, 12, 12, 4)) < 0.05
    return np.kron(is_bright, np.full((1, 7, 7, 1), 200)).astype(np.uint8)


def write_dataset(directory, obs_shape, line_count, is_compressed):
    """Write one episode on each line, with the columns that RLlib's PPO logs."""
    from ray.rllib.offline import JsonWriter
    from ray.rllib.policy.sample_batch import SampleBatch

    rng = np.random.default_rng(0)
    writer = JsonWriter(directory, compress_columns=["obs", "new_obs"] if is_compressed else [])
    for line_index in range(line_count):
        obs = sample_observations(rng, obs_shape, ROWS_PER_LINE + 1)
        columns = {name: rng.normal(size=ROWS_PER_LINE).astype(np.float32) for name in FLOAT_COLUMNS}
        columns |= {name: rng.integers(2, size=ROWS_PER_LINE) for name in BINARY_COLUMNS}
        columns |= {
            "eps_id": np.full(ROWS_PER_LINE, 10**17 + line_index),
            "unroll_id": np.full(ROWS_PER_LINE, 10**17 + line_index),
            "terminateds": np.arange(ROWS_PER_LINE) == ROWS_PER_LINE - 1,
            "truncateds": np.zeros(ROWS_PER_LINE, bool),
            "t": np.arange(ROWS_PER_LINE),
            "action_dist_inputs": rng.normal(size=(ROWS_PER_LINE, 2)).astype(np.float32),
        }
        writer.write(SampleBatch(obs=obs[:-1], new_obs=obs[1:], infos=[{}] * ROWS_PER_LINE, **columns))


def open_rllib_reader(directory):
    """Return an iterator that reads one batch at a time, and yields its row count."""
    from ray.rllib.offline import JsonReader

    return (batch.count for batch in JsonReader(directory).read_all_files())


def open_covey_reader(directory, obs_shape):
    """Return an iterator that reads one batch at a time, and yields its row count."""
    import pyarrow  # noqa: F401  (Covey imports it on first use, but neither reader's imports are timed)
    from gymnasium.spaces import Box, Discrete

    from covey.envs.datasets import DatasetReader

    is_image = len(obs_shape) > 1
    observation_space = Box(0, 255, obs_shape, np.uint8) if is_image else Box(-np.inf, np.inf, obs_shape)
    batches = DatasetReader(directory).read_batches((observation_space, Discrete(2)))
    return (len(batch.transitions.reward) for batch in batches)


def report_reading_time(batch_row_counts):
    start_time = time.perf_counter()
    row_count = sum(batch_row_counts)
    print(json.dumps([row_count, time.perf_counter() - start_time]))


def main():
    command, directory, spec_json = sys.argv[1:]
    spec = json.loads(spec_json)
    obs_shape = tuple(spec["obs_shape"])
    match command:
        case "write":
            write_dataset(directory, obs_shape, spec["line_count"], spec["is_compressed"])
        case "read-covey":
            report_reading_time(open_covey_reader(directory, obs_shape))
        case "read-rllib":
            report_reading_time(open_rllib_reader(directory))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
