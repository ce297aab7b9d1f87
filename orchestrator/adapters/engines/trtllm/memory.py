"""How TensorRT-LLM's PyTorch backend divides a model among its GPUs, and sizes its KV cache."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from orchestrator.adapters.engines.sizer import GIB, Sizer, Uncertainty
from orchestrator.adapters.engines.trial_step import TrialStep
from orchestrator.adapters.engines.trtllm.settings import (
    BATCH,
    KV_CACHE,
    SPECULATION,
    STEP_TOKENS,
    config_of,
    field,
)
from orchestrator.adapters.models.quantization import BLOCK_FP8, MXFP4
from orchestrator.adapters.models.weights import Sharding
from orchestrator.spec.plan import Key

_MOE = Key("config", "moe_config")
_CONTEXT_BYTES = GIB


class TrtLlmSizer(Sizer):
    default_version = "1.2"

    def _positive(self, section: Key, name: str) -> int:
        value = field(self.group, section, name).value
        return max(value, 0) if isinstance(value, int) else 0

    @property
    def overrides(self) -> Mapping[str, Any]:
        given = config_of(self.group).get("model_kwargs")
        return given if isinstance(given, dict) else {}

    @cached_property
    def sharding(self) -> Sharding:
        model, gpus, ep = self.model, self.shape.stage_gpus, self.shape.ep
        tp = 1 if self.group.dp_attention else gpus
        balancer = field(self.group, _MOE, "load_balancer").value
        slots = balancer.get("num_slots") if isinstance(balancer, dict) else None

        def in_whole_blocks(width: int) -> int:
            """In DeepSeek's architecture, it uses fewer GPUs rather than part a block."""
            return math.gcd(width // BLOCK_FP8.block, tp) if model.is_latent else tp

        return Sharding(
            attention=tp,
            dense=in_whole_blocks(model.dense_width),
            shared=in_whole_blocks(model.shared_width),
            embedding=1 if model.is_latent else tp,
            head=tp,
            experts=max(gpus // ep, 1),
            ep=ep,
            redundant_experts=max(slots - model.experts, 0) if isinstance(slots, int) else 0,
            padding={MXFP4.name: (128, 128)},
        )

    @property
    def stated_stages(self) -> list[int]:
        given = config_of(self.group).get("pp_partition")
        return self.partition(given if isinstance(given, list) else ())

    @property
    def speculation(self) -> str:
        return str(field(self.group, SPECULATION, "decoding_type", "").value).lower()

    @property
    def accepts_uneven_experts(self) -> bool | None:
        """Some backends do, and a balancer in a file of its own adds slots that are unknown."""
        return True if field(self.group, _MOE, "load_balancer").value else None

    @property
    def stated_cache_dtype(self) -> str | None:
        return str(field(self.group, KV_CACHE, "dtype", "auto").value)

    @classmethod
    def fp8_cache_override(cls) -> str:
        return f"config.{KV_CACHE.name}.dtype=fp8"

    @property
    def memory_fraction(self) -> float:
        return self.stated_fraction or 0.9

    def kv_cache_bytes(self, stage: range, loaded: float) -> float | None:
        """Its fraction is of what a trial step leaves free, and not of the whole GPU."""
        if not self.gpu_bytes:
            return None
        caps = (
            self._positive(KV_CACHE, "max_tokens") * self.bytes_per_token(stage),
            self._positive(KV_CACHE, "max_gpu_total_bytes"),
        )
        free = self.gpu_bytes - loaded - self._overhead(stage)
        return min([free * self.memory_fraction, *filter(None, caps)])

    def _overhead(self, stage: range) -> float:
        tokens = max(self.settings.number(STEP_TOKENS) or 8192, 1)
        sequences = min(self.settings.number(BATCH) or 2048, tokens)
        step = TrialStep(self, tokens, max(sequences, 1))
        inside_torch = step.activations(stage) + step.experts_workspace
        return inside_torch + _CONTEXT_BYTES + step.collectives + step.graphs(stage)

    @property
    def uncertainty(self) -> Uncertainty:
        overhead = self._overhead(self.stages[-1])
        return Uncertainty(4 * GIB + overhead, 0.7 * overhead)

    @property
    def page_size(self) -> int:
        return self._positive(KV_CACHE, "tokens_per_block") or 32

    def unmodelled(self) -> list[str]:
        name = "context_parallel_size"
        return [name] * (config_of(self.group).get(name) not in (None, 1))

    def unmodelled_cache(self) -> list[str]:
        fields = ("max_attention_window", "use_kv_cache_manager_v2")
        found = [name for name in fields if field(self.group, KV_CACHE, name).value]
        return found + ["DeepSeek-V4's cache in this engine"] * bool(self.model.compress_ratios)
