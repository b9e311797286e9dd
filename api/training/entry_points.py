"""`covey.train` and `covey.resume`."""

import logging
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, overload

from covey.config.experiment_files import merge_experiment_file
from covey.config.toml_files import is_toml_path
from covey.config.user_code import is_object_placeholder
from covey.core.compilation import configure_jax
from covey.core.devices import restore_default_device
from covey.core.errors import InputError, LearnerLostError
from covey.core.signals import interrupt_on_sigterm
from covey.distributed.cluster.connection import keep_connection_open
from covey.distributed.device.loop import DeviceLoop
from covey.envs.factory import EnvLike
from covey.experiments.experiment import Experiment
from covey.experiments.factory import make_learner_group, make_local_loops
from covey.experiments.resolver import resolve_experiment
from covey.experiments.resumption import load_experiment, match_stored_experiment, read_resumed_config
from covey.inference.run import Run
from covey.learners import Algorithm
from covey.runs.run_directory import RunDirectory, create_run_directory, get_run_path
from covey.training.multi_seed import MultiSeedTrainer
from covey.training.trainer import Trainer

AlgorithmLike = str | os.PathLike[str] | type[Algorithm]

logger = logging.getLogger("covey")


@overload
def train(
    algorithm: AlgorithmLike, env: EnvLike | None = None, *, seeds: Sequence[int], **settings: Any
) -> list[Run]: ...
@overload
def train(algorithm: AlgorithmLike, env: EnvLike | None = None, **settings: Any) -> Run: ...
def train(algorithm: AlgorithmLike, env: EnvLike | None = None, **settings: Any) -> Run | list[Run]:
    """Train an algorithm on an env or a dataset, and write the results to a run directory.

    However a run ends, `resume` can continue it.

    Args:
        algorithm: A built-in algorithm (`ppo`, `impala`, `dqn`, `sac`, `apg`, `bc` or `iql`), an `Algorithm`
            subclass or its name as `file.py:Class`, or the path of a TOML file that names the algorithm,
            and optionally the env and settings.
        env: A Gymnasium id, a name such as `jax/CartPole` or `file.py:name`, or a callable that makes the
            env. It is optional for `bc` and `iql`, which learn from the setting `data`.
        **settings: Settings of the run and of the algorithm, such as `steps`, `workers` and `out`. They
            override the TOML file and the env's preset.

    Returns:
        The finished `Run`, or with the setting `seeds`, a list with a `Run` for each seed.

    Raises:
        InputError: A setting, a name or the env's spaces are invalid, or `out` is already in use.
        EnvError: The env raised an exception or returned an invalid value, and retries did not help.
        RunError: The run failed for another reason, such as a non-finite update.
        KeyboardInterrupt: The run received SIGINT or SIGTERM. It writes a checkpoint first.
    """
    configure_jax()
    with keep_connection_open(), restore_default_device():
        _check_seed_settings(settings)
        if is_toml_path(algorithm):
            algorithm, env, settings = _merge_experiment_file(algorithm, env, settings)
        stored_config = read_resumed_config(settings)
        experiment = resolve_experiment(algorithm, env, settings, stored_config=stored_config)
        if stored_config is not None:
            return _run_experiment(match_stored_experiment(experiment, stored_config), is_resumed=True)
        return _run_experiment(experiment, is_resumed=False)


def resume(run: Run | str | os.PathLike[str], env: EnvLike | None = None, **settings: Any) -> Any:
    """Continue a run, or all the seeds of a multi-seed run, from its latest checkpoint.

    Args:
        run: A `Run`, or the path or URL of a run directory.
        env: The env, if it was passed as a Python object or its file has moved. By default, the env that
            the run's config.toml names is imported.
        **settings: Settings that may change in mid-run. A larger `steps` extends the run. `workers` and
            `address` are not stored, so pass them again. So must user code that was passed as an object,
            such as `network`, unless `run` is a `Run`, which holds it.

    Returns:
        The finished `Run`, or for a multi-seed run, a list with a `Run` for each seed.

    Raises:
        InputError: There is no run at `run`, a setting cannot change in mid-run, another process is writing
            to the directory, or user code has changed and `changed_code` is not set.
        EnvError: The env raised an exception or returned an invalid value, and retries did not help.
        RunError: The run failed for another reason, such as a non-finite update.
        KeyboardInterrupt: The run received SIGINT or SIGTERM. It writes a checkpoint first.
    """
    configure_jax()
    if isinstance(run, Run):
        code_objects = {
            role: reference.value
            for role, reference in run.policy.code.items()
            if is_object_placeholder(reference.name)
        }
        settings = code_objects | run.unstored_arguments | settings
    with keep_connection_open(), restore_default_device():
        return _run_experiment(load_experiment(get_run_path(run), env, settings), is_resumed=True)


