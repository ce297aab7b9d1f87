"""How vLLM divides a model among its GPUs, and how much of their memory it gives the KV cache.

It follows the source of each release from 0.13 to 0.35.
"""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

from orchestrator.adapters.engines.settings import json_flag
from orchestrator.adapters.engines.sizer import GIB, Sizer, Uncertainty
from orchestrator.adapters.engines.trial_step import TrialStep
from orchestrator.adapters.engines.vllm import blocks, dialect
from orchestrator.adapters.engines.vllm.connectors import (
    KV_TRANSFER_CONFIG,
    MOONCAKE,
    MORIIO,
    NIXL,
    connector_of,
)
from orchestrator.adapters.models.cache import plain_row, sparse_fp8_row
from orchestrator.adapters.models.quantization import FP8, MXFP4, Format
from orchestrator.adapters.models.weights import Sharding, StoredMatrix
from orchestrator.spec.plan import Key

_CPU_CACHE_GIB = Key("env", "VLLM_CPU_KVCACHE_SPACE")
_COUNTS_GRAPHS = Key("env", "VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS")
_SPARSE_WORKSPACE_ROW = 576 * 2
_UNSCALED_ROPES = ("su", "longrope", "llama3")
_OTHER_CONFIG = ("hf-overrides.", "hf-config-path")  # With these it reads keys that orch does not.
_LOW_LATENCY = ("deepep_low_latency", "nixl_ep")
# Since these releases, a connector lets sliding windows free their blocks.
_FREES_WINDOWS = {NIXL: (0, 22), MOONCAKE: (0, 22), MORIIO: (0, 30)}


