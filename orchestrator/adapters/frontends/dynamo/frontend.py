"""Dynamo's front end. It is given no workers: they register in etcd or in a shared folder."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from orchestrator.adapters.catalog import Catalog, all_catalogs, nearest_catalog
from orchestrator.adapters.frontends.base import CATALOGS, DRAIN_SECONDS, Frontend, Parser, Peers
from orchestrator.adapters.frontends.dynamo import rules
from orchestrator.adapters.frontends.dynamo.ranks import RANKS, Ranks
from orchestrator.adapters.frontends.dynamo.release import (
    NEWEST,
    install_script,
    needs_nats,
    release_of,
)
from orchestrator.adapters.frontends.dynamo.signals import SIGNALS
from orchestrator.adapters.wiring import Flags, PortBlock, Wiring
from orchestrator.spec.plan import Group, Key, Model, Plan, Probe, Process, Worker
from orchestrator.spec.plan.rules import rules_in
from orchestrator.spec.schema.cluster import Ports
from orchestrator.spec.schema.settings import WrittenValue
from orchestrator.spec.schema.topology import FrontendSpec
from orchestrator.spec.schema.values import UNKNOWN_VERSION

_PLANES = {
    "request-plane": "frontend.request_plane",
    "event-plane": "frontend.event_plane",
    "discovery-backend": "frontend.discovery",
    "store-kv": "frontend.discovery",
}
# Each module creates its runtime once it has read its flags. Some only log a bad one.
_PARSE = """
import argparse, logging, os, runpy, sys, dynamo._core, dynamo.runtime
parse = argparse.ArgumentParser.parse_args
def stop(*given, **named): os._exit(0)
argparse.ArgumentParser.parse_args = lambda *given, **named: stop(parse(*given, **named))
def refuse(self, text, *given, **named):
    if str(text).startswith(("Unknown arguments", "Unrecognized argument")):
        argparse.ArgumentParser().error(text % given if given else text)
