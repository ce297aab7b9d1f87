"""This adapter turns a plan into SGLang's flags, variables and ports."""

import re
import secrets
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from orchestrator.adapters.catalog import Problem, read_int
from orchestrator.adapters.engines.base import (
    CacheCap,
    Disagreement,
    Engine,
    LimitTarget,
    ProfileRequest,
    as_settings,
    network_env,
)
from orchestrator.adapters.engines.network import KEEP_ALIVE_SECONDS, mori_env, nixl_env
from orchestrator.adapters.engines.settings import EffectiveSettings
from orchestrator.adapters.engines.sglang import names
from orchestrator.adapters.engines.sglang.memory import SglangSizer
from orchestrator.adapters.engines.sglang.report import compare_report
from orchestrator.adapters.engines.sglang.rules import RULES
from orchestrator.adapters.engines.sglang.rules.spelling import variable_problem
from orchestrator.adapters.engines.sglang.settings import SglangSettings
from orchestrator.adapters.engines.sglang.signals import SIGNALS
from orchestrator.adapters.wiring import Flags, PortBlock, Wiring
from orchestrator.spec.plan import Group, Key, Model, Process, Value, Worker, show_value
from orchestrator.spec.plan.rules import Draft
from orchestrator.spec.schema.cluster import Cluster, Ports
from orchestrator.spec.schema.settings import WrittenValue
from orchestrator.spec.schema.values import parse_count, version_key

# With DP attention SGLang listens on a run of ports above its rendezvous port, and does a
# handshake 13 above it. A worker with no rendezvous port derives both from its HTTP port.
_DP_PORTS = 7
_DP_HANDSHAKE_OFFSET = 13
_DP_OFFSET_FROM_HTTP = 233

# Each backend of these kinds imports this module.
_TRANSFER_MODULES = {
    "mooncake": "mooncake", "mooncake_tcp": "mooncake", "mori": "mori", "nixl": "nixl",
}  # fmt: skip
_A2A_MODULES = {
    "deepep": "deep_ep", "deepep_v2": "deep_ep", "mooncake": "mooncake", "mori": "mori",
    "nixl": "nixl_ep",
}  # fmt: skip

_PARSE = (
    "import sys; from sglang.srt.server_args import ServerArgs, prepare_server_args; "
    "ServerArgs.from_cli_args = lambda parsed: sys.exit(); prepare_server_args(sys.argv[1:])"
)


