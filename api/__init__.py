"""Covey trains reinforcement-learning agents with Ray workers and a JAX learner.

In the source tree, `api/` is the `covey` package itself, so `covey.config` is in `api/config/`. The packages
`covey.core`, `covey.distributed`, `covey.envs` and `covey.learners` are the directories beside `api/`.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from covey.core.errors import EnvError, InputError, RunError
    from covey.distributed import Pool
    from covey.inference.dataset_recorder import record
    from covey.inference.env_checker import check
    from covey.inference.evaluation import evaluate
    from covey.inference.policy import Policy
    from covey.inference.policy_loader import load
    from covey.inference.run import Run
    from covey.onnx_export import export
    from covey.reporting import report
    from covey.runs.status_report import StatusReport, get_status
    from covey.search.minimizer import minimize
    from covey.search.planner import plan
    from covey.search.search_result import Plan
    from covey.training.callbacks import Moment
    from covey.training.entry_points import resume, train
    from covey.training.post_mortem import debug

__all__ = [
    "EnvError",
    "InputError",
    "Moment",
    "Plan",
    "Policy",
    "Pool",
    "Run",
    "RunError",
    "StatusReport",
    "check",
    "debug",
    "evaluate",
    "export",
    "get_status",
    "load",
    "minimize",
    "plan",
    "record",
    "report",
    "resume",
    "train",
]

# JAX takes most of a second to import, so each name is imported on first use.
_MODULES_BY_NAME = {
    "EnvError": "covey.core.errors",
    "InputError": "covey.core.errors",
    "Moment": "covey.training.callbacks",
    "Plan": "covey.search.search_result",
    "Policy": "covey.inference.policy",
    "Pool": "covey.distributed",
    "Run": "covey.inference.run",
    "RunError": "covey.core.errors",
    "StatusReport": "covey.runs.status_report",
    "check": "covey.inference.env_checker",
    "debug": "covey.training.post_mortem",
    "evaluate": "covey.inference.evaluation",
    "export": "covey.onnx_export",
    "get_status": "covey.runs.status_report",
    "load": "covey.inference.policy_loader",
    "minimize": "covey.search.minimizer",
    "plan": "covey.search.planner",
    "record": "covey.inference.dataset_recorder",
    "report": "covey.reporting",
    "resume": "covey.training.entry_points",
    "train": "covey.training.entry_points",
}
_PUBLIC_SUBPACKAGES = ("distributed", "envs", "learners")


def __getattr__(name: str) -> Any:
    if name in _PUBLIC_SUBPACKAGES:
        return importlib.import_module(f"covey.{name}")
    if name in _MODULES_BY_NAME:
        return getattr(importlib.import_module(_MODULES_BY_NAME[name]), name)
    raise AttributeError(f"module 'covey' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
