"""Commands that benchmark."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from orchestrator.cli import options
from orchestrator.cli.deploy import start
from orchestrator.cli.output import out, print_diagnostics, print_json, say
from orchestrator.cli.signals import uninterrupted
from orchestrator.diagnostics import InputError, Origin

if TYPE_CHECKING:
    from orchestrator.bench.vocabulary import Vocabulary
    from orchestrator.control.sweep import Point, Subject
    from orchestrator.plan import Sweep
    from orchestrator.store.runs import RunFolder

EXIT_INVALID = 3


def _workload(name: str, metavar: str, help: str) -> Any:
    return Option(name, metavar=metavar, help=help, rich_help_panel="Workload")


Isl = Annotated[str | None, _workload("--isl", "TOKENS", "The longest input.")]
Osl = Annotated[str | None, _workload("--osl", "TOKENS", "The longest output.")]
RangeRatio = Annotated[
    str | None,
    _workload("--range-ratio", "R", "Lengths run from R times the longest. Default 0.8."),
]
NumPrompts = Annotated[
    str | None, _workload("--num-prompts", "N", "Requests per point. Default: 10 x concurrency.")
]
Warmups = Annotated[
    str | None, _workload("--warmups", "N", "Discarded requests first. Default: 2 x concurrency.")
]
Tokenizer = Annotated[
    str | None, _workload("--tokenizer", "NAME_OR_DIR", "Default: the model's own.")
]
ChatTemplate = Annotated[
    bool | None,
    _workload("--chat-template/--no-chat-template", "", "Wrap prompts in it. Default: under MTP."),
]
Out = Annotated[
    Path | None, Option("--out", metavar="DIR", help="Default: a new folder under ./results.")
]


def sweep(
    conc: options.Conc = None,
    name: options.Name = None,
    url: Annotated[
        str | None, Option("--url", metavar="URL", help="Measure any OpenAI-style server instead.")
    ] = None,
    model: Annotated[str | None, Option(help="The model to ask for, with --url.")] = None,
    isl: Isl = None,
    osl: Osl = None,
    range_ratio: RangeRatio = None,
    num_prompts: NumPrompts = None,
    warmups: Warmups = None,
    tokenizer: Tokenizer = None,
    chat_template: ChatTemplate = None,
    out: Out = None,
    json: options.Json = False,
) -> None:
    """Benchmark the running deployment. Its topology's sweep gives the defaults."""
    from orchestrator.control.fleet import Fleet
    from orchestrator.control.sweep import foreign_subject, refuse_oversized, watched
    from orchestrator.control.tokenizer import named_vocabulary, vocabulary_of
    from orchestrator.store.runs import RunFolder

    given = {
        "concurrency": conc, "isl": isl, "osl": osl, "range_ratio": range_ratio,
        "num_prompts": num_prompts, "warmups": warmups, "tokenizer": tokenizer,
        "chat_template": chat_template,
    }  # fmt: skip
    if bool(url) != bool(model) or (url and name):
        remedy = "Pass --url with --model for another server, or neither for orch's deployment."
        raise InputError.of("bad-options", "--url needs --model, and excludes --name", remedy)
    if url and model:
        wanted, subject = _changed_sweep(None, given), foreign_subject(url, model)
        vocabulary = named_vocabulary(wanted.tokenizer or model, wanted.chat_template)
        folder = RunFolder.create(out, model)
        return _report(model, _measure(subject, wanted, vocabulary, folder), folder, json)

    store = options.open_store()
    deployment = options.running_deployment(store, name, "Or name a server with --url and --model.")
    plan = deployment.plan
    wanted = _changed_sweep(plan.sweep, given)
    refuse_oversized(plan, wanted)
    with (
        store.load_lock(plan.name),
        Fleet(deployment.cluster, plan.hosts) as fleet,
        watched(deployment, fleet) as subject,
    ):
        vocabulary = vocabulary_of(deployment, fleet, wanted)
        folder = RunFolder.create(out, plan.name)
        points = _measure(subject, wanted, vocabulary, folder)
    return _report(plan.name, points, folder, json)


