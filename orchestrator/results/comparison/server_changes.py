"""What the servers showed on two sides of a comparison, where that differs."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.results import Point
from orchestrator.results.schema.telemetry import TTFT_STAGES

# A figure has moved if it changed by this share of itself, and by its own least step.
MOVED = 0.1
_OF_A_ROLE = {
    "running": ("requests running", ".1f", 1),
    "waiting": ("requests waiting", ".1f", 1),
    "kv_usage": ("KV cache in use", ".0%", 0.1),
    "accept_length": ("acceptance length", ".2f", 0.05),
    "busiest_share": ("busiest rank, over the mean", ".2f", 0.3),
}
_LEAST_OF_TTFT = 0.05
_FINDINGS = ("retractions", "throttled", "ecc-errors", "retransmissions", "failed-transfers")


@dataclass(frozen=True)
class Move:
    point: str
    what: str
    a: str
    b: str


class _Figure(NamedTuple):
    value: float
    form: str
    least_step: float


def moves(place: str, a: Sequence[Point], b: Sequence[Point]) -> Iterator[Move]:
    """Only what both sides have measured can move. Their repeats must not overlap in it."""
    a, b = (
        [point for point in side if point.roles and point.verdict != "invalid"] for side in (a, b)
    )
    if not (a and b):
        return
    if (was := _bottleneck(a)) != (now := _bottleneck(b)):
        yield Move(place, "bottleneck", was, now)
    before, after = ([_figures(point) for point in side] for side in (a, b))
    for what, (_, form, _) in before[0].items():
        if all(what in figures for figures in (*before, *after)):
            old, new = ([figures[what].value for figures in side] for side in (before, after))
            means = statistics.fmean(old), statistics.fmean(new)
            step = max(side[0][what].least_step for side in (before, after))
            is_large = abs(means[1] - means[0]) >= max(MOVED * max(means), step)
            if is_large and (max(old) < min(new) or max(new) < min(old)):
                yield Move(place, what, *(format(mean, form) for mean in means))
    for code in _FINDINGS:
        seen = [any(f.code == code for point in side for f in point.findings) for side in (a, b)]
        if seen[0] != seen[1]:
            yield Move(place, code, *("yes" if each else "no" for each in seen))


def _bottleneck(repeats: Sequence[Point]) -> str:
    found = (point.bottleneck for point in repeats if point.bottleneck)
    named = Counter(each.stage + f" ({each.cause})" * (each.stage != "none") for each in found)
    return max(named, key=named.__getitem__, default="unknown")


def _figures(point: Point) -> dict[str, _Figure]:
    least = _LEAST_OF_TTFT * (point.mean_ttft_ms or 0)
    stages = point.ttft_stages_ms
    found = {
        f"TTFT: {TTFT_STAGES.get(k, k)}, ms": _Figure(ms, ".1f", least) for k, ms in stages.items()
    }
    for role, load in point.roles.items():
        for key, (label, form, step) in _OF_A_ROLE.items():
            if (value := getattr(load, key)) is not None:
                found[f"{role}: {label}"] = _Figure(value, form, step)
    return found
