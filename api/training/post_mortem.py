"""`covey.debug`: reproducing the env error that ended a run."""

import faulthandler
import itertools
import os
import pdb
import sys
from pathlib import Path
from typing import Any

from covey.core.compilation import configure_jax
from covey.core.errors import EnvError, InputError, RunError, format_user_traceback
from covey.core.import_guard import find_enclosing_run_directory
from covey.core.schema import from_record
from covey.core.serialization import loads
from covey.core.storage import Directory
from covey.distributed.rollout.crash_replay import CrashReport, load_recovery_log, replay_failed_chunks
from covey.distributed.rollout.recovery_log import RecoveryLog
from covey.distributed.workers.pool import Pool
from covey.envs.factory import EnvLike
from covey.envs.probing import is_repeatable
from covey.experiments.experiment import Experiment
from covey.experiments.factory import make_coordinator, make_experiment_runner
from covey.experiments.resumption import load_experiment
from covey.learners.learner import get_weight_shapes
from covey.runs.run_directory import CRASH_FILE, get_run_path

_IN_PROCESS_SETTINGS = {
    "workers": 0,
    "address": "local",
    "worker_gpus": 0,
    "learner_gpus": 0,
    "concurrent_envs": False,
}
_STDERR_DESCRIPTOR = 2
_REPEATABILITY_PROBE_STEPS = 10


def debug(run: str | os.PathLike[str], env: EnvLike | None = None, **settings: Any) -> None:
    """Reproduce the env error that ended a run, in this process, and open pdb where the env raised it.

    The chunks that failed are replayed from their last snapshot. If the error depends on state that a
    snapshot misses, and the env is deterministic, the run is repeated from its start instead.

    Args:
        run: The path or URL of the run directory.
        env: The env, if it was passed as a Python object or its file has moved. By default, the env that
            the run's config.toml names is imported.
        **settings: Overrides as for `resume`, such as `env_kwargs`, `rollout_timeout` and user code.

    Raises:
        InputError: The directory has no readable crash file, which only an env's error leaves.
        RunError: The error did not occur again.
    """
    configure_jax()
    faulthandler.enable(_STDERR_DESCRIPTOR)  # for a crash in native code, which pdb cannot catch
    report = _read_crash_report(run)
    if Path(".pdbrc").exists() and find_enclosing_run_directory(Path.cwd()):
        raise InputError("pdb would run the .pdbrc in this run directory. Change to another directory.")
    experiment = load_experiment(run, env, settings | _IN_PROCESS_SETTINGS)
    weight_shapes = get_weight_shapes(experiment.algorithm)
    recovery_log = load_recovery_log(report, make_experiment_runner(experiment), weight_shapes)
    print(f"The run ended because {report.error}", file=sys.stderr)
    if _debug_chunk_replay(experiment, report, recovery_log):
        return
    # The rollout that failed is the one after those received. One further round leaves a margin.
    if _debug_repeated_run(experiment, round_count=recovery_log.received_count + 2):
        return
    raise RunError("the error did not occur again, so it depends on more than the seed and the actions")


def _read_crash_report(run: str | os.PathLike[str]) -> CrashReport:
    content = Directory(get_run_path(run)).read(CRASH_FILE)
    if content is None:
        raise InputError(
            f"there is nothing to debug in {run}: it has no {CRASH_FILE}, which a run writes when an env's "
            "error ends it"
        )
    try:
        return from_record(CrashReport, loads(content))
    except Exception as error:
        raise InputError(f"cannot read {CRASH_FILE} in {run}: {error}") from None


def _debug_chunk_replay(experiment: Experiment, report: CrashReport, recovery_log: RecoveryLog) -> bool:
    """Replay the failed chunks from their snapshot. Return whether the error occurred and was debugged."""
    env_runner = make_experiment_runner(experiment)
    retry_policy = experiment.run_settings.make_retry_policy()
    chunk_list = ", ".join(str(report.first_chunk + index) for index in report.chunk_indices)
    first_step = recovery_log.first_index * env_runner.rollout_steps
    print(f"Replaying chunk {chunk_list} from step {first_step:,}", file=sys.stderr)
    with Pool(None, chunks=len(report.chunk_indices)) as pool:
        try:
            replay_failed_chunks(pool, env_runner, report, recovery_log, retry_policy)
        except EnvError as error:
            _start_debugger(error)
            return True
    return False


def _debug_repeated_run(experiment: Experiment, round_count: int) -> bool:
    """Repeat the run's first rounds, if that is exact. Return whether the error occurred and was debugged."""
    if experiment.run_settings.learner_hosts > 1 or not _is_env_repeatable(experiment):
        return False
    print("The error depends on earlier episodes. Repeating the run from its start.", file=sys.stderr)
    with make_coordinator(experiment).run(worker_count=0) as rounds:
        try:
            for _ in itertools.islice(rounds, round_count):
                pass
        except EnvError as error:
            _start_debugger(error)
            return True
    return False


def _is_env_repeatable(experiment: Experiment) -> bool:
    if experiment.env_properties.is_jax:
        return True
    chunk_spec = experiment.env_properties.make_probe_chunk_spec()
    return is_repeatable(experiment.env_factory, chunk_spec, _REPEATABILITY_PROBE_STEPS)


def _start_debugger(error: EnvError) -> None:
    """Print the error and open pdb at its origin. Call it while the envs are still open, for inspection."""
    print(f"{format_user_traceback(error)}{error}", file=sys.stderr)
    pdb.post_mortem((error.__cause__ or error).__traceback__)
