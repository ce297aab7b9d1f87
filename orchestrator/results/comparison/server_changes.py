"""Lists what differs between A and B in the servers' own metrics, such as queues and KV usage."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.results.comparison.matching import Match, Repeat
from orchestrator.results.schema.point import Point
from orchestrator.results.schema.telemetry import TTFT_STAGES

# A figure is listed if it changed by this share of itself, and also by its own `min_change`.
_MIN_RELATIVE_CHANGE = 0.1
_MIN_SHARE_OF_TTFT = 0.05  # The `min_change` of a stage of TTFT.
# For each field of RoleMetrics: its label, its format and its `min_change`.
_ROLE_FIGURES = {
    "running": ("requests running", ".1f", 1),
    "waiting": ("requests waiting", ".1f", 1),
    "kv_usage": ("KV cache in use", ".0%", 0.1),
    "accept_length": ("acceptance length", ".2f", 0.05),
    "busiest_share": ("busiest rank's requests / mean", ".2f", 0.3),
}
_FINDING_CODES = ("retractions", "throttled", "ecc-errors", "retransmissions", "failed-transfers")


@dataclass(frozen=True)
class ServerChange:
    """A figure of the servers that differs between A and B at one point, with both values."""

    point: str
    what: str
    a: str
    b: str


class _Figure(NamedTuple):
    value: float
    format_spec: str
    min_change: float


def find_server_changes(match: Match) -> Iterator[ServerChange]:
    """Yield what differs in the servers' metrics between two compared runs, at one point.

    That may be the bottleneck, a figure of a role, a part of TTFT, or an anomaly. A figure is
    compared only if every usable repeat of both runs has measured it.
    """
    points_a, points_b = _observed_points(match.a), _observed_points(match.b)
    if not (points_a and points_b):
        return
    key = str(match.key)
    bottleneck_a, bottleneck_b = _usual_bottleneck(points_a), _usual_bottleneck(points_b)
    if bottleneck_a != bottleneck_b:
        yield ServerChange(key, "bottleneck", bottleneck_a, bottleneck_b)

    repeats_a = [_figures_of(point) for point in points_a]
    repeats_b = [_figures_of(point) for point in points_b]
    for label in repeats_a[0]:
        if all(label in figures for figures in (*repeats_a, *repeats_b)):
            a = [figures[label] for figures in repeats_a]
            b = [figures[label] for figures in repeats_b]
            if _has_changed(a, b):
                yield ServerChange(key, label, _mean_text(a), _mean_text(b))

    for code in _FINDING_CODES:
        in_a, in_b = _has_finding(points_a, code), _has_finding(points_b, code)
        if in_a != in_b:
            yield ServerChange(key, code, "yes" if in_a else "no", "yes" if in_b else "no")


def _observed_points(repeats: Sequence[Repeat]) -> list[Point]:
    return [point for _, point in repeats if point.roles and point.verdict != "invalid"]


def _usual_bottleneck(repeats: Sequence[Point]) -> str:
    """Return the bottleneck that most of the repeats have, as in "decode (kv-full)"."""
    counts: Counter[str] = Counter()
    for point in repeats:
        if bottleneck := point.bottleneck:
            stage = bottleneck.stage
            counts[stage if stage == "none" else f"{stage} ({bottleneck.cause})"] += 1
    return max(counts, key=counts.__getitem__, default="unknown")


def _figures_of(point: Point) -> dict[str, _Figure]:
    """Return the parts of a point's TTFT and each role's server metrics, by their labels."""
    figures = {}
    min_ms = _MIN_SHARE_OF_TTFT * (point.mean_ttft_ms or 0)
    for stage, ms in point.ttft_stages_ms.items():
        figures[f"TTFT: {TTFT_STAGES.get(stage, stage)}, ms"] = _Figure(ms, ".1f", min_ms)
    for role, metrics in point.roles.items():
        for name, (label, format_spec, min_change) in _ROLE_FIGURES.items():
            value = getattr(metrics, name)
            if value is not None:
                figures[f"{role}: {label}"] = _Figure(value, format_spec, min_change)
    return figures


def _has_changed(a: Sequence[_Figure], b: Sequence[_Figure]) -> bool:
    """Return whether a figure's means are far apart on A and B, with no overlap of the repeats."""
    values_a = [figure.value for figure in a]
    values_b = [figure.value for figure in b]
    mean_a, mean_b = statistics.fmean(values_a), statistics.fmean(values_b)
    min_change = max(_MIN_RELATIVE_CHANGE * max(mean_a, mean_b), a[0].min_change, b[0].min_change)
    are_apart = max(values_a) < min(values_b) or max(values_b) < min(values_a)
    return are_apart and abs(mean_b - mean_a) >= min_change


def _mean_text(repeats: Sequence[_Figure]) -> str:
    return format(statistics.fmean(figure.value for figure in repeats), repeats[0].format_spec)


def _has_finding(repeats: Sequence[Point], code: str) -> bool:
    return any(finding.code == code for point in repeats for finding in point.findings)
