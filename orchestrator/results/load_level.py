"""A load level: the repeats of one point, which share a concurrency and a request rate."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from orchestrator.results.schema.point import Point, Verdict
from orchestrator.results.schema.telemetry import Bottleneck
from orchestrator.results.verdict import worst_verdict
from orchestrator.spec.schema.slo import Slo, SloLimit

# A function that reads one figure from a point. It returns None if the figure was not measured.
Measure = Callable[[Point], float | None]


@dataclass(frozen=True)
class LoadLevel:
    """All the points that one run measured at the same concurrency and request rate."""

    repeats: Sequence[Point]

    @property
    def concurrency(self) -> int:
        return self.repeats[0].max_concurrency

    @property
    def label(self) -> str:
        """The concurrency as text, followed by the request rate if the sweep has several rates."""
        return self.repeats[0].slot.load_level

    @property
    def verdict(self) -> Verdict:
        """The worst verdict among the repeats."""
        return worst_verdict(point.verdict for point in self.repeats)

    @property
    def is_valid(self) -> bool:
        """Whether no repeat is invalid. An unverified repeat counts as valid."""
        return self.verdict != "invalid"

    @property
    def reasons(self) -> list[str]:
        """The reasons for this level's verdict, from the first repeat that has that verdict."""
        return next(point.reasons for point in self.repeats if point.verdict == self.verdict)

    @property
    def is_sustained(self) -> bool:
        """Whether every repeat kept up with its request rate. True if no rate was set."""
        return all(point.sustained for point in self.repeats)

    @property
    def throughput(self) -> float:
        """The mean tokens a second, per GPU if the GPUs are known. 0 if it was not measured."""
        return self.mean(attrgetter("throughput")) or 0

    @property
    def interactivity(self) -> float | None:
        """The mean tokens a second that one user gets, or None if it was not measured."""
        return self.mean(attrgetter("interactivity"))

    @property
    def bottleneck(self) -> Bottleneck | None:
        """The bottleneck of the latest repeat, preferring a repeat in which its stage is known."""
        latest_first = [point.bottleneck for point in reversed(self.repeats) if point.bottleneck]
        return max(latest_first, key=lambda bottleneck: bottleneck.stage != "unknown", default=None)

    def values(self, measure: Measure) -> list[float]:
        """Return one figure from each repeat, leaving out the repeats that did not measure it."""
        return list(filter(None, map(measure, self.repeats)))

    def by_launch(self, measure: Measure) -> list[list[float]]:
        """Return one figure from each repeat, grouped by the launch of the servers that gave it."""
        launches: dict[str, list[float]] = {}
        for point in self.repeats:
            if value := measure(point):
                launches.setdefault(point.launch, []).append(value)
        return list(launches.values())

    def mean(self, measure: Measure) -> float | None:
        """Return the mean of one figure over the repeats, or None if no repeat measured it.

        The mean is geometric, as in a comparison. So every page and table gives one value for a
        figure, and the mean interactivity is exactly 1000 / the mean TPOT.
        """
        values = self.values(measure)
        return _geometric_mean(values) if values else None

    def latency(self, limit: SloLimit) -> float | None:
        """Return the latency that an SLO limit is about, in ms, or None if a repeat lacks it.

        TTFT and end-to-end latency include the time that requests waited behind the concurrency
        cap before they were sent, because a user would feel that wait too.
        """
        measured = self.values(lambda point: point.figure(f"{limit.statistic}_{limit.latency}_ms"))
        if len(measured) < len(self.repeats):
            return None
        if limit.latency == "tpot":
            return _geometric_mean(measured)
        waited = self.mean(lambda point: point.figure(f"{limit.statistic}_wait_ms"))
        return _geometric_mean(measured) + (waited or 0)

    def tightest_limit(self, slo: Slo) -> SloLimit:
        """Return the SLO's limit that this load's latencies exceed by most, or come closest to."""
        return max(slo.limits, key=self._ratio_to)

    def slo_ratio(self, slo: Slo | None) -> float:
        """Return the worst ratio of a latency to its limit. Above 1, this level misses the SLO.

        The ratio is infinite if a repeat is invalid, the request rate was not sustained, or a
        latency was not measured. Otherwise it is 0 when there is no SLO.
        """
        if not (self.is_valid and self.is_sustained):
            return math.inf
        return max(map(self._ratio_to, slo.limits)) if slo else 0

    def meets(self, slo: Slo | None) -> bool:
        """Return whether this level is valid, sustained its rate, and is within every limit."""
        return self.slo_ratio(slo) <= 1

    def _ratio_to(self, limit: SloLimit) -> float:
        return (self.latency(limit) or math.inf) / limit.ms


def _geometric_mean(values: Sequence[float]) -> float:
    # Logarithms would turn 100 into 100.00000000000004, which misses a limit of 100.
    return values[0] if len(set(values)) == 1 else statistics.geometric_mean(values)


def load_levels_of(points: Iterable[Point]) -> list[LoadLevel]:
    """Group a run's points by concurrency and request rate, with the lowest level first."""
    repeats: dict[tuple[int, float], list[Point]] = {}
    for point in points:
        repeats.setdefault((point.slot.concurrency, point.slot.rate), []).append(point)
    return [LoadLevel(repeats[key]) for key in sorted(repeats)]


def best_level(levels: Iterable[LoadLevel], slo: Slo | None) -> LoadLevel | None:
    """Return the concurrency or rate with the most throughput in the SLO, or None if all miss it.

    This is the rule by which a run scores, both in a ranking and while `orch tune` searches.
    """
    within_slo = (level for level in levels if level.meets(slo))
    return max(within_slo, key=attrgetter("throughput"), default=None)


def pareto_front(named: Iterable[tuple[str, LoadLevel]]) -> list[tuple[str, LoadLevel]]:
    """Return the (name, load level) pairs that none beats on both throughput and speed per user.

    A load level is a run's points at one concurrency and rate. The fastest per user comes first.
    """
    measured = [(name, level) for name, level in named if level.interactivity]
    measured.sort(key=lambda pair: (pair[1].interactivity, pair[1].throughput))
    front: list[tuple[str, LoadLevel]] = []
    for name, level in reversed(measured):
        if not front or level.throughput > front[-1][1].throughput:
            front.append((name, level))
    return front
