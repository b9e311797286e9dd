"""The handler of each command, which declares its arguments, runs it and returns the exit status.

Each handler imports what it needs, so that importing this module imports neither JAX nor Ray.
"""

import contextlib
import json
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from covey.cli.parser import CommandParser

type CommandHandler = Callable[[CommandParser, list[str]], int]

_ENV_HELP = "a Gymnasium id, jax/Name, gymnax/Name, brax/name, playground/Name, module:name or file.py:name"


def run_train(parser: CommandParser, argv: list[str]) -> int:
    from covey.config import registry
    from covey.config.settings import RunSettings
    from covey.config.toml_files import load_preset
    from covey.config.user_code import load_algorithm_class
    from covey.config.validation import build_settings
    from covey.distributed.swarm.exploration import SwarmExplorationSettings
    from covey.training.entry_points import train

    built_in_names = ", ".join(registry.ALGORITHMS)
    parser.add_argument("algorithm", help=f"{built_in_names}, file.py:Class, or an experiment's TOML file")
    parser.add_argument("env", nargs="?", help=_ENV_HELP)

    # A user's algorithm declares its own settings, so it must be loaded before the flags can be parsed.
    algorithm_classes = registry.ALGORITHMS
    algorithm_name = _peek_algorithm_name(argv)
    if not registry.is_built_in(algorithm_name):
        user_class = load_algorithm_class(algorithm_name)
        algorithm_classes = {registry.get_algorithm_name(user_class): user_class}

    run_defaults = {
        name: build_settings(RunSettings, load_preset(registry.get_base_algorithm_name(cls), "default"))
        for name, cls in algorithm_classes.items()
    }
    parser.add_settings("settings of the run (an env's preset overrides the defaults)", run_defaults)
    algorithm_defaults = {name: cls.Settings() for name, cls in algorithm_classes.items()}
    parser.add_settings("settings of the algorithms", algorithm_defaults)
    parser.add_settings("settings of the swarm", {"swarm": SwarmExplorationSettings()})
    train(**parser.parse_arguments(argv))
    return 0


def run_resume(parser: CommandParser, argv: list[str]) -> int:
    from covey.config.settings import get_tagged_settings
    from covey.core.setting_types import Tag
    from covey.training.entry_points import resume

    _add_stored_run_arguments(parser, get_tagged_settings(Tag.CHANGEABLE | Tag.OPERATIONAL | Tag.INPUT_PATH))
    resume(**parser.parse_arguments(argv))
    return 0


def run_status(parser: CommandParser, argv: list[str]) -> int:
    from covey.runs.progress_bar import print_line
    from covey.runs.status_report import get_status

    parser.add_argument("run", metavar="DIR", help="a run directory or its URL, or a directory of runs")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each run")
    arguments = parser.parse_arguments(argv)
    status = get_status(arguments["run"])
    for report in status if isinstance(status, list) else [status]:
        print_line(report.to_json() if "json" in arguments else str(report))
    return 0


def run_eval(parser: CommandParser, argv: list[str]) -> int:
    from covey.core.schema import to_record
    from covey.inference.evaluation import evaluate
    from covey.inference.evaluator import EvalSettings
    from covey.runs.progress_bar import print_line

    parser.add_argument("run", help="a run directory or a policy file")
    parser.add_argument("--env", help=f"overrides the run's env: {_ENV_HELP}")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--video", nargs="?", const="", help="record a video of one episode, by default to RUN/video.mp4"
    )
    _add_user_code_arguments(parser)
    parser.add_settings("settings", {"eval": EvalSettings()}, exclude=["video"])
    arguments = parser.parse_arguments(argv)
    if "video" in arguments:
        arguments["video"] = _resolve_video_path(arguments["video"], arguments["run"])

    is_json = arguments.pop("json", False)
    # Anything that the env prints would corrupt the JSON.
    with contextlib.redirect_stdout(sys.stderr if is_json else sys.stdout):
        evaluation = evaluate(**arguments)
    print_line(json.dumps(to_record(evaluation)) if is_json else str(evaluation))
    if "video" in arguments and not is_json:
        print_line(f"The video is {arguments['video']}")
    return 0


