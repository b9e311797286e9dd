"""The names in a run's directory that a reader needs. This module imports nothing, and so not JAX."""

CONFIG_FILE = "config.toml"
METRICS_FILE = "metrics.jsonl"
SUMMARY_FILE = "summary.json"
TRAJECTORY_FILE = "trajectory.json"
SEED_DIRECTORY_PREFIX = "seed-"  # of each run's subdirectory in a multi-seed run
