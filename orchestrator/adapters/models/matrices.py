"""Lists a model's weight matrices. Norms and biases are left out, as they are under 0.2% of it."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from orchestrator.adapters.models.architecture import Architecture

# An engine chooses among how many GPUs it divides each kind of matrix. "shared" is the shared
# experts, and "head" is the LM head. Every GPU has all of a "whole" matrix.
Kind = Literal["attention", "kv", "dense", "shared", "experts", "embedding", "head", "whole"]


class Matrix(NamedTuple):
    """The name and dimensions of a model's weight matrix, or of `copies` equal ones.

    For a MoE layer's routed experts, it describes a single expert.
    """

    module: str  # Its name in the checkpoint, or "" if quantizers leave it alone.
    kind: Kind
    width: int  # The dimension that tensor parallelism divides.
    depth: int  # The other dimension.
    copies: int = 1


def outer_matrices(model: Architecture, *, is_first: bool, is_last: bool) -> Iterator[Matrix]:
    """Yield the matrices that belong to no layer: the embedding, the LM head and a vision tower.

    `is_first` and `is_last` say whether the GPU is in the first and in the last pipeline stage.
    """
    if is_first:
        yield Matrix("", "embedding", model.vocabulary, model.hidden)
    if is_last and not (is_first and model.tie_word_embeddings):
        yield Matrix("", "head", model.vocabulary, model.hidden)
    if is_first and model.vision:
        tower = model.vision
        # Each of the tower's layers has four attention projections and two in its MLP.
        width = 4 * tower.hidden + 2 * tower.intermediate
        yield Matrix("", "whole", width, tower.hidden, copies=tower.layers)


def layer_matrices(model: Architecture, layer: int) -> Iterator[Matrix]:
    """Yield the matrices of one layer. The layer after the model's last is its MTP draft layer."""
    if model.compress_ratios:
        attention = _compressed_attention(model, layer)
    elif model.is_latent:
        attention = _latent_attention(model)
    else:
        attention = _grouped_query_attention(model)
    path = f"model.layers.{layer}"
    attention_path = f"{path}.attn" if model.compress_ratios else f"{path}.self_attn"
    yield from _under(attention_path, attention)
    if model.has_indexer(layer):
        yield from _under(attention_path, _indexer(model))
    yield from _under(f"{path}.{model.known_type.moe_module}", _feed_forward(model, layer))
    if layer >= model.layers:
        # MTP's eh_proj joins the next token's embedding to the hidden state.
        yield Matrix("", "whole", 2 * model.hidden, model.hidden)


def _under(path: str, matrices: Iterable[Matrix]) -> Iterator[Matrix]:
    """Put the path of the parent module before the name of each matrix that has a name."""
    for matrix in matrices:
        yield matrix._replace(module=f"{path}.{matrix.module}") if matrix.module else matrix


def _grouped_query_attention(model: Architecture) -> Iterator[Matrix]:
    for module in ("q_proj", "o_proj"):
        yield Matrix(module, "attention", model.heads * model.head_dim, model.hidden)
    # The second copy is v_proj.
    yield Matrix("k_proj", "kv", model.kv_heads * model.head_dim, model.hidden, copies=2)


def _latent_attention(model: Architecture) -> Iterator[Matrix]:
    queries = model.heads * (model.qk_nope_head_dim + model.qk_rope_head_dim)
    if model.q_lora_rank:
        yield Matrix("q_a_proj", "whole", model.q_lora_rank, model.hidden)
        yield Matrix("q_b_proj", "attention", queries, model.q_lora_rank)
    else:
        yield Matrix("q_proj", "attention", queries, model.hidden)
    latent = model.kv_lora_rank + model.qk_rope_head_dim
    yield Matrix("kv_a_proj_with_mqa", "whole", latent, model.hidden)
    keys_and_values = model.heads * (model.qk_nope_head_dim + model.v_head_dim)
    yield Matrix("kv_b_proj", "attention", keys_and_values, model.kv_lora_rank)
    yield Matrix("o_proj", "attention", model.heads * model.v_head_dim, model.hidden)


def _compressed_attention(model: Architecture, layer: int) -> Iterator[Matrix]:
    """Yield the attention matrices of one layer of DeepSeek-V4."""
    queries = model.heads * model.head_dim
    outputs = model.o_groups * model.o_lora_rank
    yield Matrix("wq_a", "whole", model.q_lora_rank + model.head_dim, model.hidden)
    yield Matrix("wq_b", "attention", queries, model.q_lora_rank)
    yield Matrix("wo_a", "attention", outputs, queries // model.o_groups)
    yield Matrix("wo_b", "attention", outputs, model.hidden)
    # A compressor has a value and a gate. In a layer with an indexer, the indexer has a compressor
    # too, and both are twice as wide because their windows overlap.
    if model.has_indexer(layer):
        yield Matrix("", "whole", model.head_dim + model.index_head_dim, model.hidden, copies=4)
    elif model.compress_ratio(layer):
        yield Matrix("", "whole", model.head_dim, model.hidden, copies=2)
    # Two mixers join the residual streams. They are FP32, so each counts twice.
    streams = model.hc_mult
    yield Matrix("", "whole", (2 + streams) * streams, streams * model.hidden, copies=4)


def _indexer(model: Architecture) -> Iterator[Matrix]:
    heads = model.index_n_heads
    yield Matrix("indexer.wq_b", "whole", heads * model.index_head_dim, model.q_lora_rank)
    # This is weights_proj together with wk. In DeepSeek-V4, a compressor takes the place of wk.
    key_width = 0 if model.compress_ratios else model.index_head_dim
    yield Matrix("", "whole", heads + key_width, model.hidden)


def _feed_forward(model: Architecture, layer: int) -> Iterator[Matrix]:
    """Yield a layer's MLP or MoE matrices. Three copies stand for gate, up and down projections."""
    if not model.has_experts(layer):
        yield Matrix("down_proj", "dense", model.dense_width, model.hidden, copies=3)
        return
    yield Matrix("", "whole", model.experts, model.hidden)  # This is the router's gate.
    yield Matrix("experts.0.down_proj", "experts", model.expert_width, model.hidden, copies=3)
    if model.shared_width:
        module = "shared_experts.down_proj"
        yield Matrix(module, "shared", model.shared_width, model.hidden, copies=3)
