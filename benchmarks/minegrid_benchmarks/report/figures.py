"""A report's charts, each sized for the page, a phone and one column of a paper."""

import io
import math
import textwrap
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullLocator, StrMethodFormatter

from gym_minegrid.mdp.model import Floats
from minegrid_benchmarks.analysis.overall import OverallResults
from minegrid_benchmarks.analysis.statistics import compute_iqm, estimate_iqm
from minegrid_benchmarks.analysis.summary import EnvResults
from minegrid_benchmarks.report.algorithms import THEME, LineStyles
from minegrid_benchmarks.report.formatting import format_cost, format_value
from minegrid_benchmarks.storage.files import sanitize_file_name

FOREGROUND = THEME["foreground"]
WIDTH_INCHES = 4.4
RC_PARAMS: dict[Any, Any] = {
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": THEME["grid"],
    "grid.linewidth": 0.6,
    "text.parse_math": False,  # disables mathtext, since a label may contain "$"
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
    "svg.fonttype": "none",
    **dict.fromkeys(["text.color", "axes.edgecolor", "axes.labelcolor"], FOREGROUND),
    **dict.fromkeys(["xtick.color", "ytick.color"], FOREGROUND),
}
CAPTIONS = {
    "regret": "Regret against steps, on log scales that show early training and small differences. "
    "Lines are interquartile means over seeds, and bands are interquartile ranges. Regret below "
    "the tie tolerance is drawn at that level.",
    "steps": "Value against steps: the interquartile mean and range over seeds.",
    "seconds": "Value against seconds of training: the interquartile mean and range over seeds.",
    "seeds": "Each seed's final value, above the interquartile mean and its 95% interval.",
    "profile": "Performance profiles: the fraction of all runs that reach each level of mean "
    "progress. Higher is better.",
}


class Tooltip(NamedTuple):
    x: float
    y: float | None  # None if the tooltip applies to every y coordinate
    title: str
    lines: list[tuple[int, str]]  # series index and text


class Chart(NamedTuple):
    stem: str
    caption: str
    svg: bytes
    pdf: bytes
    tooltips: list[Tooltip]  # in SVG coordinates


def draw_env_charts(env: EnvResults, styles: LineStyles) -> list[Chart]:
    chart_types = (
        ["regret", "steps", "seconds"] if env.reference_run.optimum else ["steps", "seconds"]
    )
    plot_functions = {
        chart_type: partial(_plot_curves, env, styles, chart_type) for chart_type in chart_types
    }
    plot_functions["seeds"] = partial(_plot_seeds, env, styles)
    prefix = sanitize_file_name(env.label)
    return [
        _render_chart(prefix, *item) for item in plot_functions.items() if env.scored_algorithms
    ]


def draw_profile_chart(overall: OverallResults, styles: LineStyles) -> Chart:
    return _render_chart("overall", "profile", partial(_plot_profiles, overall, styles))


