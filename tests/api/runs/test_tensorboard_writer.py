import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import covey
from toy_envs import CounterEnv, InfoEnv


def read_scalars(run_directory):
    """Return the (step, value) pairs of each tag, as TensorBoard itself reads them."""
    events = EventAccumulator(str(run_directory), size_guidance={"scalars": 0}).Reload()
    return {
        tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


@pytest.mark.slow
def test_event_files_of_resumed_run_hold_each_metric_value_once(train):
    def log_non_ascii_metric(moment):
        moment.log(**{"größe": -1.5})

    run = train(InfoEnv, log_every=0, log_info="t", callback=log_non_ascii_metric)
    run = covey.resume(run, InfoEnv, steps=20_000)

    scalars = read_scalars(run.path)
    metric_names = {name for row in run.metrics for name in row} - {"env_steps"}
    assert metric_names >= {"mean_return", "info/t", "größe", "value_loss"}
    assert scalars.keys() == metric_names
    for name in metric_names:
        rows = [row for row in run.metrics if row.get(name) is not None]
        assert scalars[name] == [(row["env_steps"], np.float32(row[name])) for row in rows]


def test_tensorboard_disabled_writes_no_event_file(train):
    run = train(CounterEnv, tensorboard=False)
    assert list(run.path.glob("events*")) == []
