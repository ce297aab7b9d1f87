"""Stops a sweep that is far slower than its expected figures, as soon as that is certain."""

from dataclasses import dataclass
from typing import Self

from orchestrator.bench.attempt import PROBE_SECONDS, Attempt, Evidence, Observer
from orchestrator.bench.figures import tpot
from orchestrator.bench.load.generator import Measurement
from orchestrator.progress.events import Progress
from orchestrator.results import Point
from orchestrator.spec.schema.sweep import Expected, Sweep

_PROBE_WORDS = 128
_PROBE_TOKENS = 24
# Slow progress over a shorter time than this may be only a hiccup.
_MIN_PROGRESS_SECONDS = 10
_THROUGHPUT_UNITS = {
    "total_token_throughput": "total tokens/s",
    "output_throughput": "output tokens/s",
}
_LATENCY_NAMES = {"median_tpot_ms": "TPOT", "median_ttft_ms": "TTFT"}


@dataclass(frozen=True)
class Expectation:
    """The published figures that one point is expected to come near.

    Each `shortfall_in` method returns a sentence that says how many times too slow the server is.
    It returns "" if the server is within the factor that `sweep.shortfall` allows.
    """

    expected: Expected
    sweep: Sweep

    @classmethod
    def of(cls, sweep: Sweep, concurrency: int) -> Self | None:
        """Return the figures in `sweep.expected` for this concurrency, ISL and OSL, or None.

        Such published figures apply only to single-turn prompts with no shared prefix and no
        request rate.
        """
        if sweep.request_rate or sweep.shared_prefix or sweep.turns > 1:
            return None
        shape = (concurrency, sweep.isl, sweep.osl)
        for expected in reversed(sweep.expected):
            if (expected.concurrency, expected.isl, expected.osl) == shape:
                return cls(expected, sweep)
        return None

    @property
    def seconds_per_request(self) -> float:
        """The expected duration of one request, by Little's law if a throughput is stated."""
        expected = self.expected
        mean_input, mean_output = self._mean_length(expected.isl), self._mean_length(expected.osl)
        if throughput := expected.total_token_throughput:
            return expected.concurrency * (mean_input + mean_output) / throughput
        if throughput := expected.output_throughput:
            return expected.concurrency * mean_output / throughput
        decoding_ms = mean_output * (expected.median_tpot_ms or 0)
        return (decoding_ms + (expected.median_ttft_ms or decoding_ms)) / 1000

    def shortfall_in_idle_tpot(self, seconds: float) -> str:
        """Say how far an idle server's TPOT, `seconds`, exceeds that expected, or "" if tolerable.

        Traffic only slows a server down, so a TPOT that is too slow when idle is proof enough.
        """
        mean_output = self._mean_length(self.expected.osl)
        allowed_ms = self.expected.median_tpot_ms or self.seconds_per_request / mean_output * 1000
        ms = seconds * 1000
        measured = f"TPOT is {ms:.1f} ms on an idle server"
        return self._describe(ms / allowed_ms, measured, f"{allowed_ms:.4g}")

    def shortfall_in_progress(self, finished: int, seconds: float) -> str:
        """Say how far `finished` requests in `seconds` are behind the expected pace, or return "".

        "" means that the pace is tolerable, or that it is too early to tell. The requests in flight
        are counted as finished, so that no point is stopped too soon.
        """
        if seconds < _MIN_PROGRESS_SECONDS:
            return ""
        concurrency = self.expected.concurrency
        due = concurrency * seconds / self.seconds_per_request
        measured = f"{finished} requests finished in {seconds:.0f} s"
        return self._describe(due / (finished + concurrency), measured, f"{due:.0f}", "at least ")

    def shortfall_in_figures(self, point: Point) -> str:
        """Describe a point's first throughput or latency far worse than expected, or return ""."""
        shortfalls = []
        for key, unit in _THROUGHPUT_UNITS.items():
            expected, measured = getattr(self.expected, key), point.figure(key)
            if expected and measured:
                text = f"{measured:.1f} {unit}"
                shortfalls.append(self._describe(expected / measured, text, f"{expected:g}"))
        for key, name in _LATENCY_NAMES.items():
            expected, measured = getattr(self.expected, key), point.figure(key)
            if expected and measured:
                text = f"{name} is {measured:.1f} ms"
                shortfalls.append(self._describe(measured / expected, text, f"{expected:g}"))
        return next(filter(None, shortfalls), "")

    def _mean_length(self, longest: int) -> float:
        """Return the mean of lengths that are drawn between `range_ratio * longest` and longest."""
        return longest * (1 + self.sweep.range_ratio) / 2

    def _describe(self, factor: float, measured: str, expected: str, prefix: str = "") -> str:
        if factor <= self.sweep.shortfall:
            return ""
        source = f" ({self.expected.source})" if self.expected.source else ""
        comparison = f"{measured}, against an expected {expected}{source}"
        return f"the server is {prefix}{factor:.1f} times too slow: {comparison}"


class ShortfallCheck(Observer):
    """Compares a point with its expected figures before, during and after its traffic."""

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._expectation = Expectation.of(attempt.sweep, attempt.concurrency)

    def start(self) -> None:
        """Time one short request, which shows a grossly slow server within seconds."""
        expectation = self._expectation
        if expectation and not self.attempt.must_stop() and self._probe(expectation):
            # That request may have waited for a kernel to compile, so a second one decides.
            self._stop_if(self._probe(expectation))

    def tick(self, finished: int, seconds: float) -> None:
        if self._expectation:
            self._stop_if(self._expectation.shortfall_in_progress(finished, seconds))

    def finish(self, point: Point, measurement: Measurement) -> Evidence:
        if self._expectation and point.verdict != "invalid":
            self._stop_if(self._expectation.shortfall_in_figures(point))
        return Evidence()

    def _probe(self, expectation: Expectation) -> str:
        """Time one request on the idle server, and say if its TPOT is far worse than expected.

        Return "" if it is not.
        """
        self.attempt.show(Progress("checking the idle server's speed"))
        _, outcome = self.attempt.probe(_PROBE_WORDS, _PROBE_TOKENS)
        has_timed_out = outcome.failure == "stopped"
        seconds = PROBE_SECONDS / _PROBE_TOKENS if has_timed_out else tpot(outcome)
        return expectation.shortfall_in_idle_tpot(seconds)

    def _stop_if(self, shortfall: str) -> None:
        if shortfall:
            self.attempt.stop_sweep("shortfall", shortfall)
