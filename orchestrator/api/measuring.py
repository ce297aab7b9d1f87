"""Sweeps, evaluations, and whole runs."""

from collections.abc import Sequence

from orchestrator.api.arguments import (
    AnyPath,
    KeyChanges,
    OnEvent,
    as_path,
    overrides,
)
from orchestrator.api.context import controller_for, results_folder
from orchestrator.bench.deployed import resized, sweep_running
from orchestrator.bench.evaluate import evaluate, lm_eval_command, refuse_benchmark_only
from orchestrator.bench.record import record_run, run_of_server
from orchestrator.bench.refusals import refuse_other_run, refuse_unfit
from orchestrator.bench.server import foreign_server, require_serving, watched
from orchestrator.bench.sweep import Sweeper
from orchestrator.bench.tokenizer import vocabulary_for
from orchestrator.deploy.live import Controller
from orchestrator.deploy.records import DeploymentRecord
from orchestrator.deploy.telemetry.sources import foreign_sources
from orchestrator.progress.tasks import CancelToken
from orchestrator.results.runs import Run, read_run
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.diagnostics import InputError
from orchestrator.spec.loading.cluster import find_cluster_file, load_cluster
from orchestrator.spec.loading.overrides import Override, fix_misnamed_dataset, override_section
from orchestrator.spec.schema.sweep import Sweep

DEFAULT_EVAL_CONCURRENCY = 32


def sweep_url(
    url: str,
    model: str,
    *,
    api_key: str | None = None,
    metrics: Sequence[str] = (),
    cluster: AnyPath | None = None,
    out: AnyPath | None = None,
    resume: bool = False,
    set: KeyChanges = (),
    on_event: OnEvent | None = None,
    cancel: CancelToken | None = None,
    **keys: object,
) -> Run:
    """Benchmarks any OpenAI-style server. `keys` are those of a topology's sweep.

    Each of `metrics` is ROLE=URL, for one of its workers or front ends.
    """
    sources = foreign_sources([metrics] if isinstance(metrics, str) else metrics)
    reporter, changes = controller_for(on_event, cancel).reporter, overrides(set, "sweep", **keys)
    with results_folder(out, model, "sweep --url", reporter, resume=resume) as folder:
        sweep = _changed_sweep(Sweep(), changes, folder, resume)
        refuse_unfit(sweep, None)
        site = load_cluster(find_cluster_file(as_path(cluster)) if sweep.client_host else None).spec
        server = foreign_server(url, model, api_key, site, connects_from_here=not sweep.client_host)
        server.sources = sources
        refuse_other_run(folder, record := run_of_server(server, sweep))
        sweeper = Sweeper(sweep, vocabulary_for(sweep, model), folder, reporter)
        folder.write_run(record)
        sweeper.run(server)
    return read_run(folder)


def sweep_deployment(
    controller: Controller,
    record: DeploymentRecord,
    changes: Sequence[Override],
    out: AnyPath | None,
    resume: bool,
    resize: bool,
) -> Run:
    with results_folder(
        out, record.plan.name, "sweep", controller.reporter, resume=resume
    ) as folder:
        sweep = _changed_sweep(record.plan.sweep, changes, folder, resume)
        record = resized(controller, record, sweep, folder) if resize else record
        with controller.reach(record) as live:
            sweep_running(live, sweep, folder)
    return read_run(folder)


def _changed_sweep(
    default: Sweep, changes: Sequence[Override], folder: RunFolder, resume: bool
) -> Sweep:
    if folder.read_suite():
        raise InputError.of("other-run", f"{folder.path} holds a suite", "Name a new folder.")
    base = folder.read_run().sweep if resume and folder.has_run else default
    sweep = override_section("sweep", base, [change.node for change in changes])
    return sweep.model_copy(update=fix_misnamed_dataset(sweep))


def evaluate_deployment(
    controller: Controller,
    record: DeploymentRecord,
    changes: Sequence[Override],
    concurrency: int | None,
    out: AnyPath | None,
) -> Run:
    plan, nodes = record.plan, [change.node for change in changes]
    settings = override_section("eval", plan.eval, nodes)
    if settings.task != plan.eval.task:  # a threshold belongs to its task
        unjudged = plan.eval.model_copy(update={"threshold": None, "metric": None})
        settings = override_section("eval", unjudged, nodes)
    refuse_benchmark_only(plan)
    lm_eval_command(settings)
    concurrency = concurrency or max(plan.sweep.concurrency, default=DEFAULT_EVAL_CONCURRENCY)
    refuse_unfit(plan.sweep.model_copy(update={"concurrency": [concurrency]}), plan)
    with (
        RunFolder.create(as_path(out), plan.name).claim("eval") as folder,
        controller.store.load_lock(record.key, "eval"),
        controller.reach(record) as live,
    ):
        require_serving(live)
        record_run(live, plan.sweep, folder)
        with watched(live) as server:
            accuracy = evaluate(server, settings, concurrency, folder, controller.reporter.cancel)
        folder.write_accuracy(accuracy)
    return read_run(folder)
