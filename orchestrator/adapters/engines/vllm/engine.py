"""This adapter turns a plan into vLLM's flags, variables and ports."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from orchestrator.adapters.catalog import Problem, read_int
from orchestrator.adapters.engines.base import (
    CacheCap,
    Disagreement,
    Engine,
    LimitTarget,
    ProfileRequest,
    PromptTokens,
    as_settings,
    network_env,
)
from orchestrator.adapters.engines.network import KEEP_ALIVE_SECONDS, mori_env, nixl_env
from orchestrator.adapters.engines.settings import (
    EffectiveSettings,
    EffectiveValue,
    GroupSettings,
    as_flag,
    as_map,
    gpu_mask,
    json_flag,
)
from orchestrator.adapters.engines.vllm import connectors, dialect, dialect_rules, rules
from orchestrator.adapters.engines.vllm import data_parallel as ranks
from orchestrator.adapters.engines.vllm.connectors import (
    EXTRA_CONFIG,
    KV_TRANSFER_CONFIG,
    MORIIO,
    NIXL,
    connector_of,
)
from orchestrator.adapters.engines.vllm.data_parallel import EXTERNAL_BALANCING, HYBRID_BALANCING
from orchestrator.adapters.engines.vllm.dialect import MEMORY, SPECULATION
from orchestrator.adapters.engines.vllm.effective import dialect_effective
from orchestrator.adapters.engines.vllm.memory import VllmSizer
from orchestrator.adapters.engines.vllm.signals import SIGNALS
from orchestrator.adapters.wiring import Flags, PortBlock, Wiring
from orchestrator.spec.plan import Group, Key, Model, Process, Value, Worker
from orchestrator.spec.plan.rules import Draft, rules_in
from orchestrator.spec.schema.cluster import Cluster, Ports
from orchestrator.spec.schema.settings import WrittenValue
from orchestrator.spec.schema.values import UNKNOWN_VERSION, version_key

_PARSE = (
    "from vllm.entrypoints.cli import main, serve; "
    "serve.ServeSubcommand.cmd = staticmethod(lambda arguments: None); main.main()"
)
_FROM_THE_LAYOUT = (
    "tensor-parallel-size", "data-parallel-size", "data-parallel-size-local", "headless", "nnodes",
    "data-parallel-start-rank", "data-parallel-address", "node-rank", "master-addr", "tp", "dp",
)  # fmt: skip
_READY_TIMEOUT = "VLLM_ENGINE_READY_TIMEOUT_S"
_BY_SOURCE = r'prompt_tokens_by_source_total\{.*source="%s".*\}'
_PROFILER, _OLD_PROFILER = Key("flag", "profiler-config"), Key("env", "VLLM_TORCH_PROFILER_DIR")
_LOOKUPS = r"external_prefix_cache_%s_total\{.*\}"  # vLLM 0.11 has only these counters.


class Vllm(Engine):
    title, default_frontend, folder = "vLLM", "vllm-router", Path(__file__).parent
    default_version = "0.35.0"
    own_rules = rules_in(dialect_rules, rules)
    sizer = VllmSizer
    managed_flags: ClassVar = dict.fromkeys(_FROM_THE_LAYOUT, "the group's parallel") | {
        "model": "model",
        "port": "ports.worker in the cluster file",
        "master-port": "ports.rendezvous in the cluster file",
        "data-parallel-rpc-port": "ports.rendezvous in the cluster file",
    }
    api_key = Key("flag", "api-key")
    has_image_entrypoint = True
    phases: ClassVar = {
        "Initializing a V1 LLM engine": "loading weights",
        "Model loading took": "allocating KV cache",
        "Capturing CUDA graphs": "capturing graphs",
        "Starting vLLM": "opening its port",
    }
    flush_path = "/reset_prefix_cache"  # vLLM serves this only with VLLM_SERVER_DEV_MODE=1.
    memory_fraction_flag = MEMORY
    report_paths = ("/version", "/v1/models", "/metrics")
    capacity_pattern = r"KV cache size: (\d[\d,]{0,15}) tokens"
    transfer_path = "/metrics"
    signals = SIGNALS

    @property
    def limits(self) -> Mapping[str, LimitTarget]:
        graphs = LimitTarget(Key("flag", "max-cudagraph-capture-size"))
        return dialect.LIMITS | {"max_graph_batch": graphs}

    def variable_problem(self, name: str) -> Problem | None:
        problem = super().variable_problem(name)
        field = name.removeprefix("VLLM_MORIIO_").removeprefix("CONNECTOR_").lower()
        if problem and field in connectors.MORIIO_OPTIONS:
            return problem[0], f"Set {field} in kv-transfer-config's {EXTRA_CONFIG}."
        return problem

    def effective(self, draft: Draft, group: Group) -> EffectiveSettings:
        dtype, count = Key("flag", "kv-cache-dtype"), "num_speculative_tokens"
        tokens = json_flag(group, SPECULATION).get(count, 0)
        keys = (Key("flag", f"{name}-backend") for name in ("all2all", "moe", "attention"))
        connector = EffectiveValue(KV_TRANSFER_CONFIG, connector_of(group), "kv_connector")
        return dialect_effective(
            GroupSettings(draft, group),
            kv_dtype=EffectiveValue(dtype, group.text(dtype) or "auto"),
            speculative_tokens=EffectiveValue(SPECULATION, tokens, count),
            backends=[*(EffectiveValue(key, group.text(key)) for key in keys), connector],
        )

    def defaults(self, group: Group, model: Model, cluster: Cluster) -> dict[Key, WrittenValue]:
        # A vLLM worker has TP x DP GPUs, whereas SGLang's DP attention divides the TP group.
        shape = group.shape
        speculation = {"method": "mtp", "num_speculative_tokens": group.mtp}
        flags: dict[str, WrittenValue] = {
            "model": model.path,
            "served-model-name": model.name,
            "tensor-parallel-size": shape.tp if shape.tp > 1 or not group.dp_attention else None,
            "data-parallel-size": shape.dp if group.dp_attention else None,
            "pipeline-parallel-size": shape.pp if shape.pp > 1 else None,
            "enable-expert-parallel": group.expert_parallel or None,
            SPECULATION.name: speculation if group.mtp else None,
        }
        return as_settings(flags, network_env(cluster))

    def served_name(self, group: Group) -> str | None:
        names = group.active.get(Key("flag", "served-model-name"))
        return names.value[0] if names and isinstance(names.value, tuple) else None

    def uses_gpus(self, group: Group) -> bool:
        return not any(key.name.startswith("VLLM_CPU_") for key in group.active)

    def needed_modules(self, group: Group) -> dict[str, str]:
        # vLLM ignores its all-to-all backend on one DP rank.
        all_to_all = {"mori": "mori", "deepep": "deep_ep"} if group.layout == "DEP" else {}
        by_prefix = {
            Key("flag", "all2all-backend"): all_to_all if group.gpus > 1 else {},
            Key("flag", "moe-backend"): {"aiter": "aiter"},
            Key("flag", "attention-backend"): {"rocm_aiter": "aiter"},
        }
        needed = {
            module: f"{key} {group.text(key)}"
            for key, modules in by_prefix.items()
            for prefix, module in modules.items()
            if (group.text(key) or "").lower().startswith(prefix)
        }
        if connector_of(group) == MORIIO:
            needed["mori"] = f"kv_connector {MORIIO}"
        elif connector_of(group) == NIXL and not self.uses_gpus(group):
            needed["nixl"] = f"kv_connector {NIXL}"  # On AMD's GPUs the module has other names.
        return needed

    def is_benchmark_only(self, key: Key, value: Value) -> bool:
        if key == SPECULATION:
            return as_map(value).get("rejection_sample_method") == "synthetic"
        return (key.name.replace("_", "-"), value) in (
            ("speculative-config.rejection-sample-method", ("synthetic",)),
            ("load-format", ("dummy",)),
        ) or (key.name == "VLLM_MOE_ROUTING_SIMULATION_STRATEGY" and bool(value))

    def accuracy_mode_value(self, key: Key, value: Value) -> Value:
        kept = {k: v for k, v in as_map(value).items() if "synthetic" not in f"{k}{v}"}
        return as_flag(kept) if key == SPECULATION else None

    def takes_requests(self, group: Group, rank: int) -> bool:
        return ranks.is_balanced_outside(group)

    def processes_on_a_node(self, group: Group) -> int:
        return ranks.replicas_on_a_node(group) if ranks.has_own_processes(group) else 1

    def worker_ports(self, group: Group, rank: int, first: Ports) -> list[PortBlock]:
        serves = not rank or self.takes_requests(group, rank)
        own = [PortBlock(first.worker, {"http": 0})] if serves else []
        own += [] if rank else ranks.rendezvous_ports(group, first)
        return [*own, *connectors.transfer_ports(group, first)]

    def wire_rank(self, worker: Worker, rank: Process, cluster: Cluster) -> Wiring:
        group, serves = worker.group, "http" in rank.ports
        flags: Flags = (
            {"host": rank.address, "port": rank.ports["http"]} if serves else {"headless": True}
        )
        flags |= ranks.rank_flags(worker, rank)
        final: Flags = dict.fromkeys(["model", *["api-server-count"] * (not serves)])
        if ranks.has_own_processes(group):  # The rank's number implies the one, and bars the other.
            final |= {EXTERNAL_BALANCING.name: None, HYBRID_BALANCING.name: None}
        if connector_of(group):
            final[KV_TRANSFER_CONFIG.name] = as_flag(connectors.transfer_config(group))
        env = {
            "VLLM_HOST_IP": rank.address,
            "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": str(KEEP_ALIVE_SECONDS),
        }
        env |= gpu_mask(rank) | connectors.transfer_env(rank)
        env |= mori_env(cluster, self.needed_modules(group))
        if _READY_TIMEOUT in self.catalog.variables:
            # vLLM gives up on a load after 10 minutes. The topology's own timeouts decide instead.
            env[_READY_TIMEOUT] = str(24 * 3600)
        if connector_of(group) == NIXL:
            env |= nixl_env(cluster, group.text(Key("env", "UCX_TLS")))
        model = group.text(Key("flag", "model")) or ""
        return Wiring(
            (cluster.python, "-m", "vllm.entrypoints.cli.main", "serve", model), flags, env, final
        )

    def parser_command(self, process: Process) -> tuple[str, tuple[str, ...]]:
        return "vllm", (process.command[0], "-c", _PARSE, *process.command[3:])

    def read_report(self, answers: Mapping[str, str]) -> dict[str, Any]:
        report = dict(json.loads(answers.get("/version", "{}")))
        for model in json.loads(answers.get("/v1/models", '{"data": []}'))["data"][:1]:
            report["max_model_len"] = model.get("max_model_len")
        caches = re.findall(r"^vllm:cache_config_info\{(.*)\}", answers.get("/metrics", ""), re.M)
        for labels in caches[:1]:  # vLLM prints one such line for each DP rank.
            report |= dict(re.findall(r'(\w+)="([^"]*)"', labels), engines=len(caches))
        return report

    def cache_caps(self, group: Group) -> list[CacheCap]:
        """Of these settings, the first that is given overrides the others."""
        for key, setting, counts_tokens in (
            ("flags.num-gpu-blocks-override", Key("flag", "num-gpu-blocks-override"), True),
            ("env.VLLM_CPU_KVCACHE_SPACE", Key("env", "VLLM_CPU_KVCACHE_SPACE"), False),
            ("flags.kv-cache-memory-bytes", Key("flag", "kv-cache-memory-bytes"), False),
        ):
            if value := read_int(group.text(setting) or ""):
                return [CacheCap(key, value, counts_tokens)]
        return []

    def profile_request(self, group: Group, steps: int, new_folder: str) -> ProfileRequest | str:
        version = version_key(
            self.default_version if self.version == UNKNOWN_VERSION else self.version
        )
        if version < (0, 13):
            named = group.text(_OLD_PROFILER)
            return (
                ProfileRequest(named, {}, False, True)
                if named
                else f"env.{_OLD_PROFILER}={new_folder}"
            )
        if folder := json_flag(group, _PROFILER).get("torch_profiler_dir"):
            counts = self.version != UNKNOWN_VERSION and version >= (0, 32)
            return ProfileRequest(
                str(folder), {"max_iterations": steps}, counts, is_reset_by_stop=True
            )
        fields = f"torch_profiler_dir: {new_folder}, torch_profiler_with_stack: false"
        return f"flags.{_PROFILER.name}={{profiler: torch, {fields}, ignore_frontend: true}}"

    def kv_tokens_in_report(self, report: Mapping[str, Any]) -> int | None:
        return read_int(report.get("kv_cache_size_tokens", ""))  # Before 0.24, only the log has it.

    def disagreements(self, group: Group, report: Mapping[str, Any]) -> Iterable[Disagreement]:
        remedy = "The engine changed it, and its log may say why. Make the topology agree."
        count = ranks.replicas_in_a_server(group)
        if report.get("engines", count) != count:
            what = f"reports {report['engines']} DP ranks, and the plan has {count}"
            yield Disagreement("warning", what, remedy)
        for key in (dialect.CONTEXT, dialect.BLOCK_SIZE):
            said = report.get(key.name.replace("-", "_"))
            planned = read_int(group.text(key) or "") or 0
            if planned > 0 and str(said).isdecimal() and str(said) != str(planned):
                what = f"reports {key} {said}, and the plan has {planned}"
                yield Disagreement("warning", what, remedy)

    def prompt_tokens(self, text: str) -> PromptTokens | None:
        def total(metric: str) -> float | None:
            found = re.findall(rf"^vllm:{metric} (\S+)$", text, re.MULTILINE)
            return sum(map(float, found)) if found else None

        if (sent := total(_BY_SOURCE % "external_kv_transfer")) is not None:
            return PromptTokens(sent, total(_BY_SOURCE % "local_compute") or 0)
        if (sent := total(_LOOKUPS % "hits")) is not None:
            return PromptTokens(sent, (total(_LOOKUPS % "queries") or sent) - sent)
        return None
