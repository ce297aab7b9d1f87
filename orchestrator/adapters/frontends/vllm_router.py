"""vllm-router. Under MoRI-IO the workers register with it; otherwise it is given their URLs."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from orchestrator.adapters.engines.settings import as_flag, as_map
from orchestrator.adapters.engines.vllm.connectors import (
    EXTRA_CONFIG,
    KV_TRANSFER_CONFIG,
    MORIIO,
    ROUTER_NAMES,
    connector_of,
    extras_of,
)
from orchestrator.adapters.frontends import vllm_router_rules
from orchestrator.adapters.frontends.base import Parser, Peers
from orchestrator.adapters.frontends.sglang_router import (
    SglangRouter,
    router_flags,
    worker_list,
    workers_key,
)
from orchestrator.adapters.metrics import Signal, timer
from orchestrator.adapters.wiring import PortBlock, Wiring
from orchestrator.spec.plan import Group, Plan, Probe, Process, Worker
from orchestrator.spec.plan.rules import rules_in
from orchestrator.spec.schema.cluster import Ports

_LAUNCHER = "vllm_router.launch_router"
# The binary reads this variable. The Python package has the setting, but no way to give it.
_CHECKING_KEYS = (
    "import functools, os, runpy, vllm_router.router as package; "
    'urls = os.environ["API_KEY_VALIDATION_URLS"].split(","); '
    "package._Router = functools.partial(package._Router, api_key_validation_urls=urls); "
    f'runpy.run_module("{_LAUNCHER}", run_name="__main__", alter_sys=True)'
)


class VllmRouter(SglangRouter):
    name, engines = "vllm-router", ("vllm",)
    own_rules = rules_in(vllm_router_rules)
    managed_flags: ClassVar = {
        **SglangRouter.managed_flags,
        "kv-connector": "kv_connector in the workers' kv-transfer-config",
        "vllm-discovery-address": "ports.router_metrics in the cluster file",
    }
    signals = (
        Signal("retries", "vllm_router_retries_total"),
        Signal("errors", "vllm_router_pd_errors_total"),
        *timer("request", "vllm_router_pd_request_duration_seconds"),
    )

    def supports_replicas(self, plan: Plan) -> bool:
        return connector_of(plan.groups[0]) != MORIIO

    def ports(self, groups: Sequence[Group], first: Ports) -> list[PortBlock]:
        blocks = super().ports(groups, first)
        if connector_of(groups[0]) == MORIIO:
            blocks.append(PortBlock(first.router_metrics, {"discovery": 0}))
        return blocks

    def wire(self, own: Process, peers: Peers) -> Wiring:
        workers = peers.workers
        connector = connector_of(workers[0].group)
        flags = router_flags(own) | {
            "vllm-pd-disaggregation": bool(connector) or None,
            "kv-connector": ROUTER_NAMES.get(connector or ""),
            "worker-startup-check-interval": 1,  # it does not listen until it has found them
        }
        program = (peers.cluster.python, "-m", _LAUNCHER)
        wiring = Wiring(program, flags, trailing=worker_list(workers))
        if "discovery" in own.ports:
            discovery = f"{own.address}:{own.ports['discovery']}"
            wiring = Wiring(program, flags | {"vllm-discovery-address": discovery})
        key = workers_key(workers)
        return _with_key(wiring, key, workers) if key and connector else wiring

    def parser_command(self, process: Process) -> Parser:
        if process.argv[1] == "-c":
            process = replace(process, argv=(process.argv[0], "-m", _LAUNCHER, *process.argv[3:]))
        return super().parser_command(process)

    def wire_in_own_image(self, wiring: Wiring) -> Wiring:
        # vllm/vllm-router has the Rust binary and not the Python package, which has this name too.
        return replace(wiring, program=("vllm-router",))

    def wire_rank(self, wiring: Wiring, worker: Worker, rank: Process, peers: Peers) -> Wiring:
        if connector_of(worker.group) != MORIIO:
            return wiring
        own = peers.routers[0]
        registration = {
            "proxy_ip": own.address,
            "proxy_ping_port": own.ports.get("discovery"),
            "http_port": worker.leader.ports["http"],
            "handshake_port": rank.ports["handshake"],
            "notify_port": rank.ports["notify"],
        }
        config = as_map(wiring.final[KV_TRANSFER_CONFIG.name])
        config[EXTRA_CONFIG] = extras_of(worker.group) | registration
        return replace(wiring, final=wiring.final | {KV_TRANSFER_CONFIG.name: as_flag(config)})

    def without_workers(self, plan: Plan, own: Process) -> Process:
        env = {name: value for name, value in own.env.items() if name != "API_KEY_VALIDATION_URLS"}
        return replace(super().without_workers(plan, own), env=env)

    def can_change_workers(self, plan: Plan) -> bool:
        """It refuses to add a prefill or a decode worker."""
        return len(plan.groups) == 1

    def probe(self, own: Process) -> Probe:
        # It does not list workers that register themselves, but is healthy once both roles have.
        probe = super().probe(own)
        return replace(probe, path="/health") if "discovery" in own.ports else probe

    def missing_workers(self, plan: Plan, status: int, text: str) -> list[str]:
        if "discovery" not in plan.entry.ports:
            return super().missing_workers(plan, status, text)
        found = {role for count, role in re.findall(r"([1-9]\d*) (prefill|decode)", text)}
        leaders = (worker.leader for worker in plan.workers)
        return [leader.name for leader in leaders if status != 200 and leader.role not in found]


def _with_key(wiring: Wiring, key: str, workers: Sequence[Worker]) -> Wiring:
    """Before prefill and decode, the router drops a client's key and sends its own.

    Anybody could then use the workers through it, so it has a worker check each client's key.
    """
    urls = ",".join(f"{worker.leader.url}/v1/models" for worker in workers)
    env = {"OPENAI_API_KEY": key, "API_KEY_VALIDATION_URLS": urls}
    return replace(wiring, program=(wiring.program[0], "-c", _CHECKING_KEYS), env=wiring.env | env)
