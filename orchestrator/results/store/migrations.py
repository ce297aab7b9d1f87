"""Fills in the fields that earlier releases did not store, when their files are read."""

from dataclasses import replace

from orchestrator.adapters.engines import ENGINES, engine_for
from orchestrator.adapters.frontends import frontend_of
from orchestrator.spec.plan import Plan, Worker


def upgrade_plan(plan: Plan) -> Plan:
    """Return a stored plan with the fields filled in that the first release did not store.

    Such a plan names no front end, and its processes lack their kinds, images, readiness probes
    and start order. Any other plan is returned as it is.
    """
    if plan.frontend or plan.engine not in ENGINES:
        return plan
    engine = engine_for(plan.engine, plan.engine_version)
    frontend = frontend_of(plan)
    ranks = tuple(process for process in plan.processes if process.role != "router")
    workers: list[Worker] = replace(plan, processes=ranks).workers
    processes = [
        replace(rank, probe=engine.probe(worker, rank))
        for worker in workers
        for rank in worker.ranks
    ]
    for router in plan.processes[len(ranks) :]:
        after = tuple(rank.name for rank in ranks)
        processes.append(
            replace(router, kind="frontend", probe=frontend.probe(router), after=after)
        )
    with_images = tuple(replace(process, image=plan.image) for process in processes)
    return replace(plan, frontend=frontend.name, processes=with_images)
