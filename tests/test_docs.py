"""The manual's code runs as it is written, and its links resolve."""

import re
from pathlib import Path

import pytest

import covey
from covey.cli import commands
from processes import REPOSITORY_ROOT, PythonProcess

MANUAL_PAGES = sorted(REPOSITORY_ROOT.glob("docs/*.md"))


def read_page(page):
    return (REPOSITORY_ROOT / page).read_text("utf-8")


def find_python_blocks(page):
    return re.findall(r"```python\n(.*?)```", read_page(page), re.DOTALL)


def find_relative_links(page):
    """Return the path and the anchor of each relative link. Either may be empty."""
    return re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_page(page))


def find_anchors(page):
    """Return the anchor that GitHub gives each heading."""
    headings = re.findall(r"^#+ (.*)", read_page(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "expected_output"),
    [
        ("README.md", "over 100 episodes"),
        ("docs/workers.md", "128.0"),
        ("docs/swarm.md", " 100000"),
        ("docs/monitoring.md", "stopped"),
    ],
)
def test_python_blocks_of_page_run_as_one_script(page, expected_output):
    script = "\n".join(find_python_blocks(page))

    process = PythonProcess("-c", script).wait()

    assert process.exit_status == 0, process.stderr
    assert expected_output in process.stdout


@pytest.mark.slow
def test_example_jax_env_is_learned_with_default_settings():
    Path("homing.py").write_text("\n".join(find_python_blocks("docs/envs.md")))

    run = covey.train("ppo", "homing.py:Homing", steps=100_000, devices=1, quiet=True)

    assert covey.evaluate(run).mean_return > -12  # a policy that never moves gets about −63


@pytest.mark.slow
def test_getting_started_commands_train_and_export_a_good_policy():
    env_source, inference_source = find_python_blocks("docs/start.md")
    Path("maze.py").write_text(env_source)

    for command_line in re.findall(r"^covey (.*)", read_page("docs/start.md"), re.MULTILINE):
        arguments = command_line.split()
        if arguments[0] == "train":
            arguments.append("--devices=1")
        assert commands.main(arguments) == 0, command_line
    namespace = {}
    exec(f"{env_source}\n{inference_source}", namespace)

    assert Path("report.html").exists()
    assert Path("runs/ppo/video.mp4").exists()
    assert Path("runs/ppo/policy.onnx").exists()
    assert covey.evaluate("runs/ppo").mean_return > -9  # the shortest paths average 8 steps
    assert namespace["action"][0] == covey.load("runs/ppo")(namespace["obs"], namespace["info"])


@pytest.mark.slow
def test_deployment_experiment_file_trains_on_two_workers():
    run = covey.train(REPOSITORY_ROOT / "deploy/experiment.toml", steps=1, devices=1)

    assert run.summary["workers"] == 2


@pytest.mark.parametrize("page", [REPOSITORY_ROOT / "README.md", *MANUAL_PAGES], ids=lambda page: page.name)
def test_relative_links_of_page_resolve(page):
    for path, anchor in find_relative_links(page):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            assert anchor in find_anchors(target)


def test_readme_links_to_every_page():
    linked_paths = {REPOSITORY_ROOT / path for path, _ in find_relative_links("README.md")}

    assert set(MANUAL_PAGES) <= linked_paths
