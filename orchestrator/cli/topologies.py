"""Commands that work on files and contact no host."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from orchestrator import api
from orchestrator.cli import options
from orchestrator.cli.output import out, print_diagnostics, print_json, say
from orchestrator.cli.tables import print_table
from orchestrator.spec.diagnostics import InputError


def plan(
    topology: options.Topology,
    inputs: options.InputOptions,
    strict: options.Strict = False,
    sim: Annotated[bool, Option("--sim", help="Plan it as `up --sim` would.")] = False,
    emit: Annotated[
        Path | None, Option(metavar="DIR", help="Write a runnable script for each process.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Compile a topology, and show each node's env block and command, or a suite's order."""
    from orchestrator.api.planning import preview
    from orchestrator.cli.plan_view import plan_document, print_plan
    from orchestrator.cli.suite_view import show_schedule
    from orchestrator.spec.plan import Plan

    found = preview(topology, strict=strict, sim=sim, emit=emit, **inputs.where())
    if not isinstance(found.planned, Plan):
        show_schedule(found.name, found.planned, json)
        return
    if json:
        print_json(plan_document(found.planned))
    elif not emit:
        print_plan(found.planned)
    if emit:
        order = "Start any service's first, then the workers', then the router's."
        say(f"Wrote {len(found.scripts)} scripts to {emit}. {order}")
    if not found.has_hosts:
        say("The hosts are placeholders, because no cluster file names any.")
    print_diagnostics(found.planned.diagnostics)


def fit(
    topology: options.Topology, inputs: options.InputOptions, json: options.Json = False
) -> None:
    """Show where each GPU's memory goes, and how many requests fit at once."""
    from orchestrator.cli.fit_view import fit_document, print_fit
    from orchestrator.cli.terminal import Terminal

    report = api.fit(topology, on_event=Terminal(), **inputs.where())
    if json:
        print_json(fit_document(report))
    else:
        print_fit(report.groups)
    print_diagnostics(report.diagnostics)
    if not report.can_work:
        raise Exit(InputError.exit_code)


def list_(json: options.Json = False) -> None:
    """List the shipped topologies."""
    from orchestrator.api.starters import shipped

    if json:
        print_json({"topologies": [{"name": k, "description": v} for k, v in shipped().items()]})
    else:
        print_table(("name", "description"), shipped().items())


def init(
    folder: Annotated[Path, Argument(help="Where to write them.")] = Path(),
) -> None:
    """Write a starter topology and cluster file. Files that exist are kept."""
    from orchestrator.api.starters import write_starters

    for path, is_new in write_starters(folder).items():
        out.print(f"Wrote {path}." if is_new else f"Kept {path}, which exists.")
    out.print("Edit them, then check the result with `orch plan topology.yaml`.")


class FileKind(StrEnum):
    TOPOLOGY = "topology"
    CLUSTER = "cluster"


def schema(kind: Annotated[FileKind, Argument()] = FileKind.TOPOLOGY) -> None:
    """Print the JSON Schema of a topology or cluster file, for editors."""
    from orchestrator.api.starters import editor_schema

    print(json.dumps(editor_schema(kind), indent=1))
