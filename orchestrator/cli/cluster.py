"""Commands about the cluster itself: look at its nodes, or queue a job on it."""

from typing import Annotated

import typer
from rich.text import Text
from typer import Argument, Option

from orchestrator import api
from orchestrator.cli import options
from orchestrator.cli.output import out, print_diagnostics, print_json, say
from orchestrator.cli.results_view import results_document
from orchestrator.cli.tables import print_table
from orchestrator.cli.terminal import Terminal
from orchestrator.cli.tune import tuning_document
from orchestrator.spec.diagnostics import RunError

_CELLS = {"ok": "green", "warning": "yellow", "failed": "bold red", "not run": "yellow"}


def doctor(
    inputs: options.InputOptions,
    topology: Annotated[str | None, Argument(help="Also check what this topology needs.")] = None,
    sim: options.Sim = False,
    json: options.Json = False,
) -> None:
    """Check every node. It starts no server and pulls no image."""
    findings, diagnostics = api.doctor(topology, sim=sim, on_event=Terminal(), **inputs.where())
    if json:
        checks = [
            {"host": host, **r._asdict()} for host, results in findings.items() for r in results
        ]
        print_json({"checks": checks, "diagnostics": diagnostics})
    else:
        cells = {
            host: {r.check: Text(r.status, _CELLS[r.status]) for r in results}
            for host, results in findings.items()
        }
        names = list(dict.fromkeys(name for found in cells.values() for name in found))
        rows = [(host, *(found.get(name, "-") for name in names)) for host, found in cells.items()]
        print_table(("host", *names), rows)
    print_diagnostics(diagnostics)
    if any(diagnostic.level == "error" for diagnostic in diagnostics):
        raise typer.Exit(RunError.exit_code)


def submit(
    topology: options.Topology,
    inputs: options.InputOptions,
    launch: options.LaunchSwitches,
    workload: options.SweepKeys,
    search: options.TuneOptions,
    eval_: options.Eval = False,
    tune: Annotated[bool, Option("--tune", help="Run `orch tune` in place of `run`.")] = False,
    nodes: Annotated[
        int | None, Option(min=1, max=16384, help="Up to this many, to run entries side by side.")
    ] = None,
    print_: Annotated[bool, Option("--print", help="Show the job script, and stop.")] = False,
    wait: Annotated[
        bool, Option("--wait", help="Follow the job, and exit as its run does.")
    ] = False,
    resume: options.Resume = False,
    to: options.Out = None,
    json: options.Json = False,
) -> None:
    """Submit a SLURM job that runs `orch run` or `tune`, on as many nodes as the plan needs."""
    job = api.submit(
        topology,
        **launch.keywords(),
        eval=eval_,
        out=to,
        resume=resume,
        nodes=nodes,
        tune=tune,
        gpus=search.gpus,
        budget=search.budget,
        dry_run=print_,
        on_event=Terminal(),
        **inputs.where(*workload.overrides(), *search.overrides()),
    )
    if print_:
        return print_json({"script": job.script}) if json else print(job.script, end="")
    submitted = f"Submitted job {job.id}, on {job.nodes} nodes. Results will be in {job.folder}"
    (say if json else out.print)(submitted)
    try:
        code = job.wait(on_event=Terminal()) if wait else 0
    except KeyboardInterrupt:
        say(f"Job {job.id} runs on. To stop it: scancel {job.id}")
        raise
    if json:
        results = results_document(api.load_results(job.folder)) if wait else {}
        results |= tuning_document(api.load_tuning(job.folder)) if wait and tune else {}
        print_json({"job": job.id, "out": str(job.folder.absolute()), **results})
    raise typer.Exit(code)
