"""Brings a deployment up and takes it down, keeping its record true at every moment."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from orchestrator.control.display import Display
from orchestrator.control.fleet import Fleet, Node
from orchestrator.control.launches import agent_launch, process_id
from orchestrator.control.preflight import preflight
from orchestrator.control.prepare import Prepared
from orchestrator.control.startup import Startup
from orchestrator.control.watch import observe_all
from orchestrator.diagnostics import Diagnostic, InputError, RunError, suggest
from orchestrator.plan import Plan, Process
from orchestrator.plan.secrets import mask, secrets_of
from orchestrator.store.deployments import Deployment, DeploymentStore
from orchestrator.store.files import write_file
from orchestrator.transport import TRANSPORTS

GRACE_SECONDS = 10  # SGLang looks for SIGTERM every 5
FAILURE_GRACE_SECONDS = 1  # there are no requests to drain
STOP_SECONDS = 300
KEPT_LOG_BYTES = 16 << 20


def bring_up(
    prepared: Prepared, store: DeploymentStore, display: Display, *, check: bool, logs: Path
) -> Deployment:
    """On failure, takes down what it started. The caller holds the deployment's lock."""
    wanted, fleet = prepared.deployment, prepared.fleet
    display.report([*wanted.plan.diagnostics, *_benchmark_only_note(wanted.plan)])
    if existing := store.get(wanted.key):
        _refuse_unless_same(existing, wanted, fleet)
        wanted = replace(wanted, id=existing.id, ready=existing.ready)
    else:
        preflight(prepared, display, check=check)
    display.say(f"{'Waiting for' if existing else 'Starting'} {wanted.title}")
    # Recorded before anything starts, so that `down` finds it all whenever this process is killed.
    store.save(wanted)
    try:
        with display.phases() as show:
            Startup(wanted, fleet, show).run()
    except RunError as failure:
        if wanted.ready:  # it served before, and may hold an hour of loading
            raise
        try:
            notes = take_down(wanted, fleet, store, logs, FAILURE_GRACE_SECONDS)
            notes.append(Diagnostic("note", "taken-down", f"took it all down; logs are in {logs}"))
        except RunError as leftover:
            notes = list(leftover.diagnostics)
        raise RunError(*failure.diagnostics, *notes) from None
    store.save(ready := replace(wanted, ready=True))
    return ready


def _benchmark_only_note(plan: Plan) -> list[Diagnostic]:
    message = f"the server's text means nothing, because of {' and '.join(plan.benchmark_only)}"
    remedy = "Its timings are what this mode is for. For real answers, add --set mode=accuracy."
    return [Diagnostic("note", "benchmark-only", message, remedy)] if plan.benchmark_only else []


def _refuse_unless_same(existing: Deployment, wanted: Deployment, fleet: Fleet) -> None:
    def launches(deployment: Deployment) -> list[object]:
        own = replace(deployment, id="")
        return [(process.host, agent_launch(own, process)) for process in own.plan.processes]

    name = existing.plan.name
    if launches(existing) != launches(wanted):
        message = f"{name} is already up, with other settings"
        remedy = "Run `orch down` first, or give this one its own name and hosts: --set name=other."
        raise InputError.of("already-up", message, remedy)
    for process, seen in observe_all(existing, fleet).items():
        if seen.state == "exited":
            message = f"{name} is up, but {process} {seen.ending}"
            raise RunError.of("process-exited", message, "Run `orch down`, then `orch up` again.")


def take_down(
    deployment: Deployment,
    fleet: Fleet,
    store: DeploymentStore,
    logs: Path,
    grace: float = GRACE_SECONDS,
    *,
    forget: bool = False,
) -> list[Diagnostic]:
    """Returns warnings. If a host is not known to be clean, it raises and keeps the record."""

    def clear(node: Node) -> list[Diagnostic]:
        processes = {process_id(deployment, p): p for p in deployment.plan.on_host[node.host]}
        containers = {key: agent_launch(deployment, p)["container"] for key, p in processes.items()}
        node.call("stop", STOP_SECONDS, containers=containers, grace=grace)
        warnings = _save_logs(deployment, node, list(processes.values()), logs)
        node.call("forget", processes=list(processes))
        return warnings

    try:
        if fleet.transport.has_ended():
            return _close_ended(deployment, store, logs)
        warnings = [warning for found in fleet.each(clear).values() for warning in found]
    except RunError as error:
        if fleet.transport.has_ended():
            return _close_ended(deployment, store, logs)
        if not forget:
            message = f"{deployment.plan.name} is still on record"
            remedy = "Run `orch down` again later. If those hosts are gone for good, add --forget."
            kept = Diagnostic("note", "record-kept", message, remedy)
            raise RunError(*error.diagnostics, kept) from None
        warnings = [replace(found, level="warning") for found in error.diagnostics]
    store.remove(deployment.key)
    return warnings


def _close_ended(deployment: Deployment, store: DeploymentStore, logs: Path) -> list[Diagnostic]:
    """Its job is over, so nothing runs. What the nodes left on a shared disk is seen from here."""
    here = deployment.cluster.model_copy(update={"transport": "local", "agent_python": None})
    warnings = []
    with Fleet(here, ["localhost"]) as fleet, contextlib.suppress(RunError):
        processes = deployment.plan.processes
        warnings = _save_logs(deployment, fleet["localhost"], processes, logs)
        fleet["localhost"].call("forget", processes=[process_id(deployment, p) for p in processes])
    store.remove(deployment.key)
    return warnings


def choose_deployment(store: DeploymentStore, name: str | None) -> Deployment | None:
    """The named one, else this job's, else the only one. None if there are none at all."""
    if name and (named := store.get(name)) and not named.cluster.slurm_job:
        return named
    found = []
    for deployment in store.all():
        if deployment.cluster.slurm_job and TRANSPORTS["slurm"](deployment.cluster).has_ended():
            _close_ended(deployment, store, store.logs(deployment.key))
        else:
            found.append(deployment)
    fitting = [each for each in found if name in (None, each.key, each.plan.name)]
    if job := os.environ.get("SLURM_JOB_ID"):  # a job never picks another job's by default
        fitting = [d for d in fitting if d.key == name or str(d.cluster.slurm_job or job) == job]
    keys = [deployment.key for deployment in fitting or found]
    if name and found and not fitting:
        raise InputError.of("no-deployment", f'"{name}" is not up', suggest(name, keys))
    if len(fitting) > 1:
        message = f"{len(fitting)} deployments are up: {', '.join(keys)}"
        raise InputError.of("several-deployments", message, "Pick one with --name.")
    return fitting[0] if fitting else None


def save_logs(deployment: Deployment, fleet: Fleet, folder: Path) -> list[Diagnostic]:
    """Returns warnings: a log that cannot be kept is no reason to fail."""
    by_host = fleet.each(
        lambda node: _save_logs(deployment, node, deployment.plan.on_host[node.host], folder)
    )
    return [warning for warnings in by_host.values() for warning in warnings]


def _save_logs(
    deployment: Deployment, node: Node, processes: Sequence[Process], folder: Path
) -> list[Diagnostic]:
    secrets = secrets_of(deployment.plan)
    try:
        for process in processes:
            key = process_id(deployment, process)
            if log := node.read("log", -KEPT_LOG_BYTES, KEPT_LOG_BYTES, process=key)[0]:
                write_file(folder / f"{process.name}.log", mask(log, secrets))
    except RunError as error:
        return [replace(found, level="warning") for found in error.diagnostics]
    return []
