"""This adapter turns a plan into ATOM's flags, variables and ports."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from orchestrator.adapters.engines.atom import rules
from orchestrator.adapters.engines.atom import settings as releases
from orchestrator.adapters.engines.atom.memory import AtomSizer
from orchestrator.adapters.engines.atom.signals import SIGNALS
from orchestrator.adapters.engines.base import (
    Disagreement,
    Engine,
    LimitTarget,
    ProfileRequest,
    as_settings,
    network_env,
)
from orchestrator.adapters.engines.network import KEEP_ALIVE_SECONDS, mori_env
from orchestrator.adapters.engines.settings import (
    EffectiveSettings,
    EffectiveValue,
    GroupSettings,
    as_flag,
    gpu_mask,
    json_flag,
)
from orchestrator.adapters.engines.vllm import dialect, dialect_rules
from orchestrator.adapters.engines.vllm.connectors import KV_ROLES, KV_TRANSFER_CONFIG
from orchestrator.adapters.engines.vllm.dialect import MEMORY
from orchestrator.adapters.engines.vllm.effective import dialect_effective
from orchestrator.adapters.wiring import Flags, PortBlock, Wiring
from orchestrator.spec.plan import Group, Key, Model, Process, Value, Worker
from orchestrator.spec.plan.rules import Draft, rules_in
from orchestrator.spec.schema.cluster import Cluster, Ports
from orchestrator.spec.schema.settings import WrittenValue
from orchestrator.spec.schema.sweep import MAX_TOKENS

_GRAPH_SIZES = Key("flag", "cudagraph-capture-sizes")
_NAME, _KEEP_ALIVE = "served-model-name", "timeout-keep-alive"
_CONNECTOR_MODULES = {"mooncake": "mooncake", "moriio": "mori"}
_BENCHMARK_ONLY = (
    "fake-eplb",
    "load_dummy",
    "spec-decode-acceptance-length",
    "spec-decode-acceptance-rate",
)
# ATOM builds its parser inside main(), so this script runs main() and exits once it has parsed.
_PARSE = (
    "import argparse, sys; from atom.entrypoints.openai_server import main; "
    "parse = argparse.ArgumentParser.parse_args; "
    "argparse.ArgumentParser.parse_args = lambda *given: sys.exit(not parse(*given)); main()"
)


class Atom(Engine):
    title, default_frontend, folder = "ATOM", "atomesh", Path(__file__).parent
    default_version = "0.1.6"
    own_rules = rules_in(dialect_rules, rules)
    sizer = AtomSizer
    managed_flags: ClassVar = {
        "tensor-parallel-size": "the group's parallel",
        "data-parallel-size": "the group's parallel, or its workers,",
        "enable-dp-attention": "the group's parallel",
        "server-port": "ports.worker in the cluster file",
        "port": "ports.worker (for HTTP, which is ATOM's --server-port) or ports.rendezvous",
    }
    phases: ClassVar = {
        "Model load done": "warming the model up",
        "Model warmup done": "capturing graphs",
        "EngineCore fully initialized": "opening its port",
    }
    memory_fraction_flag = MEMORY
    report_paths = ("/kv_transfer_info",)
    signals = SIGNALS
    capacity_pattern = r"num_kvcache_blocks=(\d{1,12})"

    @property
    def limits(self) -> Mapping[str, LimitTarget]:
        return dialect.LIMITS | {"max_graph_batch": LimitTarget(_GRAPH_SIZES, counts_up=True)}

    def flag_words(self, name: str, words: tuple[str, ...]) -> tuple[str, ...]:
        if name == _GRAPH_SIZES.name and not words[0].startswith("["):
            return (f"[{','.join(words)}]",)  # ATOM takes the sizes as one Python list.
        return super().flag_words(name, words)

    def effective(self, draft: Draft, group: Group) -> EffectiveSettings:
        settings, dtype = GroupSettings(draft, group), Key("flag", "kv_cache_dtype")
        method, count = Key("flag", "method"), Key("flag", "num-speculative-tokens")
        tokens = (settings.number(count) or 1) if settings.has(method) else 0
        cause = count if settings.has(count) else method
        return dialect_effective(
            settings,
            kv_dtype=EffectiveValue(dtype, group.text(dtype) or "bf16"),
            speculative_tokens=EffectiveValue(cause, tokens, str(count)),
            backends=[],
        )

    def defaults(self, group: Group, model: Model, cluster: Cluster) -> dict[Key, WrittenValue]:
        flags: dict[str, WrittenValue] = {
            "model": model.path,
            # A build without this flag answers only to the model's path.
            _NAME: model.name if _NAME in self.catalog.flags else None,
            "tensor-parallel-size": group.gpus,
            "enable-dp-attention": group.dp_attention or None,
            "enable-expert-parallel": group.expert_parallel or None,
            "method": "mtp" if group.mtp else None,
            "num-speculative-tokens": group.mtp or None,
        }
        return as_settings(flags, network_env(cluster))

    def uses_gpus(self, group: Group) -> bool:
        return True

    def needed_modules(self, group: Group) -> dict[str, str]:
        needed, connector = {"aiter": "engine atom"}, _connector_of(group)
        if connector in _CONNECTOR_MODULES:
            needed[_CONNECTOR_MODULES[connector]] = f"kv_connector {connector}"
        return needed

    def is_benchmark_only(self, key: Key, value: Value) -> bool:
        return key.kind == "flag" and key.name in _BENCHMARK_ONLY and value is not None

    def profile_request(self, group: Group, steps: int, new_folder: str) -> ProfileRequest | str:
        """Without the flag it reports success, and writes nothing."""
        if folder := group.text(Key("flag", "torch-profiler-dir")):
            return ProfileRequest(folder, {}, counts_steps=False, is_reset_by_stop=True)
        return f"flags.torch-profiler-dir={new_folder}"

    def kv_tokens_in_log(self, group: Group, log: str) -> int | None:
        """It logs blocks, whose size the model may decide."""
        blocks = super().kv_tokens_in_log(group, log)
        return blocks * group.fit.page_tokens if blocks and group.fit else None

    def worker_ports(self, group: Group, rank: int, first: Ports) -> list[PortBlock]:
        blocks = [
            PortBlock(first.worker, {"http": 0}),
            PortBlock(first.rendezvous, {"rendezvous": 0}),
        ]
        if group.dp_attention and group.gpus > 1:
            can_move = releases.can_move_dp_port(self.version)
            port = first.rendezvous + 1 if can_move else releases.FIXED_DP_PORT
            blocks.append(PortBlock(port, {"dp": 0}))
        # Each GPU's rank adds its number to the handshake port.
        handshakes = PortBlock(
            first.bootstrap, {f"handshake{n or ''}": n for n in range(group.gpus)}
        )
        return blocks if group.role == "server" else [*blocks, handshakes]

    def wire_rank(self, worker: Worker, rank: Process, cluster: Cluster) -> Wiring:
        flags: Flags = {
            "host": rank.address,
            "server-port": rank.ports["http"],
            "port": rank.ports["rendezvous"],
        }
        if _KEEP_ALIVE in self.catalog.flags and not releases.predates(rank.image, _KEEP_ALIVE):
            flags[_KEEP_ALIVE] = KEEP_ALIVE_SECONDS
        final: Flags = {}
        if connector := _connector_of(worker.group):
            config: dict[str, Any] = {"kv_connector": connector} | json_flag(
                worker.group, KV_TRANSFER_CONFIG
            )
            config |= {"kv_role": KV_ROLES[rank.role], "proxy_ip": rank.address}
            config |= {"handshake_port": rank.ports["handshake"], "http_port": rank.ports["http"]}
            final[KV_TRANSFER_CONFIG.name] = as_flag(config)
        env = self._env(worker.group, rank, cluster)
        return Wiring((cluster.python, "-m", "atom.entrypoints.openai_server"), flags, env, final)

    def _env(self, group: Group, rank: Process, cluster: Cluster) -> dict[str, str]:
        modules = self.needed_modules(group)
        env = {"ATOM_HOST_IP": rank.address} | gpu_mask(rank) | mori_env(cluster, modules)
        if "dp" in rank.ports and releases.can_move_dp_port(self.version):
            env["ATOM_DP_MASTER_PORT"] = str(rank.ports["dp"])
        devices = releases.mooncake_devices(self.version, rank.gpus, cluster.rdma_devices)
        if "mooncake" in modules and devices:
            env["ATOM_MOONCAKE_IB_DEVICE"] = ",".join(devices)
        return env

    def chat_fields(self, worker: Process) -> dict[str, int]:
        """Older builds know only max_tokens, which atomesh renames to max_completion_tokens.

        It leaves max_tokens alone if the request has both, so the other gets a number out of reach.
        """
        if releases.reads_max_completion_tokens(self.version, worker.image):
            return {}
        return {"max_completion_tokens": MAX_TOKENS}

    def parser_command(self, process: Process) -> tuple[str, tuple[str, ...]]:
        return "atom", (process.command[0], "-c", _PARSE, *process.command[3:])

    def disagreements(self, group: Group, report: Mapping[str, Any]) -> Iterable[Disagreement]:
        # Under DP attention ATOM reports its GPUs as DP ranks.
        gpus, role = report.get("tp_size", 1) * report.get("dp_size", 1), report.get("kv_role")
        remedy = "Its log may say why. Make the topology agree."
        if gpus != group.gpus:
            yield Disagreement(
                "error", f"reports {gpus} GPUs, and the plan has {group.gpus}", remedy
            )
        if group.role != "server" and role != KV_ROLES[group.role]:
            yield Disagreement("error", f"reports the role {role}, and is a {group.role}", remedy)


def _connector_of(group: Group) -> str | None:
    """ATOM's default connector is moriio, but atomesh is written for Mooncake."""
    name = str(json_flag(group, KV_TRANSFER_CONFIG).get("kv_connector", "mooncake"))
    return None if group.role == "server" else name
