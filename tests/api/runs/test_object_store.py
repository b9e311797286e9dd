"""A run directory on an S3 server or a Cloud Storage stub, which the test starts on loopback."""

import json
import socket
from pathlib import Path

import fsspec
import pytest

import covey
from covey import InputError
from covey.cli.commands import main
from covey.core.storage import Directory
from covey.runs.directory_lock import LOCK_FILE, DirectoryLock
from covey.runs.run_directory import RunDirectory
from endless_runs import ENDLESS_STEPS, SMALL_SETTINGS, start_run
from gcs_stub import serve_bucket
from processes import PythonProcess
from toy_datasets import write_cartpole_dataset

RUN_URL = "s3://runs/a"


@pytest.fixture
def s3_filesystem(monkeypatch):
    """A client of a server that has the empty bucket `runs`."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    server = PythonProcess("-m", "moto.server", "-H", "127.0.0.1", "-p", port, track_sockets=True)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "key")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
    try:
        server.wait_until(lambda: server.sockets)
        fsspec.get_filesystem_class("s3").clear_instance_cache()  # each has an earlier server's endpoint
        filesystem = fsspec.filesystem("s3", use_listings_cache=False)
        filesystem.mkdir("runs")
        yield filesystem
    finally:
        server.process.kill()
        server.wait()


@pytest.fixture
def gcs_bucket(monkeypatch):
    """The empty bucket `runs`, whose client may access objects but not the bucket itself."""
    with serve_bucket("runs") as bucket:
        monkeypatch.setitem(fsspec.config.conf, "gs", {"endpoint_url": bucket.url, "token": "anon"})
        yield bucket


@pytest.mark.slow
def test_killed_run_on_s3_resumes_from_its_url(s3_filesystem, train):
    def has_fourth_checkpoint():
        manifests = s3_filesystem.glob(f"{RUN_URL}/checkpoints/*.json")
        return any(manifest.rpartition("-")[2] >= "000004.json" for manifest in manifests)

    def read_row_steps():
        lines = s3_filesystem.cat(f"{RUN_URL}/metrics.jsonl").splitlines()
        return [json.loads(line)["env_steps"] for line in lines]

    driver = start_run("dqn", "CartPole-v1", workers=0, checkpoint_every=0.1, out=RUN_URL)
    driver.wait_until(has_fourth_checkpoint)
    with pytest.raises(InputError, match="live run"):
        covey.resume(RUN_URL, quiet=True)
    live_status = covey.get_status(RUN_URL)  # the refused resume has prompted a heartbeat
    driver.process.kill()
    driver.wait()
    assert live_status.state == "running"
    assert live_status.worker_restarts == 0
    assert live_status.bottleneck is not None
    assert covey.get_status(RUN_URL).state == "killed"

    total_steps = read_row_steps()[-1] + 128
    run = covey.resume(RUN_URL, steps=total_steps, quiet=True, workers=0, log_every=0)

    reference_settings = SMALL_SETTINGS["dqn"] | {"steps": total_steps, "anneal_steps": ENDLESS_STEPS}
    reference = train("CartPole-v1", "dqn", **reference_settings)
    assert run.summary["params_sha256"] == reference.summary["params_sha256"]
    assert run.path == RUN_URL
    assert covey.get_status(RUN_URL).env_steps == total_steps
    assert read_row_steps() == list(range(64, total_steps + 1, 64))
    assert covey.evaluate(run.path, episodes=2) == covey.evaluate(reference, episodes=2)
    for url, message in [(RUN_URL, "already exists"), ("s3://misspelled/a", "bucket"), ("s4://a", "s4")]:
        with pytest.raises(InputError, match=message):
            train("CartPole-v1", out=url)


@pytest.mark.slow
def test_s3_directory_markers_are_not_files(s3_filesystem, train):
    for key in ("a/", "data/", "data/part/"):
        s3_filesystem.call_s3("put_object", Bucket="runs", Key=key)
    write_cartpole_dataset("log.jsonl")
    s3_filesystem.put_file("log.jsonl", "runs/data/part/log.jsonl")

    run = covey.train("bc", "CartPole-v1", data="s3://runs/data", steps=4, out=RUN_URL, quiet=True)

    assert run.summary["status"] == "done"
    assert "a" not in Directory(RUN_URL).list_names()
    assert covey.get_status(RUN_URL).step_unit == "updates"


@pytest.mark.parametrize(
    ("url", "markers"), [("gs://runs", []), ("gs://runs/a/b", []), ("gs://runs/a/", ["a/"])]
)
def test_run_directory_on_gcs_needs_no_bucket_permission(gcs_bucket, url, markers):
    gcs_bucket.objects.update(dict.fromkeys(markers, b""))
    with RunDirectory(url, must_be_empty=True) as directory:
        directory.write("checkpoints/state", b"content")
    assert Directory(url).list_names() == ["checkpoints"]
    assert Directory(url).read("checkpoints/state") == b"content"
    with pytest.raises(InputError, match="already exists"):
        RunDirectory(url, must_be_empty=True)


def test_lock_on_object_store_writes_only_to_answer_a_contender(gcs_bucket, monkeypatch):
    monkeypatch.setattr("covey.runs.directory_lock._HEARTBEAT_SECONDS", 0.02)
    lock = DirectoryLock(Directory("gs://runs"))
    gcs_bucket.wait_for_requests(20)
    assert gcs_bucket.written_names == [LOCK_FILE]
    with pytest.raises(InputError, match="live run"):
        DirectoryLock(Directory("gs://runs"))
    gcs_bucket.wait_for_requests(20)
    assert gcs_bucket.written_names.count(LOCK_FILE) == 2

    # The lock file remains without a heartbeat, as if its holder had been killed on another machine.
    record = json.loads(gcs_bucket.objects[LOCK_FILE]) | {"machine": ["other-host", 0]}
    lock.release()
    gcs_bucket.objects[LOCK_FILE] = json.dumps(record).encode()
    monkeypatch.setattr("covey.runs.directory_lock._STALE_TIMEOUT_SECONDS", 0.1)
    DirectoryLock(Directory("gs://runs")).release()
    assert gcs_bucket.objects == {}


@pytest.mark.slow
def test_outputs_without_absolute_path_go_to_output_root(gcs_bucket, train, monkeypatch):
    monkeypatch.setenv("COVEY_OUTPUT_ROOT", "gs://runs/team")
    run = train("CartPole-v1", out=None)
    relative_path = run.path.removeprefix("gs://runs/team/")
    assert relative_path.startswith("runs/ppo-CartPole-v1-")

    assert covey.resume(relative_path, steps=320, quiet=True).path == run.path
    assert covey.get_status(relative_path).env_steps == 320
    assert main(["report", "runs"]) == 0
    assert main(["eval", relative_path, "--episodes=1", "--max-steps=3", "--video=./short.gif"]) == 0

    assert gcs_bucket.objects["team/report.html"].startswith(b"<!")
    assert gcs_bucket.objects["team/short.gif"].startswith(b"GIF")
    assert list(Path().iterdir()) == []
