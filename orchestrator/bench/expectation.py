"""Compares a point with published figures, as early as the shortfall is certain."""

from dataclasses import dataclass
from typing import Self

from orchestrator.results import Point
from orchestrator.spec.schema.sweep import Expected, Sweep

_RATES = {"total_token_throughput": "total tok/s", "output_throughput": "output tok/s"}
_LATENCIES = {"median_tpot_ms": "TPOT", "median_ttft_ms": "TTFT"}


@dataclass(frozen=True)
class Expectation:
    """Each method returns a sentence that says by how much the point falls short, or ""."""

    expected: Expected
    sweep: Sweep

    @classmethod
    def of(cls, sweep: Sweep, concurrency: int) -> Self | None:
        point = (concurrency, sweep.isl, sweep.osl)
        stated = [
            found for found in sweep.expected if (found.concurrency, found.isl, found.osl) == point
        ]
        is_plain = not (sweep.request_rate or sweep.shared_prefix or sweep.turns > 1)
        return cls(stated[-1], sweep) if stated and is_plain else None

    @property
    def seconds_per_request(self) -> float:
        """The expected time of one request. Little's law gives it, if a throughput is stated."""
        expected, scale = self.expected, (1 + self.sweep.range_ratio) / 2
        if rate := expected.total_token_throughput:
            return expected.concurrency * (expected.isl + expected.osl) * scale / rate
        if rate := expected.output_throughput:
            return expected.concurrency * expected.osl * scale / rate
        decoding = expected.osl * scale * (expected.median_tpot_ms or 0)
        return (decoding + (expected.median_ttft_ms or decoding)) / 1000

    def by_idle_tpot(self, seconds: float) -> str:
        """Load only slows a server, so one request alone gives a bound on TPOT."""
        mean_output = self.expected.osl * (1 + self.sweep.range_ratio) / 2
        allowed_ms = self.expected.median_tpot_ms or self.seconds_per_request / mean_output * 1000
        ms = seconds * 1000
        return self._short(
            ms / allowed_ms, f"TPOT is {ms:.1f} ms with no load", f"{allowed_ms:.4g}"
        )

    def by_progress(self, finished: int, seconds: float) -> str:
        """It counts the requests in flight as finished, so it never stops a point too soon."""
        concurrency, each = self.expected.concurrency, self.seconds_per_request
        due = concurrency * seconds / each
        if seconds < 10:  # too short to tell from a hiccup
            return ""
        found = f"{finished} requests finished in {seconds:.0f} s"
        return self._short(due / (finished + concurrency), found, f"{due:.0f}", "at least ")

    def by_figures(self, point: Point) -> str:
        shortfalls = []
        for key, unit in _RATES.items():
            if (wanted := getattr(self.expected, key)) and (found := point.figure(key)):
                shortfalls.append(self._short(wanted / found, f"{found:.1f} {unit}", f"{wanted:g}"))
        for key, name in _LATENCIES.items():
            if (wanted := getattr(self.expected, key)) and (found := point.figure(key)):
                said = f"{name} is {found:.1f} ms"
                shortfalls.append(self._short(found / wanted, said, f"{wanted:g}"))
        return next(filter(None, shortfalls), "")

    def _short(self, factor: float, found: str, wanted: str, bound: str = "") -> str:
        if factor <= self.sweep.shortfall:
            return ""
        source = f" ({self.expected.source})" if self.expected.source else ""
        return f"{bound}{factor:.1f} times too slow: {found}, against an expected {wanted}{source}"
