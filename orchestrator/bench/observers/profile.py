"""Profiles a worker once the load is steady, and then ends the load."""

import threading
from concurrent.futures import Future
from pathlib import Path

from orchestrator.bench.attempt import Attempt
from orchestrator.bench.load.generator import Measurement
from orchestrator.bench.observers.base import Evidence, Observer, Stage
from orchestrator.results import Point
from orchestrator.results.verdict import PROFILED
from orchestrator.spec.diagnostics import RunError


class Profile(Observer):
    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._is_measured, self._load_has_ended = False, threading.Event()
        self._traces: Future[list[Path]] | None = None

    def begin(self, stage: Stage) -> None:
        self._is_measured = stage.is_measured

    def tick(self, finished: int, seconds: float) -> None:
        """Until a request has finished, decode's batch may still be filling."""
        attempt = self.attempt
        if (profiler := attempt.server.profiler) and self._is_measured and finished:
            to = attempt.folder.traces / profiler.worker.leader.name
            self._traces = self._traces or attempt.tasks.start(
                profiler.capture, to, self._load_has_ended
            )
            if self._traces.done():
                self._invalidate()

    def stop(self, point: Point, measurement: Measurement) -> Evidence:
        if self.attempt.server.profiler:
            self._load_has_ended.set()
            if self._traces:
                self.attempt.wait_for([self._traces], "fetching the traces")
            elif not self.attempt.must_stop():
                message = "the load ended before the profiler could start"
                raise RunError.of("no-trace", message, "Raise --num-prompts.")
            self._invalidate()
        return Evidence()

    def _invalidate(self) -> None:
        if all(reason.code != PROFILED for reason in self.attempt.reasons_to_stop):
            self.attempt.stop_sweep(
                PROFILED, "the profile is taken, and a point that ran under it is no measurement"
            )
