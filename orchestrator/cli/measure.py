"""Commands that measure."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from orchestrator import api
from orchestrator.cli import options
from orchestrator.cli.output import print_json
from orchestrator.cli.results_view import exit_code, print_results, results_document
from orchestrator.cli.terminal import Terminal
from orchestrator.spec.diagnostics import InputError

_RUN_HELP = "A topology or suite, or a run's folder. With --resume --out DIR it can be left out."
_API_KEY = Option(envvar="OPENAI_API_KEY", metavar="KEY", help="With --url. Prefer the variable.")
_METRICS = Option(
    metavar="ROLE=URL", help="With --url: a worker's metrics, to find the bottleneck."
)


def sweep(
    workload: options.SweepKeys,
    conc: options.Conc = None,
    name: options.Name = None,
    url: Annotated[str | None, Option("--url", help="Measure any OpenAI-style server.")] = None,
    model: Annotated[str | None, Option(help="With --url: the model to ask for.")] = None,
    api_key: Annotated[str | None, _API_KEY] = None,
    metrics: Annotated[list[str] | None, _METRICS] = None,
    cluster: options.Cluster = None,
    set_: options.Set = None,
    resize: Annotated[bool, Option("--resize", help="Relaunch if --conc needs it.")] = False,
    resume: options.Resume = False,
    out: options.Out = None,
    json: options.Json = False,
) -> None:
    """Benchmark the running deployment. Its topology's sweep gives the defaults."""
    if bool(url) != bool(model) or (url and (name or resize)):
        message = "--url needs --model, and goes with neither --name nor --resize"
        raise InputError.of("bad-options", message, "Leave out both for orch's own deployment.")
    if metrics and not url:
        message, remedy = "--metrics goes with --url", "orch knows those of its own deployment."
        raise InputError.of("bad-options", message, remedy)
    changes = [*options.overrides(set_, conc), *workload.overrides()]
    if url and model:
        swept = api.sweep_url(
            url,
            model,
            api_key=api_key,
            metrics=metrics or (),
            cluster=cluster,
            set=changes,
            out=out,
            resume=resume,
            on_event=Terminal(),
        )
    else:
        swept = _deployment_to_sweep(name).sweep(set=changes, out=out, resume=resume, resize=resize)
    _conclude(api.load_results(swept.folder), json)


def _deployment_to_sweep(name: str | None) -> "api.Deployment":
    try:
        return api.attach(name, on_event=Terminal())
    except InputError as error:
        if name or (found := error.diagnostics[0]).code != "no-deployment":
            raise
        remedy = f"{found.remedy}\nOr name a server with --url and --model."
        raise InputError(replace(found, remedy=remedy)) from None


def eval_(
    task: Annotated[
        str | None, Option(help="An lm-eval task, or a task's YAML file. Default: gsm8k.")
    ] = None,
    threshold: Annotated[str | None, Option(metavar="SCORE", help="Exit 3 below it.")] = None,
    limit: Annotated[str | None, Option(metavar="N", help="Use only this many samples.")] = None,
    conc: Annotated[
        int | None, Option(min=1, metavar="N", help="Default: the sweep's highest.")
    ] = None,
    name: options.Name = None,
    set_: options.Set = None,
    out: options.Out = None,
    json: options.Json = False,
) -> None:
    """Measure the running deployment's accuracy with lm-eval, at its peak concurrency."""
    given = options.shorthands("eval", task=task, threshold=threshold, limit=limit)
    deployment = api.attach(name, on_event=Terminal())
    evaluated = deployment.evaluate(
        concurrency=conc, out=out, set=[*options.overrides(set_), *given]
    )
    _conclude(api.load_results(evaluated.folder), json)


def run(
    inputs: options.InputOptions,
    launch: options.LaunchSwitches,
    workload: options.SweepKeys,
    topology: Annotated[str | None, Argument(help=_RUN_HELP, show_default=False)] = None,
    eval_: options.Eval = False,
    resume: options.Resume = False,
    out: options.Out = None,
    frozen_files: Annotated[str | None, Option(hidden=True)] = None,
    json: options.Json = False,
) -> None:
    """Start, sweep, report and take down a topology or a whole suite, also after a failure."""
    results = api.run(
        topology,
        **launch.keywords(),
        eval=eval_,
        out=out,
        resume=resume,
        frozen_files=frozen_files,
        on_event=Terminal(),
        **inputs.where(*workload.overrides()),
    )
    _conclude(results, json, results.report)


def _conclude(results: "api.Results", json: bool, report: Path | None = None) -> None:
    if json:
        print_json(results_document(results) | {"report": report and str(report.absolute())})
    else:
        print_results(results, report)
    raise typer.Exit(exit_code(results))
