"""Training with compressed transfers to and from Ray workers."""

import pytest

import covey
from covey.core.pytree import tree_nbytes
from covey.distributed.cluster.connection import keep_connection_open

pytestmark = pytest.mark.slow


@pytest.mark.extended
def test_lz4_on_pong_sends_under_a_fifth_of_the_bytes_with_the_same_result(train):
    settings = {"workers": 1, "num_envs": 2, "rollout_steps": 64, "steps": 128, "epochs": 1, "minibatches": 4}
    with keep_connection_open():
        compressed = train("ALE/Pong-v5", **settings).summary
        uncompressed = train("ALE/Pong-v5", compress={"observation": "identity"}, **settings).summary
    frame_bytes = 128 * 84 * 84
    assert uncompressed["rollout_bytes"] > frame_bytes
    assert compressed["rollout_bytes"] < frame_bytes / 5
    assert compressed["params_sha256"] == uncompressed["params_sha256"]


@pytest.mark.extended
def test_quantized_weights_learn_with_the_same_result_on_workers():
    settings = {"compress": {"weights": "quantize:8+lz4"}, "devices": 1, "quiet": True, "lag": 1}
    local_run = covey.train("ppo", "jax/CartPole", workers=0, **settings)
    remote_run = covey.train("ppo", "jax/CartPole", workers=2, **settings)
    assert remote_run.summary["params_sha256"] == local_run.summary["params_sha256"]
    assert covey.evaluate(remote_run).mean_return > 400

    updates_per_round = remote_run.config["epochs"] * remote_run.config["minibatches"]
    round_count = remote_run.summary["updates"] / updates_per_round
    uncompressed_bytes = 2 * round_count * tree_nbytes(local_run.policy.weights)
    assert 3.5 < uncompressed_bytes / remote_run.summary["weight_bytes"] < 8
    assert remote_run.summary["weight_bytes"] == sum(row["weight_bytes"] for row in remote_run.metrics)
