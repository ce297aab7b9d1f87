"""The state of each process now. The nodes are the authority, not the record."""

import contextlib
from dataclasses import dataclass
from typing import Literal

from orchestrator.control.deploy.launches import agent_launch
from orchestrator.control.deploy.probes import Probes
from orchestrator.control.deploy.watch import Observation, observe_all
from orchestrator.control.fleet import Fleet, in_parallel
from orchestrator.diagnostics import RunError
from orchestrator.plan import Process
from orchestrator.store.deployments import Deployment

HEALTH_SECONDS = 5

State = Literal["starting", "ready", "exited", "unreachable"]


@dataclass(frozen=True)
class ProcessStatus:
    name: str
    role: str
    host: str
    pid: int | None
    state: State
    seconds: float | None
    exit_status: int | None
    problem: str  # empty when all is well


def deployment_status(
    deployment: Deployment, fleet: Fleet, *, probe: bool = True
) -> list[ProcessStatus]:
    observations = observe_all(deployment, fleet)
    probes = Probes(deployment.plan, fleet) if probe else None
    processes = {process.name: process for process in deployment.plan.processes}

    def status(name: str) -> ProcessStatus:
        process, seen = processes[name], observations[name]
        state, problem = _state(deployment, process, seen, probes)
        pid, launch = seen.pid, agent_launch(deployment, process)
        if seen.state == "running" and (launch["container"] or launch["is_parent"]):
            pid, node = None, fleet[process.host]
            with contextlib.suppress(RunError):
                pid = node.call("engine_pid", pid=seen.pid, container=launch["container"])
        return ProcessStatus(
            name, process.role, process.host, pid, state, seen.seconds, seen.exit_status, problem
        )

    return [
        found
        for found in in_parallel(status, processes).values()
        if isinstance(found, ProcessStatus)
    ]


def _state(
    deployment: Deployment, process: Process, seen: Observation, probes: Probes | None
) -> tuple[State, str]:
    if seen.state == "unreachable":
        return "unreachable", seen.tail
    if seen.state == "absent":
        return "starting", "`orch up` has not started it"
    if seen.state != "running":
        return "exited", seen.ending
    if not probes:
        return "ready", ""
    is_router, has_served = process.role == "router", deployment.instance(process).has_served
    problem = (
        probes.routing(HEALTH_SECONDS) if is_router else probes.health(process, HEALTH_SECONDS)
    )
    return "ready" if has_served or not (problem or is_router) else "starting", problem
