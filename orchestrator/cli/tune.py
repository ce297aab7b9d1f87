"""The command that searches for the best layout, and its summary."""

import shlex
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from orchestrator import api
from orchestrator.cli import options
from orchestrator.cli.output import labelled, out, print_json, rate_text, wrapped
from orchestrator.cli.ranking_view import print_ranking
from orchestrator.cli.tables import print_table
from orchestrator.cli.terminal import Terminal
from orchestrator.spec.diagnostics import EXIT_INVALID, RunError

if TYPE_CHECKING:
    from orchestrator.campaign.tuning.outcome import Tuning

_TOPOLOGY_HELP = "A topology, or a suite of shapes. With --resume --out DIR it can be left out."
_DRY_RUN = Option("--dry-run", help="Say what it would try, and stop.")


def tune(
    search: options.TuneOptions,
    inputs: options.InputOptions,
    workload: options.SweepKeys,
    topology: Annotated[str | None, Argument(help=_TOPOLOGY_HELP, show_default=False)] = None,
    sim: options.Sim = False,
    strict: options.Strict = False,
    no_preflight: options.NoPreflight = False,
    dry_run: Annotated[bool, _DRY_RUN] = False,
    resume: options.Resume = False,
    to: options.Out = None,
    frozen_files: Annotated[str | None, Option(hidden=True)] = None,
    json: options.Json = False,
) -> None:
    """Find the layout with the most throughput a GPU within --slo, by measuring a few."""
    tuning = api.tune(
        topology,
        gpus=search.gpus,
        budget=search.budget,
        sim=sim,
        strict=strict,
        preflight=not no_preflight,
        out=to,
        resume=resume,
        dry_run=dry_run,
        frozen_files=frozen_files,
        on_event=Terminal(),
        **inputs.where(*workload.overrides(), *search.overrides()),
    )
    if not tuning:
        if json:
            print_json({"trials": [], "best": None})
        return
    print_json(tuning_document(tuning)) if json else _print_tuning(tuning)
    if not tuning.best:
        has_only_failed = tuning.results.failures and not tuning.ranking
        raise typer.Exit(RunError.exit_code if has_only_failed else EXIT_INVALID)
    if tuning.missing:
        raise typer.Exit(EXIT_INVALID)


def tuning_document(tuning: "Tuning") -> dict[str, Any]:
    results, best = tuning.results, tuning.best
    return {
        "name": results.name,
        "out": str(results.folder.absolute()),
        "simulated": results.simulated,
        "best": best and asdict(best) | {"topology": str(best.topology)},
        "conclusion": tuning.ranking and tuning.ranking.conclusion,
        "trials": tuning.trials,
        "failures": results.failures,
        "missing": tuning.missing,
        "benchmark_only": tuning.benchmark_only,
        "front": [
            {"name": name, "concurrency": load.concurrency}
            | {"tput_per_gpu": load.throughput, "interactivity": load.interactivity}
            for name, load in tuning.front
        ],
        "loads": tuning.loads,
        "account": tuning.record.account,
        "report": results.report and str(results.report.absolute()),
    }


def _print_tuning(tuning: "Tuning") -> None:
    results, ranking = tuning.results, tuning.ranking
    if ranking and (front := tuning.front):
        out.print(f"\nPareto front{' (simulated)' * results.simulated}", style="bold")
        rows = (
            (name, load.label, *map(rate_text, (load.throughput, load.interactivity)), met)
            for name, load in front
            for met in ["yes" if load.meets(ranking.slo) else "no"]
        )
        headers = ("entry", "conc", "total\n/GPU", "tok/s\n/user", "within\nthe SLO")
        print_table(headers, rows, right=range(1, 4))
    for name, why in results.failures.items():
        out.print("\n", labelled(f"{name} failed", "bold red", why), sep="")
    if ranking:
        print_ranking(ranking)
    out.print(wrapped("\n".join(["", *tuning.record.account])))
    out.print(f"Workers were loaded {tuning.loads} times. Results are in {results.folder}")
    if results.report:
        out.print(f"The report is {results.report}")
    if tuning.best:
        path = shlex.quote(str(results.folder / tuning.best.topology.name))
        command = f"orch up {path} --sim" if results.simulated else f"orch up {path}"
        if tuning.missing:
            resume = f"orch tune --resume --out {shlex.quote(str(results.folder))}"
            advice = f"{path} is only the best so far. To finish the search: {resume}"
        elif tuning.benchmark_only:
            advice = f"The best is for benchmarks only, as its text means nothing: {command}"
        else:
            advice = f"To deploy the best: {command}"
        out.print(advice, style="bold")
