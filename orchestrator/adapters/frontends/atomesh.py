"""atomesh, which is ATOM's fork of sglang-router."""

from orchestrator.adapters.frontends.base import Peers
from orchestrator.adapters.frontends.sglang_router import (
    SglangRouter,
    is_disaggregated,
    router_flags,
    worker_arguments,
)
from orchestrator.adapters.wiring import Flags, Wiring
from orchestrator.spec.plan import Plan, Process


class Atomesh(SglangRouter):
    name = "atomesh"
    engines = ("atom",)
    is_versioned_as_engine = True

    def wire(self, router: Process, peers: Peers) -> Wiring:
        flags: Flags = {
            "pd-disaggregation": is_disaggregated(peers.workers) or None,
            "backend": "atom",
            **router_flags(router),
        }
        return Wiring(("atomesh", "launch"), flags, trailing=worker_arguments(peers.workers))

    def can_change_workers(self, plan: Plan) -> bool:
        return False  # atomesh may well be able to, but that has never been tried.
