"""The `minegrid` command. Subcommands import their dependencies lazily."""

import warnings

import typer

from minegrid_cli.commands.check import check
from minegrid_cli.commands.experiments import compare, report, train, tune
from minegrid_cli.commands.solve import solve
from minegrid_cli.commands.viewing import lesson, play, watch
from minegrid_cli.errors import report_errors

app = typer.Typer(
    help="Learn, test and compare policy-gradient methods on envs that can be solved exactly.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (compare, train, tune, report, solve, check, watch, play, lesson):
    # Forward options after the checked program's name to that program, even without `--`.
    context_settings = {"allow_interspersed_args": command is not check}
    app.command(context_settings=context_settings)(report_errors()(command))


def main() -> None:
    # Omit the file name and source line from warnings.
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    app(prog_name="minegrid")
