"""The state of each process now. The nodes are the authority, not the record."""

import contextlib
from dataclasses import dataclass
from typing import Literal

from orchestrator.deploy.fleet import Fleet
from orchestrator.deploy.fleet.launches import agent_launch
from orchestrator.deploy.records import DeploymentRecord
from orchestrator.deploy.watching.probes import Probes
from orchestrator.deploy.watching.watcher import Observation, observe_all
from orchestrator.progress.tasks import for_each
from orchestrator.spec.diagnostics import RunError
from orchestrator.spec.plan import Process
from orchestrator.spec.plan.fit import Capacity

HEALTH_SECONDS = (5, 10)  # A busy worker gets a second, longer chance.

State = Literal["starting", "ready", "unhealthy", "exited", "unreachable"]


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
    address: str
    port: int | None  # None for a rank that takes no requests


@dataclass(frozen=True)
class Status:
    name: str
    url: str
    model: str
    ready: bool
    simulated: bool
    processes: list[ProcessStatus]
    capacities: list[Capacity]
    benchmark_only: list[str]  # the settings in force that make its text meaningless
    canary_failure: str  # empty unless `up` took its answers for nonsense


def deployment_status(record: DeploymentRecord, fleet: Fleet, *, probe: bool = True) -> Status:
    plan, observations = record.plan, observe_all(record, fleet)
    probes = Probes(plan, fleet) if probe else None

    def status(name: str) -> ProcessStatus:
        process, seen = plan.by_name[name], observations[name]
        state, problem = _state(record, process, seen, probes)
        # An MPI launch is one process to the user, and it needs all its hosts.
        for part in plan.worker_of(process).ranks[1:] if process.spans else ():
            if (
                seen.state == "running"
                and (found := _state(record, part, observations[part.name], None))[1]
            ):
                state, problem = found[0], f"on {part.host}: {found[1]}"
        pid, launch = seen.pid, agent_launch(record, process)
        if seen.state == "running" and (launch["container"] or launch["is_parent"]):
            pid, node = None, fleet[process.host]
            with contextlib.suppress(RunError):
                pid = node.call("engine_pid", pid=seen.pid, container=launch["container"])
        own = (pid, state, seen.seconds, seen.exit_status, problem)
        port = process.ports.get("http") if process.kind == "rank" else process.port
        return ProcessStatus(name, process.role, process.host, *own, process.address, port)

    processes = list(for_each(status, [process.name for process in plan.listed]).values())
    has_problems = record.canary_failure or any(process.problem for process in processes)
    is_ready = record.ready and not has_problems
    return Status(
        record.name,
        plan.url,
        plan.served_as,
        is_ready,
        record.runs_no_model,
        processes,
        record.capacities,
        list(plan.benchmark_only),
        record.canary_failure,
    )


def _state(
    record: DeploymentRecord, process: Process, seen: Observation, probes: Probes | None
) -> tuple[State, str]:
    if seen.state == "unreachable":
        return "unreachable", seen.tail
    if seen.state == "absent":
        return "starting", "`orch up` has not started it"
    if seen.state != "running":
        return "exited", seen.ending
    if not probes:
        return "ready", ""
    (first, second), has_served = HEALTH_SECONDS, record.instance(process).has_served
    if (problem := probes.check(process, first)) and has_served and problem.code != "not-routing":
        problem = probes.check(process, second)
    if not has_served:  # A front end is ready only once `orch up` has passed a request through it.
        is_ready = process.kind != "frontend" and not problem
        return "ready" if is_ready else "starting", problem.text if problem else ""
    is_sound = not problem or problem.code == "not-routing"  # That is the fault of a worker.
    return "ready" if is_sound else "unhealthy", problem.text if problem else ""
