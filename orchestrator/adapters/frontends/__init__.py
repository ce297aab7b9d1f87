"""The front ends: routers that take the clients' requests and pass them to the workers.

Start at `base.py`. To add a front end, subclass `Frontend` in a new module, list it below, and
generate its `catalogs/NAME-VERSION.json`. A front end's rules are in its own module or folder.
"""

from orchestrator.adapters.engines import engine_for
from orchestrator.adapters.frontends.base import Frontend
from orchestrator.adapters.registry import Registry
from orchestrator.spec.plan import Plan

__all__ = ["FRONTENDS", "Frontend", "frontend_of"]

FRONTENDS: Registry[Frontend] = Registry(
    __name__,
    {
        "sglang-router": "sglang_router:SglangRouter",
        "vllm-router": "vllm_router:VllmRouter",
        "atomesh": "atomesh:Atomesh",
        "dynamo": "dynamo.frontend:Dynamo",
        "trtllm-serve": "trtllm_serve:TrtllmServe",
    },
)


def frontend_of(plan: Plan) -> Frontend:
    """Return the adapter of the plan's front end, which also has that of its engine as `.engine`.

    Every plan has such an adapter, even a plan of one server that runs no router.
    """
    engine = engine_for(plan.engine, plan.engine_version)
    frontend_class = FRONTENDS[plan.frontend or engine.default_frontend]
    return frontend_class(plan.frontend_spec, plan.engine, engine)
