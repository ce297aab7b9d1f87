"""Chooses a trial's next point: it climbs until the SLO is missed or the throughput is flat."""

import math
from dataclasses import dataclass
from functools import cached_property

from orchestrator.campaign.tuning.space import ATTEMPTS, Space, Trial
from orchestrator.results.load_level import LoadLevel
from orchestrator.results.schema.point import Slot

FLAT = 1.03  # Throughput that gains less than this over a wide step is saturated.
WIDE_STEP = 1.4
# The edge of the SLO is found to within these, for a trial that may win and for any other.
FINE, COARSE = 1.015, 1.1
CONTENDING = 0.95  # of the best throughput elsewhere
MOST_LOADS = 14


@dataclass(frozen=True)
class Climb:
    space: Space
    trial: Trial

    def next_slot(self, start: int, rival: float) -> Slot | None:
        """`rival` is the best throughput of any other trial. None means that this one is over."""
        trial = self.trial
        if trial.has_failed:
            return None
        for point in trial.points:  # One crash, or one busy moment of the client, proves nothing.
            if point.verdict == "invalid" and trial.attempts[point.max_concurrency] < ATTEMPTS:
                return point.slot
        if not trial.loads:
            return Slot(min(start, trial.candidate.family.ceiling), 0, 1)
        if len(trial.loads) < MOST_LOADS and (concurrency := self._next_concurrency(rival)):
            return Slot(concurrency, 0, 1)
        best, lowest = trial.best(self.space.slo), trial.loads[0].concurrency
        is_narrow = trial.loads[-1].concurrency < 2 * lowest
        if best and is_narrow and lowest > 1 and max(trial.candidate.workers) == 1:
            return Slot(lowest // 2, 0, 1)  # Other layouts are predicted from this one's slope.
        if best and len(best.repeats) < self.space.repeats:
            missing = set(range(1, self.space.repeats + 1)) - {x.repeat for x in best.repeats}
            return Slot(best.concurrency, 0, min(missing))
        return None

    @cached_property
    def reach(self) -> float:
        """The throughput at the very edge of the SLO, which lies between two of its points."""
        if not self._met:
            return 0
        top, missed = self._met[-1].throughput, self._missed
        beyond = missed.throughput if missed and missed.is_valid else 0
        edge = top * (beyond / top) ** self._edge if 0 < top < beyond else 0
        return max(edge, *(load.throughput for load in self._met))

    @property
    def is_capped(self) -> bool:
        """Whether only the ceiling has kept it from climbing on."""
        is_at_it = self._met and self._met[-1].concurrency >= self.trial.candidate.family.ceiling
        return bool(is_at_it) and not self._is_saturated

    def _next_concurrency(self, rival: float) -> int | None:
        lowest = self.trial.loads[0]
        if not self._met:
            return self._below(lowest)
        best = max(load.throughput for load in self._met)
        if self._is_saturated:  # It goes back down to the knee, where latency is far lower.
            return lowest.concurrency // 2 if lowest.throughput * FLAT >= best else None
        top, ceiling = self._met[-1], self.trial.candidate.family.ceiling
        if not (missed := self._missed):
            step = _within(1.15, max(top.slo_ratio(self.space.slo), 0.5) ** -2, 2)
            higher = min(math.ceil(top.concurrency * step), ceiling)
            return higher if higher > top.concurrency else None
        span = missed.concurrency / top.concurrency
        at_most = missed.throughput if missed.is_valid else top.throughput * span**0.25
        expected = self.reach if span < WIDE_STEP and missed.is_valid else at_most
        tolerance = FINE if expected >= CONTENDING * rival and missed.is_valid else COARSE
        if expected <= best * tolerance or missed.concurrency - top.concurrency == 1:
            return None
        between = round(top.concurrency * span ** _within(0.35, 0.9 * self._edge, 0.8))
        return int(_within(top.concurrency + 1, between, missed.concurrency - 1))

    def _below(self, lowest: LoadLevel) -> int | None:
        slo = self.space.slo
        # TTFT shoots up past saturation, whereas a step slows gently as its batch grows.
        power = -0.5 if slo and lowest.tightest_limit(slo).latency == "ttft" else -1.5
        factor = _within(0.25, lowest.slo_ratio(slo) ** power, 0.8) ** len(self.trial.loads)
        lower = max(int(lowest.concurrency * factor), 1)
        return lower if lower < lowest.concurrency else None

    @cached_property
    def _met(self) -> list[LoadLevel]:
        return [load for load in self.trial.loads if load.meets(self.space.slo)]

    @cached_property
    def _missed(self) -> LoadLevel | None:
        """The lightest load above all that meet the SLO."""
        top = self._met[-1].concurrency
        return next((load for load in self.trial.loads if load.concurrency > top), None)

    @property
    def _edge(self) -> float:
        """How far from the last load that meets the SLO to the next its limit lies, from 0 to 1."""
        assert self._missed
        low, high = (load.slo_ratio(self.space.slo) for load in (self._met[-1], self._missed))
        return math.log(low) / math.log(low / high) if low and high < math.inf else 0.5

    @property
    def _is_saturated(self) -> bool:
        top = self._met[-1].concurrency
        well_below = [x.throughput for x in self._met if x.concurrency * WIDE_STEP <= top]
        return max(well_below, default=0) * FLAT >= max(x.throughput for x in self._met)


def _within(least: float, value: float, most: float) -> float:
    return min(max(value, least), most)