class SGLang(Engine):
    title, default_frontend, folder = "SGLang", "sglang-router", Path(__file__).parent
    default_version = "0.5.12"
    own_rules = RULES
    sizer = SglangSizer
    typed_keys: ClassVar = {
        "combine_dtype": names.COMBINE_DTYPE,
        "dispatch_dtype": names.DISPATCH_DTYPE,
    }
    managed_flags: ClassVar = {
        "tp-size": "the group's parallel",
        "nnodes": "the group's parallel",
        "node-rank": "the group's parallel",
        "disaggregation-mode": "the group's name (prefill, decode or server)",
        "port": "ports.worker in the cluster file",
        "dist-init-addr": "ports.rendezvous in the cluster file",
        "disaggregation-bootstrap-port": "ports.bootstrap in the cluster file",
    }
    unread_variables: ClassVar = {
        "SGLANG_DECODE_BOOTSTRAP_TIMEOUT": (
            "Remove it. Decode's wait for prefill is SGLANG_DISAGGREGATION_WAITING_TIMEOUT."
        ),
        "SGLANG_HACK_SEQ_BOOTSTRAP_ROOM": "Remove it, unless the image holds a fork that does.",
    }
    phases: ClassVar = {
        "Init torch distributed begin": "joining ranks",
        "Init parallel begin": "joining ranks",  # This is 1.0's wording.
        "Load weight begin": "loading weights",
        "Load weight end": "allocating KV cache",
        "graph begin": "capturing graphs",
        "max_total_num_tokens=": "opening its port",
    }
    api_key = Key("flag", "api-key")
    memory_fraction_flag = names.MEMORY_FRACTION
    flush_path = "/flush_cache"
    drains_on_sigterm = True
    report_paths = ("/server_info",)
    capacity_pattern = r"max_total_num_tokens=(\d{1,12})"
    signals = SIGNALS
    counts_transfer_as_cached = False  # Decode passes on prefill's own count of cache hits.

    @cached_property
    def limits(self) -> Mapping[str, LimitTarget]:
        graphs = "cuda-graph-bs-decode" if self.is_v1 else "cuda-graph-bs"
        return {
            "max_running_requests": LimitTarget(names.MAX_RUNNING_REQUESTS),
            "dispatch_tokens": LimitTarget(
                names.DISPATCH_TOKENS,
                exceptions={(names.A2A_BACKEND, "deepep"): names.DEEPEP_DISPATCH_TOKENS},
            ),
            "moe_max_input_tokens": LimitTarget(names.MOE_INPUT_CAP),
            "kernel_switch_threshold": LimitTarget(names.KERNEL_SWITCH),
            "chunked_prefill_size": LimitTarget(names.CHUNKED_PREFILL_SIZE),
            "context_length": LimitTarget(names.CONTEXT_LENGTH),
            "max_total_tokens": LimitTarget(names.MAX_TOTAL_TOKENS),
            "max_graph_batch": LimitTarget(Key("flag", graphs), counts_up=True),
        }

    @property
    def is_v1(self) -> bool:
        return version_key(self.version) >= (1,)

    def variable_problem(self, name: str) -> Problem | None:
        return variable_problem(name, self.catalog)

    def effective(self, draft: Draft, group: Group) -> EffectiveSettings:
        return SglangSettings(draft, group).effective()

    def metrics_settings(self, group: Group) -> dict[Key, WrittenValue]:
        return {Key("flag", "enable-metrics"): True}

    def request_limit_for(self, group: Group, requests_per_rank: int) -> int:
        return requests_per_rank * group.sizes[0]

    def cache_caps(self, group: Group) -> list[CacheCap]:
        tokens = read_int(group.text(names.MAX_TOTAL_TOKENS) or "")
        return [CacheCap("limits.max_total_tokens", tokens, counts_tokens=True)] if tokens else []

    def profile_request(self, group: Group, steps: int, new_folder: str) -> ProfileRequest:
        """Python's stacks would be most of the trace, and would slow the steps."""
        body = {"output_dir": new_folder, "num_steps": steps, "with_stack": False}
        return ProfileRequest(new_folder, body, counts_steps=True, is_reset_by_stop=False)

    def uses_gpus(self, group: Group) -> bool:
        return group.text(Key("flag", "device")) != "cpu"

    def parser_command(self, process: Process) -> tuple[str, tuple[str, ...]]:
        return "sglang", (process.command[0], "-c", _PARSE, *process.command[3:])

    def needed_modules(self, group: Group) -> dict[str, str]:
        transfer = group.text(names.TRANSFER_BACKEND) or "mooncake"
        attention = Key("flag", "attention-backend")
        chosen = [
            (names.TRANSFER_BACKEND, transfer, {} if group.role == "server" else _TRANSFER_MODULES),
            (names.A2A_BACKEND, group.text(names.A2A_BACKEND), _A2A_MODULES),
            (attention, group.text(attention), {"aiter": "aiter"}),
        ]
        return {modules[x]: f"{key} {x}" for key, x, modules in chosen if x in modules}

    def prefill_mtp(self, decode_mtp: int) -> int:
        # The published 0.5.12 launches speculate on decode alone. Later versions transfer the
        # draft model's state too, and fail or lose accuracy unless prefill computes it.
        return decode_mtp if version_key(self.version) > (0, 5, 12) else 0

    def defaults(self, group: Group, model: Model, cluster: Cluster) -> dict[Key, WrittenValue]:
        devices = ",".join(cluster.rdma_devices) or None
        flags: Flags = {"model-path": model.path, "served-model-name": model.name}
        if group.role != "server":
            flags |= {"disaggregation-mode": group.role, "disaggregation-ib-device": devices}
        shape = group.shape
        flags |= {"tp-size": shape.stage_gpus, "pp-size": shape.pp if shape.pp > 1 else None}
        if group.expert_parallel:
            flags["ep-size"] = shape.ep
        if group.dp_attention and self.is_v1:
            flags["attn-dp-size"] = shape.dp
        elif group.dp_attention:
            flags |= {"dp-size": shape.dp, "enable-dp-attention": True}
        if group.mtp:
            flags["speculative-num-steps"] = group.mtp
            flags["speculative-num-draft-tokens"] = group.mtp + 1
        return as_settings(flags, network_env(cluster))

    def is_benchmark_only(self, key: Key, value: Value) -> bool:
        if key == names.EXPERT_DISPATCH:
            return show_value(value) == "fake"
        if key == Key("flag", "load-format"):
            return show_value(value) == "dummy"
        is_off = value is None or re.fullmatch(r"|0*\.?0*|-.*", str(value))
        return key in (names.MOE_INPUT_CAP, names.SYNTHETIC_ACCEPTANCE) and not is_off

    def is_inert(self, group: Group, key: Key) -> bool:
        backends = {group.text(names.A2A_BACKEND), group.text(names.DRAFT_A2A_BACKEND)}
        if key == names.EXPERT_DISPATCH:  # Only all-to-all and the expert balancer read this flag.
            return backends <= {None, "none"} and names.EXPERT_BALANCER not in group.active
        return key == names.MOE_INPUT_CAP and "mori" not in backends

    def worker_ports(self, group: Group, rank: int, first: Ports) -> list[PortBlock]:
        dp_attention = names.DP_ATTENTION in group.active or names.ATTENTION_DP_SIZE in group.active
        http, rendezvous = {"http": 0}, {"rendezvous": 0}
        if dp_attention:
            http_or_rendezvous = http if group.nodes == 1 else rendezvous
            start = _DP_OFFSET_FROM_HTTP if group.nodes == 1 else 0
            derived = {f"dp{n}": start + n for n in range(_DP_PORTS) if start + n}
            http_or_rendezvous |= derived | {"dp_handshake": _DP_HANDSHAKE_OFFSET}
        blocks = [PortBlock(first.worker, http)]
        if rank == 0 and group.nodes > 1:
            blocks.append(PortBlock(first.rendezvous, rendezvous))
        if rank == 0 and group.role == "prefill":
            blocks.append(PortBlock(first.bootstrap, {"bootstrap": 0}))
        return blocks

    def wire_rank(self, worker: Worker, rank: Process, cluster: Cluster) -> Wiring:
        leader, modules = worker.leader, self.needed_modules(worker.group)
        flags: Flags = {
            "host": rank.address,
            "port": rank.ports["http"],
            # Every rank registers with the leader's bootstrap server.
            "disaggregation-bootstrap-port": leader.ports.get("bootstrap"),
            "base-gpu-id": rank.gpus[0] or None,
        }
        if len(worker.ranks) > 1:
            flags["dist-init-addr"] = f"{leader.address}:{leader.ports['rendezvous']}"
            flags |= {"nnodes": len(worker.ranks), "node-rank": rank.rank}
        # Without this variable SGLang advertises the default route, which may be firewalled.
        env = {"SGLANG_HOST_IP": rank.address}
        env |= {"SGLANG_TIMEOUT_KEEP_ALIVE": str(KEEP_ALIVE_SECONDS)} | mori_env(cluster, modules)
        if "nixl" in modules and not self.is_v1:  # 1.0 passes disaggregation-ib-device on to NIXL.
            env |= nixl_env(cluster, worker.group.text(Key("env", "UCX_TLS")))
        return Wiring((cluster.python, "-m", "sglang.launch_server"), flags, env)

    def kv_tokens_in_report(self, report: Mapping[str, Any]) -> int | None:
        return parse_count(report.get("max_total_num_tokens"))

    def disagreements(self, group: Group, report: Mapping[str, Any]) -> Iterable[Disagreement]:
        return compare_report(group, report)

    def bootstrap_fields(self, prefill: Process) -> dict[str, object]:
        place = {"bootstrap_host": prefill.address, "bootstrap_port": prefill.ports["bootstrap"]}
        return place | {"bootstrap_room": secrets.randbits(63)}
