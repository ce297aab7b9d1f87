"""Stops processes, keeps their logs, and drops a record only once its hosts are clean."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from orchestrator.control.deploy.launches import agent_launch, process_id
from orchestrator.control.fleet import Fleet, Node
from orchestrator.diagnostics import Diagnostic, RunError
from orchestrator.plan import Process
from orchestrator.plan.secrets import mask, secrets_of
from orchestrator.store.deployments import Deployment, DeploymentStore
from orchestrator.store.files import write_file

GRACE_SECONDS = 10  # SGLang looks for SIGTERM every 5
IDLE_GRACE_SECONDS = 1  # for when there are no requests to drain
STOP_SECONDS = 300
KEPT_LOG_BYTES = 16 << 20


def stop(
    deployment: Deployment, fleet: Fleet, processes: Sequence[Process], logs: Path, grace: float
) -> list[Diagnostic]:
    """Returns warnings. Raises RunError if a host is not known to be clean."""

    def clear(node: Node) -> list[Diagnostic]:
        own = [process for process in processes if process.host == node.host]
        containers = {
            process_id(deployment, p): agent_launch(deployment, p)["container"] for p in own
        }
        node.call("stop", STOP_SECONDS, containers=containers, grace=grace)
        warnings = _save_logs(deployment, node, own, logs)
        node.call("forget", STOP_SECONDS, containers=containers)
        return warnings

    by_host = fleet.each(clear, {process.host for process in processes})
    return list(dict.fromkeys(warning for found in by_host.values() for warning in found))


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
    try:
        if fleet.transport.has_ended():
            return close_ended(deployment, store, logs)
        warnings = stop(deployment, fleet, deployment.plan.processes, logs, grace)
    except RunError as error:
        if fleet.transport.has_ended():
            return close_ended(deployment, store, logs)
        if not forget:
            message = f"{deployment.name} is still on record"
            remedy = "Run `orch down` again later. If those hosts are gone for good, add --forget."
            kept = Diagnostic("note", "record-kept", message, remedy)
            raise RunError(*error.diagnostics, kept) from None
        warnings = as_warnings(error)
    store.remove(deployment.key)
    return warnings


def close_ended(deployment: Deployment, store: DeploymentStore, logs: Path) -> list[Diagnostic]:
    """Its job is over, so nothing runs. What the nodes left on a shared disk is seen from here."""
    here = deployment.cluster.model_copy(update={"transport": "local", "agent_python": None})
    warnings = []
    with Fleet(here, ["localhost"]) as fleet, contextlib.suppress(RunError):
        processes = deployment.plan.processes
        warnings = _save_logs(deployment, fleet["localhost"], processes, logs)
        ids = dict.fromkeys(process_id(deployment, process) for process in processes)
        fleet["localhost"].call("forget", containers=ids)
    store.remove(deployment.key)
    return warnings


def save_logs(deployment: Deployment, fleet: Fleet, folder: Path) -> list[Diagnostic]:
    """Returns warnings: a log that cannot be kept is no reason to fail."""
    by_host = fleet.each(
        lambda node: _save_logs(deployment, node, deployment.plan.on_host[node.host], folder)
    )
    return [warning for warnings in by_host.values() for warning in warnings]


def as_warnings(error: RunError) -> list[Diagnostic]:
    return [replace(found, level="warning") for found in error.diagnostics]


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
        return as_warnings(error)
    return []
