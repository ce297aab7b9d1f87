"""Finds why a group's layout cannot work. Another layout may mend each of these."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from orchestrator.adapters.engines.sizer import GIB, Sizer
from orchestrator.compiler.fit.assessment import WEIGHTS_DOUBT, Sized, longest_request, pools_of
from orchestrator.spec.diagnostics import Level

_MATRICES = {"dense": "the dense MLP", "shared": "the shared expert", "experts": "each expert"}


class Fault(NamedTuple):
    code: str
    message: str
    level: Level = "error"
    remedy: str = ""
    is_of_memory: bool = False  # whether a larger GPU would mend it
    lacks_cache: bool = False  # whether a larger cache on the same GPU might


def faults_of(sized: Sized) -> list[Fault]:
    """If the model cannot be divided like this, nothing is said of its memory."""
    sizer = sized.sizer
    found = []
    if sizer.settings.draft.plan.uses_gpus and not sizer.regroups_attention:  # CPUs pad the heads.
        found = list(_uneven(sizer)) or list(_parted_blocks(sizer) if sized.has_true_format else ())
    if any(fault.level == "error" for fault in found) or sized.weight_doubts:
        return found
    return [*found, *itertools.islice(_memory_faults(sized), 1)]


def _memory_faults(sized: Sized) -> Iterator[Fault]:
    """The surest comes first. Two doubts, of the GPU and of the estimate, make it a note."""
    tries: tuple[tuple[Level, Sizer, int], ...] = (
        ("error", sized.at_best, 1),
        ("warning", sized.sizer, 1),
        ("warning" if sized.sizer.gpu == sized.at_best.gpu else "note", sized.sizer, 0),
    )
    for level, sizer, luck in tries:
        cache_fault = None if sized.doubts else _cache_fault(sizer, luck)
        if fault := _overflow(sizer, luck) or cache_fault:
            # The figures are told for the GPU that the user most likely has.
            fault = (level == "error" and _overflow(sized.sizer, luck)) or fault
            hedge = ", though that is within the estimate's range" * (not luck)
            yield fault._replace(level=level, message=fault.message + hedge, is_of_memory=True)


def _uneven(sizer: Sizer) -> Iterator[Fault]:
    model, sharding = sizer.model, sizer.sharding
    tp, experts = sharding.attention, model.experts + sharding.redundant_experts

    def uneven(count: int, what: str, ways: int, *, is_sure: bool = True) -> Fault:
        message = f"{count} {what} do not divide among {ways} GPUs"
        return Fault("uneven-split", message, "error" if is_sure else "warning")

    if model.heads % tp:
        yield uneven(model.heads, "attention heads", tp)
    elif not model.is_latent and model.kv_heads % tp and tp % model.kv_heads:
        yield uneven(model.kv_heads, "KV heads", tp)
    elif model.compress_ratios and model.o_groups % tp:
        yield uneven(model.o_groups, "groups of attention heads", tp)
    if model.experts and experts % sharding.ep and not sizer.accepts_uneven_experts:
        yield uneven(experts, "experts", sharding.ep, is_sure=sizer.accepts_uneven_experts is False)
    if sizer.shape.pp > model.layers:
        yield uneven(model.layers, "layers", sizer.shape.pp, is_sure=False)
    for matrix in {stored.matrix for stored in sizer.weights.matrices_in(range(model.layers))}:
        ways = sharding.shards(matrix.kind, model)
        if matrix.kind in _MATRICES and matrix.width % ways and not model.heads % tp:
            yield uneven(matrix.width, f"columns of {_MATRICES[matrix.kind]}", ways)


def _parted_blocks(sizer: Sizer) -> Iterator[Fault]:
    for stored in sizer.weights.matrices_in(range(sizer.model.layers)):
        matrix, (name, _, block) = stored.matrix, stored.format
        ways = sizer.sharding.shards(matrix.kind, sizer.model)
        if matrix.kind not in _MATRICES or ways == 1 or not matrix.width // ways % block:
            continue
        if not (takes := sizer.accepts_partial_blocks(stored)):
            message = (
                f"{_MATRICES[matrix.kind]} is {matrix.width} wide, and {matrix.width} / {ways} = "
                f"{matrix.width // ways} is no multiple of the {name} block of {block}"
            )
            level: Level = "error" if takes is False else "warning"
            yield Fault("quantization-block", message, level, sizer.partial_block_remedy(stored))


def _overflow(sizer: Sizer, luck: int) -> Fault | None:
    weights = max(map(sizer.weight_bytes, sizer.stages)) * (1 - luck * WEIGHTS_DOUBT)
    is_too_large = sizer.gpu_bytes and weights > sizer.gpu_bytes
    return Fault("weights-too-large", _weights_in_words(sizer)) if is_too_large else None


def _cache_fault(sizer: Sizer, luck: int) -> Fault | None:
    if not (pools := pools_of(sizer, luck)):
        return None
    settings, fraction = sizer.settings, sizer.effective.memory_fraction.name
    sweep, length = settings.draft.plan.sweep, longest_request(sizer)
    if 0 < (((cap := sizer.effective.kv_pool_tokens) and cap.value) or 0) <= length:
        return None  # The rule request-too-long reports that.
    likely = pools_of(sizer) or pools
    if sizer.gpu_bytes and not (likely.tokens and all(pools.by_stage.values())):
        whose = "" if sizer.stated_fraction else "the default "
        at = f"{whose}{fraction} {sizer.memory_fraction:.3g}"
        message = f"{_weights_in_words(sizer)}, and leave no KV cache at {at}"
        is_starved = not (pools.holds_a_context and pools.requests(length))
        return Fault("weights-too-large", message, lacks_cache=True) if is_starved else None
    holds = f"its KV cache holds about {likely.tokens:,} tokens"
    if not (pools.requests(length) or sweep.has_own_lengths):
        message = f"{holds}, and has no room for one of the sweep's requests, of {length:,}"
        remark = pools.remark(length)
        return Fault("request-exceeds-cache", message, remedy=remark, lacks_cache=True)
    if not pools.holds_a_context:
        message = f"{holds}, and it starts only if a whole context of {sizer.context_length:,} fits"
        shorter = settings.set_limit("context_length", sweep.isl + sweep.osl + 1)
        return Fault("request-exceeds-cache", message, remedy=f"To shorten the context: {shorter}")
    return None


def _weights_in_words(sizer: Sizer) -> str:
    gib = max(map(sizer.weight_bytes, sizer.stages)) / GIB
    return f"the weights take {gib:.1f} GiB on each GPU of {sizer.gpu.memory_gib:g} GiB"
