"""Samples the servers and their hardware during a point, and then says what limited it."""

import contextlib
import time
from typing import Any

import msgspec

from orchestrator.bench.attempt import Attempt
from orchestrator.bench.figures import tpot
from orchestrator.bench.load.generator import Measurement
from orchestrator.bench.observers.base import Evidence, Observer, Stage
from orchestrator.deploy.telemetry.sampler import Sampler
from orchestrator.progress.events import Progress
from orchestrator.results import Point
from orchestrator.results.bottleneck.analysis import analyse_series, client_bottleneck
from orchestrator.results.bottleneck.summary import Window
from orchestrator.results.schema.point import point_name
from orchestrator.results.schema.telemetry import Bottleneck, SingleRequestBaseline

SOLO_TOKENS = 32  # So many are enough to time a step.


class Telemetry(Observer):
    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        name = point_name(attempt.sweep, attempt.slot)
        self._series, self._sources = attempt.folder.series(name), attempt.server.sources
        self._sampler = Sampler(self._sources, self._series.append)
        self._started_by = float("inf")  # The stage had begun by this time.

    def start(self) -> None:
        with contextlib.suppress(OSError):
            self._series.clear()
        self._sampler.start(self.attempt.tasks)

    def begin(self, stage: Stage) -> None:
        if stage.is_measured:
            self._started_by = float("inf")
            self._sampler.begin_anew()
            # A counter's rise runs from the last sample before the load. That sample must come
            # after the warm-up, or the warm-up's last requests would be counted for the point.
            self._sampler.catch_up()

    def tick(self, finished: int, seconds: float) -> None:
        self._started_by = min(self._started_by, time.time() - seconds)

    def stop(self, point: Point, measurement: Measurement) -> Evidence:
        if not self._sources:
            return Evidence(fields={"bottleneck": self._unobserved(point)})
        try:
            return Evidence(fields=self._explained(point))
        except Exception as error:  # A point may have taken an hour, and is worth more than this.
            evidence = f"orch failed to explain it: {error!r:.200}"
            return Evidence(fields={"bottleneck": Bottleneck("unknown", "undecided", evidence)})
        finally:
            self._sampler.stop()

    def _explained(self, point: Point) -> dict[str, Any]:
        self._sampler.catch_up()
        silent, window = self._sampler.silent, self._window(point)
        workers = [source for source in self._sources if source.role not in ("", "router")]
        unheard = [f"{each.name} ({silent[each]})" for each in workers if each in silent]
        solo = self._solo(point) if len(unheard) < len(workers) else None
        point, plan = msgspec.structs.replace(point, solo=solo), self.attempt.server.plan
        return {"solo": solo} | analyse_series(point, plan, self._series, window, unheard)

    def _unobserved(self, point: Point) -> Bottleneck:
        advice = "Name each worker's metrics with --metrics ROLE=URL."
        if self.attempt.server.plan:
            advice = "Remove observe: false."
        return client_bottleneck(point) or Bottleneck(
            "unknown", "not-observed", "Nothing was observed.", advice
        )

    def _window(self, point: Point) -> Window:
        """A node that makes the load has a clock of its own."""
        start, attempt = point.benchmark_start_time_unix or 0, self.attempt
        if (
            attempt.sweep.client_host or attempt.server.nearest_host
        ) and self._started_by < time.time():
            start = self._started_by
        return Window(start, start + (point.duration or 0))

    def _solo(self, point: Point) -> SingleRequestBaseline | None:
        """Times one request on the idle deployment, between two samples."""
        attempt, server = self.attempt, self.attempt.server
        is_needed = (
            (point.peak_concurrency or 0) > 1 and not point.trace and server.answers_baseline
        )
        if not is_needed or point.verdict == "invalid" or attempt.must_stop():
            return None
        attempt.show(Progress("timing one request alone"))
        uncached = (point.requested.mean_input or 0) * (1 - (point.cache_hit_asked or 0))
        words = round(uncached) - attempt.vocabulary.overhead
        # Under speculation a step yields several tokens, and their number varies.
        tokens = SOLO_TOKENS * (4 if server.plan and server.plan.groups[-1].mtp else 1)
        start = time.time()
        alone = attempt.probe(max(words, 1), min(attempt.sweep.osl, tokens))[1]
        if alone.failure or not alone.first:
            server.answers_baseline = False
            return None
        end = time.time()
        self._sampler.catch_up()
        times = (alone.last - alone.sent, alone.first - alone.sent, tpot(alone))
        e2el, ttft, step = (round(1000 * seconds, 3) for seconds in times)
        return SingleRequestBaseline(start, end, e2el, ttft, step or None)
