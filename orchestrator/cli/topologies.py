"""Commands that work on files and contact no host."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from orchestrator.assets import TOPOLOGIES
from orchestrator.cli import options
from orchestrator.cli.output import out, print_diagnostics, print_json, print_table, say, table


def plan(
    topology: options.Topology,
    cluster: options.Cluster = None,
    hosts: options.Hosts = None,
    conc: options.Conc = None,
    set_: options.Set = None,
    emit: Annotated[
        Path | None, Option(metavar="DIR", help="Write a runnable script for each process.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Compile a topology, and show each node's env block and command."""
    from orchestrator.cli.plan_view import plan_document, print_plan
    from orchestrator.cli.shell import emit_scripts
    from orchestrator.compiler import compile_plan

    layered, site = options.load_inputs(topology, cluster, hosts, set_, concurrency=conc)
    compiled = compile_plan(layered, site)
    scripts = emit_scripts(compiled, site.spec, emit) if emit else []
    if json:
        print_json(plan_document(compiled))
    elif not emit:
        print_plan(compiled)
    if emit:
        say(f"Wrote {len(scripts)} scripts to {emit}. Start the workers' first, then the router's.")
    if not site.spec.hosts:
        say("The hosts are placeholders, because there is no cluster file.")
    print_diagnostics(compiled.diagnostics)


def list_(json: options.Json = False) -> None:
    """List the shipped topologies."""
    from orchestrator.config.layers import load_topology, shipped_topologies

    specs = [load_topology(str(TOPOLOGIES / f"{name}.yaml")).spec for name in shipped_topologies()]
    if json:
        print_json({"topologies": [{"name": s.name, "description": s.description} for s in specs]})
    else:
        print_table(table(("name", "description"), [(s.name, s.description) for s in specs]))


def init(
    folder: Annotated[Path, Argument(help="Where to write them.")] = Path(),
) -> None:
    """Write a starter topology and cluster file. Files that exist are kept."""
    from orchestrator.assets import TEMPLATES
    from orchestrator.store.files import write_file

    starters = {
        "topology.yaml": TEMPLATES / "topology.yaml",
        "cluster.yaml": TOPOLOGIES / "clusters" / "example.yaml",
    }
    for name, source in starters.items():
        if (folder / name).exists():
            out.print(f"Kept {folder / name}, which exists.")
        else:
            write_file(folder / name, source.read_bytes())
            out.print(f"Wrote {folder / name}.")
    out.print("Edit them, then check the result with `orch plan topology.yaml`.")
