"""Finds the highest concurrency that keeps within latency limits, by bisection."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.config.sweep import Limits

RESOLUTION = 0.02  # closer than this, noise decides


@dataclass(frozen=True)
class Search:
    path: list[int]  # the concurrencies to measure, as far as the points so far decide them
    highest_met: int | None
    lowest_missed: int | None
    is_finished: bool


def search(limits: Limits, bounds: Sequence[int], points: Sequence[Mapping[str, Any]]) -> Search:
    """Between the least and the most of `bounds`, or from 1 up to a single one."""
    most, least = max(bounds), min(bounds) if len(bounds) > 1 else 1
    path: list[int] = []
    met = missed = None
    trying: int | None = most
    while trying:
        path.append(trying)
        if not (repeats := [point for point in points if point["max_concurrency"] == trying]):
            break
        met, missed = (trying, missed) if meets(limits, repeats) else (met, trying)
        trying = _next(least, met, missed)
    return Search(path, met, missed, is_finished=trying is None)


def meets(limits: Limits, repeats: Sequence[Mapping[str, Any]]) -> bool:
    """An invalid point does not: past their capacity, servers often drop requests."""
    return all(point["verdict"] != "invalid" for point in repeats) and all(
        statistics.fmean(point[f"{limits.at}_{name}_ms"] for point in repeats) <= limit
        for name in ("ttft", "tpot", "e2el")
        if (limit := getattr(limits, name))
    )


def _next(least: int, met: int | None, missed: int | None) -> int | None:
    if missed in (None, least):
        return None
    assert missed
    # The least is tried last, as a point at concurrency 1 says little and is no quicker.
    floor = met or least
    if missed - floor <= max(1, floor * RESOLUTION):
        return None if met else least
    return min(max(round(math.sqrt(floor * missed)), floor + 1), missed - 1)
