"""Which points a sweep still needs. With limits, it bisects for the highest concurrency."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.results import Point
from orchestrator.results.load_level import LoadLevel
from orchestrator.results.schema.point import Slot
from orchestrator.spec.schema.slo import Slo
from orchestrator.spec.schema.sweep import Sweep

RESOLUTION = 0.02  # closer than this, noise decides


@dataclass(frozen=True)
class Search:
    path: list[int]  # the concurrencies to measure, as far as the points so far decide them
    highest_met: int | None
    lowest_missed: int | None
    is_finished: bool


def missing_slots(sweep: Sweep, points: Sequence[Point]) -> list[Slot]:
    """An invalid point counts as missing."""
    done = {point.slot for point in points if point.verdict != "invalid"}
    repeats, rates = range(1, sweep.repeat + 1), sweep.rates or [0]
    # Repeats are whole passes, so that a drift shows as noise and not as a trend.
    wanted = [
        Slot(c, rate, repeat) for repeat in repeats for c in sweep.concurrency for rate in rates
    ]
    if sweep.find and sweep.concurrency:
        path = search(sweep.find, sweep.concurrency, points).path
        wanted = [Slot(concurrency, 0, repeat) for concurrency in path for repeat in repeats]
    return [slot for slot in wanted if slot not in done]


def search(limits: Slo, bounds: Sequence[int], points: Sequence[Point]) -> Search:
    """Searches between the least and the most of `bounds`, or from 1 if there is only one."""
    most, least = max(bounds), min(bounds) if len(bounds) > 1 else 1
    path: list[int] = []
    met = missed = None
    trying: int | None = most
    while trying:
        path.append(trying)
        if not (repeats := [point for point in points if point.max_concurrency == trying]):
            break
        if not all(point.sustained for point in repeats) and not met:
            least = trying + 1  # a lower cap would fall further behind the arrivals
            if least >= (missed or least):
                return Search(path, None, missed or trying, is_finished=True)
        else:
            met, missed = (trying, missed) if LoadLevel(repeats).meets(limits) else (met, trying)
        trying = _next(least, met, missed)
    return Search(path, met, missed, is_finished=trying is None)


def _next(least: int, met: int | None, missed: int | None) -> int | None:
    if missed in (None, least):
        return None
    assert missed
    # The least is tried last, as a point at concurrency 1 says little and is no quicker.
    floor = met or least
    if missed - floor <= max(1, floor * RESOLUTION):
        return None if met else least
    return min(max(round(math.sqrt(floor * missed)), floor + 1), missed - 1)
