"""The result of a training run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from covey.inference.policy import Policy


@dataclass(frozen=True)
class Run:
    """A finished training run, as `train` and `resume` return it.

    `resume`, `evaluate`, `record`, `export` and `report` accept it in place of a run directory.

    Attributes:
        path: The run directory: an absolute `Path`, or a string if it is a URL.
        summary: The content of summary.json, such as `status`, `mean_return` and `params_sha256`.
        policy: The policy with the final weights.
        metrics: The rows of metrics.jsonl, in order of env steps.
        config: The algorithm, the env and every setting that is needed to repeat the run, as in config.toml.
        unstored_arguments: `env_kwargs` and `eval_env_kwargs` as they were passed, if they hold credentials
            or Python objects. `resume`, `evaluate` and `record` take them from here.
    """

    path: Path | str
    summary: dict[str, Any]
    policy: Policy = field(repr=False)
    metrics: list[dict[str, Any]] = field(repr=False)
    config: dict[str, Any] = field(repr=False)
    unstored_arguments: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)
