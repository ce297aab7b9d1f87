"""Chooses which running processes a new plan should leave where they are."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from orchestrator.deploy.live import Controller
from orchestrator.deploy.records import DeploymentRecord
from orchestrator.deploy.watching.status import deployment_status
from orchestrator.spec.loading.topology import LayeredTopology
from orchestrator.spec.plan import Plan, Process
from orchestrator.spec.schema.topology import Topology


def loaded_plan(
    controller: Controller, running: DeploymentRecord, topology: LayeredTopology
) -> Plan | None:
    """Return the running plan, in the form from which the compiler keeps processes in place.

    Return None if `packing` changed, since the workers must then be placed again.
    """
    before, after = running.launched.spec, topology.spec
    if before.packing != after.packing:
        return None
    plan = running.plan
    shrinking = [
        group.role
        for group in plan.groups
        if getattr(after, group.role) and getattr(after, group.role).workers < group.workers
    ]
    ranks = plan.ranks
    if shrinking:
        with controller.reach(running) as live:
            status = deployment_status(running, live.fleet)
        states = {process.name: process.state for process in status.processes}
        ranks = list(_healthy_first(plan, shrinking, states))
    others = [
        process
        for process in plan.processes
        if process.kind != "rank" and _place(before, process) == _place(after, process)
    ]
    return replace(plan, processes=(*ranks, *others))


def _healthy_first(
    plan: Plan, roles: Collection[str], states: Mapping[str, str]
) -> Iterator[Process]:
    """Renumber these roles' workers, since a role that shrinks loses its highest numbers."""
    worth = {"ready": 0, "starting": 1}
    for group in plan.groups:
        workers = [worker for worker in plan.workers if worker.group.role == group.role]
        if group.role in roles:
            workers.sort(
                key=lambda worker: max(
                    worth.get(states[rank.name], 2) for rank in worker.ranks if rank.name in states
                )
            )
        for number, worker in enumerate(workers):
            for rank in worker.ranks:
                suffix = rank.name.removeprefix(worker.leader.name)
                yield replace(rank, name=f"{group.role}-{number}{suffix}", worker=number)


def _place(topology: Topology, process: Process) -> tuple[bool, object]:
    """Return what the topology says about where this front end or service goes."""
    if process.kind == "frontend":
        return topology.router.dedicated, topology.router.hosts
    service = topology.services.get(process.name)
    return (service.dedicated, service.host) if service else (False, None)
