"""Gathers what is known of the model and the GPU, and sizes each group of a draft with it."""

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.adapters.engines import engine_for
from orchestrator.adapters.engines.sizer import GIB, Gpu, Sizer
from orchestrator.adapters.models.architecture import UnknownModelError
from orchestrator.spec.loading.checkpoint import Checkpoint
from orchestrator.spec.plan.fit import Fit
from orchestrator.spec.plan.rules import Draft
from orchestrator.spec.schema.gpus import GPU_PRODUCTS, find_gpu_product, largest_memory_gib

WEIGHTS_DOUBT = 0.02


class Pools(NamedTuple):
    """The bytes of KV cache in each stage. The stage that holds the fewest tokens decides."""

    sizer: Sizer
    by_stage: dict[range, float]

    @property
    def tokens(self) -> int:
        return min(self.sizer.kv_tokens(*each) for each in self.by_stage.items())

    @property
    def holds_a_context(self) -> bool:
        return all(self.sizer.can_start_with(*each) for each in self.by_stage.items())

    def remark(self, length: int) -> str:
        return max(self.sizer.capacity_note(*each, length) for each in self.by_stage.items())

    def requests(self, length: int) -> int:
        """Counts them for all the DP ranks of all the group's workers."""
        each = min(self.sizer.max_requests(*each, length) for each in self.by_stage.items())
        return each * self.sizer.effective.dp * self.sizer.group.workers


def pools_of(sizer: Sizer, luck: int = 0) -> Pools | None:
    """A `luck` of -1 or 1 gives the low or the high end of the range."""
    by_stage, doubt = {}, sizer.uncertainty.larger if luck > 0 else sizer.uncertainty.smaller
    for stage in sizer.stages:
        loaded = sizer.weight_bytes(stage)
        pool = sizer.kv_cache_bytes(stage, loaded - luck * (doubt + WEIGHTS_DOUBT * loaded))
        if pool is None:
            return None
        by_stage[stage] = max(pool, 0)
    return Pools(sizer, by_stage)


def longest_request(sizer: Sizer) -> int:
    """Prefill hands a request on before it has any output."""
    sweep = sizer.settings.draft.plan.sweep
    return sweep.isl + sweep.osl * sizer.settings.generates


def mean_request(sizer: Sizer) -> int:
    return math.ceil(longest_request(sizer) * (1 + sizer.settings.draft.plan.sweep.range_ratio) / 2)


def fit_of(sizer: Sizer, unmodelled: tuple[str, ...]) -> Fit:
    """Its sizes are those of the GPU that holds the most weights."""
    stage, length = max(sizer.stages, key=sizer.weight_bytes), mean_request(sizer)
    low, pools, high = (pools_of(sizer, luck) for luck in (-1, 0, 1))
    return Fit(
        weights_gib=round(sizer.weight_bytes(stage) / GIB, 2),
        weights_format=sizer.weights.format.name,
        kv_format=sizer.cache_format.name,
        kv_bytes_per_token=round(sizer.bytes_per_token(stage), 2),
        page_tokens=sizer.page_size,
        request_tokens=length,
        gpu_memory_gib=sizer.gpu.memory_gib,
        memory_fraction=round(sizer.memory_fraction, 4) if sizer.gpu_bytes else None,
        kv_gib=round(pools.by_stage[stage] / GIB, 2) if pools else None,
        kv_tokens=pools.tokens if pools else None,
        kv_tokens_range=(low.tokens, high.tokens) if low and high else None,
        requests=pools.requests(length) if pools else None,
        running_limit=_running_limit(sizer),
        is_default_fraction=not sizer.stated_fraction,
        remark=pools.remark(length) if pools else "",
        unmodelled=unmodelled,
    )


def _running_limit(sizer: Sizer) -> int | None:
    each = sizer.effective.stated_requests_per_rank
    return each and each * sizer.effective.dp * sizer.group.workers


_WITHOUT_WEIGHTS = ("", "ngram", "suffix")


class Sized(NamedTuple):
    sizer: Sizer  # on the GPU that is stated, or that the topology's label names
    at_best: Sizer  # on the GPU that is stated, or on the largest that it could be
    fit: Fit
    # These name what keeps the weights, and what keeps the weights or the cache, from being known.
    weight_doubts: list[str]
    doubts: list[str]
    has_true_format: bool


@dataclass(frozen=True)
class Assessment:
    groups: dict[str, Sized] = field(default_factory=dict)  # by role
    gpu: str = ""  # This names the GPU in a message, if its memory is known.
    failure: UnknownModelError | None = None


@functools.lru_cache(maxsize=4)  # Each of several rules asks.
def assess(draft: Draft) -> Assessment:
    engine = engine_for(draft.plan.engine, draft.plan.engine_version)
    if not (engine.sizer and (checkpoint := draft.topology.checkpoint)):
        return Assessment()
    name, likely, at_best = _gpus(draft)
    groups: dict[str, Sized] = {}
    try:
        for group in (group for group in draft.plan.groups if group.is_complete):
            worker = engine.effective(draft, group)
            sizer, best = (engine.sizer(worker, checkpoint, gpu) for gpu in (likely, at_best))
            misread = list(_other_format(draft, sizer, checkpoint))
            weight_doubts = [*misread, *sizer.unmodelled()]
            doubts = [*weight_doubts, *sizer.unmodelled_cache()]
            if group.role == "decode" and draft.plan.shared_gpus:
                doubts.append("the memory that prefill leaves on the GPUs that they share")
            fit = fit_of(sizer, (*doubts, *_uncounted_draft(sizer)))
            groups[group.role] = Sized(sizer, best, fit, weight_doubts, doubts, not misread)
    except UnknownModelError as failure:
        return Assessment(failure=failure)
    return Assessment(groups, name)


def _gpus(draft: Draft) -> tuple[str, Gpu, Gpu]:
    """A recipe's label says what it was written for, which need not be what it will run on."""
    cluster, arch = draft.cluster.spec, draft.cluster.spec.gpu_arch
    if not draft.plan.uses_gpus:
        return "", Gpu(), Gpu()
    if memory := cluster.gpu_memory_gib:
        stated = Gpu(arch or "", memory)
        return cluster.gpu or arch or "GPU", stated, stated
    at_best = Gpu(arch or "", largest_memory_gib(arch))
    label = find_gpu_product(draft.plan.labels.hardware)
    if label and GPU_PRODUCTS[label].memory_gib and arch in (None, GPU_PRODUCTS[label].arch):
        return f"{label} (by labels.hardware)", Gpu(*GPU_PRODUCTS[label]), at_best
    return "", Gpu(arch or ""), at_best


def _other_format(draft: Draft, sizer: Sizer, checkpoint: Checkpoint) -> Iterator[str]:
    """The config may be that of a sibling checkpoint, or may lack its hf_quant_config.json."""
    words = (draft.plan.model.name.rstrip("/").rpartition("/")[2], draft.plan.labels.precision)
    said = " ".join([*words, sizer.flag("quantization") or ""])
    claims = re.findall(r"(?:fp|int)[48]", said, re.IGNORECASE)
    narrowest = min(claims, key=lambda claim: claim[-1], default="")
    stated = sizer.weights.format
    if narrowest and not checkpoint.sizes and stated.bytes >= int(narrowest[-1]) / 4:
        yield f"a checkpoint that is called {narrowest.upper()}, whose config says {stated.name}"


def _uncounted_draft(sizer: Sizer) -> Iterator[str]:
    if sizer.speculation not in _WITHOUT_WEIGHTS and not sizer.has_mtp:
        yield "the draft model"
