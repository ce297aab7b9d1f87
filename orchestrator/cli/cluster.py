"""Commands about the cluster itself: look at its nodes, or queue a job on it."""

from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text
from typer import Argument, Option

from orchestrator.cli import options
from orchestrator.cli.output import out, print_diagnostics, print_json, print_table, say, table
from orchestrator.diagnostics import RunError

_CELLS = {"ok": "green", "warning": "yellow", "failed": "bold red", "not run": "yellow"}


def doctor(
    inputs: options.Inputs,
    topology: Annotated[str | None, Argument(help="Also check what this topology needs.")] = None,
    sim: options.Sim = False,
    json: options.Json = False,
) -> None:
    """Check every node. It starts no server and pulls no image."""
    from orchestrator.control.deploy import preflight
    from orchestrator.control.doctor.examine import as_diagnostics

    layered, site = inputs.load(topology) if topology else (None, inputs.load_cluster())
    findings = preflight.doctor(layered, site, options.open_store(), simulated=sim)
    diagnostics = as_diagnostics(findings)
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
        print_table(table(("host", *names), rows))
    print_diagnostics(diagnostics)
    if any(diagnostic.level == "error" for diagnostic in diagnostics):
        raise typer.Exit(RunError.exit_code)


def submit(
    topology: options.Topology,
    inputs: options.Inputs,
    launch: options.Launch,
    workload: options.Workload,
    eval_: options.Eval = False,
    print_: Annotated[bool, Option("--print", help="Show the job script, and stop.")] = False,
    wait: Annotated[
        bool, Option("--wait", help="Follow the job, and exit as its run does.")
    ] = False,
    resume: options.Resume = False,
    to: options.Out = None,
    json: options.Json = False,
) -> None:
    """Submit a SLURM job that runs `orch run`, on as many nodes as the plan needs."""
    from orchestrator.cli.terminal import Terminal
    from orchestrator.compiler import compile_plan
    from orchestrator.control import submit as jobs
    from orchestrator.control.measure.sweep import refuse_unfit
    from orchestrator.store.runs import RunFolder

    layered, site = inputs.load(topology, *workload.overrides())
    site = site.for_a_new_job(keep_hosts=bool(inputs.hosts))
    plan = compile_plan(layered, site, strict=launch.strict)
    refuse_unfit(plan.sweep, plan, here=False)
    print_diagnostics(plan.diagnostics)
    arguments = [
        topology,
        *inputs.for_a_job(),
        *options.words_of(launch),
        *options.words_of(workload),
    ]
    arguments, secrets = jobs.without_secrets([*arguments, *(["--eval"] if eval_ else [])], plan)

    def script_for(folder: Path) -> str:
        return jobs.job_script(plan, site.spec, arguments, folder.absolute(), simulated=launch.sim)

    if print_:
        if secrets:
            say(f"Export {', '.join(secrets)} before you submit this.")
        script = script_for(to or RunFolder.new_name(plan.name))
        return print_json({"script": script}) if json else print(script, end="")
    with RunFolder.for_writing(to, plan.name, resume=resume) as folder:
        folder.write("job.sbatch", (script := script_for(folder.path)).encode())
        job = jobs.submit(script, secrets)
    submitted = f"Submitted job {job}, on {len(plan.hosts)} nodes. Results will be in {folder.path}"
    (say if json else out.print)(submitted)
    try:
        code = jobs.follow(job, folder.path, Terminal()) if wait else 0
    except KeyboardInterrupt:
        say(f"Job {job} runs on. To stop it: scancel {job}")
        raise
    if json:
        results = {"points": folder.read_points(), "eval": folder.read_eval()} if wait else {}
        print_json({"job": job, "out": str(folder.path.absolute()), **results})
    raise typer.Exit(code)
