"""Finds the layouts that can work, and that are nearest to one that cannot."""

import functools
import itertools
import math
from collections.abc import Iterator

from orchestrator.compiler.fit.assessment import assess
from orchestrator.compiler.fit.faults import faults_of
from orchestrator.compiler.fit.trial import sized_after
from orchestrator.spec.loading.overrides import Override
from orchestrator.spec.plan import Group
from orchestrator.spec.plan.rules import Draft
from orchestrator.spec.schema.parallel import Parallel, Sizes
from orchestrator.spec.schema.values import Layout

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
