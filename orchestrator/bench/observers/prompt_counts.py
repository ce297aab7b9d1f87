"""Reads from the workers' sampled metrics what became of a point's prompt tokens."""

from collections import defaultdict
from typing import NamedTuple

from orchestrator.bench.attempt import Attempt
from orchestrator.results import Point
from orchestrator.results.bottleneck.summary import (
    SourceSummary,
    Window,
    sum_measured,
    summarise_sources,
)
from orchestrator.results.schema.point import point_name


class PromptCounts(NamedTuple):
    """The prompt tokens that one worker counted during a point."""

    worker: str
    computed: float
    cached: float
    transferred: float | None  # This is None if its engine does not count them.

    @property
    def handled(self) -> float:
        return self.computed + self.cached + (self.transferred or 0)


def prompt_counts(attempt: Attempt, point: Point, role: str) -> list[PromptCounts]:
    """Return the counts of each worker of that role whose metrics count prompt tokens.

    `Telemetry` must have stopped, since it takes the last sample and sets `series_start`.
    """
    if point.series_start is None:
        return []
    series = attempt.folder.series(point_name(attempt.sweep, attempt.slot))
    window = Window(point.series_start, point.series_start + (point.duration or 0))
    ranks_by_worker: dict[str, list[SourceSummary]] = defaultdict(list)
    for rank in summarise_sources(series, "servers", window):
        if rank.names["role"] == role:
            ranks_by_worker[rank.names["process"]].append(rank)

    counts = []
    for worker, ranks in ranks_by_worker.items():
        computed, cached, transferred = (
            sum_measured(rank.rise(column) for rank in ranks)
            for column in ("prompt_tokens", "cache_hits", "transferred_tokens")
        )
        if computed is not None:
            counts.append(PromptCounts(worker, computed, cached or 0, transferred))
    return counts
