"""Dynamo's mocker: a worker with a real scheduler and queues, which needs no GPU or weights."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from orchestrator.adapters.engines.base import Disagreement, Engine, LimitTarget, as_settings
from orchestrator.adapters.engines.settings import EffectiveSettings, EffectiveValue, GroupSettings
from orchestrator.adapters.engines.vllm import dialect
from orchestrator.adapters.engines.vllm.dialect import BLOCK_SIZE, CONTEXT, MEMORY, SEQUENCES
from orchestrator.adapters.wiring import PortBlock, Wiring
from orchestrator.spec.plan import Group, Key, Model, Process, Value, Worker
from orchestrator.spec.plan.rules import Draft
from orchestrator.spec.schema.cluster import Cluster, Ports
from orchestrator.spec.schema.parallel import Parallel
from orchestrator.spec.schema.settings import WrittenValue


class Mocker(Engine):
    title, default_frontend, folder = "Mocker", "dynamo", Path(__file__).parent
    default_version = "1.6.1"
    is_mock, default_parallel = True, Parallel("TP", 1)
    managed_flags: ClassVar = {
        "disaggregation-mode": "the group's name (prefill, decode or server)",
        "data-parallel-size": "the group's parallel",
    }
    phases: ClassVar = {}
    report_paths = ()

    @property
    def limits(self) -> Mapping[str, LimitTarget]:
        return dialect.LIMITS

    def defaults(self, group: Group, model: Model, cluster: Cluster) -> dict[Key, WrittenValue]:
        dp = group.shape.dp if group.dp_attention else None
        return as_settings({"model-path": model.path, "data-parallel-size": dp}, {})

    def effective(self, draft: Draft, group: Group) -> EffectiveSettings:
        settings = GroupSettings(draft, group)
        return EffectiveSettings(
            settings=settings,
            context_length=EffectiveValue(CONTEXT, settings.number(CONTEXT)),
            memory_fraction=EffectiveValue(MEMORY, settings.text(MEMORY)),
            requests_per_rank=EffectiveValue(SEQUENCES, settings.number(SEQUENCES)),
            dp=group.shape.dp,
            ep=group.shape.ep,
            ranks_per_request_limit=1,
            sizes=[EffectiveValue(key, settings.number(key)) for key in (SEQUENCES, BLOCK_SIZE)],
            backends=[],
            kv_format=[],
        )

    def served_name(self, group: Group) -> str | None:
        return group.text(Key("flag", "model-name"))

    def uses_gpus(self, group: Group) -> bool:
        return False

    def is_benchmark_only(self, key: Key, value: Value) -> bool:
        return False

    def takes_requests(self, group: Group, rank: int) -> bool:
        return True  # Its processes know nothing of each other.

    def worker_ports(self, group: Group, rank: int, first: Ports) -> list[PortBlock]:
        return [PortBlock(first.worker, {"http": 0})]

    def wire_rank(self, worker: Worker, rank: Process, cluster: Cluster) -> Wiring:
        return Wiring((cluster.python, "-m", "dynamo.mocker"), {})

    def parser_command(self, process: Process) -> tuple[str, tuple[str, ...]]:
        return "dynamo", (*process.command, "--help")

    def disagreements(self, group: Group, report: Mapping[str, Any]) -> Iterable[Disagreement]:
        return []
