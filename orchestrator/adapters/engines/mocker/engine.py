"""The flags and ports of a mocker worker. Its limits have vLLM's names."""

from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from orchestrator.adapters.engines.base import Engine, as_settings
from orchestrator.adapters.engines.settings import EffectiveSettings, GroupSettings, LimitTarget
from orchestrator.adapters.engines.vllm.settings import (
    BLOCK_SIZE,
    GPU_MEMORY_UTILIZATION,
    LIMITS,
    MAX_MODEL_LEN,
    MAX_NUM_SEQS,
)
from orchestrator.adapters.wiring import ParserCommand, PortBlock, Wiring
from orchestrator.spec.plan import Group, Key, Model, Process, Value, Worker
from orchestrator.spec.plan.rules import Draft
from orchestrator.spec.schema.cluster import Cluster, Ports
from orchestrator.spec.schema.parallel import Parallel
from orchestrator.spec.schema.settings import WrittenValue


class Mocker(Engine):
    title = "Mocker"
    folder = Path(__file__).parent
    default_version = "1.6.1"
    default_frontend = "dynamo"
    default_parallel = Parallel("TP", 1)
    is_mock = True
    managed_flags: ClassVar = {
        "disaggregation-mode": "the group's name (prefill, decode or server)",
        "data-parallel-size": "the group's parallel",
    }
    phases: ClassVar = {}

    def effective(self, draft: Draft, group: Group) -> EffectiveSettings:
        settings = GroupSettings(draft, group)
        return EffectiveSettings(
            settings=settings,
            context_length=settings.effective_number(MAX_MODEL_LEN),
            memory_fraction=settings.effective_text(GPU_MEMORY_UTILIZATION),
            requests_per_rank=settings.effective_number(MAX_NUM_SEQS),
            dp=group.shape.dp,
            ep=group.shape.ep,
            ranks_per_request_limit=1,
            sizes=[settings.effective_number(key) for key in (MAX_NUM_SEQS, BLOCK_SIZE)],
            backends=[],
            kv_format=[],
        )

    @property
    def limits(self) -> Mapping[str, LimitTarget]:
        return LIMITS

    def defaults(self, group: Group, model: Model, cluster: Cluster) -> dict[Key, WrittenValue]:
        dp = group.shape.dp if group.dp_attention else None
        return as_settings({"model-path": model.path, "data-parallel-size": dp}, env={})

    def served_name(self, group: Group) -> str | None:
        return group.text(Key("flag", "model-name"))

    def uses_gpus(self, group: Group) -> bool:
        return False

    def is_benchmark_only(self, key: Key, value: Value) -> bool:
        return False

    def takes_requests(self, group: Group, rank: int) -> bool:
        return True  # The processes of a mocker worker know nothing of each other.

    def worker_ports(self, group: Group, rank: int, first: Ports) -> list[PortBlock]:
        return [PortBlock(first.worker, {"http": 0})]

    def wire_rank(self, worker: Worker, rank: Process, cluster: Cluster) -> Wiring:
        return Wiring((cluster.python, "-m", "dynamo.mocker"), flags={})

    def parser_command(self, process: Process) -> ParserCommand:
        return ParserCommand("dynamo", (*process.command, "--help"))
