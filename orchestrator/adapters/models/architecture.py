"""Reads a model's dimensions from its config.json, whose keys differ from family to family."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, NamedTuple

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

MAX_LAYERS = 1024

_Size = Annotated[int, Field(gt=0, le=1 << 31)]
_Count = Annotated[int, Field(ge=0, le=1 << 31)]


class UnknownModelError(Exception):
    """The config is of a kind whose memory orch cannot work out."""


class BadConfigError(UnknownModelError):
    def __init__(self, key: str, fault: str) -> None:
        super().__init__(f"its {key} {fault}")
        self.key, self.fault = key, fault


class Family(NamedTuple):
    model_type: str
    moe_module: str = "mlp"  # A checkpoint's list of unquantized modules goes by this name.
    full_layer_period: int = 0  # Of so many layers, all but the last have a sliding window.
    ties_embeddings: bool = False


FAMILIES = {
    "DeepseekV2ForCausalLM": Family("deepseek_v2"),
    "DeepseekV3ForCausalLM": Family("deepseek_v3"),
    "DeepseekV32ForCausalLM": Family("deepseek_v32"),
    "DeepseekV4ForCausalLM": Family("deepseek_v4", moe_module="ffn"),
    "Gemma2ForCausalLM": Family("gemma2", full_layer_period=2, ties_embeddings=True),
    "Gemma3ForCausalLM": Family("gemma3_text", full_layer_period=6, ties_embeddings=True),
    "Gemma3ForConditionalGeneration": Family("gemma3", full_layer_period=6, ties_embeddings=True),
    "Glm4MoeForCausalLM": Family("glm4_moe"),
    "GlmMoeDsaForCausalLM": Family("glm_moe_dsa"),
    "GptOssForCausalLM": Family("gpt_oss", full_layer_period=2),
    "GraniteForCausalLM": Family("granite"),
    "KimiK25ForConditionalGeneration": Family("kimi_k25"),
    "LlamaForCausalLM": Family("llama"),
    "MiniMaxM2ForCausalLM": Family("minimax_m2", moe_module="block_sparse_moe"),
    "MistralForCausalLM": Family("mistral"),
    "MixtralForCausalLM": Family("mixtral", moe_module="block_sparse_moe"),
    "Phi3ForCausalLM": Family("phi3"),
    "Qwen2ForCausalLM": Family("qwen2"),
    "Qwen2MoeForCausalLM": Family("qwen2_moe"),
    "Qwen3ForCausalLM": Family("qwen3"),
    "Qwen3MoeForCausalLM": Family("qwen3_moe"),
}
_LAYER_TYPES = {"full_attention", "sliding_attention"}


def _named(*keys: str) -> Any:
    return Field(validation_alias=AliasChoices(*keys))


class _Keys(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


class VisionTower(_Keys):
    layers: Annotated[_Count, _named("num_hidden_layers", "vt_num_hidden_layers")] = 0
    hidden: Annotated[_Count, _named("hidden_size", "vt_hidden_size")] = 0
    intermediate: Annotated[_Count, _named("intermediate_size", "vt_intermediate_size")] = 0


class RopeScaling(_Keys):
    kind: Annotated[str, _named("rope_type", "type")] = "default"
    factor: Annotated[float, Field(gt=0, le=1 << 20)] = 1
    original: Annotated[_Size | None, _named("original_max_position_embeddings")] = None


class Architecture(_Keys):
    family: Family
    layers: Annotated[_Size, Field(le=MAX_LAYERS), _named("num_hidden_layers")]
    hidden: Annotated[_Size, _named("hidden_size")]
    vocabulary: Annotated[_Size, _named("vocab_size")]
    dtype: Annotated[str, _named("dtype", "torch_dtype")] = "bfloat16"
    tie_word_embeddings: bool
    positions: Annotated[_Size | None, _named("max_position_embeddings")] = None
    rope: Annotated[RopeScaling | None, _named("rope_scaling", "rope_parameters")] = None
    vision: Annotated[VisionTower | None, _named("vision_config")] = None
    draft_layers: Annotated[_Count, _named("num_nextn_predict_layers", "num_mtp_modules")] = 0

    heads: Annotated[_Size, _named("num_attention_heads")]
    kv_heads: Annotated[_Size, _named("num_key_value_heads", "num_attention_heads")]
    stated_head_dim: Annotated[_Size | None, _named("head_dim")] = None
    sliding_window: _Count = 0
    use_sliding_window: bool = True
    layer_types: tuple[str, ...] = ()

    # Multi-head latent attention (MLA) caches one vector for all the heads.
    kv_lora_rank: _Count = 0
    q_lora_rank: _Count = 0
    qk_nope_head_dim: _Count = 0
    qk_rope_head_dim: _Count = 0
    v_head_dim: _Count = 0
    # Sparse attention adds an indexer, which has a cache of its own.
    index_head_dim: _Count = 0
    index_n_heads: _Count = 0
    indexer_types: tuple[str, ...] = ()
    # DeepSeek-V4 keeps one entry for so many tokens in each layer, beside a sliding window.
    compress_ratios: tuple[_Count, ...] = ()
    o_groups: _Size = 1
    o_lora_rank: _Count = 0
    hc_mult: _Count = 0

    dense_width: Annotated[_Size, _named("intermediate_size", "moe_intermediate_size")]
    experts: Annotated[_Count, _named("n_routed_experts", "num_experts", "num_local_experts")] = 0
    expert_width: Annotated[_Size, _named("moe_intermediate_size", "intermediate_size")]
    experts_per_token: Annotated[_Size, _named("num_experts_per_tok", "experts_per_token")] = 1
    n_shared_experts: _Count = 0
    shared_expert_intermediate_size: _Count = 0
    first_k_dense_replace: _Count = 0
    decoder_sparse_step: _Size = 1
    mlp_only_layers: frozenset[int] = frozenset()

    @property
    def head_dim(self) -> int:
        return self.stated_head_dim or self.hidden // self.heads

    @property
    def shared_width(self) -> int:
        return self.shared_expert_intermediate_size or self.n_shared_experts * self.expert_width

    @property
    def is_latent(self) -> bool:
        """Whether every rank of attention holds the whole KV cache."""
        return bool(self.kv_lora_rank or self.compress_ratios)

    @cached_property
    def windowed_layers(self) -> frozenset[int]:
        if self.is_latent or not (self.sliding_window and self.use_sliding_window):
            return frozenset()
        if self.layer_types:
            return frozenset(n for n, kind in enumerate(self.layer_types) if "sliding" in kind)
        period = self.family.full_layer_period
        return frozenset(n for n in range(self.layers) if not period or (n + 1) % period)

    def has_experts(self, layer: int) -> bool:
        is_dense = layer < self.first_k_dense_replace or layer in self.mlp_only_layers
        return bool(self.experts) and not (is_dense or (layer + 1) % self.decoder_sparse_step)

    def has_indexer(self, layer: int) -> bool:
        """A layer may reuse the choice of an earlier layer's indexer."""
        if self.compress_ratios:
            return self.compression(layer) == 4
        return bool(self.index_head_dim) and self.indexer_types[layer : layer + 1] != ("shared",)

    def compression(self, layer: int) -> int:
        return self.compress_ratios[layer] if layer < len(self.compress_ratios) else 0


