"""The command that lists past runs."""

import os
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from rich.text import Text
from typer import Option

from orchestrator import api
from orchestrator.cli import options
from orchestrator.cli.output import out, print_json, rate_text
from orchestrator.cli.tables import print_table
from orchestrator.cli.terminal import Terminal

if TYPE_CHECKING:
    from orchestrator.results.history import PastRun

_STYLES = {"valid": "green", "unverified": "yellow", "unfinished": "yellow"}


def runs(
    name: Annotated[str | None, Option(metavar="TEXT", help="Only names that have this.")] = None,
    tag: Annotated[str | None, Option(metavar="WORD", help="Only those with this --tag.")] = None,
    last: Annotated[int, Option(metavar="N", min=1, help="How many the table shows.")] = 20,
    json: options.Json = False,
) -> None:
    """List past runs with their layout, best figure and verdict, wherever their folders are."""
    found = api.runs(name=name, tag=tag, on_event=Terminal())
    if json:
        print_json({"runs": [_document(run) for run in found]})
    elif not found:
        out.print("No run has that name or tag." if name or tag else "No run is known yet.")
    else:
        headers = ("date", "run", "layout", "best tok/s", "verdict", "folder")
        print_table(headers, map(_row, found[:last]))
        if older := len(found[last:]):
            out.print(f"{older} more are older. --last shows them.")


def _document(run: "PastRun") -> dict[str, object]:
    return asdict(run) | {"date": run.date.isoformat(), "out": str(run.out)}


def _row(run: "PastRun") -> tuple[object, ...]:
    best = rate_text(run.tput_per_gpu or run.total_token_throughput)
    return (
        f"{run.date:%Y-%m-%d %H:%M}",
        Text.assemble((run.name, "bold"), *(f" #{tag}" for tag in run.tags)),
        run.layout or "-",
        best + "/GPU" * bool(run.tput_per_gpu) + f" at {run.concurrency}" * bool(run.concurrency),
        Text(run.verdict + ", simulated" * run.simulated, _STYLES.get(run.verdict, "bold red")),
        min(str(run.out), os.path.relpath(run.out), key=len),
    )
