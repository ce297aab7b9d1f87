"""The whole of each command that measures: sweep, eval and run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.analysis.diff import diff_plans
from orchestrator.bench.workload import refuse_unbuildable
from orchestrator.config.cluster import ClusterFile
from orchestrator.config.layers import LayeredTopology, layered, option_override
from orchestrator.config.node import Node
from orchestrator.config.reader import read_text
from orchestrator.config.sweep import Eval, Sweep
from orchestrator.control.display import Display
from orchestrator.control.evaluate import evaluate, lm_eval_command, refuse_benchmark_only
from orchestrator.control.fleet import Fleet
from orchestrator.control.lifecycle import bring_up, save_logs, take_down
from orchestrator.control.prepare import Prepared, prepared
from orchestrator.control.record import own_versions, record, run_of
from orchestrator.control.subject import Subject, watched
from orchestrator.control.sweep import missing_points, refuse_other_run, refuse_unfit, run_sweep
from orchestrator.control.tokenizer import named_vocabulary, vocabulary_of
from orchestrator.diagnostics import InputError
from orchestrator.store.deployments import Deployment, DeploymentStore
from orchestrator.store.files import masked
from orchestrator.store.runs import Run, RunFolder

DEFAULT_EVAL_CONCURRENCY = 32


@dataclass(frozen=True)
class Launching:
    simulated: bool
    strict: bool
    preflight: bool


def sweep_url(subject: Subject, sweep: Sweep, folder: RunFolder, display: Display) -> None:
    run = Run(subject.name, subject.url, subject.model, False, sweep, versions=own_versions())
    refuse_other_run(folder, run)
    vocabulary = named_vocabulary(sweep.tokenizer or subject.model, sweep)
    refuse_unbuildable(sweep, vocabulary)
    folder.secrets |= {subject.api_key} if subject.api_key and len(subject.api_key) > 5 else set()
    folder.write_run(run)
    run_sweep(subject, sweep, vocabulary, folder, display)


def sweep_deployment(
    deployment: Deployment,
    store: DeploymentStore,
    sweep: Sweep,
    folder: RunFolder,
    display: Display,
) -> None:
    refuse_other_run(folder, run_of(deployment, sweep))
    with (
        store.load_lock(deployment.key),
        Fleet(deployment.cluster, deployment.plan.hosts) as fleet,
        watched(deployment, fleet) as subject,
    ):
        vocabulary = vocabulary_of(deployment, fleet, sweep)
        refuse_unbuildable(sweep, vocabulary)
        record(deployment, fleet, sweep, folder)
        try:
            run_sweep(subject, sweep, vocabulary, folder, display)
        finally:
            display.report(save_logs(deployment, fleet, folder.unused("logs")))


def resized(
    deployment: Deployment, store: DeploymentStore, sweep: Sweep, display: Display
) -> Deployment:
    """The same deployment, relaunched if its limits do not cover the sweep."""
    plan, highest = deployment.plan, max(sweep.concurrency, default=0)
    if not plan.sized_for or highest <= plan.sized_for:
        return deployment
    change = option_override("--conc", "sweep.concurrency", ",".join(map(str, sweep.concurrency)))
    topology = layered([read_text(deployment.topology, plan.name)], [change], plan.name)
    cluster = ClusterFile(deployment.cluster, Node({}, "its cluster"))
    with (
        prepared(topology, cluster, store, simulated=deployment.simulated) as wanted,
        store.lock(deployment.key, "sweep --resize"),
        store.load_lock(deployment.key),
    ):
        refuse_unfit(sweep, wanted.deployment.plan)
        display.say(f"Relaunching {plan.name} for concurrency {highest}")
        logs = store.logs(deployment.key)
        with display.uninterrupted():
            display.report(take_down(deployment, wanted.fleet, store, logs))
        # Its preflight has passed once, and the survey saw the old servers' memory in use.
        return bring_up(wanted, store, display, check=False, logs=logs)


def eval_deployment(
    deployment: Deployment,
    store: DeploymentStore,
    settings: Eval,
    concurrency: int | None,
    folder: RunFolder,
) -> None:
    plan = deployment.plan
    refuse_benchmark_only(plan)
    lm_eval_command(settings)
    concurrency = concurrency or max(plan.sweep.concurrency, default=DEFAULT_EVAL_CONCURRENCY)
    refuse_unfit(plan.sweep.model_copy(update={"concurrency": [concurrency]}), plan)
    with (
        store.load_lock(deployment.key),
        Fleet(deployment.cluster, plan.hosts) as fleet,
        watched(deployment, fleet) as subject,
    ):
        record(deployment, fleet, plan.sweep, folder)
        folder.write_eval(evaluate(subject, settings, concurrency, folder))


def run_topology(
    topology: LayeredTopology,
    for_accuracy: LayeredTopology | None,
    cluster: ClusterFile,
    store: DeploymentStore,
    launching: Launching,
    folder: RunFolder,
    display: Display,
) -> None:
    """With `for_accuracy`, that is launched and evaluated first, and a failed gate ends the run."""
    options = {"simulated": launching.simulated, "strict": launching.strict}
    with (
        prepared(topology, cluster, store, **options) as ready,
        ExitStack() as held,
        ExitStack() as running,
    ):
        wanted, fleet, name = ready.deployment, ready.fleet, ready.deployment.key
        held.enter_context(store.lock(name, "run"))
        held.enter_context(store.load_lock(name))
        if store.get(name):
            remedy = "Measure it with `orch sweep`, or stop it first with `orch down`."
            raise InputError.of("already-up", f"{name} is already up", remedy)
        # All that could refuse the sweep comes before the weights load.
        sweep = wanted.plan.sweep
        refuse_unfit(sweep, wanted.plan)
        refuse_other_run(folder, run_of(wanted, sweep))
        vocabulary = vocabulary_of(wanted, fleet, sweep)
        refuse_unbuildable(sweep, vocabulary)

        def launch(deployment: Deployment, logs: str) -> Deployment:
            chosen = replace(ready, deployment=deployment)
            launched = _launched(chosen, store, launching, folder.unused(logs), display)
            return running.enter_context(launched)

        deployment = None
        if for_accuracy and not (folder.read_eval() or {}).get("passed"):
            lm_eval_command(wanted.plan.eval)
            with prepared(for_accuracy, cluster, store, **options) as other:
                accurate = other.deployment
                differences = diff_plans(masked(accurate.plan), masked(wanted.plan))
            is_same = accurate.plan.processes == wanted.plan.processes
            deployment = launch(
                wanted if is_same else accurate, "logs" if is_same else "logs-accuracy"
            )
            record(
                replace(deployment, plan=wanted.plan, topology=wanted.topology),
                fleet,
                sweep,
                folder,
            )
            with watched(deployment, fleet) as subject:
                result = evaluate(subject, wanted.plan.eval, max(sweep.concurrency), folder)
            folder.write_eval(result | {"differences": differences})
            if not result["passed"]:
                return
            if not is_same:
                running.close()
                deployment = None
        if missing_points(sweep, folder):
            deployment = deployment or launch(wanted, "logs")
            record(deployment, fleet, sweep, folder)
            with watched(deployment, fleet) as subject:
                run_sweep(subject, sweep, vocabulary, folder, display)


@contextmanager
def _launched(
    ready: Prepared,
    store: DeploymentStore,
    launching: Launching,
    logs: Path,
    display: Display,
) -> Iterator[Deployment]:
    wanted, fleet = ready.deployment, ready.fleet
    try:
        yield bring_up(ready, store, display, check=launching.preflight, logs=logs)
    finally:
        with display.uninterrupted():
            if store.get(wanted.key):
                display.say(f"Taking {wanted.plan.name} down")
                display.report(take_down(wanted, fleet, store, logs))
