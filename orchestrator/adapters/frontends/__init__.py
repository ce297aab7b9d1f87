"""What stands before the workers and takes the requests.

To add a front end, implement `Frontend` and list it here.
"""

from orchestrator.adapters.engines import engine_for
from orchestrator.adapters.frontends.atomesh import Atomesh
from orchestrator.adapters.frontends.base import Frontend
from orchestrator.adapters.frontends.dynamo import Dynamo
from orchestrator.adapters.frontends.sglang_router import SglangRouter
from orchestrator.adapters.frontends.trtllm_serve import TrtllmServe
from orchestrator.adapters.frontends.vllm_router import VllmRouter
from orchestrator.spec.plan import Plan

__all__ = ["FRONTENDS", "Frontend", "frontend_of"]

FRONTENDS: dict[str, type[Frontend]] = {
    frontend.name: frontend for frontend in (SglangRouter, VllmRouter, Atomesh, Dynamo, TrtllmServe)
}


def frontend_of(plan: Plan) -> Frontend:
    engine = engine_for(plan.engine, plan.engine_version)
    return FRONTENDS[plan.frontend or engine.default_frontend](
        plan.frontend_spec, plan.engine, engine
    )
