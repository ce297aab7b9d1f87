"""The `orch` program: its commands, and how failures become exit codes."""

import signal
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from orchestrator.cli import deploy, measure, topologies
from orchestrator.cli.output import print_diagnostics, print_json
from orchestrator.diagnostics import OrchError

app = typer.Typer(
    name="orch",
    help="Compile, launch and benchmark multi-node, prefill/decode-disaggregated LLM serving.",
    epilog="To try it with no GPU: orch run dsr1-fp4-disagg --sim",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_COMMANDS: dict[str, list[Callable[..., None]]] = {
    "Topologies": [topologies.plan, topologies.list_, topologies.init],
    "Deployments": [deploy.up, deploy.status, deploy.logs, deploy.down],
    "Benchmarks": [measure.sweep, measure.run],
}
for panel, commands in _COMMANDS.items():
    for command in commands:
        app.command(command.__name__.rstrip("_"), rich_help_panel=panel)(command)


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


def main() -> None:
    # A closed terminal or a `kill` gets the same clean-up as Ctrl-C. Under nohup, SIGHUP does not.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        app(prog_name="orch")
    except OrchError as error:
        print_diagnostics(error.diagnostics)
        if "--json" in sys.argv:
            print_json({"diagnostics": error.diagnostics})
        sys.exit(error.exit_code)
