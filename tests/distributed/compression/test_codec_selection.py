"""How the setting `compress` selects a codec for each leaf."""

import jax
import numpy as np
import pytest

from covey import InputError
from covey.core.pytree import flatten_with_paths
from covey.distributed.rollout.codec_state import TransferCodecs
from covey.experiments.factory import make_experiment_runner
from covey.experiments.resolver import resolve_experiment
from covey.learners.learner import get_weight_shapes
from toy_envs import CounterEnv


def test_compress_longest_pattern_takes_precedence_and_statistics_stay_exact():
    compress = {"weights/actor/network/0": "identity", "weights": "bfloat16"}
    experiment = resolve_experiment("ppo", "jax/Pendulum", {"compress": compress})
    rng = np.random.default_rng(0)
    weight_shapes = get_weight_shapes(experiment.algorithm)
    weights = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype(np.float32), weight_shapes)

    transfer_codecs = TransferCodecs(make_experiment_runner(experiment))
    decoded_weights, _ = transfer_codecs.encode_weights(weights, rollout_index=0, gradient_states={})

    decoded_leaves = flatten_with_paths(decoded_weights)
    rounded_paths = {
        path for path, leaf in flatten_with_paths(weights).items() if (decoded_leaves[path] != leaf).any()
    }
    assert rounded_paths == {
        "actor/log_std",
        "actor/network/1/w",
        "actor/network/1/b",
        "actor/network/2/w",
        "actor/network/2/b",
    }


@pytest.mark.parametrize(
    ("compress", "message"),
    [
        ({"gradients": "bfloat16"}, "'gradients' matches no path.*weights/actor/network/0/w"),
        ({"weights": "top_k"}, "top_k applies only to gradients"),
        ({"observation": "bfloat16"}, "cannot use the lossy codec 'bfloat16'.*Use lz4 or identity"),
        ({"weights": "zip"}, "unknown codec 'zip'"),
    ],
)
def test_compress_invalid_rule_raises(train, compress, message):
    with pytest.raises(InputError, match=message):
        train(CounterEnv, compress=compress)
