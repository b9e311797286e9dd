"""Export of a trained policy to ONNX: `covey.export`.

`model` traces the policy, `jaxpr_converter` lowers each JAX primitive by a rule from one of the `*_rules`
modules, and `graph_builder` collects the resulting ONNX nodes.
"""

from dataclasses import dataclass
from typing import Any

from covey.config.validation import build_settings
from covey.core.errors import InputError
from covey.core.imports import require_extra
from covey.core.job_paths import resolve_artifact_path
from covey.core.storage import Directory
from covey.inference.evaluation import PolicySource, load_policy_and_config
from covey.inference.policy import Policy
from covey.runs.run_directory import get_run_path

_DEFAULT_FILE_NAME = "policy.onnx"


@dataclass(frozen=True)
class ExportSettings:
    """The settings of `covey.export`."""

    out: str | None = None
    """Output .onnx file or URL. The default is policy.onnx in the run directory, or beside a policy file."""
    quiet: bool = False
    """Do not print which user code is imported."""


def export(run: PolicySource, **settings: Any) -> str:
    """Write the greedy policy as an ONNX model.

    Args:
        run: A `Run`, a `Policy`, or the path or URL of a run directory or a policy file.
        **settings: `out`, `quiet`, and any user code that the policy needs, as for `covey.load`.

    Returns:
        The path or URL of the model.

    Raises:
        InputError: A setting is invalid, the `export` extra is not installed, or the policy uses an operation
            that cannot be converted.
    """
    out = build_settings(ExportSettings, settings).out
    if out is not None and not out.lower().endswith(".onnx"):
        raise InputError(f"`out` must be a file name that ends in .onnx, not {out!r}")
    require_extra("export", "export", "onnx")
    from covey.onnx_export.model import build_model  # imports onnx, which is optional

    policy, _ = load_policy_and_config(run, settings, ExportSettings, "export")
    output_path = resolve_artifact_path(out or _get_default_output_path(run))
    Directory(output_path).write("", build_model(policy).SerializeToString())
    return output_path


def _get_default_output_path(run: PolicySource) -> str:
    if isinstance(run, Policy):
        return _DEFAULT_FILE_NAME
    source = Directory(get_run_path(run))
    if source.is_file():
        return f"{str(source).removesuffix('.safetensors')}.onnx"
    return f"{source}/{_DEFAULT_FILE_NAME}"
