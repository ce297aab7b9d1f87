"""Turns an engine's arithmetic for each pipeline stage into the figures of a group."""

import math
from typing import NamedTuple

from orchestrator.adapters.engines.sizer import GIB, Sizer
from orchestrator.spec.plan.fit import Fit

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
