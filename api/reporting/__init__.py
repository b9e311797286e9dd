"""HTML reports that compare training runs: `covey.report`.

`run_loader` reads run directories, `run_groups` groups the runs that differ only in their seed, and `charts`
plots their metrics. `page.html` is the Jinja template.
"""

import importlib.resources
import os
from pathlib import Path

from covey.core.errors import InputError
from covey.core.job_paths import resolve_output_path
from covey.core.storage import Directory, StorageError
from covey.inference.run import Run
from covey.reporting.run_groups import find_differing_settings, group_runs
from covey.reporting.run_loader import load_runs
from covey.runs.run_directory import get_run_path


def report(
    *runs: Run | str | os.PathLike[str] | list[Run], out: str | os.PathLike[str] = "report.html"
) -> Path | str:
    """Write a self-contained HTML page that compares runs.

    Args:
        *runs: Each is a `Run`, a list of them, or the path or URL of a run directory. A directory that
            contains run directories stands for all of them.
        out: The path or URL of the page, which must end in .html.

    Returns:
        The path or URL of the page.

    Raises:
        InputError: A path has no training run, or `out` is invalid or unwritable.
    """
    # Jinja and Matplotlib are slow to import.
    import jinja2

    from covey.reporting.charts import make_env_sections

    output_file = Directory(resolve_output_path(os.fspath(out)))
    if not str(output_file).lower().endswith((".html", ".htm")):
        raise InputError(f"`out` must be a file name that ends in .html, not {str(out)!r}")
    run_paths: list[str | os.PathLike[str]] = []
    for argument in runs:
        if isinstance(argument, list):
            run_paths.extend(map(get_run_path, argument))
        else:
            run_paths.append(get_run_path(argument))
    groups = group_runs(load_runs(run_paths))

    template_text = importlib.resources.files(__name__).joinpath("page.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(
        template_text
    )
    html = template.render(
        groups=groups,
        differing_settings=find_differing_settings(groups),
        env_sections=make_env_sections(groups),
    )
    try:
        output_file.write("", html.encode(errors="replace"))
    except StorageError as error:
        raise InputError(str(error)) from None
    return output_file.location
