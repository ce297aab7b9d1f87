"""Brings a deployment up and takes it down, keeping its record true at every moment."""

from dataclasses import replace
from pathlib import Path

from orchestrator.control.fleet import Fleet, Node
from orchestrator.control.launches import agent_launch, process_id
from orchestrator.control.preflight import preflight
from orchestrator.control.startup import ShowPhases, Startup
from orchestrator.control.watch import observe_all
from orchestrator.diagnostics import Diagnostic, InputError, RunError
from orchestrator.store.deployments import Deployment, DeploymentStore
from orchestrator.store.files import write_file

GRACE_SECONDS = 10  # SGLang looks for SIGTERM every 5
FAILURE_GRACE_SECONDS = 1  # there are no requests to drain
STOP_SECONDS = 300
KEPT_LOG_BYTES = 16 << 20


def bring_up(
    wanted: Deployment,
    fleet: Fleet,
    store: DeploymentStore,
    show: ShowPhases,
    *,
    check: bool,
    logs: Path,
) -> Deployment:
    """On failure, takes down what it started. The caller holds the deployment's lock."""
    if existing := store.get(wanted.plan.name):
        _refuse_unless_same(existing, wanted, fleet)
        wanted = replace(wanted, id=existing.id, ready=existing.ready)
    elif check:
        preflight(wanted, fleet)
    # Recorded before anything starts, so that `down` finds it all whenever this process is killed.
    store.save(wanted)
    try:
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
        warnings = []
        for key, process in processes.items():
            log, size = node.read("log", -KEPT_LOG_BYTES, KEPT_LOG_BYTES, process=key)
            try:
                if size:
                    write_file(logs / f"{process.name}.log", log)
            except RunError as error:
                warnings += [replace(found, level="warning") for found in error.diagnostics]
        node.call("forget", processes=list(processes))
        return warnings

    try:
        warnings = [warning for found in fleet.each(clear).values() for warning in found]
    except RunError as error:
        if not forget:
            message = f"{deployment.plan.name} is still on record"
            remedy = "Run `orch down` again later. If those hosts are gone for good, add --forget."
            kept = Diagnostic("note", "record-kept", message, remedy)
            raise RunError(*error.diagnostics, kept) from None
        warnings = [replace(found, level="warning") for found in error.diagnostics]
    store.remove(deployment.plan.name)
    return warnings
