"""Reads a model's dimensions from its config.json, whose keys differ between architectures."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, NamedTuple

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

MAX_LAYERS = 1024
# DeepSeek-V4's layers of this compress ratio have an indexer, and overlapping windows.
INDEXED_RATIO = 4

_Size = Annotated[int, Field(gt=0, le=1 << 31)]
_Count = Annotated[int, Field(ge=0, le=1 << 31)]


class UnknownModelError(Exception):
    """The model has an architecture or a number format whose memory orch cannot compute."""


class BadConfigError(UnknownModelError):
    """A key of the model's config.json is missing or has an impossible value."""

    def __init__(self, key: str, fault: str) -> None:
        super().__init__(f"its key {key} {fault}")
        self.key = key
        self.fault = fault


class ModelType(NamedTuple):
    """The facts about an architecture that are in its modelling code and not in its config.json."""

    name: str  # The `model_type` of its config.json.
    moe_module: str = "mlp"  # The name of its feed-forward module in a quantizer's list of modules.
    # One layer in this many has full attention, and the rest a sliding window. With 0, none does.
    full_layer_period: int = 0
    ties_embeddings: bool = False  # The default of `tie_word_embeddings`.


# The architectures that orch can size, by their name in the `architectures` of config.json.
MODEL_TYPES = {
    "DeepseekV2ForCausalLM": ModelType("deepseek_v2"),
    "DeepseekV3ForCausalLM": ModelType("deepseek_v3"),
    "DeepseekV32ForCausalLM": ModelType("deepseek_v32"),
    "DeepseekV4ForCausalLM": ModelType("deepseek_v4", moe_module="ffn"),
    "Gemma2ForCausalLM": ModelType("gemma2", full_layer_period=2, ties_embeddings=True),
    "Gemma3ForCausalLM": ModelType("gemma3_text", full_layer_period=6, ties_embeddings=True),
    "Gemma3ForConditionalGeneration": ModelType(
        "gemma3", full_layer_period=6, ties_embeddings=True
    ),
    "Glm4MoeForCausalLM": ModelType("glm4_moe"),
    "GlmMoeDsaForCausalLM": ModelType("glm_moe_dsa"),
    "GptOssForCausalLM": ModelType("gpt_oss", full_layer_period=2),
    "GraniteForCausalLM": ModelType("granite"),
    "KimiK25ForConditionalGeneration": ModelType("kimi_k25"),
    "LlamaForCausalLM": ModelType("llama"),
    "MiniMaxM2ForCausalLM": ModelType("minimax_m2", moe_module="block_sparse_moe"),
    "MistralForCausalLM": ModelType("mistral"),
    "MixtralForCausalLM": ModelType("mixtral", moe_module="block_sparse_moe"),
    "Phi3ForCausalLM": ModelType("phi3"),
    "Qwen2ForCausalLM": ModelType("qwen2"),
    "Qwen2MoeForCausalLM": ModelType("qwen2_moe"),
    "Qwen3ForCausalLM": ModelType("qwen3"),
    "Qwen3MoeForCausalLM": ModelType("qwen3_moe"),
}
_KNOWN_LAYER_TYPES = {"full_attention", "sliding_attention"}


def _from(*keys: str) -> Any:
    """Return a pydantic field that reads the first of these keys that a model's config.json has."""
    return Field(validation_alias=AliasChoices(*keys))


