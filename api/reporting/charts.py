"""Learning curves as SVG images. They contain no user-supplied text: the page adds titles and legends."""

import base64
import io
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from covey.reporting.run_groups import RunGroup

_X_AXIS_LABELS = {"env_steps": "env steps", "seconds": "seconds"}
_RETURN_TITLES = {"mean_return": "Training return", "eval_return": "Evaluation return"}
_COUNTER_METRICS = ("env_steps", "updates", "episodes")
_LARGE_FIGURE_INCHES = (5.6, 3.2)
_SMALL_FIGURE_INCHES = (3.7, 2.3)
_MIN_POINTS_WITHOUT_MARKERS = 12
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "covey", "font.size": 9, "font.family": "sans-serif"}


class Chart(NamedTuple):
    title: str
    url: str  # a data URL that holds the image


class EnvSection(NamedTuple):
    """The charts of one env. Returns are not comparable between envs."""

    env_name: str
    groups: list[RunGroup]
    return_charts: list[Chart]
    other_charts: list[Chart]


def make_env_sections(groups: list[RunGroup]) -> list[EnvSection]:
    """Plot the groups of each env together, with envs in order of first appearance."""
    groups_by_env: dict[str, list[RunGroup]] = {}
    for group in groups:
        groups_by_env.setdefault(group.env_name, []).append(group)
    return [_make_env_section(env_name, env_groups) for env_name, env_groups in groups_by_env.items()]


def _make_env_section(env_name: str, groups: list[RunGroup]) -> EnvSection:
    metrics = _list_metrics(groups)
    return_charts = []
    for metric, title in _RETURN_TITLES.items():
        if metric not in metrics:
            continue
        for x_metric, x_label in _X_AXIS_LABELS.items():
            if x_metric not in metrics:  # private runs have no timings
                continue
            image = render_svg(groups, x_metric, metric, _LARGE_FIGURE_INCHES)
            return_charts.append(_make_chart(f"{title}, by {x_label}", image))
    other_charts = [
        _make_chart(metric, render_svg(groups, "env_steps", metric, _SMALL_FIGURE_INCHES))
        for metric in metrics
        if metric not in (*_RETURN_TITLES, *_COUNTER_METRICS) and not metric.endswith("seconds")
    ]
    return EnvSection(env_name, groups, return_charts, other_charts)


def _list_metrics(groups: list[RunGroup]) -> list[str]:
    """Return the metrics that have a finite value in any run, in order of first appearance."""
    metrics: list[str] = []
    for group in groups:
        for run in group.runs:
            metrics.extend(metric for metric in run.columns if run.get_last_value(metric) is not None)
    return list(dict.fromkeys(metrics))


def render_svg(groups: list[RunGroup], x_metric: str, y_metric: str, inches: tuple[float, float]) -> bytes:
    """Plot each group's mean as a line, and the range from its minimum to its maximum as a band."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(inches)
        width, height = inches
        left = 0.65 / width
        bottom = 0.45 / height
        axes = figure.add_axes((left, bottom, 0.97 - left, 0.94 - bottom), xlabel=_X_AXIS_LABELS[x_metric])
        for group in groups:
            curves = group.interpolate_curves(x_metric, y_metric)
            if curves is None:
                continue
            x, y = curves
            marker = "o" if len(x) < _MIN_POINTS_WITHOUT_MARKERS else ""
            axes.fill_between(x, y.min(0), y.max(0), color=group.color, alpha=0.18, linewidth=0)
            axes.plot(x, y.mean(0), color=group.color, marker=marker, markersize=3)
        axes.set_xlim(left=0)
        if x_metric == "env_steps":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()


def _make_chart(title: str, svg: bytes) -> Chart:
    return Chart(title, f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}")