def _render_chart(
    prefix: str, chart_type: str, plot: Callable[[Figure, Axes], list[Tooltip]]
) -> Chart:
    stem, svg, pdf = f"{prefix}-{chart_type}", io.BytesIO(), io.BytesIO()
    # The salt makes SVG ids reproducible, and distinct between the charts of a page.
    with matplotlib.rc_context(RC_PARAMS | {"svg.hashsalt": stem}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the SVG stores text, not glyphs
        figure = Figure(layout="constrained", dpi=72)  # one pixel per SVG unit
        axes = figure.subplots()
        tooltips = plot(figure, axes)
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
        figure.set_layout_engine(None)
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    for index, tooltip in enumerate(tooltips):
        x, y = axes.transData.transform((tooltip.x, 1 if tooltip.y is None else tooltip.y))
        svg_y = None if tooltip.y is None else round(figure.bbox.height - y, 1)
        tooltips[index] = tooltip._replace(x=round(x, 1), y=svg_y)
    return Chart(stem, CAPTIONS[chart_type], svg.getvalue(), pdf.getvalue(), tooltips)


def _plot_profiles(
    overall: OverallResults, styles: LineStyles, figure: Figure, axes: Axes
) -> list[Tooltip]:
    progress_levels = np.linspace(0, 1, 101)
    tooltips = [
        Tooltip(progress_level, None, f"At least {progress_level:.2f}", [])
        for progress_level in progress_levels.tolist()
    ]
    for index, name in enumerate(overall.algorithms):
        fractions = (overall.get_scores(name).reshape(-1, 1) >= progress_levels).mean(axis=0)
        for tooltip, fraction in zip(tooltips, fractions, strict=True):
            tooltip.lines.append((index, f"{fraction:.0%}"))
        axes.plot(progress_levels, fractions, **_get_series_options(index), **styles[name])
    axes.set(xlabel="Mean progress", ylabel="Fraction of runs at or above it")
    _add_legend(figure, axes, list(overall.algorithms))
    return tooltips


def _get_x_values(env: EnvResults, chart_type: str) -> Floats:
    runs = [*algorithm.finished_runs for algorithm in env.scored_algorithms]
    if chart_type == "seconds":
        seconds = np.concatenate([run.curves["seconds"] for run in runs])
        return np.geomspace(max(seconds.min(), 1e-3), max(seconds.max(), 2e-3), 123)
    budget = env.reference_run.job.budget
    first_checkpoint = min(run.curves["steps"][:2].max() for run in runs)
    log_spaced_steps = np.geomspace(np.clip(first_checkpoint, 1, budget / 10), budget, 61)
    return log_spaced_steps if chart_type == "regret" else np.linspace(0, budget, 201)


def _plot_curves(
    env: EnvResults, styles: LineStyles, chart_type: str, figure: Figure, axes: Axes
) -> list[Tooltip]:
    unit, x_values = (
        "seconds" if chart_type == "seconds" else "steps",
        _get_x_values(env, chart_type),
    )
    tooltips = [Tooltip(x, None, f"{format_cost(x)} {unit}", []) for x in x_values.tolist()]
    for index, algorithm in enumerate(env.scored_algorithms):
        x = x_values[: x_values.searchsorted(algorithm.get_sample(unit).max()) + 1]
        curves = [run.curves for run in algorithm.finished_runs]
        y = np.array([np.interp(x, curve[unit], curve["value"]) for curve in curves])
        if chart_type == "regret":
            y = np.maximum((env.reference_run.optimum or 0) - y, 0)
        summary_curves = np.array([compute_iqm(y), *np.quantile(y, (0.25, 0.75), axis=0)])
        for tooltip, column in zip(tooltips, summary_curves.T, strict=False):
            iqm, lower_bound, upper_bound = (
                format_value(value, env.value_scale) for value in column
            )
            tooltip.lines.append(
                (
                    index,
                    iqm
                    if lower_bound == upper_bound
                    else f"{iqm} ({lower_bound} to {upper_bound})",
                )
            )
        line, *band = (
            summary_curves.clip(env.tie_tolerance) if chart_type == "regret" else summary_curves
        )
        style = styles[algorithm.name] | _get_series_options(index)
        axes.plot(x, line, **style)
        axes.fill_between(x, *band, facecolor=style["color"], alpha=0.13, gid=style["gid"])
    value_label, reference_label, reference_value = _get_value_axis(env)
    if reference_value is not None and chart_type != "regret":
        axes.axhline(reference_value, color=FOREGROUND, linewidth=1, linestyle=":", zorder=0)
    axes.set(xlabel=unit.capitalize(), ylabel="Regret" if chart_type == "regret" else value_label)
    axes.set_xscale("linear" if chart_type == "steps" else "log")
    axes.set_yscale("log" if chart_type == "regret" else "linear")
    for axis in (axis for axis in (axes.xaxis, axes.yaxis) if axis.get_scale() == "log"):
        axis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axis.set_minor_locator(NullLocator())
        if (axis_limits := axis.get_view_interval())[1] < 30 * axis_limits[0]:  # under 1.5 decades
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    if unit == "steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    _add_legend(figure, axes, [item.name for item in env.scored_algorithms], reference_label)
    return tooltips


def _plot_seeds(env: EnvResults, styles: LineStyles, figure: Figure, axes: Axes) -> list[Tooltip]:
    names = [textwrap.fill(algorithm.name, 22, max_lines=3) for algorithm in env.scored_algorithms]
    figure.set_size_inches(WIDTH_INCHES, 1.07 + 0.48 * len(names))
    tooltips = []
    for index, algorithm in enumerate(env.scored_algorithms):
        # Each seed has its own y position, so that equal values do not overlap.
        runs = sorted(algorithm.finished_runs, key=lambda run: run.get_final("value"))
        values, gid = np.array([run.get_final("value") for run in runs]), f"series-{index}"
        y_positions = index + np.linspace(0.17, -0.36, len(values))
        style: dict[str, Any] = styles[algorithm.name] | {"linestyle": "", "markersize": 3}
        axes.plot(values, y_positions, gid=gid, alpha=0.8, **style)
        for run, x, y in zip(runs, values, y_positions, strict=True):
            lines = [(index, format_value(x, env.value_scale))]
            tooltips.append(Tooltip(x, y, f"Seed {run.seed}", lines))
        iqm, interval = estimate_iqm(values)
        axes.plot(iqm, index + 0.33, "|", color=FOREGROUND, markeredgewidth=1.5, gid=gid)
        if interval:
            axes.plot(interval, [index + 0.33] * 2, color=FOREGROUND, linewidth=1.2, gid=gid)
        axes.axhline(index + 0.5, color=THEME["grid"], linewidth=0.6, zorder=0)
    value_label, reference_label, reference_value = _get_value_axis(env)
    if reference_value is not None:
        axes.axvline(reference_value, color=FOREGROUND, linewidth=1, linestyle=":", zorder=0)
        value_label += f" (dotted: {reference_label})"
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel=value_label, ylim=(len(names) - 0.5, -0.5))
    return tooltips


def _get_value_axis(env: EnvResults) -> tuple[str, str, float | None]:
    """Return the axis label, and the label and value of the reference line."""
    if env.reference_run.optimum is None:
        return "Mean sampled return", "reward threshold", env.reference_run.target
    return "Exact value", "optimum", env.reference_run.optimum


def _get_series_options(index: int) -> dict[str, Any]:
    """Stagger the markers, so that overlapping curves remain distinguishable."""
    return {"gid": f"series-{index}", "markevery": (3 * index % 8 / 50, 0.16)}


def _add_legend(figure: Figure, axes: Axes, names: list[str], reference_label: str = "") -> None:
    labels = [textwrap.fill(label, 56) for label in [*names, reference_label][: len(axes.lines)]]
    n_columns = 2 if max(map(len, labels)) <= 26 else 1
    n_lines = math.ceil((len(names) + 1) / n_columns) + sum(label.count("\n") for label in labels)
    figure.set_size_inches(WIDTH_INCHES, 2.9 + 0.19 * n_lines)
    axes.grid()
    legend = figure.legend(
        axes.lines, labels, loc="outside lower center", ncols=n_columns, frameon=False, fontsize=8
    )
    for index in range(len(names)):
        legend.get_lines()[index].set_gid(f"series-{index}")
        legend.get_texts()[index].set_gid(f"toggle-{index}")
