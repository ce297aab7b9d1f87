"""Sweeps, evaluations, and whole runs."""

from collections.abc import Sequence
from dataclasses import replace

from orchestrator.api.arguments import (
    AnyPath,
    KeyChanges,
    OnEvent,
    as_path,
    overrides,
)
from orchestrator.api.context import controller_for, results_folder
from orchestrator.bench.accuracy import evaluate, lm_eval_command, refuse_benchmark_only
from orchestrator.bench.checks import check_settings, check_sweep
from orchestrator.bench.server import foreign_server
from orchestrator.bench.sweep import run_sweep
from orchestrator.deploy.changes.transition import LaunchOptions
from orchestrator.deploy.lifecycle import bring_up
from orchestrator.deploy.live import Controller
from orchestrator.deploy.prepare import prepare_deployment
from orchestrator.deploy.records import DeploymentRecord
from orchestrator.deploy.telemetry.sources import foreign_sources
from orchestrator.progress.tasks import CancelToken
from orchestrator.results.runs import Run, read_run
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.diagnostics import InputError
from orchestrator.spec.loading.cluster import ClusterFile, find_cluster_file, load_cluster
from orchestrator.spec.loading.overrides import (
    Override,
    fix_misnamed_dataset,
    option_override,
    override_section,
)
from orchestrator.spec.loading.topology import merge_layers
from orchestrator.spec.schema.sweep import Sweep
from orchestrator.spec.yaml.node import YamlNode
from orchestrator.spec.yaml.reader import read_text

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
        site = load_cluster(find_cluster_file(as_path(cluster)) if sweep.client_host else None).spec
        run_sweep(foreign_server(url, model, api_key, site, sources), sweep, folder, reporter)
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
        record = _resize(controller, record, sweep, folder) if resize else record
        with controller.reach(record) as live:
            run_sweep(live, sweep, folder, controller.reporter)
    return read_run(folder)


def _resize(
    controller: Controller, record: DeploymentRecord, sweep: Sweep, folder: RunFolder
) -> DeploymentRecord:
    """Restart the workers whose limits are too low for the sweep, and return the new record."""
    plan = record.plan
    if not plan.sized_for or max(sweep.concurrency, default=0) <= plan.sized_for:
        return record
    change = option_override("--conc", "sweep.concurrency", ",".join(map(str, sweep.concurrency)))
    topology = merge_layers([read_text(record.topology, plan.name)], [change], plan.name)
    topology = replace(topology, from_env=plan.from_env)
    cluster = ClusterFile(record.cluster, YamlNode({}, "its cluster"))
    with prepare_deployment(
        controller, topology, cluster, simulated=record.simulated, alias=record.alias
    ) as live:
        check_sweep(live, sweep, folder)
        bring_up(live, LaunchOptions(), controller.store.logs(record.key))
        return live.record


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
    check_settings(plan.sweep.model_copy(update={"concurrency": [concurrency]}), plan)
    with (
        RunFolder.create(as_path(out), plan.name).claim("eval") as folder,
        controller.reach(record) as live,
    ):
        folder.write_accuracy(evaluate(live, settings, concurrency, folder))
    return read_run(folder)