def run(
    topology: options.Topology,
    cluster: options.Cluster = None,
    hosts: options.Hosts = None,
    conc: options.Conc = None,
    set_: options.Set = None,
    sim: options.Sim = False,
    strict: options.Strict = False,
    no_preflight: options.NoPreflight = False,
    isl: Isl = None,
    osl: Osl = None,
    range_ratio: RangeRatio = None,
    num_prompts: NumPrompts = None,
    warmups: Warmups = None,
    tokenizer: Tokenizer = None,
    chat_template: ChatTemplate = None,
    out: Out = None,
    json: options.Json = False,
) -> None:
    """Start a deployment, sweep it and take it down, also after a failure or Ctrl-C."""
    from orchestrator.bench.generator import raise_file_limit
    from orchestrator.control.lifecycle import take_down
    from orchestrator.control.prepare import prepared
    from orchestrator.control.sweep import watched
    from orchestrator.control.tokenizer import vocabulary_of
    from orchestrator.store.runs import RunFolder

    layered, site = options.load_inputs(
        topology, cluster, hosts, set_, concurrency=conc, isl=isl, osl=osl, range_ratio=range_ratio,
        num_prompts=num_prompts, warmups=warmups, tokenizer=tokenizer, chat_template=chat_template,
    )  # fmt: skip
    store, name = options.open_store(), layered.spec.name
    with (
        prepared(layered, site, store.home, simulated=sim, strict=strict) as (wanted, fleet),
        store.lock(name, "run"),
        store.load_lock(name),
    ):
        if store.get(name):
            remedy = "Measure it with `orch sweep`, or stop it first with `orch down`."
            raise InputError.of("already-up", f"{name} is already up", remedy)
        # All that could refuse the sweep comes before the weights load.
        workload = _changed_sweep(wanted.plan.sweep, {})
        raise_file_limit(max(workload.concurrency))
        vocabulary = vocabulary_of(wanted, fleet, workload)
        folder = RunFolder.create(out, name)
        try:
            deployment = start(wanted, fleet, store, folder.logs, check=not no_preflight)
            with watched(deployment, fleet) as subject:
                points = _measure(subject, workload, vocabulary, folder)
        finally:
            with uninterrupted("Still taking it down, which takes a few seconds."):
                if store.get(name):
                    say(f"Taking {name} down")
                    print_diagnostics(take_down(wanted, fleet, store, folder.logs))
            folder.discard_if_empty()
    _report(name, points, folder, json)


def _changed_sweep(base: "Sweep | None", given: dict[str, Any]) -> "Sweep":
    from orchestrator.compiler import planned_sweep
    from orchestrator.config.node import Node
    from orchestrator.config.schema import validate
    from orchestrator.config.topology import SweepSpec, Topology

    changes = Node({}, "the options")
    for override in options.sweep_overrides(**given):
        changes = changes.overlaid(override)
    changed = validate(Topology, changes).sweep
    values = (asdict(base) if base else {}) | changed.model_dump(exclude_unset=True)
    result = planned_sweep(SweepSpec.model_construct(**values))
    if not result.concurrency:
        remedy = "Pass --conc, such as --conc 128,256,512."
        raise InputError.of("missing-key", "no concurrency is given", remedy, Origin("sweep"))
    return result


def _measure(
    subject: "Subject", workload: "Sweep", vocabulary: "Vocabulary", folder: "RunFolder"
) -> list["Point"]:
    from orchestrator.cli.progress import request_bar
    from orchestrator.control.sweep import run_sweep

    points = []
    try:
        with request_bar() as show:
            for point in run_sweep(subject, workload, vocabulary, folder, show):
                points.append(point)
                label = f"{point['verdict']}{', simulated' if point['simulated'] else ''}"
                rate = f"{point['output_throughput']:.1f} output tok/s"
                say(f"concurrency {point['max_concurrency']}: {rate} ({label})")
    except KeyboardInterrupt:
        say(f"Interrupted. Finished points: {len(points)}, in {folder.path}")
        raise
    return points


def _report(name: str, points: list["Point"], folder: "RunFolder", json: bool) -> None:
    from orchestrator.cli.results_view import print_points

    if json:
        simulated = any(point["simulated"] for point in points)
        head = {"name": name, "out": str(folder.path.absolute()), "simulated": simulated}
        print_json(head | {"points": points})
    else:
        print_points(name, points)
        out.print(f"Results are in {folder.path}")
    if any(point["verdict"] == "invalid" for point in points):
        raise typer.Exit(EXIT_INVALID)
