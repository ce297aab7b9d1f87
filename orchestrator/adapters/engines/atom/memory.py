"""How ATOM divides a model among its GPUs, and sizes its KV cache."""

from functools import cached_property
from typing import Self

from orchestrator.adapters.engines.sizer import GIB, Sizer, Uncertainty
from orchestrator.adapters.engines.trial_step import TrialStep
from orchestrator.adapters.engines.vllm import dialect
from orchestrator.adapters.models.cache import compressor_state, plain_row
from orchestrator.adapters.models.quantization import MXFP4, Format
from orchestrator.adapters.models.weights import BF16, Sharding, round_up
from orchestrator.spec.plan import Key

_SAFETY_SHARE, _GRAPHS_SHARE = 0.02, 0.2
_OUTSIDE_TORCH = 10 * GIB  # Public logs of several GPUs show 10 to 26, which older builds ignore.
_SCALE_BYTES = 4


class AtomSizer(Sizer):
    default_version = "0.1.6"
    cache_dtype_key = Key("flag", "kv_cache_dtype")
    unmodelled_flags = ("decode-context-parallel-size", "prefill-context-parallel-size", "eplb")

    @cached_property
    def sharding(self) -> Sharding:
        tp, ep = 1 if self.group.dp_attention else self.shape.stage_gpus, self.effective.ep
        experts = self.shape.stage_gpus // ep
        padding = {MXFP4.name: (128, 128) if self.model.compress_ratios else (256, 256)}
        return Sharding(tp, tp, tp, tp, tp, experts, ep, padding=padding)

    @property
    def speculation(self) -> str:
        return self.flag("method") or ""

    @property
    def default_cache_format(self) -> Format:
        return BF16

    @property
    def memory_fraction(self) -> float:
        return self.stated_fraction or 0.9

    def kv_cache_bytes(self, stage: range, loaded: float) -> float | None:
        if not self.gpu_bytes:
            return None
        tokens = self.count(dialect.STEP_TOKENS.name) or 16384
        sequences = self.count(dialect.SEQUENCES.name) or 512
        step = TrialStep(self, tokens, sequences)
        trial = (step.activations(stage) + step.experts_workspace) * (1 + _GRAPHS_SHARE)
        budget = self.gpu_bytes * (self.memory_fraction - _SAFETY_SHARE)
        return budget - loaded - trial - self._outside_torch - sequences * self._slot(stage)

    def _slot(self, stage: range) -> float:
        """Under DeepSeek-V4, each request has a window, and tokens that await compression."""
        model = self.model
        if not model.compress_ratios:
            return 0
        ratios = filter(None, map(model.compression, stage))
        states = sum(max(ratio, 8) * compressor_state(model.head_dim, ratio) for ratio in ratios)
        return states + len(stage) * model.sliding_window * model.head_dim * self.cache_format.bytes

    @property
    def uncertainty(self) -> Uncertainty:
        return Uncertainty(1.6 * _OUTSIDE_TORCH, self._outside_torch + 3 * GIB)

    @property
    def _outside_torch(self) -> float:
        return _OUTSIDE_TORCH if self.group.gpus > 1 and self.since(0, 1, 6) else 0

    @property
    def page_size(self) -> int:
        return 256 if self.model.compress_ratios else self.count(dialect.BLOCK_SIZE.name) or 16

    def layer_bytes_per_token(self, layer: int) -> float:
        """Each head has a scale even in BF16, and an indexer's row is padded."""
        model, tp = self.model, self.sharding.attention
        if model.compress_ratios:
            return super().layer_bytes_per_token(layer)
        if model.is_latent:
            indexer = (
                round_up(model.index_head_dim + _SCALE_BYTES, 16) if model.index_head_dim else 0
            )
            return plain_row(model, tp, self.cache_format) + indexer
        return (
            super().layer_bytes_per_token(layer) + 2 * max(model.kv_heads // tp, 1) * _SCALE_BYTES
        )

    def transfer_problem(self, decode: Self) -> str | None:
        is_sliced = not self.model.is_latent
        return "ATOM does not re-slice KV heads" if is_sliced else super().transfer_problem(decode)