def flat_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """A model that also takes images keeps its language model's keys in a section."""
    text = config.get("text_config")
    inner = {k: v for k, v in text.items() if v is not None} if isinstance(text, dict) else {}
    names = {key: config.get(key) for key in ("architectures", "model_type")}
    return _without_nulls({**config, **inner, **names})


def read_architecture(keys: Mapping[str, Any]) -> Architecture:
    family = _family(keys)
    try:
        found = Architecture.model_validate(
            {"tie_word_embeddings": family.ties_embeddings, **keys, "family": family}
        )
    except ValidationError as failure:
        error = failure.errors()[0]
        fault = "is missing" if error["type"] == "missing" else f"cannot be {error['input']!r:.40}"
        raise BadConfigError(str(error["loc"][0]), fault) from None
    if not found.is_latent and (others := set(found.layer_types) - _LAYER_TYPES):
        raise UnknownModelError(f"orch does not know its layers of type {min(others):.60}")
    for key in _keys_of_its_kind(found):
        if not getattr(found, key):
            raise BadConfigError(key, "is missing")
    return found


def _family(keys: Mapping[str, Any]) -> Family:
    """As in the engines, `architectures` decides."""
    names = keys.get("architectures") or keys.get("model_type")
    if not (name := names[0] if isinstance(names, list) else names):
        raise BadConfigError("architectures", "is missing")
    for known, family in FAMILIES.items():
        if name in (known, family.model_type):
            return family
    raise UnknownModelError(f"orch does not know the architecture {name!s:.80}")


def _keys_of_its_kind(model: Architecture) -> tuple[str, ...]:
    """Without these, the model would be sized in silence as one of another kind."""
    kind = model.family.model_type
    if kind == "deepseek_v4":
        return ("compress_ratios", "sliding_window", "q_lora_rank", "o_lora_rank")
    if kind.startswith(("deepseek", "kimi", "glm_moe_dsa")):
        return ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    return ()


def _without_nulls(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without_nulls(value) if key.startswith("rope") and isinstance(value, dict) else value
        for key, value in keys.items()
        if value is not None
    }
