"""`trtllm-serve disaggregated`, which is TensorRT-LLM's own front end."""

from collections.abc import Sequence
from typing import ClassVar

import yaml

from orchestrator.adapters.catalog import Catalog
from orchestrator.adapters.frontends.base import Frontend, Parser, Peers
from orchestrator.adapters.metrics import timer
from orchestrator.adapters.wiring import PortBlock, Wiring
from orchestrator.spec.plan import Group, Probe, Process
from orchestrator.spec.schema.cluster import Ports

_SECTIONS = {"prefill": "context_servers", "decode": "generation_servers"}


class TrtllmServe(Frontend):
    name, engines = "trtllm-serve", ("trtllm",)
    managed_flags: ClassVar = dict.fromkeys(("config", "config_file"), "the groups' workers")
    signals = timer("queue", "queue_latency_seconds")

    @property
    def catalog(self) -> Catalog:
        return self.engine.catalog

    def flag_name(self, written: str) -> str:
        return self.engine.flag_name(written)

    def is_needed(self, groups: Sequence[Group]) -> bool:
        """It only joins prefill to decode. The load is spread over aggregated servers directly."""
        return len(groups) > 1

    def ports(self, groups: Sequence[Group], first: Ports) -> list[PortBlock]:
        return [PortBlock(first.router, {"http": 0})]

    def wire(self, own: Process, peers: Peers) -> Wiring:
        config: dict[str, object] = {"hostname": own.address, "port": own.port}
        for role, section in _SECTIONS.items():
            leaders = [worker.leader for worker in peers.workers if worker.group.role == role]
            urls = [f"{leader.address}:{leader.port}" for leader in leaders]
            config[section] = {"num_instances": len(urls), "urls": urls}
        path = f"{(folder := own.folder_in(peers.cluster.work_dir))}/servers.yaml"
        return Wiring(
            ("trtllm-serve", "disaggregated"),
            # The default cuts a request off after three minutes.
            {"config_file": path, "request_timeout": 24 * 3600},
            files={path: yaml.safe_dump(config, sort_keys=False)},
            folders=(folder,),
        )

    def metrics_url(self, process: Process) -> str | None:
        return process.url + self.engine.metrics_path if "http" in process.ports else None

    def probe(self, own: Process) -> Probe:
        return Probe("health", own.name, "/health")  # It listens only once every worker answers.

    def parser_command(self, process: Process) -> Parser:
        return "", (
            "sh",
            "-c",
            'command -v "$0" || { echo there is no "$0"; exit 127; }',
            process.command[0],
        )
