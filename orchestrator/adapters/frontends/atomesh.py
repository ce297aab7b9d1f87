"""atomesh, which is ATOM's router."""

from orchestrator.adapters.frontends.base import Peers
from orchestrator.adapters.frontends.sglang_router import SglangRouter, router_flags, worker_list
from orchestrator.adapters.wiring import Flags, Wiring
from orchestrator.spec.plan import Plan, Process


class Atomesh(SglangRouter):
    name, engines = "atomesh", ("atom",)
    is_versioned_as_engine = True

    def wire(self, own: Process, peers: Peers) -> Wiring:
        workers = peers.workers
        flags: Flags = {"pd-disaggregation": workers[0].group.role != "server" or None}
        flags |= {"backend": "atom"} | router_flags(own)
        return Wiring(("atomesh", "launch"), flags, trailing=worker_list(workers))

    def can_change_workers(self, plan: Plan) -> bool:
        """It may well do so, but that has never been tried."""
        return False
