"""Fills in what an earlier release did not store."""

from dataclasses import replace

from orchestrator.adapters.engines import ENGINES, engine_for
from orchestrator.adapters.frontends import frontend_of
from orchestrator.spec.plan import Plan, Worker


def upgrade_plan(plan: Plan) -> Plan:
    """A plan that names no front end also lacks its processes' kinds, images, probes and order."""
    if plan.frontend or plan.engine not in ENGINES:
        return plan
    engine = engine_for(plan.engine, plan.engine_version)
    frontend = frontend_of(plan)
    ranks = tuple(process for process in plan.processes if process.role != "router")
    workers: list[Worker] = replace(plan, processes=ranks).workers
    processes = [replace(r, probe=engine.probe(w, r)) for w in workers for r in w.ranks]
    for router in plan.processes[len(ranks) :]:
        after = tuple(rank.name for rank in ranks)
        processes.append(
            replace(router, kind="frontend", probe=frontend.probe(router), after=after)
        )
    in_image = tuple(replace(process, image=plan.image) for process in processes)
    return replace(plan, frontend=frontend.name, processes=in_image)
