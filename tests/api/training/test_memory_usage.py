"""The resident memory of the driver and the workers in a long run."""

from pathlib import Path

import pytest

from processes import get_reference, start_cli
from toy_envs import make_stacked_dot_env

# Periodic checkpoints are off, since their temporary copies would add to the memory at arbitrary times.
FLAGS = """
--env-kwargs image_size=64 --steps 88000 --num-envs 16 --rollout-steps 25 --workers 2 --lag 2
--replay-capacity 8000 --warm-up 0 --updates-per-step 0.002 --priority-exponent 0.6 --log-every 0 --out run
--preprocess *=preprocessors.py:subsample --checkpoint-every 1e9
"""
# The full frames are still transferred and stored, but a CNN on them would dominate the test's duration.
PREPROCESSOR_SOURCE = "def subsample(frames):\n    return frames[:, ::8, ::8] / 255\n"
# Over 250 MB of frames pass between these two ranges of rounds.
EARLY_ROUNDS = range(51, 110)
LATE_ROUNDS = range(181, 215)


@pytest.mark.slow
def test_resident_memory_over_ten_replay_buffer_fills_stays_constant():
    Path("preprocessors.py").write_text(PREPROCESSOR_SOURCE)
    driver = start_cli("train", "dqn", get_reference(make_stacked_dot_env), *FLAGS.split())
    metrics_file = Path("run/metrics.jsonl")
    early_samples = []
    late_samples = []

    def measure_resident_bytes():  # includes the mapped pages of Ray's object store
        processes = [driver.process, *driver.process.children(recursive=True)]
        return {process: process.memory_info().rss for process in processes}

    def sample_until_last_round():
        round_count = metrics_file.read_bytes().count(b"\n") if metrics_file.exists() else 0
        if round_count in EARLY_ROUNDS:
            early_samples.append(measure_resident_bytes())
        elif round_count in LATE_ROUNDS:
            late_samples.append(measure_resident_bytes())
        return round_count >= LATE_ROUNDS.stop or driver.has_exited()

    driver.wait_until(sample_until_last_round, timeout=240)

    assert driver.wait().exit_status == 0, driver.stderr
    assert len(early_samples[0]) > 4
    for process in early_samples[0]:
        # The size varies with the rollouts in flight, so compare the extremes.
        early_bytes = max(sample[process] for sample in early_samples)
        late_bytes = min(sample[process] for sample in late_samples)
        assert late_bytes - early_bytes < 80e6