def _run_experiment(experiment: Experiment, is_resumed: bool) -> Any:
    """Return the `Run`, or a list of them if the experiment has `seeds`."""
    # These steps may reject the experiment, so they precede the creation of its directory.
    has_learner_hosts = bool(experiment.deployment.resource_request.learner_bundles)
    local_loop = None if has_learner_hosts else make_local_loops([experiment])[0]
    launch_time = time.perf_counter()
    multi_seed_trainer = None
    if experiment.run_settings.seeds:
        multi_seed_trainer = MultiSeedTrainer(experiment, local_loop)
        local_loop = multi_seed_trainer.loops[0] if multi_seed_trainer.loops else local_loop
    if isinstance(local_loop, DeviceLoop) and not is_resumed:
        local_loop.compile_program()

    default_name = f"{experiment.algorithm_name}-{Path(experiment.source_label).name}"
    path = experiment.run_settings.out or create_run_directory(default_name)
    with RunDirectory(path, must_be_empty=not is_resumed) as directory, interrupt_on_sigterm():
        if multi_seed_trainer is not None:
            del local_loop  # frees its replay buffer, since each seed builds a loop
            return multi_seed_trainer.train(directory, is_resumed, _run_experiment)
        if local_loop is None:
            return _train_on_learner_hosts(experiment, directory, is_resumed)
        return Trainer(experiment, local_loop, directory, launch_time).train(is_resumed)


def _train_on_learner_hosts(experiment: Experiment, directory: RunDirectory, is_resumed: bool) -> Run:
    """Train with a remote learner. When one of its hosts is lost, all restart from the latest checkpoint."""
    restart_count = 0  # since that checkpoint
    while True:
        launch_time = time.perf_counter()
        trainer = None
        try:
            with make_learner_group(experiment) as loop:
                trainer = Trainer(experiment, loop, directory, launch_time)
                return trainer.train(is_resumed, restart_count)
        except LearnerLostError as error:
            if trainer is not None and trainer.checkpoint_manager.has_saved:
                restart_count = 0
            restart_count += 1
            if restart_count > experiment.run_settings.max_restarts:
                if trainer is not None:
                    trainer.report_failure(error)
                raise
            logger.warning("Restarting the learner from its last checkpoint: %s", error)
            experiment = experiment.with_recovery_timeout()
            if trainer is not None:
                is_resumed = True


def _check_seed_settings(settings: dict[str, Any]) -> None:
    seed = settings.get("seed")
    seeds: Any = settings.get("seeds")
    if seed is not None and seeds is not None:
        raise InputError(f"set either seed or seeds, not both; got seed={seed!r} and seeds={seeds!r}")
    if hasattr(seeds, "__len__") and len(seeds) == 0:
        raise InputError("seeds is empty. List at least one seed, or leave the setting out.")


def _merge_experiment_file(
    file_path: Any, env: EnvLike | None, overrides: dict[str, Any]
) -> tuple[Any, EnvLike | None, dict[str, Any]]:
    """Return a TOML file's algorithm, env and settings, overridden by the arguments. Tables merge by key."""
    path = Path(file_path).expanduser()
    settings = merge_experiment_file(path, overrides | ({"env": env} if env else {}))
    if "algorithm" not in settings:
        raise InputError(f'{path} must name the algorithm at its top level, as in: algorithm = "ppo"')
    if overrides.get("seed") is not None:
        settings.pop("seeds", None)
    return settings.pop("algorithm"), settings.pop("env", None), settings
