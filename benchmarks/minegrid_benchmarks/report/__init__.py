"""Writes a comparison's report: the HTML page, tables, charts and terminal summary."""

from collections.abc import Iterable
from pathlib import Path

from rich.console import Console

from gym_minegrid.files import write_atomically
from minegrid_benchmarks.analysis import summary
from minegrid_benchmarks.analysis.overall import aggregate_tasks
from minegrid_benchmarks.report import algorithms, figures, notes, page, tables
from minegrid_benchmarks.report.sections import (
    ReportSection,
    add_presets_caveat,
    build_env_section,
    build_overall_section,
)
from minegrid_benchmarks.runs import Run
from minegrid_benchmarks.storage.files import format_csv


def write_report(runs: Iterable[Run], directory: Path, *, quiet: bool = True) -> None:
    """Write the report's files to `directory`, and print the summary unless `quiet`."""
    envs = summary.summarise_runs(runs)
    overall_results, sections = aggregate_tasks(envs), _build_sections(envs)
    sample_size_note = notes.describe_sample_size(envs)
    machine_lines = [
        f"{name} ({run_count} runs)." for name, run_count in notes.count_machines(envs).items()
    ]
    files = {
        "runs.csv": format_csv(summary.get_run_records(envs)),
        "curves.csv": format_csv(summary.get_curve_records(envs)),
        "table.md": "\n".join(
            [*map(tables.format_markdown, sections), sample_size_note, "", *machine_lines, ""]
        ),
        "table.tex": "\n".join(map(tables.format_latex, sections)),
    }
    for name, text in files.items():
        write_atomically(directory / name, text)
    styles = algorithms.assign_styles(envs)
    charts = {env: figures.draw_env_charts(env, styles) for env in envs}
    profile_charts = (
        [figures.draw_profile_chart(overall_results, styles)] if overall_results else []
    )
    for chart in [*group for group in (profile_charts, *charts.values())]:
        write_atomically(directory / "figures" / f"{chart.stem}.svg", chart.svg)
        write_atomically(directory / "figures" / f"{chart.stem}.pdf", chart.pdf)
    html = page.render_page(
        envs=envs,
        overall=overall_results,
        sections=sections,
        charts=charts,
        profiles=profile_charts,
        styles=styles,
        files=files,
        advice=sample_size_note,
    )
    write_atomically(directory / "report.html", html)
    if not quiet:
        # Print the overall table last, so that it remains visible in the terminal.
        _print_sections(
            [*sections[1:], sections[0]] if overall_results else sections, sample_size_note
        )
        print(f"Report: {directory / 'report.html'}")


def format_answer(envs: list[summary.EnvResults]) -> str:
    """Return each section's summary sentence and notes as plain text."""
    paragraphs = [
        "\n".join([section.title, section.summary, *section.notes])
        for section in _build_sections(envs)
    ]
    return "\n\n".join([*paragraphs, notes.describe_sample_size(envs)]).strip()


def _build_sections(envs: list[summary.EnvResults]) -> list[ReportSection]:
    overall_results, sections = aggregate_tasks(envs), list(map(build_env_section, envs))
    if overall_results:
        return [build_overall_section(overall_results), *sections]
    add_presets_caveat(sections, envs)
    return sections


def _print_sections(sections: list[ReportSection], sample_size_note: str) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    for section in sections:
        console.print(f"\n{section.title}", style="bold")
        console.print(section.summary, tables.build_terminal_table(section))
        console.print(*section.notes, sep="\n", style="dim")
    definitions = dict.fromkeys(section.definitions for section in sections)
    console.print("", *definitions, *filter(None, [sample_size_note]), sep="\n", style="dim")
