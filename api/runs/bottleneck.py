"""Finding the stage that limits a run's speed, from the timings in its metrics."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from covey.core.errors import format_count
from covey.core.schema import storage_keys

type Stage = Literal["envs", "transfer", "learner", "driver"]

_JAX_ENV_PREFIXES = ("jax/", "gymnax/", "brax/", "playground/")
_NEGLIGIBLE_SHARE = 0.1
_OVERLAP_SHARE = 0.25  # of a stage that is worth overlapping with the bottleneck
_SATURATED_SHARE = 0.75  # below 1, since snapshots of the envs are not timed
_LARGE_ROUND_BYTES = 2**20  # below this, the latency of a round's calls outweighs its size


@storage_keys("stage", "shares", "setting", "advice")
class Bottleneck(NamedTuple):
    """The stage that limits a run's speed.

    Attributes:
        stage: `envs`, `transfer`, `learner`, or `driver` for evaluations, callbacks and checkpoints.
        shares: The fraction of the time for which each stage was busy. With `lag`, the stages overlap,
            and in one process the learner has no share if its time is hidden by that of the envs.
        setting: The setting to change first.
        advice: How to change it.
    """

    stage: Stage
    shares: dict[str, float]
    setting: str
    advice: str


class _Advice(NamedTuple):
    setting: str
    text: str


def find_bottleneck(
    totals: Mapping[str, float], config: Mapping[str, Any], worker_count: int | None, seed_count: int = 1
) -> Bottleneck | None:
    """Return the busiest stage of a run, or None if it has no timings.

    Args:
        totals: The increase of `seconds` and `env_steps` over some rows, and the sums of their `*_seconds`
            and `*_bytes` metrics.
        config: The run's settings.
        worker_count: The run's workers, or None if the number was not recorded.
        seed_count: The number of seeds in the experiment to which the run belongs.
    """
    if not totals.get("learning_seconds") or totals.get("seconds", 0) <= 0:
        return None
    if worker_count is None and "weight_bytes" not in totals:
        worker_count = 0
    stepping, transfer, waiting, updates, inference, sampling = (
        totals.get(f"{phase}_seconds", 0) / totals["seconds"]
        for phase in ("stepping", "transfer", "waiting", "learning", "inference", "sampling")
    )
    is_on_device = not stepping and not waiting
    has_jax_env = is_on_device or str(config.get("env")).startswith(_JAX_ENV_PREFIXES)
    # The seeds of a JAX env take turns in one process, so the others' rounds pass between this one's.
    concurrent_seed_count = seed_count if has_jax_env and worker_count == 0 else 1
    driver = max(1 - (waiting + updates) * concurrent_seed_count, 0)
    untimed = max(waiting - stepping - transfer - sampling, 0)
    if stepping and worker_count != 0:
        transfer += untimed  # serializing the weights
    else:
        sampling += untimed  # it is not timed for a dataset, nor in release 0.1.0
    transfer = max(transfer - inference, 0)
    is_pipelined = bool(config.get("lag"))
    # In one process, an update's time includes the wait for the rollout that runs beside it.
    collection = stepping + transfer + inference
    is_update_hidden = is_pipelined and worker_count == 0 and collection > _SATURATED_SHARE * updates
    if is_update_hidden:
        updates = max(updates - collection, 0)

    learner_shares = {"updates": updates, "inference": inference, "sampling": sampling}
    shares: dict[Stage, float] = {
        "envs": stepping,
        "transfer": transfer,
        "learner": min(sum(learner_shares.values()), 1),
        "driver": driver,
    }
    if is_update_hidden and shares["learner"] < stepping:
        del shares["learner"]
    candidates = list(shares)
    if worker_count != 0 and waiting < _NEGLIGIBLE_SHARE:  # the workers keep up, however busy they are
        candidates = ["learner", "driver"]
    stage = max(candidates, key=shares.__getitem__)

    if stage == "envs":
        advice = _advise_on_envs(config, worker_count)
    elif stage == "transfer":
        advice = _advise_on_transfer(config, totals, worker_count)
    elif stage == "driver":
        advice = _advise_on_driver(config)
    elif is_on_device:
        advice = _advise_on_device_program(config)
    else:
        advice = _advise_on_learner(config, max(learner_shares, key=learner_shares.__getitem__))
    text = advice.text
    if (
        stage == "envs"
        and config.get("inference") != "learner"
        and _has_large_policy(totals, config, worker_count)
    ):
        text += " The policy is large and runs there too, so with a GPU, try inference=learner."
    if not is_pipelined and stage != "driver" and min(updates, stepping + transfer) > _OVERLAP_SHARE:
        text += " With lag=1, rollouts would overlap updates."
    rounded_shares: dict[str, float] = {name: round(min(share, 1), 3) for name, share in shares.items()}
    return Bottleneck(stage, rounded_shares, advice.setting, text)


def _advise_on_envs(config: Mapping[str, Any], worker_count: int | None) -> _Advice:
    chunk_count = config.get("chunks", 1)
    env_count = config.get("num_envs", 1)
    if chunk_count > 1 and (worker_count is None or worker_count < chunk_count):
        current_value = "" if worker_count is None else f" from {worker_count}"
        return _Advice("workers", f"Raise workers{current_value}, up to {chunk_count}, with a core for each.")
    limit = f"With {format_count(chunk_count, 'chunk')}, further workers would be idle."
    if chunk_count < env_count:
        return _Advice("chunks", f"{limit} Raise chunks and workers, up to {env_count}.")
    return _Advice("num_envs", f"{limit} Raise num_envs, chunks and workers together.")


def _advise_on_transfer(
    config: Mapping[str, Any], totals: Mapping[str, float], worker_count: int | None
) -> _Advice:
    if config.get("inference") == "learner" and worker_count != 0:
        return _Advice(
            "inference", "Each env step waits for a round trip. Set inference=worker, or raise num_envs."
        )
    rollout_steps = config.get("rollout_steps", 1)
    round_count = _count_rounds(totals, config)
    sizes = {name: totals.get(f"{name}_bytes", 0) for name in ("rollout", "weight", "gradient")}
    largest_name = max(sizes, key=sizes.__getitem__)
    longer_rollouts = f"Raise rollout_steps from {rollout_steps}"
    if sizes[largest_name] <= _LARGE_ROUND_BYTES * round_count:
        return _Advice("rollout_steps", f"Each round has a fixed cost. {longer_rollouts}.")
    size = f"Each round sends {sizes[largest_name] / round_count / 1e6:,.1f} MB of {largest_name}s."
    if largest_name == "rollout":
        if not config.get("compress"):
            return _Advice("compress", f"{size} Set compress observation=lz4, or shrink the observations.")
        return _Advice("learner_hosts", f"{size} Raise learner_hosts, or shrink the observations.")
    if config.get("compress"):
        return _Advice("rollout_steps", f"{size} {longer_rollouts}.")
    return _Advice("compress", f"{size} Set compress {largest_name}s=bfloat16, or raise rollout_steps.")


def _advise_on_learner(config: Mapping[str, Any], largest_part: str) -> _Advice:
    if largest_part == "inference":
        return _Advice(
            "inference",
            "The policy takes most of its time. Set inference=worker, or learner_gpus=1 on a CPU.",
        )
    if largest_part == "sampling":
        return _Advice(
            "learner_hosts", "Sampling batches takes most of its time. Raise learner_hosts to share that."
        )
    if setting := _find_workload_setting(config):
        return _Advice(setting, f"Lower {setting} from {config[setting]}, or add GPUs with learner_gpus.")
    return _Advice("learner_gpus", "Add GPUs with learner_gpus, or use a smaller network.")


def _advise_on_device_program(config: Mapping[str, Any]) -> _Advice:
    text = "The envs and the updates form one program on its devices. Raise num_envs, to fill an accelerator"
    if setting := _find_workload_setting(config):
        text += f", or lower {setting} from {config[setting]}"
    return _Advice("num_envs", f"{text}.")


def _advise_on_driver(config: Mapping[str, Any]) -> _Advice:
    intervals = ["eval_every"] if "eval_every" in config else []
    intervals += ["callback_every"] if "callback" in config else []
    intervals += ["checkpoint_every", "log_every"]
    return _Advice(intervals[0], f"Most of the time passes between rounds. Raise {' or '.join(intervals)}.")


def _count_rounds(totals: Mapping[str, float], config: Mapping[str, Any]) -> float:
    return totals["env_steps"] / (config.get("num_envs", 1) * config.get("rollout_steps", 1))


def _has_large_policy(
    totals: Mapping[str, float], config: Mapping[str, Any], worker_count: int | None
) -> bool:
    transfer_count = _count_rounds(totals, config) * (worker_count or 1)
    return totals.get("weight_bytes", 0) > _LARGE_ROUND_BYTES * transfer_count


def _find_workload_setting(config: Mapping[str, Any]) -> str | None:
    """Return the setting to which the cost of learning from one step is proportional, if it can be lower."""
    if "updates_per_step" in config:
        return "updates_per_step"
    if config.get("epochs", 1) != 1:
        return "epochs"
    return "batch_size" if "batch_size" in config else None
