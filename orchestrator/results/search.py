"""The search for the highest load that meets an SLO, which `--find` and `orch tune` share.

A search keeps no state. It is built from the points measured so far and names the next load to
measure, so a run that is resumed or read back from its folder reaches the same conclusion.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from orchestrator.results import Point
from orchestrator.results.load_level import LoadLevel, load_levels_of
from orchestrator.results.schema.point import Slot
from orchestrator.spec.schema.slo import Slo
from orchestrator.spec.schema.sweep import Sweep

# Two loads, or two latencies, that are closer than this fraction differ only by noise.
RESOLUTION = 0.02
# The least and the most by which one step away from a guess multiplies the load.
STEP_UP = (1.15, 2)
STEP_DOWN = (0.25, 0.8)
# A step between two loads goes at least and at most this far from the lower to the higher.
AIM = (0.35, 0.8)


class Axis(NamedTuple):
    """The measure of load, such as concurrency, that is varied to find the most an SLO allows.

    Its values are whole numbers, in any unit.
    """

    load_of: Callable[[LoadLevel], int]
    # Whether a level missed the SLO because its load was too low, and not too high.
    is_too_low: Callable[[LoadLevel], bool] = lambda _: False


# With a request rate, the concurrency is a cap. A lower cap would fall further behind the arrivals.
CONCURRENCY = Axis(lambda level: level.concurrency, lambda level: not level.is_sustained)


@dataclass(frozen=True)
class LoadSearch:
    """A search for the highest load from `lowest` to `highest` that meets the SLO.

    The search first looks for one load that meets the SLO and a higher one that misses it. With a
    guess, it starts there and steps up or down. Without one, it starts at the highest load and
    bisects downwards. It then narrows the gap between the two loads, by aiming where their
    latencies put the limit. It assumes that latency rises with the load.
    """

    levels: Sequence[LoadLevel]  # what has been measured so far
    slo: Slo | None
    lowest: int
    highest: int
    guess: int | None = None
    axis: Axis = CONCURRENCY

    @cached_property
    def measured(self) -> dict[int, LoadLevel]:
        """The measured levels by their load, from the lowest load to the highest."""
        ordered = sorted(self.levels, key=self.axis.load_of)
        return {self.axis.load_of(level): level for level in ordered}

    @cached_property
    def highest_met(self) -> int | None:
        """The highest measured load that meets the SLO, or None if no load has met it."""
        met = (load for load, level in self.measured.items() if level.meets(self.slo))
        return max(met, default=None)

    @cached_property
    def lowest_missed(self) -> int | None:
        """The lowest measured load above the highest that met the SLO, or None if there is none.

        If no load has met the SLO, this is the lowest load that missed it by being too high, or
        failing that the highest load that was too low.
        """
        if self.highest_met:
            return next((load for load in self.measured if load > self.highest_met), None)
        too_high = (load for load in self.measured if load not in self._too_low)
        return next(too_high, max(self._too_low, default=None))

    @cached_property
    def edge(self) -> float:
        """The estimated load at which latency reaches the SLO's limit, as a fraction from 0 to 1.

        0 is the highest load that met the SLO, and 1 is the next one measured, which missed it. It
        is interpolated from their latencies on a log scale, and is 0.5 if those do not show it.
        """
        if not (self.highest_met and self.lowest_missed):
            return 0.5
        low = self.measured[self.highest_met].slo_ratio(self.slo)
        high = self.measured[self.lowest_missed].slo_ratio(self.slo)
        if not 0 < low * (1 + RESOLUTION) < high < math.inf:
            return 0.5
        return math.log(low) / math.log(low / high)

    @property
    def is_finished(self) -> bool:
        return self.next_load is None

    @cached_property
    def next_load(self) -> int | None:
        """The load to measure next, or None if the search is finished."""
        met, missed = self.highest_met, self.lowest_missed
        if met and missed:
            # Aim a little short of the edge, since only a load within the SLO can be the answer.
            return _between(met, missed, _clamp(0.9 * self.edge, *AIM))
        if met:
            return self._step_up(met)
        if missed:
            return self._step_down(missed)
        return min(self.guess or self.highest, self.highest)

    def _step_up(self, met: int) -> int | None:
        """Return a load above one that met the SLO, or None if the range has no higher load."""
        if met >= self.highest:
            return None
        if not self.guess:
            return self.highest
        ratio = self.measured[met].slo_ratio(self.slo)
        factor = _clamp(ratio**-2 if ratio else math.inf, *STEP_UP)
        return min(math.ceil(met * factor), self.highest)

    def _step_down(self, missed: int) -> int | None:
        """Return a load below one that missed the SLO, or None if no lower load could meet it."""
        floor = max([self.lowest, *(load + 1 for load in self._too_low)])
        if missed <= floor:
            return None
        if not self.guess:
            # The floor is tried last, as a point at concurrency 1 says little and is no quicker.
            return _between(floor, missed, 0.5) or floor
        level = self.measured[missed]
        # TTFT shoots up past saturation, so a large miss needs only a small step. A decode step
        # slows gently as its batch grows, so the same miss in TPOT needs a large one.
        misses_ttft = self.slo and level.tightest_limit(self.slo).latency == "ttft"
        factor = _clamp(level.slo_ratio(self.slo) ** (-0.5 if misses_ttft else -1.5), *STEP_DOWN)
        # Each further miss makes the step longer.
        return max(int(missed * factor ** len(self.measured)), floor)

    @cached_property
    def _too_low(self) -> list[int]:
        return [load for load, level in self.measured.items() if self.axis.is_too_low(level)]


def search_concurrency(slo: Slo, bounds: Sequence[int], points: Sequence[Point]) -> LoadSearch:
    """Return the search that `--find` makes, as far as these points have taken it.

    It covers the concurrencies from the least to the most of `bounds`, or from 1 if there is only
    one bound.
    """
    lowest = min(bounds) if len(bounds) > 1 else 1
    highest = max(bounds)
    in_range = (point for point in points if lowest <= point.max_concurrency <= highest)
    return LoadSearch(load_levels_of(in_range), slo, lowest, highest)


def missing_slots(sweep: Sweep, points: Sequence[Point]) -> list[Slot]:
    """Return the concurrency, rate and repeat of each point that the sweep has yet to measure.

    An invalid point counts as missing. With `sweep.find`, the list ends at the search's next
    concurrency, since its result decides the one after.
    """
    repeats = range(1, sweep.repeat + 1)
    if sweep.find and sweep.concurrency:
        search = search_concurrency(sweep.find, sweep.concurrency, points)
        loads = [*search.measured, search.next_load]
        wanted = [Slot(load, 0, repeat) for load in loads if load for repeat in repeats]
    else:
        # Repeats are whole passes, so that a drift shows as noise and not as a trend.
        passes = itertools.product(repeats, sweep.concurrency, sweep.rates or [0])
        wanted = [Slot(concurrency, rate, repeat) for repeat, concurrency, rate in passes]
    done = {point.slot for point in points if point.verdict != "invalid"}
    return [slot for slot in wanted if slot not in done]


def _between(low: int, high: int, share: float) -> int | None:
    """Return the load that lies this share of the way from `low` to `high`, on a log scale.

    Return None if the two loads are too close to tell apart.
    """
    if high - low <= max(1, low * RESOLUTION):
        return None
    return min(max(round(low * (high / low) ** share), low + 1), high - 1)


def _clamp(value: float, least: float, most: float) -> float:
    return min(max(value, least), most)
