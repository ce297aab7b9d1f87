"""This adapter turns a plan into TensorRT-LLM's config file, and the command of each MPI rank."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import yaml

from orchestrator.adapters.catalog import Catalog, Problem
from orchestrator.adapters.engines.base import (
    CacheCap,
    Disagreement,
    Engine,
    LimitTarget,
    as_settings,
    network_env,
)
from orchestrator.adapters.engines.network import nixl_env
from orchestrator.adapters.engines.settings import (
    EffectiveSettings,
    EffectiveValue,
    GroupSettings,
    gpu_mask,
)
from orchestrator.adapters.engines.trtllm import rules
from orchestrator.adapters.engines.trtllm.memory import TrtLlmSizer
from orchestrator.adapters.engines.trtllm.settings import (
    BATCH,
    CONTEXT,
    KEYS,
    KV_CACHE,
    PLAIN_LAYOUT,
    SIZES,
    SPECULATION,
    STEP_TOKENS,
    TRANSCEIVER,
    config_of,
    config_text,
    draft_tokens,
    field,
    layout_keys,
)
from orchestrator.adapters.engines.trtllm.signals import SIGNALS
from orchestrator.adapters.wiring import Flags, PortBlock, Wiring
from orchestrator.spec.plan import Group, Key, Model, Process, Value, Worker
from orchestrator.spec.plan.rules import Draft, rules_in
from orchestrator.spec.schema.cluster import Cluster, Ports
from orchestrator.spec.schema.settings import ConfigValue, WrittenValue
from orchestrator.spec.schema.values import UNKNOWN_VERSION, version_key

_LAYOUT_FLAGS = (
    *SIZES,
    "tp_size",
    "ep_size",
    "pp_size",
    "expert_parallel_size",
    "enable_attention_dp",
)
_FORCED_ACCEPTANCE = Key("env", "TLLM_SPEC_DECODE_FORCE_NUM_ACCEPTED_TOKENS")
_PERFECT_ROUTER = Key("env", "ENABLE_PERFECT_ROUTER")
_ASK_FOR_KEYS = (
    "import argparse, sys; from tensorrt_llm.llmapi.llm_args import TorchLlmArgs as known; "
    "keys = [key for key in sys.argv[1:] if key not in known.model_fields]; "
    "keys and argparse.ArgumentParser().error('its config has no key ' + ', '.join(keys))"
)


class TrtLlm(Engine):
    title, default_frontend, folder = "TensorRT-LLM", "trtllm-serve", Path(__file__).parent
    default_version = (
        UNKNOWN_VERSION  # Its wheel needs a GPU, so no catalog was made from its parser.
    )
    own_rules = rules_in(rules)
    sizer = TrtLlmSizer
    has_config_file = uses_mpi = True
    managed_config: ClassVar = dict.fromkeys(PLAIN_LAYOUT, "the group's parallel")
    managed_flags: ClassVar = {
        **dict.fromkeys(_LAYOUT_FLAGS, "the group's parallel"),
        **dict.fromkeys([name.replace("_", "-") for name in _LAYOUT_FLAGS], "the group's parallel"),
        **dict.fromkeys(["config", "extra_llm_api_options", "extra-engine-args"], "config"),
        "disaggregation-mode": "the group's name (prefill, decode or server)",
        "port": "ports.worker in the cluster file",
    }
    phases: ClassVar = {
        "Loading weights": "loading weights",
        "for max tokens in paged KV cache": "allocating KV cache",
        "Creating CUDA graph instances": "capturing graphs",
    }
    report_paths = ()
    metrics_path, signals = "/prometheus/metrics", SIGNALS  # Reading /metrics would drain them.
    metrics_advice = (
        "To find the limit, add --set config.return_perf_metrics=true. It times every step, which "
        "slows the engine, so leave it off for figures that you report."
    )
    capacity_pattern = r"for max tokens in paged KV cache \((\d{1,12})\)"  # The first is a trial's.

    @cached_property
    def catalog(self) -> Catalog:
        return Catalog(UNKNOWN_VERSION, {}, {})

    @property
    def limits(self) -> Mapping[str, LimitTarget]:
        return {
            "max_running_requests": LimitTarget(BATCH),
            "context_length": LimitTarget(CONTEXT),
            "chunked_prefill_size": LimitTarget(STEP_TOKENS),
        }

    def flag_name(self, written: str) -> str:
        return written.removeprefix("--")  # trtllm-serve has underscores, and Dynamo has hyphens.

    def variable_problem(self, name: str) -> Problem | None:
        return None

    def defaults(self, group: Group, model: Model, cluster: Cluster) -> dict[Key, WrittenValue]:
        config = {
            Key("config", name): ConfigValue(value) for name, value in layout_keys(group).items()
        }
        return as_settings({"model-path": model.path}, network_env(cluster)) | config

    def cache_caps(self, group: Group) -> list[CacheCap]:
        caps = []
        for name, counts_tokens in (("max_tokens", True), ("max_gpu_total_bytes", False)):
            value = field(group, KV_CACHE, name).value
            if isinstance(value, int) and value > 0:
                caps.append(CacheCap(f"config.{KV_CACHE.name}.{name}", value, counts_tokens))
        return caps

    def effective(self, draft: Draft, group: Group) -> EffectiveSettings:
        settings, tokens = GroupSettings(draft, group), draft_tokens(config_of(group))
        memory = field(group, KV_CACHE, "free_gpu_memory_fraction", "")
        return EffectiveSettings(
            settings=settings,
            context_length=EffectiveValue(CONTEXT, settings.number(CONTEXT)),
            memory_fraction=EffectiveValue(KV_CACHE, str(memory.value), memory.label),
            requests_per_rank=EffectiveValue(BATCH, settings.number(BATCH)),
            dp=group.shape.dp,
            ep=group.shape.ep,
            ranks_per_request_limit=1,
            sizes=[EffectiveValue(k, settings.number(k)) for k in (BATCH, CONTEXT, STEP_TOKENS)],
            backends=[],
            kv_format=[
                field(group, KV_CACHE, "dtype", "auto"),
                field(group, KV_CACHE, "tokens_per_block", 32),
                field(group, TRANSCEIVER, "backend"),
            ],
            speculative_tokens=EffectiveValue(SPECULATION, tokens),
            prefill_counts_output=False,
        )

    def context_length(self, group: Group) -> int | None:
        return None if group.role == "prefill" else super().context_length(group)

    def uses_gpus(self, group: Group) -> bool:
        return True

    def is_benchmark_only(self, key: Key, value: Value) -> bool:
        if key == Key("config", "load_format"):
            return str(value).lower() == '"dummy"'
        return key in (_FORCED_ACCEPTANCE, _PERFECT_ROUTER) and value not in (None, "", "0")

    def worker_ports(self, group: Group, rank: int, first: Ports) -> list[PortBlock]:
        return [] if rank else [PortBlock(first.worker, {"http": 0})]

    def wire_rank(self, worker: Worker, rank: Process, cluster: Cluster) -> Wiring:
        """Every rank has the leader's command, and only the first one serves."""
        group, leader = worker.group, worker.leader
        path = f"{(folder := leader.folder_in(cluster.work_dir))}/config.yaml"
        flags: Flags = {"host": leader.address, "port": leader.port}
        flags |= {name: config_of(group).get(name) for name in SIZES}
        is_old = self.version != UNKNOWN_VERSION and version_key(self.version) < (1, 2)
        flags["extra_llm_api_options" if is_old else "config"] = path
        env = gpu_mask(leader) | nixl_env(cluster, group.text(Key("env", "UCX_TLS")))
        # Workers on one node would otherwise balance their experts through the same memory.
        env["TRTLLM_EPLB_SHM_NAME"] = f"moe_shared_{leader.address}_{leader.port}"
        return Wiring(
            ("trtllm-serve", group.text(Key("flag", "model-path")) or ""),
            flags,
            env,
            final={"model-path": None},
            wrapper=("trtllm-llmapi-launch",),
            files={path: config_text(group)},
            folders=(folder,),
        )

    def parser_command(self, process: Process) -> tuple[str, tuple[str, ...]]:
        """Asks the image about only those keys of the config that orch does not know."""
        texts = (text for path, text in process.files.items() if path in process.argv)
        keys = [key for text in texts for key in yaml.safe_load(text) if key not in KEYS]
        return "", ("python3", "-c", _ASK_FOR_KEYS, *keys)

    def disagreements(self, group: Group, report: Mapping[str, Any]) -> Iterable[Disagreement]:
        return []
