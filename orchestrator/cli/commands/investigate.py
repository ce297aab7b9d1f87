"""The commands that find out why a server failed or is slow: `diagnose`, `profile`, `kernels`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from orchestrator import api
from orchestrator.cli.commands import options
from orchestrator.cli.terminal.output import out, print_json, say
from orchestrator.cli.terminal.progress import ProgressDisplay

_TOPOLOGY_HELP = "The topology or run's folder that the log is from, to rule out other causes."


def diagnose(
    log: Annotated[str, Argument(help="One process's log, or - for stdin.", show_default=False)],
    inputs: options.InputOptions,
    topology: Annotated[str | None, Argument(help=_TOPOLOGY_HELP, show_default=False)] = None,
    json: options.Json = False,
) -> None:
    """Find the first real error in a log, and its cause if that is known."""
    from orchestrator.cli.views.diagnosis import failure_document, print_failure

    failure = api.diagnose("/dev/stdin" if log == "-" else log, topology, **inputs.keywords())
    if json:
        print_json(failure_document(failure))
    else:
        print_failure(failure)


def profile(
    worker: Annotated[
        str | None, Argument(help="A role or a worker. Default: decode, or server.")
    ] = None,
    steps: Annotated[int, Option(metavar="N", help="Forward passes to capture.")] = 10,
    conc: Annotated[
        str | None, Option(metavar="N", help="The concurrency. Default: the sweep's highest.")
    ] = None,
    isl: Annotated[
        str | None, Option(metavar="TOKENS", help="The input length. Default: the sweep's.")
    ] = None,
    osl: Annotated[
        str | None, Option(metavar="TOKENS", help="The output length. Default: the sweep's.")
    ] = None,
    name: options.Name = None,
    set_: options.Set = None,
    folder: options.Out = None,
    json: options.Json = False,
) -> None:
    """Profile a few steps of one worker under traffic, and write a trace for each of its GPUs."""
    overrides = [
        *options.parse_overrides(set_, conc),
        *options.shorthand_overrides("sweep", isl=isl, osl=osl),
    ]
    deployment = api.attach(name, on_event=ProgressDisplay())
    traces = deployment.profile(worker, steps=steps, out=folder, set=overrides)
    run_folder = traces[0].parents[2]
    if json:
        paths = [str(path.absolute()) for path in traces]
        print_json({"out": str(run_folder.absolute()), "traces": paths})
    else:
        out.print("\n".join(map(str, traces)))
        say(f"Next: orch kernels {shlex.quote(str(run_folder))}")


def kernels(
    a: Annotated[Path, Argument(help="A trace, or a folder whose first trace is used.")],
    b: Annotated[Path | None, Argument(help="A second trace, to show the change from A.")] = None,
    top: Annotated[int, Option(min=1, metavar="N", help="How many kernels to list.")] = 15,
    json: options.Json = False,
) -> None:
    """Show which kernels take the time in a profiler's trace, or how two traces differ."""
    from orchestrator.cli.views.kernels import kernels_document, print_kernels

    traces, kernels, notes = api.kernels(a, b)
    if json:
        print_json(kernels_document(traces, kernels, notes))
    else:
        print_kernels(traces, kernels[:top], notes)
