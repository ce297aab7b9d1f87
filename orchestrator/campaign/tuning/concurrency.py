"""Chooses the next point of one layout, until its best throughput within the SLO is known."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from orchestrator.campaign.tuning.space import ATTEMPTS, LayoutResult, SearchSpace
from orchestrator.results.load_level import LoadLevel
from orchestrator.results.schema.point import Slot
from orchestrator.results.search import LoadSearch

# A layout is saturated if WIDE_STEP times the concurrency gives under FLAT times the throughput.
FLAT = 1.03
WIDE_STEP = 1.4
# A layout may still win if it could reach this share of the best other layout's throughput.
CONTENDING = 0.95
# The search goes on while it could multiply the throughput by more than this.
GAIN_FOR_A_CONTENDER = 1.015
GAIN_FOR_OTHERS = 1.1
MAX_LEVELS = 14


@dataclass(frozen=True)
class ConcurrencySearch:
    """The search for the concurrency at which one layout has the most throughput within the SLO.

    It follows `LoadSearch` towards the edge of the SLO, but stops as soon as a higher concurrency
    could add little throughput.
    """

    space: SearchSpace
    result: LayoutResult

    def next_slot(self, start: int, rival: float) -> Slot | None:
        """Return the concurrency and repeat to measure next, or None if the layout is finished.

        `start` is the first concurrency to try. `rival` is the best throughput of any other layout.
        """
        result = self.result
        if result.has_failed:
            return None
        for point in result.points:
            # One crash, or one busy moment of the load generator, proves nothing.
            may_retry = result.failed_attempts[point.max_concurrency] < ATTEMPTS
            if point.verdict == "invalid" and may_retry:
                return point.slot
        concurrency = self._next_concurrency(start, rival) or self._concurrency_for_slope()
        return Slot(concurrency, 0, 1) if concurrency else self._missing_repeat()

    @cached_property
    def peak_throughput(self) -> float:
        """The estimated peak throughput within the SLO, or 0 if no measured concurrency meets it.

        The edge of the SLO lies between two measured concurrencies, so this may exceed every
        measurement.
        """
        if not self._met:
            return 0
        met, missed = self._met[-1], self._missed
        if not (missed and missed.is_valid and 0 < met.throughput < missed.throughput):
            return self._best
        gain = math.pow(missed.throughput / met.throughput, self._search.edge)
        return max(self._best, met.throughput * gain)

    @property
    def is_capped(self) -> bool:
        """Whether the throughput was still rising at the highest concurrency that is allowed."""
        is_at_the_cap = (self._search.highest_met or 0) >= self._search.highest
        return is_at_the_cap and not self._is_saturated

    def _next_concurrency(self, start: int, rival: float) -> int | None:
        if len(self.result.levels) >= MAX_LEVELS:
            return None
        if self._met and self._is_saturated:
            # Go back down to the knee of the curve, where latency is far lower.
            lowest = self.result.levels[0]
            return lowest.concurrency // 2 if lowest.throughput * FLAT >= self._best else None
        if self._missed and not self._is_worth_narrowing(self._met[-1], self._missed, rival):
            return None
        return replace(self._search, guess=start).next_load

    def _is_worth_narrowing(self, met: LoadLevel, missed: LoadLevel, rival: float) -> bool:
        """Return whether to try a concurrency between one that met the SLO and one that missed.

        It must promise enough extra throughput. Less is enough if this layout is close to `rival`,
        the best throughput of any other layout.
        """
        span = missed.concurrency / met.concurrency
        if not missed.is_valid:
            # An invalid point shows no throughput, so assume that it rises only slowly.
            return met.throughput * math.pow(span, 0.25) > self._best * GAIN_FOR_OTHERS
        hoped_for = self.peak_throughput if span < WIDE_STEP else missed.throughput
        needed_gain = GAIN_FOR_A_CONTENDER if hoped_for >= CONTENDING * rival else GAIN_FOR_OTHERS
        return hoped_for > self._best * needed_gain

    def _concurrency_for_slope(self) -> int | None:
        """Return half the lowest measured concurrency, if all so far lie within a factor of two.

        Only a layout with one worker in each role needs this, because larger ones are predicted
        from how it responds to load. Return None for any other, or if no point meets the SLO.
        """
        if not self._met or max(self.result.layout.counts) > 1:
            return None
        lowest, highest = self.result.levels[0].concurrency, self.result.levels[-1].concurrency
        return lowest // 2 if lowest > 1 and highest < 2 * lowest else None

    def _missing_repeat(self) -> Slot | None:
        """Return the next repeat to measure at the best concurrency, or None if it has enough."""
        best = self.result.best(self.space.slo)
        if not best or len(best.repeats) >= self.space.repeats:
            return None
        done = {point.repeat for point in best.repeats}
        return Slot(best.concurrency, 0, min(set(range(1, self.space.repeats + 1)) - done))

    @cached_property
    def _search(self) -> LoadSearch:
        highest = self.result.layout.shape.max_concurrency
        return LoadSearch(self.result.levels, self.space.slo, lowest=1, highest=highest)

    @cached_property
    def _met(self) -> list[LoadLevel]:
        """The points of each measured concurrency that meets the SLO, lowest concurrency first."""
        return [level for level in self.result.levels if level.meets(self.space.slo)]

    @property
    def _missed(self) -> LoadLevel | None:
        """The points of the next concurrency above the highest that meets the SLO, or None."""
        search = self._search
        if search.highest_met and search.lowest_missed:
            return search.measured[search.lowest_missed]
        return None

    @property
    def _best(self) -> float:
        return max(level.throughput for level in self._met)

    @property
    def _is_saturated(self) -> bool:
        """Whether a much lower concurrency gave almost the best throughput."""
        highest = self._met[-1].concurrency
        well_below = (level for level in self._met if level.concurrency * WIDE_STEP <= highest)
        return max((level.throughput for level in well_below), default=0) * FLAT >= self._best