class VllmSizer(Sizer):
    default_version = "0.35.0"
    cache_dtype_key = Key("flag", "kv-cache-dtype")
    long_context_switch = Key("env", "VLLM_ALLOW_LONG_MAX_MODEL_LEN")
    shares_indexers_since = (0, 24)
    unmodelled_flags = (
        "cpu-offload", "offload-", "prefill-context-parallel-size", "enable-lora",
        "kv-cache-dtype-skip-layers", *_OTHER_CONFIG,
    )  # fmt: skip

    @property
    def overrides(self) -> Mapping[str, Any]:
        return json_flag(self.group, Key("flag", "hf-overrides"))

    @cached_property
    def sharding(self) -> Sharding:
        tp, ep = self.shape.tp, self.effective.ep
        balancing = json_flag(self.group, Key("flag", "eplb-config"))
        redundant = balancing.get("num_redundant_experts") if self.flag("enable-eplb") else 0
        return Sharding(
            attention=tp,
            dense=tp,
            shared=1 if ep > 1 and self.shape.dp > 1 else tp,
            embedding=tp,
            head=tp,
            experts=self.shape.stage_gpus // ep,
            ep=ep,
            redundant_experts=max(redundant, 0) if isinstance(redundant, int) else 0,
            padding={MXFP4.name: self._mxfp4_padding},
        )

    @property
    def _mxfp4_padding(self) -> tuple[int, int]:
        is_coarse = self.gpu.is_amd or (self.gpu.is_blackwell and not self.since(0, 27))
        return 256 if is_coarse else 128, 256

    def longer_stages(self, count: int) -> range:
        return range(self.shape.pp - 1 - count, self.shape.pp - 1)

    @property
    def stated_stages(self) -> list[int]:
        stated = self.settings.text(Key("env", "VLLM_PP_LAYER_PARTITION"))
        return self.partition((stated or "").split(","))

    @property
    def speculation(self) -> str:
        config = json_flag(self.group, dialect.SPECULATION)
        method = str(config.get("method") or ("a draft model" if config else ""))
        return "mtp" if method.endswith("mtp") else method

    def weight_bytes(self, stage: range) -> float:
        return super().weight_bytes(stage) + self._sparse_workspace * self._uses_sparse_flashmla

    @property
    def _sparse_workspace(self) -> float:
        """An indexer makes room for several whole contexts, which FlashMLA does while it loads."""
        context = self.context_length or 0
        contexts = 2 if self.since(0, 32) and context > 1 << 18 else 5
        entries = contexts * context / (4 if self.model.compress_ratios else 1)
        return entries * _SPARSE_WORKSPACE_ROW * bool(self.model.index_head_dim)

    def accepts_partial_blocks(self, stored: StoredMatrix) -> bool | None:
        """A topology that states no version is not given the benefit of the default one."""
        if not (release := self._first_with_partial_blocks(stored)):
            return super().accepts_partial_blocks(stored)
        return (self._is_version_stated and self.since(0, release)) if self.has_version else None

    def partial_block_remedy(self, stored: StoredMatrix) -> str:
        release = self._first_with_partial_blocks(stored)
        return f"vLLM takes it from 0.{release}. If yours does, set engine_version." * bool(release)

    def _first_with_partial_blocks(self, stored: StoredMatrix) -> int | None:
        """Later releases pad the slice, or make the blocks finer."""
        matrix, block = stored.matrix, stored.format.block
        if stored.format.name == FP8.name and matrix.kind == "experts":
            return 29 if math.gcd(matrix.width // self.sharding.experts, block) >= 32 else 31
        return 24 if matrix.kind == "shared" and self.model.compress_ratios else None

    @property
    def accepts_uneven_experts(self) -> bool | None:
        return not self.flag("enable-eplb")

    @property
    def max_context_length(self) -> int | None:
        if any(key.name.startswith(_OTHER_CONFIG) for key in self.group.active):
            return None
        positions, rope = self.model.positions, self.model.rope
        is_gemma3 = self.model.family.model_type.startswith("gemma3")
        if not (positions and rope) or is_gemma3 or rope.kind in _UNSCALED_ROPES:
            return positions
        if "yarn" not in rope.kind:
            return int(positions * rope.factor)
        stretched = int((rope.original or positions) * rope.factor)
        if not self.has_version:
            return max(positions, stretched)
        return positions if self.since(0, 30) else stretched

    @property
    def default_cache_format(self) -> Format:
        return FP8 if self.model.compress_ratios else super().default_cache_format

    @property
    def memory_fraction(self) -> float:
        """The extensible cache takes all that is free. RDMA connectors may turn it off."""
        is_extensible = self.since(0, 34) and not self.settings.has(KV_TRANSFER_CONFIG)
        is_extensible &= not (
            connector_of(self.group) or self.flag("no-enable-extensible-kv-cache")
        )
        return self.stated_fraction or (1 if is_extensible else 0.92 if self.since(0, 20) else 0.9)

    @cached_property
    def _step(self) -> TrialStep:
        gib = self.gpu.memory_gib or 0
        is_large = gib >= 70 and self.gpu.arch != "sm80"
        tokens = 16384 if gib >= 160 and self.since(0, 28) else 8192 if is_large else 2048
        is_low_latency = self.flag("all2all-backend") in _LOW_LATENCY and self.shape.dp > 1
        tokens = self.count(dialect.STEP_TOKENS.name) or (256 if is_low_latency else tokens)
        sequences = self.count(dialect.SEQUENCES.name) or (1024 if is_large else 256)
        # The logs of FP8 experts show room for the tokens of every DP rank.
        gathers = self.weights.format.name == FP8.name and not self.flag("all2all-backend")
        return TrialStep(self, tokens, min(sequences, tokens), gathers_tokens=gathers)

    def kv_cache_bytes(self, stage: range, loaded: float) -> float | None:
        if count := self.count("num-gpu-blocks-override"):
            return count * self._layout(stage).block_bytes
        on_cpu = (self.settings.number(_CPU_CACHE_GIB) or 0) * GIB
        if stated := on_cpu or self.count("kv-cache-memory-bytes"):
            return stated
        if not self.gpu_bytes:
            return None
        margin = (3 if self.gpu.is_amd else 1) * GIB if self.since(0, 34) else 0
        budget = min(self.gpu_bytes * self.memory_fraction, self.gpu_bytes - margin)
        return budget - loaded - self._overhead(stage)

    def _overhead(self, stage: range) -> float:
        step, sparse = self._step, self._sparse_workspace
        workspace = max(step.experts_workspace, sparse) - sparse * self._uses_sparse_flashmla
        is_off = self.flag("enforce-eager") or self.settings.text(_COUNTS_GRAPHS) == "0"
        counts_graphs = self.since(0, 26 if self.gpu.is_amd else 20) and not is_off
        graphs = step.graphs(stage) if counts_graphs else 0
        return step.activations(stage) + workspace + step.collectives + graphs

    @property
    def uncertainty(self) -> Uncertainty:
        """With neither a version nor a fraction, the default may be any from 0.9 to 1."""
        step, memory = self._step, self.gpu_bytes or 0
        trial = GIB + 0.4 * self._overhead(self.stages[-1])
        smaller, larger = trial + step.largest_workspace - step.experts_workspace, trial
        if not self.stated_fraction and (self.since(0, 34) or not self._is_version_stated):
            smaller += (self.memory_fraction - (0.92 if self._is_version_stated else 0.9)) * memory
            larger += (1 - self.memory_fraction) * memory
        return Uncertainty(smaller, larger)

    @property
    def _is_version_stated(self) -> bool:
        return self.has_version and bool(self.settings.draft.topology.spec.engine_version)

    @property
    def page_size(self) -> int:
        is_cpu = any(key.name.startswith("VLLM_CPU_") for key in self.group.active)
        default = 256 if self.model.compress_ratios else 64 if self.model.is_latent else 16
        return self.count(dialect.BLOCK_SIZE.name) or (128 if is_cpu else default)

    @property
    def _uses_sparse_flashmla(self) -> bool:
        is_default = not (self.gpu.is_blackwell or self.gpu.is_amd)
        is_chosen = self.stated_cache_dtype == "fp8_ds_mla" or (
            self.cache_format == FP8 and is_default
        )
        return bool(self.model.kv_lora_rank and self.model.index_head_dim and is_chosen)

    def layer_bytes_per_token(self, layer: int) -> float:
        wider = sparse_fp8_row(self.model) - plain_row(self.model, 1, FP8)
        return super().layer_bytes_per_token(layer) + (wider if self._uses_sparse_flashmla else 0)

    def bytes_per_token(self, stage: range) -> float:
        return self._layout(stage).token_bytes

    def kv_tokens(self, stage: range, pool: float) -> int:
        layout, context = self._layout(stage), self.context_length or self.page_size
        if not self.since(0, 21):
            return layout.blocks_in(pool) // len(layout.groups) * layout.smallest_block
        needed = layout.as_printed(context, self._in_flight, by_bytes=not self.since(0, 27))
        return layout.blocks_in(pool) * context // needed

    def max_requests(self, stage: range, pool: float, length: int) -> int:
        layout = self._layout(stage)
        in_flight = 1 if self.settings.generates else self._in_flight
        return layout.blocks_in(pool) // layout.blocks_for(length, in_flight)

    def capacity_note(self, stage: range, pool: float, length: int) -> str:
        has_windows = any(group.window for group in self._layout(stage).groups)
        return (
            "With sliding windows, vLLM's count of tokens does not divide into requests."
            * has_windows
        )

    def can_start_with(self, stage: range, pool: float) -> bool:
        """With a context of -1 or "auto", it shortens the context to fit."""
        layout, given = self._layout(stage), self.settings.text(dialect.CONTEXT)
        if given in ("-1", "auto") or not self.context_length:
            return True
        return layout.blocks_in(pool) >= layout.blocks_for(self.context_length, self._in_flight)

    @property
    def _in_flight(self) -> int:
        """A window keeps its blocks until the steps that are under way have ended."""
        steps = self.shape.pp + (not self.flag("no-async-scheduling")) if self.since(0, 26) else 1
        return self._step.tokens * steps

    def _layout(self, stage: range) -> blocks.Layout:
        if self.model.compress_ratios:
            return blocks.compressed(self, stage)
        spread = self.count("decode-context-parallel-size") or 1
        return blocks.plain(self, stage, frees_windows=self._frees_windows, spread=spread)

    @property
    def _frees_windows(self) -> bool:
        switch = "disable-hybrid-kv-cache-manager"
        if self.flag(switch) or self.flag(f"no-{switch}"):
            return not self.flag(switch)
        connector = connector_of(self.group)
        return not connector or self.since(*_FREES_WINDOWS.get(connector, (1 << 20,)))

    def transfer_problem(self, decode: Self) -> str | None:
        ours, theirs, connector = self.shape.tp, decode.shape.tp, connector_of(self.group)
        first = {NIXL: 14 if ours > theirs else 0, MOONCAKE: 19, MORIIO: 25}.get(str(connector), 0)
        if not self.since(0, first):
            return f"{connector} takes that only from vLLM 0.{first}"
        heads = 0 if self.model.is_latent else self.model.kv_heads
        if connector == NIXL and 0 < heads < ours > theirs:
            return f"{NIXL} cannot gather from ranks that share the {heads} KV heads"
        if connector == MORIIO and min(ours, theirs) < heads and not self.since(0, 33):
            return f"{MORIIO} cannot re-slice KV heads before vLLM 0.33"
        return super().transfer_problem(decode)
