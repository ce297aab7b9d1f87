"""Estimates the memory of the trial step by which vLLM, TensorRT-LLM and ATOM size their cache.

The shapes are those of vLLM's source. The constants are rounded from the logs of its launches, and
are the same for every model.
"""

from dataclasses import dataclass

from orchestrator.adapters.engines.sizer import GIB, Sizer

_COLLECTIVES = 1.85 * GIB
_GRAPHS_A_LAYER, _GRAPHS_WITH_COLLECTIVES = 0.028 * GIB, 0.5 * GIB
_SAMPLER_BYTES = 16  # It sorts four FP32 copies of each sequence's logits.
_MLA_CHUNK_TOKENS = 1 << 16
_INDEXER_LOGITS = GIB / 2


@dataclass(frozen=True)
class TrialStep:
    """The largest batch that the engine makes room for."""

    sizer: Sizer
    tokens: int
    sequences: int
    gathers_tokens: bool = False  # Each GPU's experts make room for the tokens of every DP rank.

    @property
    def collectives(self) -> float:
        return _COLLECTIVES if self.sizer.shape.stage_gpus > 1 else 0

    @property
    def experts_workspace(self) -> float:
        return self.largest_workspace / (1 if self.gathers_tokens else self.sizer.shape.dp)

    @property
    def largest_workspace(self) -> float:
        """Each token has a 16-bit input and output for each expert that it visits."""
        model, tokens = self.sizer.model, self.tokens * self.sizer.shape.dp
        return 4 * tokens * model.experts_per_token * model.hidden * bool(model.experts)

    def graphs(self, stage: range) -> float:
        """A layer of sparse attention launches about twice the kernels."""
        layers = len(stage) * (2 if self.sizer.model.index_head_dim else 1)
        return layers * _GRAPHS_A_LAYER + _GRAPHS_WITH_COLLECTIVES * bool(self.collectives)

    def activations(self, stage: range) -> float:
        """The forward pass has freed its own by the time that the sampler runs."""
        model, sharding = self.sizer.model, self.sizer.sharding
        heads = model.heads / sharding.attention
        widest = max(3 * model.dense_width / sharding.dense, 4 * heads * model.head_dim)
        forward = 2 * self.tokens * (4 * model.hidden * (model.hc_mult or 1) + widest)
        forward += 2 * _MLA_CHUNK_TOKENS * heads * (model.qk_nope_head_dim + model.v_head_dim)
        forward += _INDEXER_LOGITS * bool(model.index_head_dim)
        sampler = self.sequences * model.vocabulary * _SAMPLER_BYTES
        return max(forward, sampler if model.layers - 1 in stage else 0)
