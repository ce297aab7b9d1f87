"""Measures each point that a run folder still lacks, and stores it as it completes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

from orchestrator.bench.attempt import Attempt
from orchestrator.bench.expectation import Expectation
from orchestrator.bench.load.generator import LoadGenerator, LoadLostError
from orchestrator.bench.point import measure_point
from orchestrator.bench.server import Server
from orchestrator.bench.vocabulary import Vocabulary
from orchestrator.progress.events import PointMeasured
from orchestrator.progress.reporter import Reporter, Show
from orchestrator.progress.tasks import TaskGroup
from orchestrator.results import Point, Reason
from orchestrator.results.schema.point import Slot
from orchestrator.results.search import missing_slots
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.diagnostics import Diagnostic
from orchestrator.spec.schema.sweep import Canary, Sweep


def missing_points(sweep: Sweep, folder: RunFolder) -> list[Slot]:
    return missing_slots(sweep, folder.read_points())


class Guide(Protocol):
    """Chooses each point once it has seen the one before, in place of the sweep's own list."""

    def next_slot(self) -> Slot | None: ...

    def measured(self, point: Point) -> None: ...


@dataclass
class Sweeper:
    """Measures a sweep's missing points. Call `run` again after restarting a lost worker."""

    sweep: Sweep
    vocabulary: Vocabulary
    folder: RunFolder
    reporter: Reporter
    guide: Guide | None = None
    _crashed_at: set[int] = field(default_factory=set)  # concurrencies, in a search

    def run(self, server: Server) -> None:
        self.reporter.report(_remarks_on(self.sweep))
        if server.nearest_host and not self.sweep.client_host:
            self.reporter.say(
                f"This machine cannot reach {server.url}, so {server.nearest_host} makes the load"
            )
        with self.reporter.steps() as show:
            for index, slot in enumerate(self._slots_in_turn()):
                try:
                    stops = self._measure(server, slot, show, is_first=not index)
                except LoadLostError:
                    if not (self.sweep.client_host or server.nearest_host):
                        raise
                    self.reporter.say("The load's node dropped its connection: measuring again")
                    stops = self._measure(server, slot, show, is_first=not index)
                if stops:
                    # In a search a crash is an answer: that concurrency is too high.
                    self._crashed_at.update([slot.concurrency] if self.sweep.find else ())
                    self.reporter.say(f"Stopped: {stops[0].text}")
                    return

    def _slots_in_turn(self) -> Iterator[Slot]:
        """In a search, each point decides the next."""
        if self.guide:
            yield from iter(self.guide.next_slot, None)
            return
        tried: set[Slot] = set()
        while untried := [
            slot
            for slot in missing_points(self.sweep, self.folder)
            if slot not in tried and slot.concurrency not in self._crashed_at
        ]:
            tried.update(batch := untried[:1] if self.sweep.find else untried)
            yield from batch

    def _measure(self, server: Server, slot: Slot, show: Show, *, is_first: bool) -> list[Reason]:
        """Stores the point, and gives any reasons to stop the sweep."""
        sweep, host = self.sweep, self.sweep.client_host or server.nearest_host
        if server.simulated:  # the simulator can answer only the default canary questions
            sweep = sweep.model_copy(update={"canary": Canary(enabled=sweep.canary.enabled)})
        own = {"request_rate": slot.rate or sweep.request_rate}
        sweep = sweep.model_copy(
            update=own | {"concurrency": [*sweep.concurrency, slot.concurrency]}
        )
        with LoadGenerator(lambda: server.open_load(host)) as generator, TaskGroup() as tasks:
            attempt = Attempt(
                server, sweep, self.vocabulary, self.folder, slot, is_first, generator, tasks, show
            )
            point, documents = measure_point(attempt)
            self.folder.write_point(point, documents)
        self.reporter.emit(PointMeasured(point))
        if self.guide:
            self.guide.measured(point)
        return attempt.reasons_to_stop


def _remarks_on(sweep: Sweep) -> Iterator[Diagnostic]:
    least = max(sweep.concurrency) * sweep.turns
    if sweep.num_prompts and sweep.num_prompts < least and not sweep.request_rate:
        message = f"{sweep.num_prompts} requests cannot reach concurrency {max(sweep.concurrency)}"
        yield Diagnostic(
            "warning", "too-few-prompts", message, f"Give --num-prompts {least}, or more."
        )
    if sweep.think_time and sweep.turns == 1:
        yield Diagnostic(
            "warning", "no-effect", "think time comes only between turns", "Add --turns."
        )
    if sweep.prefix_groups > 1 and not sweep.shared_prefix:
        yield Diagnostic(
            "warning", "no-effect", "prefix groups have no prefix", "Add --shared-prefix."
        )
    if sweep.expected and not any(Expectation.of(sweep, c) for c in sweep.concurrency):
        message = "no point of this sweep has the lengths and concurrency of an expected figure"
        yield Diagnostic("note", "nothing-expected", message)
    unused = "warmups" if sweep.trace else "duration"
    if getattr(sweep, unused) != getattr(Sweep(), unused):
        message = f"sweep.{unused} has no effect {'with' if sweep.trace else 'without'} a trace"
        yield Diagnostic("warning", "no-effect", message, "Remove it.")
