"""How SGLang divides a model among its GPUs, and how much of their memory it gives the KV cache.

It follows the source of 0.5.3, 0.5.12 and 1.0.1. The releases between them date each change.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

from orchestrator.adapters.engines.settings import json_flag
from orchestrator.adapters.engines.sglang import names, pools
from orchestrator.adapters.engines.sglang.fraction import default_fraction
from orchestrator.adapters.engines.sglang.settings import (
    AITER_MEMORY_SCALE,
    AITER_SHORT_CONTEXT,
    HONOR_FRACTION,
    SglangSettings,
)
from orchestrator.adapters.engines.sizer import GIB, Sizer, Uncertainty
from orchestrator.adapters.models.quantization import FP8, MXFP4, NVFP4, Format
from orchestrator.adapters.models.weights import Sharding, StoredMatrix
from orchestrator.spec.plan import Key

# Before the weights load, each process holds a context, and buffers for its peers on the node.
_CONTEXT_GIB, _PEER_GIB, _MOST_NVIDIA_PEERS, _MOST_AMD_PEERS = 0.6, 0.47, 3, 7
_DEFAULT_FRACTION_DOUBT = 0.02  # Its formula changes from release to release.
_LATER_ROCM_GIB = 7  # Most logs of ROCm's later images show so much more in use.


class SglangSizer(Sizer):
    default_version = "0.5.12"
    cache_dtype_key = Key("flag", "kv-cache-dtype")
    long_context_switch = Key("env", "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN")
    shares_indexers_since = (0, 5, 18)
    unmodelled_flags = (
        "cpu-offload", "offload-", "enable-hisparse", "attn-cp-size", "dcp-size", "moe-dp-size",
        "decode-context-parallel-size", "enable-lora", "kt-", "torchao-config",
    )  # fmt: skip
    settings: SglangSettings

    @property
    def overrides(self) -> Mapping[str, Any]:
        return json_flag(self.group, Key("flag", "json-model-override-args"))

    @cached_property
    def sharding(self) -> Sharding:
        gpus, settings = self.shape.stage_gpus, self.settings
        attention = max(gpus // settings.dp, 1)
        has_whole_embedding = settings.dp > 1 and (
            bool(self.model.compress_ratios) or not self.since(0, 5, 8)
        )
        has_whole_shared = settings.has_a2a or settings.is_true("SGLANG_SHARED_EXPERT_TP1")
        return Sharding(
            attention=attention,
            dense=self.count("moe-dense-tp-size") or gpus,
            shared=1 if has_whole_shared else gpus,
            embedding=1 if has_whole_embedding else attention,
            head=attention if self.flag("enable-dp-lm-head") else gpus,
            experts=max(gpus // settings.ep, 1),
            ep=settings.ep,
            redundant_experts=self.count("ep-num-redundant-experts"),
            padding={MXFP4.name: self._mxfp4_padding},
        )

    @property
    def _mxfp4_padding(self) -> tuple[int, int]:
        if self.gpu.is_blackwell:
            return (128, 128) if self.since(1) else (256, 256)
        if self.gpu.is_amd and self.since(0, 5, 12):
            return 256, 256
        return (128, 256) if self.since(1) else (64, 1)

    def longer_stages(self, count: int) -> range:
        return range(self.shape.pp - count, self.shape.pp)

    @property
    def stated_stages(self) -> list[int]:
        stated = self.settings.text(Key("env", "SGLANG_PP_LAYER_PARTITION"))
        return self.partition((stated or "").split(","))

    @property
    def speculation(self) -> str:
        method = (self.settings.text(names.SPECULATIVE_ALGORITHM) or "").lower()
        return "mtp" if method in ("eagle", "nextn") and self.model.draft_layers else method

    def weight_bytes(self, stage: range) -> float:
        """SGLang reports the fall in free memory, which is more than its tensors take."""
        weights, model, sharding = self.weights, self.model, self.sharding
        # Its logs of FP4 models show about one layer more. It repacks the experts layer by layer.
        middle = range(model.layers // 2, model.layers // 2 + 1)
        repacked = weights.bytes_by_part(middle, sharding).get("experts", 0)
        # Only Blackwell keeps DeepSeek-V4's first output projection in FP8.
        widened = len(stage) * model.o_lora_rank * model.heads * model.head_dim / sharding.attention
        return (
            super().weight_bytes(stage)
            + repacked * (weights.format in (MXFP4, NVFP4))
            + widened * (not self.gpu.is_blackwell)
        )

    def accepts_partial_blocks(self, stored: StoredMatrix) -> bool | None:
        if stored.matrix.kind != "experts" or stored.format.name != FP8.name:
            return super().accepts_partial_blocks(stored)
        if self.settings.is_true("SGLANG_USE_AITER") and self.since(0, 5, 12):
            return True
        # ROCm's images turn aiter on, and 1.0 lets some models have a short last block.
        return None if self.gpu.is_amd or self.since(1) or not self.has_version else False

    def partial_block_remedy(self, stored: StoredMatrix) -> str:
        whole = f"To keep it whole on each GPU: --set {self.group.role}.flags.moe-dense-tp-size=1"
        if stored.matrix.kind == "shared":
            return "With a --moe-a2a-backend, each GPU keeps it whole."
        return whole if stored.matrix.kind == "dense" and self.model.experts else ""

    @property
    def regroups_attention(self) -> bool:
        return self.count("attn-cp-size") > 1

    @property
    def max_context_length(self) -> int | None:
        positions, rope = self.model.positions, self.model.rope
        is_scaled = rope and not rope.original and rope.kind != "llama3"
        return int(positions * rope.factor) if positions and rope and is_scaled else positions

    @property
    def default_cache_format(self) -> Format:
        is_sparse_fp8 = self.model.index_head_dim and self.gpu.is_blackwell
        return FP8 if is_sparse_fp8 or self.model.compress_ratios else super().default_cache_format

    @classmethod
    def fp8_cache_override(cls) -> str:
        return f"{super().fp8_cache_override()}_e4m3"

    @property
    def stated_fraction_text(self) -> str | None:
        return self.settings.text(names.MEMORY_FRACTION)

    @cached_property
    def memory_fraction(self) -> float:
        stated = self.stated_fraction
        is_spared = (self.context_length or 0) <= AITER_SHORT_CONTEXT or (
            stated and self.since(1) and self.settings.is_true(HONOR_FRACTION)
        )
        scale = AITER_MEMORY_SCALE if self._uses_aiter and not is_spared else 1
        return (stated or default_fraction(self, self.settings)) * scale

    @property
    def _uses_aiter(self) -> bool:
        if stated := self.settings.text(names.ATTENTION_BACKEND):
            return stated == "aiter"
        model = self.model
        suits = not model.is_latent or model.kv_heads // self.shape.stage_gpus in (16, 128)
        return self.gpu.is_amd and suits and not model.index_head_dim

    def kv_cache_bytes(self, stage: range, loaded: float) -> float | None:
        cap = self.count(names.MAX_TOTAL_TOKENS.name)
        capped = self._layout(stage).bytes_for(cap) if cap else None
        if not self.gpu_bytes:
            return capped if self.flag("device") == "cpu" else None
        free = self.gpu_bytes - self._in_use_before
        if self.has_mtp and self.model.layers in stage and not self.since(*pools.COUNTS_THE_DRAFT):
            # The draft loads after the pool is sized, into the memory that the fraction leaves.
            loaded -= self.weight_bytes(stage) - self.weight_bytes(stage[:-1])
        return min(free * self.memory_fraction - loaded, capped or free)

    @property
    def _in_use_before(self) -> float:
        peers = min(self.group.gpus - 1, _MOST_AMD_PEERS if self.gpu.is_amd else _MOST_NVIDIA_PEERS)
        later = _LATER_ROCM_GIB if self.gpu.is_amd and peers and self.since(0, 5, 14) else 0
        return (_CONTEXT_GIB + peers * _PEER_GIB + later) * GIB

    @property
    def uncertainty(self) -> Uncertainty:
        """The transfer and ROCm's collectives also take memory before the pool is sized."""
        on_rocm = _LATER_ROCM_GIB if self.gpu.is_amd and self.since(0, 5, 12) else 0
        smaller = (2 + max(on_rocm, 2 * (self.group.role != "server"))) * GIB
        default = 0 if self.stated_fraction else _DEFAULT_FRACTION_DOUBT * (self.gpu_bytes or 0)
        return Uncertainty(smaller + default, self._in_use_before + default)

    @property
    def page_size(self) -> int:
        default = 256 if self.model.compress_ratios else 64 if self.model.index_head_dim else 1
        return max(self.settings.page_size.value or default, 1)

    def bytes_per_token(self, stage: range) -> float:
        return self._layout(stage).token_bytes

    def kv_tokens(self, stage: range, pool: float) -> int:
        return self._layout(stage).tokens(pool) // self.page_size * self.page_size

    def max_requests(self, stage: range, pool: float, length: int) -> int:
        layout, tokens = self._layout(stage), self.kv_tokens(stage, pool)
        return min(
            super().max_requests(stage, pool, length), layout.window_requests(tokens, length)
        )

    def capacity_note(self, stage: range, pool: float, length: int) -> str:
        if self.max_requests(stage, pool, length) == super().max_requests(stage, pool, length):
            return ""
        ratio = self._layout(stage).window_ratio
        return f"The pool for sliding windows fills first, at --swa-full-tokens-ratio {ratio:g}."

    def _layout(self, stage: range) -> pools.Layout:
        return pools.layout_of(self, self.settings, stage)

    def unmodelled_cache(self) -> list[str]:
        if self.model.compress_ratios and not self.has_version:  # It was halved in 0.5.15.
            return ["DeepSeek-V4's cache in an unknown version"]
        is_gemma = self.model.family.model_type.startswith("gemma")
        return ["Gemma's sliding windows in this version"] * (is_gemma and self.since(0, 5, 13))

    def transfer_problem(self, decode: Self) -> str | None:
        if self.model.is_latent:
            return super().transfer_problem(decode)
        backend = self.settings.text(names.TRANSFER_BACKEND) or "mooncake"
        is_old = self.has_version and not self.since(0, 5, 13)
        if pools.has_window_pool(self) and (backend == "mori" or not self.since(0, 5, 22)):
            before = "" if backend == "mori" else "before SGLang 0.5.22, "
            return f"{before}{backend} cannot re-slice the cache of a sliding window"
        if is_old and self.sharding.attention < self.model.kv_heads < decode.sharding.attention:
            return f"up to SGLang 0.5.12, {backend} sends the wrong heads to ranks that share one"
        return super().transfer_problem(decode)
