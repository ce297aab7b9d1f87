"""Stops a sweep that is far slower than its expected figures, as early as that is certain."""

from orchestrator.bench.attempt import PROBE_SECONDS, Attempt
from orchestrator.bench.expectation import Expectation
from orchestrator.bench.figures import tpot
from orchestrator.bench.load.generator import Measurement
from orchestrator.bench.observers.base import Evidence, Observer
from orchestrator.progress.events import Progress
from orchestrator.results import Point

_PROBE_WORDS, _PROBE_TOKENS = 128, 24


class ExpectedFigures(Observer):
    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._expectation = Expectation.of(attempt.sweep, attempt.concurrency)

    def start(self) -> None:
        """One short request shows a grossly slow server in seconds, whatever the lengths."""
        if (expectation := self._expectation) and not self.attempt.must_stop():
            # The first request may have waited for a kernel to compile.
            self._stop_if(self._idle_shortfall(expectation) and self._idle_shortfall(expectation))

    def tick(self, finished: int, seconds: float) -> None:
        if self._expectation:
            self._stop_if(self._expectation.by_progress(finished, seconds))

    def stop(self, point: Point, measurement: Measurement) -> Evidence:
        if self._expectation and point.verdict != "invalid":
            self._stop_if(self._expectation.by_figures(point))
        return Evidence()

    def _idle_shortfall(self, expectation: Expectation) -> str:
        self.attempt.show(Progress("checking the speed with no load"))
        outcome = self.attempt.probe(_PROBE_WORDS, _PROBE_TOKENS)[1]
        is_cut = outcome.failure == "stopped"
        return expectation.by_idle_tpot(PROBE_SECONDS / _PROBE_TOKENS if is_cut else tpot(outcome))

    def _stop_if(self, shortfall: str) -> None:
        if shortfall:
            self.attempt.stop_sweep("shortfall", shortfall)