class _ConfigSection(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


class VisionTower(_ConfigSection):
    layers: Annotated[_Count, _from("num_hidden_layers", "vt_num_hidden_layers")] = 0
    hidden: Annotated[_Count, _from("hidden_size", "vt_hidden_size")] = 0
    intermediate: Annotated[_Count, _from("intermediate_size", "vt_intermediate_size")] = 0


class RopeScaling(_ConfigSection):
    kind: Annotated[str, _from("rope_type", "type")] = "default"
    factor: Annotated[float, Field(gt=0, le=1 << 20)] = 1
    original_positions: Annotated[_Size | None, _from("original_max_position_embeddings")] = None


class Architecture(_ConfigSection):
    """The dimensions of a model, from its config.json. A part that the model lacks has size 0."""

    known_type: ModelType
    layers: Annotated[_Size, Field(le=MAX_LAYERS), _from("num_hidden_layers")]
    hidden: Annotated[_Size, _from("hidden_size")]
    vocabulary: Annotated[_Size, _from("vocab_size")]
    dtype: Annotated[str, _from("dtype", "torch_dtype")] = "bfloat16"
    tie_word_embeddings: bool
    positions: Annotated[_Size | None, _from("max_position_embeddings")] = None
    rope: Annotated[RopeScaling | None, _from("rope_scaling", "rope_parameters")] = None
    vision: Annotated[VisionTower | None, _from("vision_config")] = None
    draft_layers: Annotated[_Count, _from("num_nextn_predict_layers", "num_mtp_modules")] = 0

    heads: Annotated[_Size, _from("num_attention_heads")]
    kv_heads: Annotated[_Size, _from("num_key_value_heads", "num_attention_heads")]
    stated_head_dim: Annotated[_Size | None, _from("head_dim")] = None
    sliding_window: _Count = 0
    use_sliding_window: bool = True
    layer_types: tuple[str, ...] = ()

    # Multi-head latent attention (MLA) caches one vector for all the heads.
    kv_lora_rank: _Count = 0
    q_lora_rank: _Count = 0
    qk_nope_head_dim: _Count = 0
    qk_rope_head_dim: _Count = 0
    v_head_dim: _Count = 0

    # Sparse attention (DSA) adds an indexer, which has a cache of its own.
    index_head_dim: _Count = 0
    index_n_heads: _Count = 0
    indexer_types: tuple[str, ...] = ()

    # Only DeepSeek-V4 has these. Beside a sliding window, each of its layers caches one entry for
    # as many tokens as the layer's compress ratio.
    compress_ratios: tuple[_Count, ...] = ()
    o_groups: _Size = 1
    o_lora_rank: _Count = 0
    hc_mult: _Count = 0  # The number of residual streams (hyper-connections).

    dense_width: Annotated[_Size, _from("intermediate_size", "moe_intermediate_size")]
    experts: Annotated[_Count, _from("n_routed_experts", "num_experts", "num_local_experts")] = 0
    expert_width: Annotated[_Size, _from("moe_intermediate_size", "intermediate_size")]
    experts_per_token: Annotated[_Size, _from("num_experts_per_tok", "experts_per_token")] = 1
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
        """The intermediate size of all the shared experts of one layer together."""
        return self.shared_expert_intermediate_size or self.n_shared_experts * self.expert_width

    @property
    def is_latent(self) -> bool:
        """True if all heads share one KV entry, as under MLA, so that TP cannot split the cache."""
        return bool(self.kv_lora_rank or self.compress_ratios)

    @cached_property
    def windowed_layers(self) -> frozenset[int]:
        """The layers that attend only to a sliding window. An MLA-like model is given none."""
        if self.is_latent or not (self.sliding_window and self.use_sliding_window):
            return frozenset()
        if self.layer_types:
            kinds = enumerate(self.layer_types)
            return frozenset(layer for layer, kind in kinds if "sliding" in kind)
        period = self.known_type.full_layer_period
        if not period:
            return frozenset(range(self.layers))
        return frozenset(layer for layer in range(self.layers) if (layer + 1) % period)

    def has_experts(self, layer: int) -> bool:
        if not self.experts or layer < self.first_k_dense_replace or layer in self.mlp_only_layers:
            return False
        return (layer + 1) % self.decoder_sparse_step == 0

    def has_indexer(self, layer: int) -> bool:
        """Return True if the layer has its own sparse-attention indexer, and does not reuse one."""
        if self.compress_ratios:
            return self.compress_ratio(layer) == INDEXED_RATIO
        is_shared = layer < len(self.indexer_types) and self.indexer_types[layer] == "shared"
        return bool(self.index_head_dim) and not is_shared

    def compress_ratio(self, layer: int) -> int:
        """Return how many tokens share one KV entry in a DeepSeek-V4 layer, or 0 if it has none."""
        return self.compress_ratios[layer] if layer < len(self.compress_ratios) else 0


def flatten_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config.json with the keys of its `text_config` moved to the top, and no nulls.

    A multimodal model keeps the dimensions of its language model in that section.
    """
    flat = dict(config)
    text_config = config.get("text_config")
    if isinstance(text_config, dict):
        flat |= {key: value for key, value in text_config.items() if value is not None}
    # The engines go by the architecture of the whole model.
    flat |= {key: config.get(key) for key in ("architectures", "model_type")}
    return _without_nulls(flat)


def _without_nulls(config: Mapping[str, Any]) -> dict[str, Any]:
    kept = {}
    for key, value in config.items():
        if key.startswith("rope") and isinstance(value, dict):
            kept[key] = _without_nulls(value)
        elif value is not None:
            kept[key] = value
    return kept


def read_architecture(config: Mapping[str, Any]) -> Architecture:
    """Read a model's dimensions from a flattened config.json, or raise UnknownModelError."""
    known_type = _find_model_type(config)
    keys = {"tie_word_embeddings": known_type.ties_embeddings, **config, "known_type": known_type}
    try:
        model = Architecture.model_validate(keys)
    except ValidationError as failure:
        error = failure.errors()[0]
        fault = "is missing" if error["type"] == "missing" else f"cannot be {error['input']!r:.40}"
        raise BadConfigError(str(error["loc"][0]), fault) from None
    unknown_layers = set(model.layer_types) - _KNOWN_LAYER_TYPES
    if unknown_layers and not model.is_latent:
        raise UnknownModelError(f"orch does not know its layers of type {min(unknown_layers):.60}")
    for key in _required_keys(known_type):
        if not getattr(model, key):
            raise BadConfigError(key, "is missing")
    return model


def _find_model_type(config: Mapping[str, Any]) -> ModelType:
    """Look up the model's type. As in the engines, `architectures` wins over `model_type`."""
    names = config.get("architectures") or config.get("model_type")
    name = names[0] if isinstance(names, list) and names else names
    if not name:
        raise BadConfigError("architectures", "is missing")
    for architecture, model_type in MODEL_TYPES.items():
        if name in (architecture, model_type.name):
            return model_type
    raise UnknownModelError(f"orch does not know the architecture {name!s:.80}")


def _required_keys(model_type: ModelType) -> tuple[str, ...]:
    """Return the config.json keys that this type of model needs to size its MLA-like attention."""
    if model_type.name == "deepseek_v4":
        return ("compress_ratios", "sliding_window", "q_lora_rank", "o_lora_rank")
    if model_type.name.startswith(("deepseek", "kimi", "glm_moe_dsa")):
        return ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    return ()
