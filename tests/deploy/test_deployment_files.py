"""The files in deploy/ that no test can run, checked against Ray's schemas and the real argument parsers."""

import itertools
import re
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.runtime_env import RuntimeEnv
from ray.scripts.scripts import cli as ray_cli

from covey.cli.commands import main
from covey.config.toml_files import is_toml_path
from covey.experiments.resolver import resolve_experiment
from covey.training import entry_points
from processes import REPOSITORY_ROOT, PythonProcess

DEPLOY_DIRECTORY = REPOSITORY_ROOT / "deploy"
LAUNCHER_FILES = ["on-premises.yaml", "aws.yaml", "gcp.yaml"]


def read_yaml(file_name):
    return yaml.safe_load((DEPLOY_DIRECTORY / file_name).read_text())


def parse_ray_arguments(arguments):
    """Return the options of a `ray` command line, without running it."""
    command = ray_cli
    while hasattr(command, "commands"):
        subcommand_name, *arguments = arguments
        command = command.commands[subcommand_name]
    return command.make_context("ray", arguments).params


def resolve_run_settings(command, monkeypatch):
    """Return the validated run settings of a `covey train` command line, without running it."""
    experiments = []

    def resolve_without_training(algorithm, env=None, **settings):
        if is_toml_path(algorithm):
            algorithm, env, settings = entry_points._merge_experiment_file(algorithm, env, settings)
        experiments.append(resolve_experiment(algorithm, env, settings))

    monkeypatch.chdir(DEPLOY_DIRECTORY)
    monkeypatch.setattr(entry_points, "train", resolve_without_training)
    program, *arguments = command
    assert program == "covey"
    assert main(arguments) == 0
    return experiments[0].run_settings


@pytest.mark.parametrize("file_name", LAUNCHER_FILES)
def test_launcher_file_matches_ray_schema_and_requires_token(file_name, monkeypatch):
    monkeypatch.chdir(REPOSITORY_ROOT)
    config = prepare_config(read_yaml(file_name))
    validate_config(config)
    for role in ("head", "worker"):
        words = shlex.split(config[f"{role}_start_ray_commands"][-1])
        options = parse_ray_arguments(words[words.index("ray") + 1 :])
        assert "RAY_AUTH_MODE=token" in words[: words.index("ray")]
        assert options["head"] == (role == "head")
        assert options["dashboard_host"] in ("127.0.0.1", "localhost")


@pytest.mark.parametrize("file_name", LAUNCHER_FILES)
def test_launcher_file_pins_every_extra_on_the_head(file_name):
    text = (DEPLOY_DIRECTORY / file_name).read_text()
    (head_command,) = re.findall(r"install\.py head (.*)", text)
    worker_extras = ",".join(re.findall(r"install\.py worker ([\w,]+)", text))
    assert set(worker_extras.split(",")) <= set(re.findall(r"\w+", head_command))
    assert "pip install" not in text


@pytest.mark.skipif(not shutil.which("rsync"), reason="needs rsync")
@pytest.mark.parametrize("file_name", LAUNCHER_FILES)
def test_launcher_file_copies_every_source_file(file_name):
    exclusions = [f"--exclude={pattern}" for pattern in read_yaml(file_name)["rsync_exclude"]]
    command = ["rsync", "--recursive", "--list-only", *exclusions, f"{REPOSITORY_ROOT}/"]
    copied_paths = {line.split()[-1] for line in subprocess.check_output(command, text=True).splitlines()}
    packages = [path.parent for path in REPOSITORY_ROOT.glob("*/__init__.py")]
    for path in itertools.chain.from_iterable(package.rglob("*.py") for package in packages):
        assert str(path.relative_to(REPOSITORY_ROOT)) in copied_paths


@pytest.mark.parametrize(
    ("file_name", "scheme", "extra", "identity_key"),
    [("aws.yaml", "s3", "s3", "IamInstanceProfile"), ("gcp.yaml", "gs", "gcs", "serviceAccounts")],
)
def test_cloud_file_gives_head_and_learner_the_object_store(file_name, scheme, extra, identity_key):
    config = read_yaml(file_name)
    learner = config["available_node_types"]["learner"]
    assert f"--env COVEY_OUTPUT_ROOT={scheme}://BUCKET/covey" in config["docker"]["head_run_options"]
    assert {"data", extra} <= set(re.findall(r"\w+", config["head_setup_commands"][0]))
    assert {"data", extra, "cuda"} <= set(re.findall(r"\w+", learner["worker_setup_commands"][0]))
    assert learner["node_config"][identity_key]


def test_aws_nodes_have_a_current_image_and_the_template_profiles():
    node_configs = [node["node_config"] for node in read_yaml("aws.yaml")["available_node_types"].values()]
    resources = read_yaml("aws-roles.yaml")["Resources"].values()
    for node_config in node_configs:
        assert node_config["ImageId"].startswith("resolve:ssm:/aws/service/deeplearning/")
    assert {node_config.get("IamInstanceProfile", {}).get("Name") for node_config in node_configs} == {
        resource["Properties"].get("InstanceProfileName") for resource in resources
    }


