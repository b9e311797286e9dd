from pathlib import Path

import pytest

from covey.cli.commands import main
from covey.distributed.cluster import connection


@pytest.mark.parametrize("address", ["ray://127.0.0.1:10001", "http://127.0.0.1:8265"])
def test_train_with_url_address_points_to_job_submission(address, capsys):
    assert main(["train", "ppo", "CartPole-v1", "--address", address, "--out", "run"]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert address in message
    assert "ray job submit" in message
    assert not Path("run").exists()


def test_ray_messages_are_printed_without_spurious_infeasibility_reports(capsys):
    from ray._private import worker

    lines = ["There are tasks with infeasible resource requests that cannot be scheduled.", "A worker died."]
    with connection._filter_ray_messages(drop_all=False):
        worker.print_to_stdstream({"lines": lines, "pid": "raylet", "is_err": False}, ignore_prefix=True)
    assert capsys.readouterr().out == "A worker died.\n"
