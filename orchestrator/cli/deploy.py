"""Commands that start, inspect and stop a deployment."""

import shlex
from typing import TYPE_CHECKING, Annotated

from rich.text import Text
from typer import Argument, Option

from orchestrator import api
from orchestrator.cli import options
from orchestrator.cli.output import STATE_STYLES, clock, out, print_json, say, wrapped
from orchestrator.cli.tables import print_table
from orchestrator.cli.terminal import Terminal
from orchestrator.progress.tasks import for_each

if TYPE_CHECKING:
    from orchestrator.deploy.watching.status import ProcessStatus

_BENCHMARK_ONLY = "for benchmarks only"


def up(
    topology: options.Topology,
    inputs: options.InputOptions,
    launch: options.LaunchSwitches,
    cold: Annotated[bool, Option("--cold", help="Restart everything, changed or not.")] = False,
    forget: Annotated[
        bool, Option("--forget", help="Give up on unreachable hosts that the plan has left.")
    ] = False,
    no_canary: Annotated[
        bool, Option("--no-canary", help="Call it ready without checking its answers.")
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Say what it would keep, restart and stop, and do nothing.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Start a deployment and leave it running. If it is up, restart only what changed or died."""
    if dry_run:
        switches = {"sim": launch.sim, "strict": launch.strict, "cold": cold, "forget": forget}
        actions = api.changes(topology, **switches, on_event=Terminal(), **inputs.where())
        if json:
            print_json({"changes": [action._asdict() for action in actions]})
        else:
            out.print(wrapped("\n  ".join(["`orch up` would:", *map(str, actions)])))
        return
    deployment = api.up(
        topology,
        **launch.keywords(),
        cold=cold,
        forget=forget,
        canary=not no_canary,
        on_event=Terminal(),
        **inputs.where(),
    )
    if json:
        print_json(vars(deployment.status(probe=False)))
    else:
        from orchestrator.api.deployments import several_are_up

        state = f"up {_BENCHMARK_ONLY}" if deployment.plan.benchmark_only else "ready"
        out.print(wrapped(f"{deployment.title} is {state} at {deployment.url}"))
        which = f", with --name {shlex.quote(deployment.key)}" if several_are_up() else ""
        say(f"Next: `orch sweep`, `orch status`, `orch logs` or `orch down`{which}.")


def status(name: options.Name = None, json: options.Json = False) -> None:
    """Show the state of each process, in every deployment that is up."""
    every = [] if name else api.attach_all(on_event=Terminal())
    chosen = every or [api.attach(name, on_event=Terminal())]
    statuses = for_each(lambda deployment: deployment.status(), chosen)
    if json:
        documents = list(map(vars, statuses.values()))
        print_json({"deployments": documents} if documents[1:] else documents[0])
        return
    for number, (deployment, state) in enumerate(statuses.items()):
        if number:
            out.print()
        needs_key = len(every) > 1 and deployment.key != deployment.name
        job = f", as {deployment.key}" if needs_key else ""
        title = f"{deployment.title}{job} at {state.url}, serving {state.model}"
        out.print(wrapped(title), style="bold")
        ready = _BENCHMARK_ONLY if state.benchmark_only else "ready"
        if state.benchmark_only:
            settings = " and ".join(state.benchmark_only)
            out.print(wrapped(f"Its text means nothing, because of {settings}."), style="yellow")
        if state.canary_failure:
            ready = "loaded"
            out.print(wrapped(f"It is not usable, as {state.canary_failure}"), style="red")
            out.print(
                wrapped("Fix the cause and run `orch up` again, or stop it with `orch down`.")
            )
        headers = ("process", "host", "address", "pid", "state", "elapsed", "")
        print_table(headers, (_row(process, ready) for process in state.processes), right=[3, 5])


def _row(process: "ProcessStatus", ready: str) -> tuple[object, ...]:
    """`ready` is the word for a healthy process in this deployment."""
    state = ready if process.state == "ready" else process.state
    return (
        process.name,
        process.host,
        f"{process.address}:{process.port}" if process.port else process.address,
        process.pid or "",
        Text(state, STATE_STYLES.get(state, "")),
        clock(process.seconds),
        process.problem,
    )


def logs(
    process: Annotated[
        str | None, Argument(help="A process, such as decode-0, or a role. Default: all.")
    ] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Keep printing new lines.")] = False,
    lines: Annotated[int, Option("--lines", "-n", min=0, help="Lines from each log's end.")] = 200,
    name: options.Name = None,
) -> None:
    """Print the servers' logs."""
    deployment = api.attach(name, on_event=Terminal())
    names = [p.name for p in deployment.plan.processes if process in (None, p.name, p.role)]
    width = max(map(len, names), default=0)
    for source, line in deployment.logs(process, lines=lines, follow=follow):
        prefix = f"{source:{width}} | " if len(names) > 1 else ""
        out.print(Text.assemble((prefix, "dim"), Text.from_ansi(line)))


def down(
    name: options.Name = None,
    forget: Annotated[
        bool, Option("--forget", help="Drop the record even if a host cannot be cleaned.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Stop a deployment's processes and containers, and nothing else."""
    stopped = api.down(name, forget=forget, on_event=Terminal())
    if json:
        print_json({"stopped": stopped[0].name if stopped else None})
        return
    for each in stopped:
        about_logs = f"Its logs are in {each.logs}" if each.logs else "Not all its logs were saved."
        out.print(wrapped(f"{each.title} is down. {about_logs}"))
    if not stopped:
        out.print("Nothing is up.")
