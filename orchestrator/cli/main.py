"""The `orch` program: its commands, and how failures become exit codes."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from orchestrator.cli import (
    cluster,
    deploy,
    diagnose,
    explain,
    history,
    imports,
    measure,
    profiles,
    results,
    top,
    topologies,
    tune,
)
from orchestrator.cli.groups import with_option_groups
from orchestrator.cli.output import out, print_diagnostics, print_json
from orchestrator.cli.own_command import hide_own_arguments
from orchestrator.cli.signals import handle_signals
from orchestrator.spec.diagnostics import Diagnostic, OrchError

_BOXED_HELP_COLUMNS = 100  # in fewer, the boxes cut long options' names short


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """Typer shows a wrong option on stderr, and a script that asked for JSON needs that too."""
        try:
            return super().invoke(ctx)
        except typer.TyperException as error:
            remedy = "--help lists the options."
            _print_for_scripts([Diagnostic("error", "bad-options", error.format_message(), remedy)])
            raise

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """Without its boxes, Typer would list them all as one, and cut their summaries short."""
        for job, commands in _COMMANDS.items():
            names = [*["import"] * (job == _IMPORTING), *map(_name_of, commands)]
            with formatter.section(job):
                formatter.write_dl([(name, self.commands[name].help) for name in names])


def _name_of(command: Callable[..., None]) -> str:
    return command.__name__.rstrip("_")


app = typer.Typer(
    cls=_Commands,
    name="orch",
    help="Compile, launch and benchmark multi-node, prefill/decode-disaggregated LLM serving.",
    epilog="To try it with no GPU: orch run dsr1-fp4-disagg --sim",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode="rich" if out.width >= _BOXED_HELP_COLUMNS else None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_IMPORTING = "Get started"
_COMMANDS: dict[str, list[Callable[..., None]]] = {
    _IMPORTING: [topologies.init, topologies.list_, topologies.schema],
    "Check before launching": [
        topologies.plan,
        topologies.fit,
        explain.explain,
        explain.diff,
        cluster.doctor,
    ],
    "Serve": [deploy.up, deploy.status, top.top, deploy.logs, deploy.down],
    "Measure": [measure.sweep, measure.eval_, measure.run, tune.tune, cluster.submit],
    "Find out why": [diagnose.diagnose, profiles.profile, profiles.kernels],
    "Use the results": [history.runs, results.compare, results.report, results.export],
}
for panel, commands in _COMMANDS.items():
    for command in commands:
        # The NAME that `explain` takes may be a flag, dashes and all.
        parsing = {"ignore_unknown_options": command is explain.explain}
        app.command(_name_of(command), rich_help_panel=panel, context_settings=parsing)(
            with_option_groups(command)
        )


_importers = typer.Typer(help="Write topologies from another tool's files.", no_args_is_help=True)
for command in (imports.commands, imports.srtctl, imports.inferencex, imports.rocm):
    _importers.command()(command)
app.add_typer(_importers, name="import", rich_help_panel=_IMPORTING)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"orch {version('orch')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def run_command() -> None:
    hide_own_arguments()
    handle_signals()
    try:
        app(prog_name="orch")
    except OrchError as error:
        print_diagnostics(error.diagnostics)
        _print_for_scripts(error.diagnostics)
        sys.exit(error.exit_code)


def _print_for_scripts(diagnostics: Sequence[Diagnostic]) -> None:
    if "--json" in sys.argv:
        with contextlib.suppress(OrchError):  # stdout may be what failed
            print_json({"diagnostics": diagnostics})