def validate_pod_template(template):
    pod_template = {"apiVersion": "v1", "kind": "PodTemplate", "template": template}
    kubernetes_validate.validate(pod_template, "1.35", strict=True)


def test_rayjob_pod_templates_match_kubernetes_schema():
    cluster_spec = read_yaml("rayjob.yaml")["spec"]["rayClusterSpec"]
    for group in [cluster_spec["headGroupSpec"], *cluster_spec["workerGroupSpecs"]]:
        validate_pod_template(group["template"])
        group["template"]["spec"]["containers"][0]["resources"]["limit"] = {}
        with pytest.raises(kubernetes_validate.ValidationError, match="'limit' was unexpected"):
            validate_pod_template(group["template"])


def test_rayjob_gives_head_and_learner_the_object_store():
    cluster_spec = read_yaml("rayjob.yaml")["spec"]["rayClusterSpec"]
    (head,) = cluster_spec["headGroupSpec"]["template"]["spec"]["containers"]
    (learner,) = cluster_spec["workerGroupSpecs"][-1]["template"]["spec"]["containers"]
    assert head["env"] == [{"name": "COVEY_OUTPUT_ROOT", "value": "s3://BUCKET/covey"}]
    assert learner["envFrom"] == head["envFrom"]


def test_rayjob_cluster_is_valid_and_requires_token():
    cluster_spec = read_yaml("rayjob.yaml")["spec"]["rayClusterSpec"]
    custom_resource = {"metadata": {"name": "covey", "namespace": "default"}, "spec": cluster_spec}
    node_types = _derive_autoscaling_config_from_ray_cr(custom_resource)["available_node_types"]
    assert node_types["learner"]["resources"]["GPU"] == 1
    assert node_types["workers"]["resources"]["CPU"] == 4
    for group in [cluster_spec["headGroupSpec"], *cluster_spec["workerGroupSpecs"]]:
        flags = [f"--{name}={value}" for name, value in group["rayStartParams"].items()]
        parse_ray_arguments(["start", *flags])
    assert cluster_spec["authOptions"] == {"mode": "token"}
    assert cluster_spec["headGroupSpec"]["serviceType"] == "ClusterIP"


def test_rayjob_retry_resumes_from_object_store(monkeypatch):
    job_spec = read_yaml("rayjob.yaml")["spec"]
    run_settings = resolve_run_settings(shlex.split(job_spec["entrypoint"]), monkeypatch)
    assert run_settings.resume
    assert run_settings.out.startswith("s3://")
    assert job_spec["backoffLimit"] > 0


@pytest.mark.parametrize("file_name", ["job.yaml", *LAUNCHER_FILES])
def test_commands_in_header_comment_are_valid(file_name, monkeypatch):
    text = (DEPLOY_DIRECTORY / file_name).read_text()
    *launcher_commands, submit_command = re.findall(r"^#   ray (.*?)(?: &)?$", text, re.MULTILINE)
    for command in launcher_commands:
        assert parse_ray_arguments(shlex.split(command))["cluster_config_file"] == f"deploy/{file_name}"
    entrypoint = parse_ray_arguments(shlex.split(submit_command))["entrypoint"]
    assert resolve_run_settings(entrypoint, monkeypatch).resume


def test_installed_extras_are_declared_in_pyproject():
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    installed_extras = set()
    for path in [DEPLOY_DIRECTORY / "Dockerfile", *DEPLOY_DIRECTORY.glob("*.yaml")]:
        for extras in re.findall(
            r"(?:install\.py \w+ |EXTRAS=|--worker-extras )([a-z\d,]+)", path.read_text()
        ):
            installed_extras.update(extras.split(","))
    assert installed_extras >= {"cluster", "cuda"}
    assert installed_extras <= project["optional-dependencies"].keys()


def test_dockerfile_copies_every_package():
    copied_paths = set()
    for sources in re.findall(r"COPY --chown=ray (.*) \S+", (DEPLOY_DIRECTORY / "Dockerfile").read_text()):
        copied_paths.update(sources.split())
    packages = {path.parent.name for path in REPOSITORY_ROOT.glob("*/__init__.py")}
    assert copied_paths == {
        "pyproject.toml",
        "README.md",
        "deploy/install.py",
        "deploy/requirements.txt",
        *packages,
    }


def lint_dockerfile(text):
    Path("Dockerfile").write_text(text)
    # The slow checks contact a registry. The linter cannot tell which stage a build argument selects.
    options = ["--slow-checks=off", "--fail-level=warning", "--ignore=tally/no-unreachable-stages"]
    return PythonProcess("-m", "tally_cli", "lint", *options, "Dockerfile").wait()


def test_dockerfile_passes_linter():
    text = (DEPLOY_DIRECTORY / "Dockerfile").read_text()
    linter = lint_dockerfile(text)
    assert linter.exit_status == 0, linter.stdout
    assert lint_dockerfile(text.replace(":2.61.0-py314-cpu", "")).exit_status == 1


def test_job_file_is_valid_runtime_environment():
    assert RuntimeEnv(**read_yaml("job.yaml"))["working_dir"] == "."
