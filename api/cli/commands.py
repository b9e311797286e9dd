"""The entry point of the command line, and the table of its commands.

This module must not import JAX or Ray at module level, so that `covey --help` is fast.
"""

import argparse
import importlib.metadata
import sys
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from covey.cli import handlers
from covey.core.errors import InputError, RunError, format_user_traceback
from covey.core.import_guard import configure_import_path
from covey.core.signals import defer_signals, install_signal_handlers
from covey.distributed.cluster.process_reaper import kill_child_processes


class _Command(NamedTuple):
    handler: handlers.CommandHandler
    description: str
    imports_jax: bool = True


_COMMANDS = {
    "train": _Command(handlers.run_train, "Train an agent."),
    "resume": _Command(handlers.run_resume, "Resume a run from its last checkpoint."),
    "status": _Command(
        handlers.run_status,
        "Show whether a run is alive, its progress, and what limits its speed.",
        imports_jax=False,
    ),
    "eval": _Command(handlers.run_eval, "Evaluate a trained policy and report its return."),
    "report": _Command(handlers.run_report, "Compare runs in one self-contained web page."),
    "export": _Command(
        handlers.run_export, "Export a policy as an ONNX model, which runs without Covey, JAX or Ray."
    ),
    "record": _Command(
        handlers.run_record, "Record a policy's episodes, or a search's best trajectory, as a Minari dataset."
    ),
    "plan": _Command(handlers.run_plan, "Search an env for the actions with the highest return."),
    "check": _Command(
        handlers.run_check,
        "Validate an env, measure its speed, and test whether it is deterministic and restorable.",
    ),
    "debug": _Command(
        handlers.run_debug, "Reproduce the error that ended a run, and open a debugger where the env raised."
    ),
}


def run_cli() -> NoReturn:
    """Run `main` as the whole process: install signal handlers first, and kill leftover children on exit."""
    install_signal_handlers()
    configure_import_path(sys.argv[1:])
    try:
        sys.exit(main(sys.argv[1:]))
    finally:
        kill_child_processes()  # an env may have started processes and not stopped them


def main(argv: Sequence[str]) -> int:
    """Run one command.

    Args:
        argv: The command-line arguments, without the program name.

    Returns:
        The exit status: 0 for success, 2 for invalid input, 130 for an interrupt, and 1 for other errors.
    """
    parser = argparse.ArgumentParser("covey", description="Reinforcement learning on Ray and JAX.")
    parser.add_argument("--version", action="version", version=importlib.metadata.version("covey"))
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        subparsers.add_parser(name, help=command.description)
    command_name = parser.parse_args(argv[:1]).command
    try:
        return _run_command(command_name, list(argv[1:]))
    except KeyboardInterrupt:
        print("covey: interrupted", file=sys.stderr)
        return 130


def _run_command(name: str, argv: list[str]) -> int:
    """Run a command's handler, and convert Covey's errors into a message and an exit status."""
    command = _COMMANDS[name]
    if command.imports_jax:
        with defer_signals():  # JAX's native extensions crash if their import is interrupted
            importlib.import_module("covey.training.entry_points")
    from covey.cli.parser import CommandParser

    try:
        return command.handler(CommandParser(name, command.description), argv)
    except (InputError, RunError) as error:
        print(f"{format_user_traceback(error)}covey: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except MemoryError as error:
        print(
            f"covey: out of memory. {str(error) or 'An allocation failed'}. Lower the sizes.", file=sys.stderr
        )
        return 2
