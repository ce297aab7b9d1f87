"""Sweeps one of orch's own deployments, and restarts its workers where that is asked for."""

from dataclasses import replace

from orchestrator.bench.record import record_run, run_of_deployment
from orchestrator.bench.refusals import refuse_other_run, refuse_unfit
from orchestrator.bench.server import require_serving, watched
from orchestrator.bench.sweep import Sweeper
from orchestrator.bench.tokenizer import vocabulary_for
from orchestrator.deploy.changes.transition import LaunchOptions
from orchestrator.deploy.lifecycle import bring_up, file_failure, repair
from orchestrator.deploy.live import Controller, LiveDeployment
from orchestrator.deploy.prepare import prepare_deployment
from orchestrator.deploy.records import DeploymentRecord
from orchestrator.deploy.teardown import saving_logs
from orchestrator.deploy.telemetry.profiler import Profiler
from orchestrator.deploy.watching.watcher import observe_all
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.diagnostics import RunError
from orchestrator.spec.loading.cluster import ClusterFile
from orchestrator.spec.loading.overrides import option_override
from orchestrator.spec.loading.topology import merge_layers
from orchestrator.spec.schema.sweep import Sweep
from orchestrator.spec.yaml.node import YamlNode
from orchestrator.spec.yaml.reader import read_text


def checked_sweeper(live: LiveDeployment, sweep: Sweep, folder: RunFolder) -> Sweeper:
    """Makes the sweeper, or raises if the sweep cannot run. The servers need not be up."""
    refuse_unfit(sweep, live.plan)
    refuse_other_run(folder, run_of_deployment(live.record, sweep))
    return Sweeper(sweep, vocabulary_for(sweep, live.plan.model.name, live), folder, live.reporter)


def sweep_running(live: LiveDeployment, sweep: Sweep, folder: RunFolder) -> None:
    """Sweeps a deployment that another command has started."""
    refuse_unfit(sweep, live.plan)
    with live.store.load_lock(live.record.key, "sweep"):
        if not (sweep.retries and live.record.ready):
            require_serving(live)
        sweeper = checked_sweeper(live, sweep, folder)
        if any(seen.state == "exited" for seen in observe_all(live.record, live.fleet).values()):
            repair(live, folder.logs)
        sweep_with_retries(live, sweeper)


def profile_running(
    live: LiveDeployment, profiler: Profiler, sweep: Sweep, folder: RunFolder
) -> None:
    with live.store.load_lock(live.record.key, "profile"):
        require_serving(live)
        sweeper = checked_sweeper(live, sweep, folder)
        record_run(live, sweep, folder)
        folder.write_run(replace(folder.read_run(), is_profile=True))
        with watched(live) as server:
            server.profiler = profiler
            sweeper.run(server)
            if server.lost():
                raise RunError(*server.explain())


def sweep_with_retries(live: LiveDeployment, sweeper: Sweeper) -> None:
    """Each time that a worker is lost, and while retries are left, it restarts that and goes on."""
    folder, retries = sweeper.folder, sweeper.sweep.retries
    record_run(live, sweeper.sweep, folder)
    for retry in range(1, retries + 2):
        with saving_logs(live, folder.logs):
            has_lost_a_worker = _sweep_once(live, sweeper)
        if not has_lost_a_worker or retry > retries:
            return
        live.reporter.say(f"Retry {retry} of {retries}")
        folder.begin_new_logs()
        repair(live, folder.logs)


def _sweep_once(live: LiveDeployment, sweeper: Sweeper) -> bool:
    """Gives whether a worker was lost that a retry could bring back."""
    with watched(live) as server:
        sweeper.run(server)
        lost = server.lost()
        if lost and live.store.is_taken_down(live.record):
            live.reporter.say(f"{live.record.name} was taken down by `orch down`")
            return False
        failed = any(p.failed and p.verdict == "invalid" for p in sweeper.folder.read_points())
        if (lost or failed) and (diagnosis := server.explain()):
            live.reporter.report(diagnosis)
            file_failure(live.plan, diagnosis, sweeper.folder.logs)
    return bool(lost)


def resized(
    controller: Controller, record: DeploymentRecord, sweep: Sweep, folder: RunFolder
) -> DeploymentRecord:
    """Restarts those workers whose limits do not cover the sweep."""
    plan, highest = record.plan, max(sweep.concurrency, default=0)
    if not plan.sized_for or highest <= plan.sized_for:
        return record
    change = option_override("--conc", "sweep.concurrency", ",".join(map(str, sweep.concurrency)))
    topology = merge_layers([read_text(record.topology, plan.name)], [change], plan.name)
    topology = replace(topology, from_env=plan.from_env)
    cluster = ClusterFile(record.cluster, YamlNode({}, "its cluster"))
    with prepare_deployment(
        controller, topology, cluster, simulated=record.simulated, alias=record.alias
    ) as live:
        checked_sweeper(live, sweep, folder)
        bring_up(live, LaunchOptions(), controller.store.logs(record.key))
        return live.record
