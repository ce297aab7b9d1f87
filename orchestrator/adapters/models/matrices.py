"""Lists a model's weight matrices. Norms and biases are left out, as they are under 0.2% of it."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from orchestrator.adapters.models.architecture import Architecture

# An engine chooses among how many GPUs it divides each kind. Every GPU has all of a "whole" one.
Kind = Literal["attention", "kv", "dense", "shared", "experts", "embedding", "head", "whole"]


class Matrix(NamedTuple):
    module: str  # Without a name, no quantizer touches it.
    kind: Kind
    width: int  # This side is the one that is divided.
    depth: int
    copies: int = 1


def outside_layers(model: Architecture, *, is_first: bool, is_last: bool) -> Iterator[Matrix]:
    """Gives those that the first and the last stage of a pipeline hold."""
    if is_first:
        yield Matrix("", "embedding", model.vocabulary, model.hidden)
    if is_last and not (is_first and model.tie_word_embeddings):
        yield Matrix("", "head", model.vocabulary, model.hidden)
    if is_first and (tower := model.vision):
        width = 4 * tower.hidden + 2 * tower.intermediate
        yield Matrix("", "whole", width, tower.hidden, tower.layers)


def of_layer(model: Architecture, layer: int) -> Iterator[Matrix]:
    """The layer after the last is the MTP draft."""
    if model.compress_ratios:
        module, attention = "attn", _compressed_attention(model, layer)
    else:
        module, attention = "self_attn", (_latent if model.is_latent else _grouped)(model)
    for prefix, matrices in (
        (module, attention),
        (module, _indexer(model) if model.has_indexer(layer) else ()),
        (model.family.moe_module, _feed_forward(model, layer)),
    ):
        for matrix in matrices:
            name = matrix.module and f"model.layers.{layer}.{prefix}.{matrix.module}"
            yield matrix._replace(module=name)
    if layer >= model.layers:  # It joins the next token's embedding to the hidden state.
        yield Matrix("", "whole", 2 * model.hidden, model.hidden)


def _grouped(model: Architecture) -> Iterator[Matrix]:
    for module in ("q_proj", "o_proj"):
        yield Matrix(module, "attention", model.heads * model.head_dim, model.hidden)
    yield Matrix("k_proj", "kv", model.kv_heads * model.head_dim, model.hidden, 2)


def _latent(model: Architecture) -> Iterator[Matrix]:
    heads, plain, rotary = model.heads, model.qk_nope_head_dim, model.qk_rope_head_dim
    if rank := model.q_lora_rank:
        yield Matrix("q_a_proj", "whole", rank, model.hidden)
        yield Matrix("q_b_proj", "attention", heads * (plain + rotary), rank)
    else:
        yield Matrix("q_proj", "attention", heads * (plain + rotary), model.hidden)
    yield Matrix("kv_a_proj_with_mqa", "whole", model.kv_lora_rank + rotary, model.hidden)
    yield Matrix("kv_b_proj", "attention", heads * (plain + model.v_head_dim), model.kv_lora_rank)
    yield Matrix("o_proj", "attention", heads * model.v_head_dim, model.hidden)


def _compressed_attention(model: Architecture, layer: int) -> Iterator[Matrix]:
    queries, outputs = model.heads * model.head_dim, model.o_groups * model.o_lora_rank
    yield Matrix("wq_a", "whole", model.q_lora_rank + model.head_dim, model.hidden)
    yield Matrix("wq_b", "attention", queries, model.q_lora_rank)
    yield Matrix("wo_a", "attention", outputs, queries // model.o_groups)
    yield Matrix("wo_b", "attention", outputs, model.hidden)
    # A compressor has a value and a gate. Where there is an indexer, its windows overlap.
    if model.has_indexer(layer):
        yield Matrix("", "whole", model.head_dim + model.index_head_dim, model.hidden, 4)
    elif model.compression(layer):
        yield Matrix("", "whole", model.head_dim, model.hidden, 2)
    # Two mixers join the residual streams. They are FP32, so each counts twice.
    streams = model.hc_mult
    yield Matrix("", "whole", (2 + streams) * streams, streams * model.hidden, 4)


def _indexer(model: Architecture) -> Iterator[Matrix]:
    heads, size = model.index_n_heads, model.index_head_dim
    yield Matrix("indexer.wq_b", "whole", heads * size, model.q_lora_rank)
    yield Matrix("", "whole", heads + (0 if model.compress_ratios else size), model.hidden)


def _feed_forward(model: Architecture, layer: int) -> Iterator[Matrix]:
    """Each has a gate, an up and a down projection."""
    if not model.has_experts(layer):
        yield Matrix("down_proj", "dense", model.dense_width, model.hidden, 3)
        return
    yield Matrix("", "whole", model.experts, model.hidden)
    yield Matrix("experts.0.down_proj", "experts", model.expert_width, model.hidden, 3)
    if model.shared_width:
        yield Matrix("shared_experts.down_proj", "shared", model.shared_width, model.hidden, 3)
