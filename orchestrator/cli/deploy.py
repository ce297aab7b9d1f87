"""Commands that start, inspect and stop a deployment."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.text import Text
from typer import Argument, Option

from orchestrator.cli import options
from orchestrator.cli.output import (
    clock,
    out,
    print_diagnostics,
    print_json,
    print_table,
    say,
    table,
)
from orchestrator.diagnostics import Diagnostic

if TYPE_CHECKING:
    from orchestrator.control.fleet import Fleet
    from orchestrator.store.deployments import Deployment, DeploymentStore


def up(
    topology: options.Topology,
    cluster: options.Cluster = None,
    hosts: options.Hosts = None,
    conc: options.Conc = None,
    set_: options.Set = None,
    sim: options.Sim = False,
    strict: options.Strict = False,
    no_preflight: options.NoPreflight = False,
    json: options.Json = False,
) -> None:
    """Start a deployment, wait until a request has passed through it, and leave it running."""
    from orchestrator.control.prepare import prepared

    layered, site = options.load_inputs(topology, cluster, hosts, set_, concurrency=conc)
    store, name = options.open_store(), layered.spec.name
    with (
        prepared(layered, site, store.home, simulated=sim, strict=strict) as (wanted, fleet),
        store.lock(name, "up"),
    ):
        try:
            deployment = start(wanted, fleet, store, store.logs(name), check=not no_preflight)
        except KeyboardInterrupt:
            say("Interrupted. What was started runs on: `orch up` resumes, `orch down` stops it.")
            raise
        if json:
            _print_status(deployment, fleet, json)
        else:
            out.print(f"{title(deployment)} is ready at {deployment.plan.url}")
            say("Next: `orch sweep`, `orch status`, `orch logs` or `orch down`.")


def start(
    wanted: "Deployment", fleet: "Fleet", store: "DeploymentStore", logs: Path, *, check: bool
) -> "Deployment":
    from orchestrator.cli.progress import phase_table
    from orchestrator.control.lifecycle import bring_up

    plan = wanted.plan
    print_diagnostics(plan.diagnostics)
    if plan.benchmark_only:
        message = f"the server's text means nothing, because of {' and '.join(plan.benchmark_only)}"
        remedy = "Its timings are what this mode is for. For real answers, add --set mode=accuracy."
        print_diagnostics([Diagnostic("note", "benchmark-only", message, remedy)])
    say(f"Starting {title(wanted)}")
    with phase_table() as show:
        return bring_up(wanted, fleet, store, show, check=check, logs=logs)


def title(deployment: "Deployment") -> str:
    return deployment.plan.name + (" (simulated)" if deployment.simulated else "")


def status(name: options.Name = None, json: options.Json = False) -> None:
    """Show the state of each process."""
    from orchestrator.control.fleet import Fleet

    deployment = options.running_deployment(options.open_store(), name)
    with Fleet(deployment.cluster, deployment.plan.hosts) as fleet:
        _print_status(deployment, fleet, json)


def _print_status(deployment: "Deployment", fleet: "Fleet", json: bool) -> None:
    from orchestrator.cli.progress import STYLES
    from orchestrator.control.status import deployment_status

    plan, processes = deployment.plan, deployment_status(deployment, fleet)
    if json:
        ready = deployment.ready and not any(process.problem for process in processes)
        head = {"name": plan.name, "url": plan.url, "model": plan.served_as, "ready": ready}
        print_json(head | {"simulated": deployment.simulated, "processes": processes})
        return
    out.print(f"{title(deployment)} at {plan.url}, serving {plan.served_as}", style="bold")
    rows = [
        (
            p.name,
            p.host,
            p.pid or "",
            Text(p.state, STYLES.get(p.state, "")),
            clock(p.seconds),
            p.problem,
        )
        for p in processes
    ]
    print_table(table(("process", "host", "pid", "state", "elapsed", ""), rows, right=[2, 4]))


def logs(
    process: Annotated[
        str | None, Argument(help="A process, such as decode-0, or a role. Default: all.")
    ] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Keep printing new lines.")] = False,
    lines: Annotated[int, Option("--lines", "-n", min=0, help="Lines from each log's end.")] = 200,
    name: options.Name = None,
) -> None:
    """Print the servers' logs."""
    from orchestrator.control.fleet import Fleet
    from orchestrator.control.logs import read_logs, select_processes

    store = options.open_store()
    also = f"The logs of earlier ones are in {store.home / 'logs'}."
    deployment = options.running_deployment(store, name, also)
    chosen = select_processes(deployment.plan, process)
    width = max(len(process.name) for process in chosen)
    with Fleet(deployment.cluster, deployment.plan.hosts) as fleet:
        for source, line in read_logs(deployment, fleet, chosen, lines, follow):
            prefix = f"{source:{width}} | " if len(chosen) > 1 else ""
            out.print(Text.assemble((prefix, "dim"), Text.from_ansi(line)))


def down(
    name: options.Name = None,
    forget: Annotated[
        bool, Option("--forget", help="Drop the record even if a host cannot be cleaned.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Stop a deployment's processes and containers, and nothing else."""
    from orchestrator.control.fleet import Fleet
    from orchestrator.control.lifecycle import take_down

    store, stopped = options.open_store(), None
    if chosen := store.choose(name):
        name = chosen.plan.name
        with store.lock(name, "down"):
            if stopped := store.get(name):  # read again, now that nobody else can change it
                with Fleet(stopped.cluster, stopped.plan.hosts) as fleet:
                    warnings = take_down(stopped, fleet, store, store.logs(name), forget=forget)
                print_diagnostics(warnings)
    if json:
        print_json({"stopped": name if stopped else None})
    elif stopped:
        out.print(f"{title(stopped)} is down. Its logs are in {store.logs(stopped.plan.name)}")
    else:
        out.print("Nothing is up.")
