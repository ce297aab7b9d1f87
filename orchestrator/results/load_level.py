"""The repeats of one point, taken together."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from orchestrator.results.schema.point import Point, Verdict
from orchestrator.results.schema.telemetry import Bottleneck
from orchestrator.results.verdict import worst_verdict
from orchestrator.spec.schema.slo import Slo, SloLimit

Measure = Callable[[Point], float | None]  # None where it was not measured


@dataclass(frozen=True)
class LoadLevel:
    repeats: Sequence[Point]

    @property
    def concurrency(self) -> int:
        return self.repeats[0].max_concurrency

    @property
    def label(self) -> str:
        return self.repeats[0].slot.load_level

    @property
    def verdict(self) -> Verdict:
        return worst_verdict(point.verdict for point in self.repeats)

    @property
    def is_valid(self) -> bool:
        return self.verdict != "invalid"

    @property
    def throughput(self) -> float:
        return self.mean(attrgetter("throughput")) or 0

    @property
    def interactivity(self) -> float | None:
        return self.mean(attrgetter("interactivity"))

    @property
    def bottleneck(self) -> Bottleneck | None:
        found = (point.bottleneck for point in reversed(self.repeats))
        return max(filter(None, found), key=lambda each: each.stage != "unknown", default=None)

    def values(self, measure: Measure) -> list[float]:
        return list(filter(None, map(measure, self.repeats)))

    def by_launch(self, measure: Measure) -> list[list[float]]:
        """Return the measured values, with a list for each launch."""
        launches: dict[str, list[float]] = {}
        for point in self.repeats:
            if value := measure(point):
                launches.setdefault(point.launch, []).append(value)
        return list(launches.values())

    def mean(self, measure: Measure) -> float | None:
        return statistics.fmean(values) if (values := self.values(measure)) else None

    def latency(self, limit: SloLimit) -> float | None:
        """Adds the wait behind the concurrency cap, which whoever sent the request would feel."""
        own, wait = (f"{limit.statistic}_{name}_ms" for name in (limit.latency, "wait"))
        if len(measured := self.values(lambda point: point.figure(own))) < len(self.repeats):
            return None
        waited = 0 if limit.latency == "tpot" else self.mean(lambda point: point.figure(wait))
        return statistics.fmean(measured) + (waited or 0)

    def tightest(self, limits: Slo) -> SloLimit:
        return max(limits.limits, key=lambda limit: (self.latency(limit) or math.inf) / limit.ms)

    def strain(self, limits: Slo | None) -> float:
        """The largest latency over its limit, so that above 1 is a miss.

        It is infinite for an invalid point, an unsustained load and an unmeasured figure.
        """
        if not (self.is_valid and all(point.sustained for point in self.repeats)):
            return math.inf
        if not limits:
            return 0
        return (self.latency(limit := self.tightest(limits)) or math.inf) / limit.ms

    def meets(self, limits: Slo | None) -> bool:
        return self.strain(limits) <= 1


def load_levels_of(points: Iterable[Point]) -> list[LoadLevel]:
    """From the lightest to the heaviest."""
    found: dict[tuple[float, ...], list[Point]] = {}
    for point in points:
        found.setdefault(point.slot[:2], []).append(point)
    return [LoadLevel(found[place]) for place in sorted(found)]


def pareto_front(named: Iterable[tuple[str, LoadLevel]]) -> list[tuple[str, LoadLevel]]:
    """Those that no other beats on both interactivity and throughput, most interactive first."""
    measured = [pair for pair in named if pair[1].interactivity]
    front: list[tuple[str, LoadLevel]] = []
    for name, load in sorted(measured, key=lambda x: (x[1].interactivity, x[1].throughput))[::-1]:
        if not front or load.throughput > front[-1][1].throughput:
            front.append((name, load))
    return front
