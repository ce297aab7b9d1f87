"""sglang-router, from which vLLM's and ATOM's routers descend."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar
from urllib.parse import quote

from orchestrator.adapters.frontends.base import Call, Frontend, Parser, Peers
from orchestrator.adapters.metrics import Signal, timer
from orchestrator.adapters.wiring import Flags, PortBlock, Wiring
from orchestrator.spec.plan import Group, Key, Plan, Probe, Process, Worker
from orchestrator.spec.schema.cluster import Ports

_PARSE = (
    "import argparse; from {package}.router_args import RouterArgs; "
    "RouterArgs.add_cli_args(parser := argparse.ArgumentParser()); parser.parse_args()"
)


class SglangRouter(Frontend):
    name = "sglang-router"
    engines: ClassVar[tuple[str, ...]] = ("sglang",)
    managed_flags: ClassVar[Mapping[str, str]] = {
        "port": "ports.router in the cluster file",
        "prometheus-port": "ports.router_metrics in the cluster file",
        "prefill": "prefill.workers",
        "decode": "decode.workers",
        "worker-urls": "server.workers",
        "pd-disaggregation": "the groups (prefill and decode, or server)",
        "vllm-pd-disaggregation": "the groups (prefill and decode, or server)",
    }
    signals: ClassVar[tuple[Signal, ...]] = (
        Signal("retries", "smg_worker_retries_total"),
        Signal("errors", "smg_worker_errors_total"),
        *timer("request", "smg_router_request_duration_seconds"),
    )

    def ports(self, groups: Sequence[Group], first: Ports) -> list[PortBlock]:
        return [
            PortBlock(first.router, {"http": 0}),
            PortBlock(first.router_metrics, {"metrics": 0}),
        ]

    def wire(self, own: Process, peers: Peers) -> Wiring:
        workers = peers.workers
        flags: Flags = {"pd-disaggregation": workers[0].group.role != "server" or None}
        # With the key it can ask its workers about themselves, and it turns other clients away.
        flags["api-key"] = workers_key(workers)
        program = (peers.cluster.python, "-m", "sglang_router.launch_router")
        return Wiring(program, flags | router_flags(own), trailing=worker_list(workers))

    def probe(self, own: Process) -> Probe:
        # /readiness would be satisfied by one worker of each role.
        return Probe("routing", own.name, "/workers")

    def missing_workers(self, plan: Plan, status: int, text: str) -> list[str]:
        # A router may list each DP rank, as URL@rank.
        rows = json.loads(text)["workers"]
        urls = {row["url"].partition("@")[0] for row in rows if row["is_healthy"]}
        return [s.name for worker in plan.workers for s in worker.servers if s.url not in urls]

    def can_change_workers(self, plan: Plan) -> bool:
        return True

    def without_workers(self, plan: Plan, own: Process) -> Process:
        listed = worker_list(plan.workers)
        is_listed = own.argv[-len(listed) :] == listed
        return replace(own, argv=own.argv[: -len(listed)]) if is_listed else own

    def routing_requests(self, plan: Plan, text: str, servers: Sequence[Process]) -> list[Call]:
        wanted, calls = {server.url: server for server in servers}, []
        missing = dict(wanted)
        for row in json.loads(text)["workers"]:
            if (url := row["url"].partition("@")[0]) in wanted:
                missing.pop(url, None)
            else:  # Where a worker has no id, it goes by its URL.
                calls.append(
                    Call("DELETE", f"/workers/{quote(row.get('id', row['url']), safe='')}")
                )
        for url, server in missing.items():
            kind = "regular" if server.role == "server" else server.role
            more = {"bootstrap_port": server.ports.get("bootstrap"), "api_key": plan.api_key}
            body = {"url": url, "worker_type": kind} | {k: v for k, v in more.items() if v}
            calls.append(Call("POST", "/workers", dict(body)))
        return calls

    def parser_command(self, process: Process) -> Parser:
        if process.argv[1] != "-m":  # A binary stops at a bad flag before it gets to the last one.
            return process.argv[0], (*process.argv, "--help")
        python, _, module, *flags = process.argv
        package = module.partition(".")[0]
        return package, (python, "-c", _PARSE.format(package=package), *flags)


def router_flags(router: Process) -> Flags:
    return {
        "host": router.address,
        "port": router.ports["http"],
        "prometheus-host": router.address,
        "prometheus-port": router.ports["metrics"],
        # A busy worker may take 20 s to answer, and the default ejects it after 5.
        "health-check-timeout-secs": 30,
        # The default cuts a stream off after half an hour, however steadily it flows.
        "request-timeout-secs": 24 * 3600,
    }


def workers_key(workers: Sequence[Worker]) -> str | None:
    """Gives a key that the workers accept, if they ask for one."""
    for worker in reversed(workers):
        setting = worker.group.active.get(Key("flag", "api-key"))
        if setting and isinstance(setting.value, tuple):
            return setting.value[0]
    return None


def worker_list(workers: Sequence[Worker]) -> tuple[str, ...]:
    servers = [server for worker in workers for server in worker.servers]
    if servers[0].role == "server":
        return ("--worker-urls", *(server.url for server in servers))
    listed = []
    for server in servers:
        # Without a bootstrap port, SGLang's decode would look for prefill on its own setting.
        bootstrap = [str(server.ports["bootstrap"])] if "bootstrap" in server.ports else []
        listed += [f"--{server.role}", server.url, *bootstrap]
    return tuple(listed)