logging.Logger.error = refuse
for module in (dynamo._core, dynamo.runtime):
    module.DistributedRuntime = type("", (), {"__init__": stop})
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
"""
# These would log several lines for each request, and bury all else.
_LOGGING_REQUESTS = ("dynamo_runtime::pipeline::network", "dynamo_llm::http", "request_span")
_PROBES = "tower_http=off"  # This logs an error for each health check that comes too soon.
_GATEWAYS = (
    Key("flag", "tokenizer-worker-num"),
    Key("flag", "gateway-workers"),
    Key("env", "DYN_SGL_GATEWAY_WORKERS"),
)
_SERVED = r'^dynamo_component_requests_total\{.*dynamo_endpoint="generate".*\} (\S+)$'


class Dynamo(Frontend):
    name, engines = "dynamo", tuple(RANKS)
    managed_flags: ClassVar = _PLANES | {"http-port": "ports.router in the cluster file"}
    managed_rank_flags: ClassVar = _PLANES
    own_rules = rules_in(rules)
    spec_keys = tuple(FrontendSpec.model_fields)
    discovers_workers, simulator_module = True, "dynamo"
    signals = SIGNALS

    @cached_property
    def _ranks(self) -> Ranks:
        return RANKS[self.engine_name](release_of(self.spec))

    @property
    def catalog(self) -> Catalog:
        return nearest_catalog(CATALOGS, self.name, ".".join(map(str, release_of(self.spec))))

    @property
    def is_catalog_exact(self) -> bool:
        is_named = self.spec.version != UNKNOWN_VERSION and not self.spec.commit
        return is_named and (self.spec.version or NEWEST) == self.catalog.version

    @property
    def starts_last(self) -> bool:
        """It never reads again a file that it saw half written, and NFS reports no new ones."""
        return self.spec.discovery == "file"

    def is_needed(self, groups: Sequence[Group]) -> bool:
        return True

    def services(self) -> list[str]:
        return ["etcd"] * (self.spec.discovery == "etcd") + ["nats"] * needs_nats(self.spec)

    def env_without_services(
        self, services: Sequence[str], env: dict[str, str], folder: str
    ) -> dict[str, str]:
        if "etcd" in services:
            env = env | _found_in_files(f"{folder}/workers")
        if "nats" in services:
            env = {name: value for name, value in env.items() if name != "NATS_SERVER"}
            env |= {"DYN_REQUEST_PLANE": "tcp", "DYN_EVENT_PLANE": "zmq"}
        return env

    def setup(self, python: str) -> str:
        return install_script(self.spec, python)

    def ports(self, groups: Sequence[Group], first: Ports) -> list[PortBlock]:
        return [PortBlock(first.router, {"http": 0})]

    def wire(self, own: Process, peers: Peers) -> Wiring:
        flags: Flags = {"http-host": own.address, "http-port": own.port}
        wiring = Wiring((peers.cluster.python, "-m", "dynamo.frontend"), flags)
        return self._joined(wiring, own, peers)

    def probe(self, own: Process) -> Probe:
        return Probe("routing", own.name, "/health")  # Its status is 200 with no worker at all.

    def missing_workers(self, plan: Plan, status: int, text: str) -> list[str]:
        """Only the counts can be compared, since a worker under NATS has no address in the list."""
        return [
            f"{planned - listed} of {planned} {role} workers"
            for role, (planned, listed) in _counts(plan, text).items()
            if listed < planned
        ]

    def lists_dead_workers(self, plan: Plan, text: str) -> bool:
        counts = () if _has_gateways(plan) else _counts(plan, text).values()
        return any(listed > planned for planned, listed in counts)

    def can_change_workers(self, plan: Plan) -> bool:
        """A new file is noticed only on the same machine, and is sure to be whole only from 1.6."""
        machines = {"" if p.address.startswith("127.") else p.address for p in plan.processes}
        return not self.starts_last or (len(machines) == 1 and release_of(self.spec) >= (1, 6))

    def parser_command(self, process: Process) -> Parser:
        python, _, *module_and_flags = process.command
        return "dynamo", (python, "-c", _PARSE, *module_and_flags)

    def rank_defaults(self, group: Group, model: Model) -> dict[Key, WrittenValue]:
        return self._ranks.defaults(group, model)

    def has_rank_flag(self, name: str) -> bool:
        return any(name in known.flags for known in all_catalogs(CATALOGS, "dynamo-worker"))

    def rank_ports(self, group: Group, rank: int, first: Ports) -> list[PortBlock]:
        return [*super().rank_ports(group, rank, first), *self._ranks.ports(group, first)]

    def wire_rank(self, wiring: Wiring, worker: Worker, rank: Process, peers: Peers) -> Wiring:
        program = (peers.cluster.python, "-m", f"dynamo.{self.engine_name}")
        flags = wiring.flags | {"request-plane": self.spec.request_plane}
        wiring = self._ranks.wire(replace(wiring, program=program, flags=flags), worker.group, rank)
        # MPI gives every rank the leader's variables.
        rank = worker.leader if rank.spans else rank
        if rank.takes_requests or not rank.rank:
            # The engine's HTTP port is free, so it gets the worker's health and metrics.
            system = {"DYN_SYSTEM_HOST": rank.address, "DYN_SYSTEM_PORT": str(rank.port)}
            # After SIGTERM a worker unregisters, waits this long, and then aborts its requests.
            # The default is 5 s. orch stops the worker as soon as it is idle.
            grace = {"DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS": str(DRAIN_SECONDS)}
            wiring = replace(wiring, env=wiring.env | system | grace)
        return self._joined(wiring, rank, peers)

    def rank_probe(self, worker: Worker, rank: Process) -> Probe:
        """A serving worker's /health may stay at 503, but lists its endpoint once it is loaded."""
        asked = rank if rank.takes_requests else worker.leader
        return Probe("health", asked.name, "/health", or_text='"generate"')

    def rank_parser_commands(self, process: Process) -> list[Parser]:
        of_config = super().rank_parser_commands(process) if self.engine.has_config_file else []
        return [self.parser_command(process), *of_config]

    def metrics_settings(self, group: Group) -> dict[Key, WrittenValue]:
        """TensorRT-LLM's metrics would come only together with KV events, so they stay off."""
        return {} if self.engine.has_config_file else super().metrics_settings(group)

    def profiler_path(self, action: str) -> str | None:
        """Only SGLang's worker hands the whole request on."""
        prefix = "/engine/control" if release_of(self.spec) >= (1, 3) else "/engine"
        return f"{prefix}/{action}_profile" if self.engine_name == "sglang" else None

    def metrics_url(self, process: Process) -> str | None:
        return f"{process.url}/metrics" if "http" in process.ports else None

    def requests_served(self, plan: Plan, metrics: str) -> float | None:
        names = (setting.key.name.lower().replace("_", "-") for setting in plan.router_settings)
        if _has_gateways(plan) or any("conditional-disagg" in name for name in names):
            return None
        counts = re.findall(_SERVED, metrics, re.MULTILINE)
        return sum(map(float, counts)) if counts else None

    def _joined(self, wiring: Wiring, process: Process, peers: Peers) -> Wiring:
        """Adds what every process needs to find the others. Variables suit every release."""
        spec, cluster, folders = self.spec, peers.cluster, wiring.folders
        env = {
            "DYN_REQUEST_PLANE": spec.request_plane,
            "DYN_EVENT_PLANE": spec.event_plane,
            "DYN_LOG": ",".join(
                ["info", *(f"{module}=warn" for module in _LOGGING_REQUESTS), _PROBES]
            ),
            "DYN_SDK_DISABLE_ANSI_LOGGING": "1",
            # Without these it advertises the default route, which may be firewalled or absent.
            "DYN_TCP_RPC_HOST": process.address,
            "DYN_EVENT_PLANE_HOST": process.address,
            "DYN_TCP_RESPONSE_STREAM_HOST": cluster.interface_for(process.address),
        }
        if spec.discovery == "file":
            folder = f"{peers.routers[0].folder_in(cluster.work_dir)}-workers"
            env, folders = env | _found_in_files(folder), (*folders, folder)
        given = {name: value for name, value in env.items() if value}
        return replace(wiring, env=wiring.env | given, folders=folders)


def _found_in_files(folder: str) -> dict[str, str]:
    return {"DYN_DISCOVERY_BACKEND": "file", "DYN_STORE_KV": "file", "DYN_FILE_KV": folder}


def _has_gateways(plan: Plan) -> bool:
    """After 1.4 each of SGLang's tokenizers registers as a worker, and only one has counts."""
    counts = (group.text(key) for group in plan.groups for key in _GATEWAYS)
    return release_of(plan.frontend_spec) >= (1, 5) and any(n not in (None, "1") for n in counts)


def _counts(plan: Plan, health: str) -> dict[str, tuple[int, int]]:
    """Returns the planned and the listed workers of each role."""
    rows = (row for row in json.loads(health)["instances"] if row["endpoint"] == "generate")
    # Before 1.0 a front end that routes by KV cache lists itself too.
    listed = Counter(r["component"] == "prefill" for r in rows if r["component"] != "kv-router")
    planned = Counter(server.role for worker in plan.workers for server in worker.servers)
    return {role: (count, listed[role == "prefill"]) for role, count in planned.items()}