def run_report(parser: CommandParser, argv: list[str]) -> int:
    from covey.reporting import report
    from covey.runs.progress_bar import print_line

    parser.add_argument(
        "runs", nargs="+", metavar="DIR", help="run directories or their URLs, or directories of runs"
    )
    parser.add_argument("--out", metavar="FILE", help="the output file. Default: report.html")
    arguments = parser.parse_arguments(argv)
    runs = arguments.pop("runs")
    output_path = report(*runs, **arguments)
    print_line(f"Wrote {output_path}")
    return 0


def run_export(parser: CommandParser, argv: list[str]) -> int:
    from covey.onnx_export import ExportSettings, export
    from covey.runs.progress_bar import print_line

    parser.add_argument("run", help="a run directory or a policy file")
    _add_user_code_arguments(parser)
    parser.add_settings("settings", {"export": ExportSettings()})
    output_path = export(**parser.parse_arguments(argv))
    print_line(f"Wrote {output_path}")
    return 0


def run_record(parser: CommandParser, argv: list[str]) -> int:
    from covey.inference.dataset_recorder import RecordSettings, record
    from covey.runs.progress_bar import print_line

    parser.add_argument("run", help="the directory of a run or a search, or a policy file")
    parser.add_argument("--env", help=f"overrides the run's env: {_ENV_HELP}")
    _add_user_code_arguments(parser)
    parser.add_settings("settings", {"record": RecordSettings()})
    output_path = record(**parser.parse_arguments(argv))
    print_line(f"Wrote {output_path}")
    return 0


def run_plan(parser: CommandParser, argv: list[str]) -> int:
    from covey.search.planner import PlanSettings, plan

    parser.add_argument("env", help=f"{_ENV_HELP}, or a TOML file that names one")
    parser.add_settings("settings (Atari games have a preset)", {"plan": PlanSettings()})
    plan(**parser.parse_arguments(argv))
    return 0


def run_check(parser: CommandParser, argv: list[str]) -> int:
    from covey.core.errors import format_user_traceback
    from covey.inference.env_checker import CheckSettings, check
    from covey.runs.progress_bar import print_line

    parser.add_argument("env", help=_ENV_HELP)
    parser.add_settings("settings", {"check": CheckSettings()})
    report = check(**parser.parse_arguments(argv))
    for problem in report.problems:
        print(format_user_traceback(problem), end="", file=sys.stderr)
    print_line(str(report))
    return 1 if report.problems else 0


def run_debug(parser: CommandParser, argv: list[str]) -> int:
    from covey.training.post_mortem import debug

    stored_settings = ("env_kwargs", "eval_env_kwargs", "callback", "data", "init_from", "rollout_timeout")
    _add_stored_run_arguments(parser, stored_settings)
    debug(**parser.parse_arguments(argv))
    return 0


def _peek_algorithm_name(argv: list[str]) -> str:
    """Return the algorithm that the first argument or its TOML file names, or "" if there is none."""
    from covey.config.experiment_files import read_experiment_file
    from covey.config.toml_files import is_toml_path

    name = argv[0] if argv and not argv[0].startswith("-") else ""
    if is_toml_path(name):
        return str(read_experiment_file(Path(name).expanduser()).get("algorithm", ""))
    return name


def _resolve_video_path(video_path: str, run_path: str) -> str:
    """Resolve `--video`, whose default is video.mp4 in a local run directory, or else the working one."""
    from covey.core.job_paths import resolve_artifact_path, resolve_run_path

    run_directory = Path(resolve_run_path(run_path))
    default_path = run_directory / "video.mp4" if run_directory.is_dir() else Path("video.mp4")
    return resolve_artifact_path(video_path or str(default_path))


def _add_stored_run_arguments(parser: CommandParser, setting_names: Collection[str]) -> None:
    """Add the arguments of a command that reloads a run and may override the settings `setting_names`."""
    from covey.config.settings import RunSettings

    parser.add_argument("run", help="a run directory or its URL")
    parser.add_argument("--env", help=f"overrides the run's env, if it has moved: {_ENV_HELP}")
    _add_user_code_arguments(parser)
    parser.add_overrides(
        "settings (by default the run's, except those for where it runs)", RunSettings, setting_names
    )


def _add_user_code_arguments(parser: CommandParser) -> None:
    for role in ("algorithm", "network", "encoder"):
        parser.add_argument(
            f"--{role}", metavar="FILE:NAME", help=f"the run's user-defined {role}, if it has moved"
        )
