import base64
import json
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import tomli_w

import covey
from covey.cli.commands import main
from covey.reporting.run_groups import group_runs
from covey.reporting.run_loader import load_runs

# Special to HTML, to Matplotlib's mathtext and to Jinja.
MARKUP_TEXT = "<script>alert(1)</script><img src=x>$\\frac{$ {{ 7*7 }} \"'&"


class ParsedPage(HTMLParser):
    """The tag names, the `src` and `href` values, and the whitespace-normalized text of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.links = []
        self._text_fragments = []
        self.feed(Path(path).read_text("utf-8"))
        self.text = " ".join(" ".join(self._text_fragments).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self._text_fragments.append(data)


def write_run(directory, returns_by_step, summary=None, metrics_suffix="", **config):
    """Write the files of a run. `metrics_suffix` is appended to metrics.jsonl unchanged."""
    directory = Path(directory)
    directory.mkdir(parents=True)
    (directory / "config.toml").write_text(tomli_w.dumps({"algorithm": "ppo", "env": "E"} | config))
    lines = [
        json.dumps({"env_steps": steps, "seconds": steps / 10, "mean_return": mean_return}) + "\n"
        for steps, mean_return in returns_by_step.items()
    ]
    (directory / "metrics.jsonl").write_text("".join(lines) + metrics_suffix)
    if summary:
        (directory / "summary.json").write_text(json.dumps(summary))


@pytest.mark.slow
def test_report_command_compares_trained_runs_in_self_contained_page(train):
    train("jax/CartPole", seeds=range(2), log_every=0, out="all/a")
    train("jax/CartPole", learning_rate=0.02, eval_every=128, out="all/b")

    assert main(["report", "all", "all/b"]) == 0

    page = ParsedPage("report.html")
    assert "3 runs" in page.text
    assert "ppo, learning_rate=0.001 2 runs ppo, learning_rate=0.02 1 run" in page.text
    assert "Evaluation return, by seconds" in page.text
    assert page.text.endswith("learning_rate 0.001 0.02")
    assert "script" not in page.tags
    assert len(page.links) > 4
    for link in page.links:
        assert b"<svg" in base64.b64decode(link.removeprefix("data:image/svg+xml;base64,"), validate=True)
    for run in load_runs(["all"]):
        assert sum(run.phase_seconds.values()) == pytest.approx(run.metrics_rows[-1]["seconds"])


def test_group_curves_share_one_grid_and_hold_last_value_of_shorter_run():
    write_run("a", {10: None, 20: 2, 40: 6}, seed=0)
    write_run("b", {10: 0, 30: 10}, seed=1, checkpoint_every=5, metrics_suffix='{"env_steps": 4')

    (group,) = group_runs(load_runs(["a", "b"]))
    grid, curves = group.interpolate_curves("env_steps", "mean_return")

    np.testing.assert_array_equal(grid, [20, 30, 40])
    np.testing.assert_array_equal(curves, [[2, 4, 6], [5, 10, 10]])


def test_group_runs_separates_changed_code_and_repeated_seed():
    for name, seed, fingerprint in [("a", 0, "x"), ("b", 1, "y"), ("c", 1, "x"), ("d", 0, "x")]:
        write_run(name, {10: 1}, {"code": {"network": fingerprint}}, seed=seed, network="<Net>")

    groups = group_runs(load_runs(["."]))

    assert [[Path(run.path).name for run in group.runs] for group in groups] == [["a", "c"], ["b"], ["d"]]
    assert len({group.label for group in groups}) == 3


def test_report_shows_restarts_and_unfinished_runs():
    summary = {
        "status": "done",
        "workers": 4,
        "worker_restarts": 17,
        "learner_restarts": 3,
        "inexact_because": ["its env was reset"],
    }
    write_run("finished", {10: 1}, summary)
    write_run("unfinished", {})

    page = ParsedPage(covey.report("finished", "unfinished", out="new_directory/page.html"))

    assert "4 17 3 no: its env was reset" in page.text
    assert "running or killed" in page.text


def test_report_escapes_user_text():
    directory = MARKUP_TEXT.replace("/", "")
    write_run(
        directory,
        {10: 1},
        summary={"status": MARKUP_TEXT, "inexact_because": [MARKUP_TEXT], "workers": MARKUP_TEXT},
        metrics_suffix=json.dumps({"env_steps": 20, "seconds": 2, MARKUP_TEXT: 1}) + "\n",
        env=MARKUP_TEXT,
        algorithm=MARKUP_TEXT,
        seed=MARKUP_TEXT,
        env_kwargs={MARKUP_TEXT: MARKUP_TEXT},
    )
    write_run("plain", {10: 1})

    page = ParsedPage(covey.report(directory, "plain"))

    assert "script" not in page.tags
    assert all(link.startswith("data:") for link in page.links)
    assert page.text.count(MARKUP_TEXT) >= 9
    assert not re.search(r"\b49\b", page.text)


@pytest.mark.parametrize("directory", ["empty", "missing"])
def test_report_of_directory_without_run_raises(directory):
    Path("empty").mkdir()

    with pytest.raises(covey.InputError, match=f"there is no training run in {directory}"):
        covey.report(directory)


def test_report_with_corrupt_files_names_them_and_shows_every_run(caplog):
    write_run("all/intact", {10: 1}, {"status": "done"})
    write_run("all/metrics", {10: 1234.5}, metrics_suffix="not JSON\n{}\n")
    write_run("all/summary", {10: 1}, {"status": "done"})
    write_run("all/config", {10: 1})
    Path("all/summary/summary.json").write_text('{"status": "do')
    Path("all/config/config.toml").write_text('algorithm = "pp')

    page = ParsedPage(covey.report("all"))

    assert "4 runs" in page.text
    assert "1,234.5" in page.text
    for text in (page.text, caplog.text):
        assert "metrics.jsonl has 2 invalid rows, starting at line 2" in text
        assert "summary.json is cut off or corrupt" in text
        assert "config.toml is not valid TOML" in text


def test_report_of_runs_that_stored_credentials_does_not_show_them():
    reason = 'env_kwargs changed from {"api_key": "first-value"} to {"api_key": "second-value"}'
    env_kwargs = {"api_key": "first-value", "server": {"url": "https://me:third-value@host"}, "num_keys": 41}
    write_run("a", {10: 1}, {"inexact_because": [reason]}, env_kwargs=env_kwargs)
    write_run("b", {10: 1}, data="s3://bucket/logs?token=fourth-value")

    page = ParsedPage(covey.report("a", "b"))

    assert "-value" not in page.text
    assert "env_kwargs.num_keys 41" in page.text


def test_report_to_other_file_type_is_rejected():
    write_run("run", {10: 1})

    with pytest.raises(covey.InputError, match=r"ends in \.html"):
        covey.report("run", out="run/metrics.jsonl")
