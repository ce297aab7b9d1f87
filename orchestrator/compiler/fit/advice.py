"""Tries a change on a topology, so that only a change that works is advised."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from orchestrator.adapters.engines import engine_for
from orchestrator.adapters.engines.base import CacheCap
from orchestrator.compiler.draft import draft_plan
from orchestrator.compiler.fit.assessment import Sized, assess, longest_request, pools_of
from orchestrator.compiler.fit.faults import faults_of
from orchestrator.spec.diagnostics import InputError
from orchestrator.spec.loading.overrides import Override
from orchestrator.spec.plan import Group
from orchestrator.spec.plan.rules import Draft
from orchestrator.spec.schema.parallel import Parallel, Sizes
from orchestrator.spec.schema.values import Layout


def sized_after(draft: Draft, role: str, *changes: Override) -> Sized | None:
    """Compiles the topology with these changes, and sizes the role again.

    Returns None if the changes do not compile, or if they break one more of the engine's rules.
    """
    topology, cluster = draft.topology, draft.cluster.on([])
    try:
        for change in changes:
            topology = topology.with_override(change.node)
        changed = Draft(draft_plan(topology, cluster), topology, cluster)
    except InputError:
        return None
    if not _engine_errors(changed) <= _engine_errors(draft):
        return None
    return assess(changed).groups.get(role)


@functools.lru_cache(maxsize=4)
def _engine_errors(draft: Draft) -> set[str]:
    rules = engine_for(draft.plan.engine, draft.plan.engine_version).rules()
    return {
        rule.code
        for rule in rules
        for finding in rule.check(draft)
        if (finding.level or rule.level) == "error" or rule.code == "layout-changed"
    }


_WORKER_GPUS = (1, 2, 4, 8, 16, 32, 64)
_HOW_MANY = 3


@functools.lru_cache(maxsize=4)
def nearest_layouts(draft: Draft, role: str) -> list[Parallel]:
    """Each is compiled, since a recipe's flags and limits change with the layout."""
    sizer = assess(draft).groups[role].sizer
    candidates = _candidates(sizer.group, draft.cluster.spec.gpus_per_node, sizer.model.experts)
    working = (layout for layout in candidates if _works(draft, role, layout))
    return list(itertools.islice(working, _HOW_MANY))


def _candidates(group: Group, gpus_per_node: int, experts: int) -> Iterator[Parallel]:
    layouts: list[Layout] = [group.layout, "TEP", "DEP", "TP"] if experts else ["TP"]
    for gpus in sorted(_WORKER_GPUS, key=lambda n: (abs(math.log2(n / group.gpus)), -n)):
        yield from dict.fromkeys(Parallel.of(Sizes.of(layout, gpus)) for layout in layouts)
        if gpus > gpus_per_node and not gpus % gpus_per_node:
            yield Parallel.of(Sizes(tp=gpus_per_node, pp=gpus // gpus_per_node))


def _works(draft: Draft, role: str, parallel: Parallel) -> bool:
    # A map merges with the one before it, so every size is given.
    written = parallel.sizes._asdict() if parallel.mixed else parallel.written
    change = Override.of(role, {"parallel": written, "workers": 1, "hosts": []})
    sized = sized_after(draft, role, change)
    return bool(sized and not faults_of(sized))


_HIGH_FRACTION = 0.9
_LEAST_GAIN = 1.1  # A change must hold so many times the requests to be worth advising.


def to_hold_the_sweep(sized: Sized, running: int) -> Iterator[str]:
    """Gives the ways to hold more requests, for a cache that holds fewer than are `running`."""
    sizer, held = sized.sizer, sized.fit.requests or 1
    plan, role = sizer.settings.draft.plan, sizer.group.role

    def advise(what: str, changes: Sequence[str]) -> Iterator[str]:
        after = _after(sized, changes)
        requests = (after.fit.requests or 0) if after else 0
        if requests >= min(running, _LEAST_GAIN * held):
            yield f"{what} holds {requests:,}: {_as_options(changes)}"

    yield from advise("A higher cap on the cache", _raised_caps(sized, running / held))
    # More workers also run more requests, so they must hold the whole sweep.
    workers = math.ceil(max(plan.sweep.concurrency) * sizer.group.workers / held)
    yield f"To hold them all: --set {role}.workers={workers}"
    if plan.uses_gpus:  # The engines' CPU kernels do not all read an FP8 cache.
        yield from advise("An FP8 cache", [sizer.fp8_cache_override()])
    if sizer.model.is_latent and sizer.sharding.attention > 1:
        copies = sizer.sharding.attention
        yield f"Its cache is repeated on {copies} GPUs, which DP attention would avoid."


def to_hold_one_request(sized: Sized) -> Iterator[str]:
    """Gives the ways to make room for the longest request, for a cache that has none."""
    sizer, length = sized.sizer, longest_request(sized.sizer)

    def advise(what: str, changes: Sequence[str]) -> Iterator[str]:
        after = _after(sized, changes)
        larger = pools_of(after.sizer) if after else None
        if larger and larger.requests(length):
            yield f"{what}: {_as_options(changes)}"

    pools = pools_of(sizer)
    needs_a_context = pools and not pools.holds_a_context  # vLLM does not start without one.
    needed = max(length, (sizer.context_length or 0) if needs_a_context else 0)
    growth = (needed + sizer.page_size) / max(sized.fit.kv_tokens or 0, 1)
    yield from advise("Raise the cap on the cache", _raised_caps(sized, growth))
    if sizer.gpu_bytes and (sizer.stated_fraction or sizer.memory_fraction) < _HIGH_FRACTION:
        key = sizer.effective.memory_fraction.key
        higher = sizer.change(key, _HIGH_FRACTION, "free_gpu_memory_fraction")
        yield from advise("Or give the cache more of the GPU, and activations less", [higher])


def _raised_caps(sized: Sized, growth: float) -> list[str]:
    """Returns the changes that multiply the cache's caps by `growth`, as far as memory allows."""
    role, caps = sized.sizer.group.role, _caps_of(sized)
    uncapped = _after(sized, [f"{role}.{cap.key}=null" for cap in caps])
    if uncapped and uncapped.fit.kv_tokens_range and sized.fit.kv_tokens:
        # vLLM takes what a cap asks for without checking, so this is the low end of the estimate.
        growth = min(growth, uncapped.fit.kv_tokens_range[0] / sized.fit.kv_tokens)
    if growth <= 1:
        return []
    return [f"{role}.{cap.key}={math.ceil(cap.value * growth)}" for cap in caps]


def _caps_of(sized: Sized) -> list[CacheCap]:
    plan = sized.sizer.settings.draft.plan
    return engine_for(plan.engine, plan.engine_version).cache_caps(sized.sizer.group)


def _after(sized: Sized, changes: Sequence[str]) -> Sized | None:
    if not changes:
        return None
    draft, role = sized.sizer.settings.draft, sized.sizer.group.role
    return sized_after(draft, role, *map(Override.parse, changes))


def _as_options(changes: Sequence[str]) -> str:
    return " ".join(f"--set {change}" for change in changes)
