"""Reduces the series of each rank, GPU or NIC to a few figures for the measured window."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.adapters.metrics import SCHEDULER_GAUGES, repeats_stale_gauges
from orchestrator.results.store.series import NAMES, Row, SeriesFolder, Table

LEAST_SAMPLES = 3


class Window(NamedTuple):
    start: float  # Both are Unix times, by the controller's clock.
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


@dataclass
class Column:
    """One figure of one source. It is read as a gauge or as a counter, as its kind requires."""

    integral: float = 0  # by trapezoids, which are cut at the window's ends
    covered: float = 0  # seconds of the window that lie between two samples
    longest_gap: float = 0
    rise: float = 0
    peak: float = 0
    samples: int = 0  # inside the window
    _last: tuple[float, float] | None = None

    @property
    def mean(self) -> float:
        return self.integral / self.covered if self.covered else 0

    def add(self, time: float, value: float, window: Window) -> None:
        before, self._last = self._last, (time, value)
        if window.start <= time <= window.end:
            self.peak = max(self.peak, value)
            self.samples += 1
        if not before:
            return
        then, old = before
        if (begin := max(then, window.start)) < (end := min(time, window.end)):
            middle = old + (value - old) * ((begin + end) / 2 - then) / (time - then)
            self.integral += middle * (end - begin)
            self.covered += end - begin
            self.longest_gap = max(self.longest_gap, time - then)
            self.rise += value - old if value >= old else value  # It may have been reset.


@dataclass
class SourceSummary:
    """A DP rank or a whole process, a GPU, or a NIC."""

    names: dict[str, str]
    columns: dict[str, Column] = field(default_factory=dict)
    samples: int = 0
    # These two hold each gauge's integral over some of the time, and that time as "seconds".
    while_queued: Counter[str] = field(default_factory=Counter)  # while requests were waiting
    while_decoding: Counter[str] = field(default_factory=Counter)
    _last_row: Row | None = None
    _last_gauges: tuple[float, Row] | None = None

    def mean(self, column: str) -> float | None:
        return self.columns[column].mean if self.seconds_covered(column) else None

    def gauge(self, column: str) -> float | None:
        """A queue is empty at both ends of a point, so only samples between them show it."""
        is_sampled = column in self.columns and self.columns[column].samples >= LEAST_SAMPLES
        return self.mean(column) if is_sampled else None

    def rise(self, column: str) -> float | None:
        return self.columns[column].rise if self.seconds_covered(column) else None

    def peak(self, column: str) -> float:
        return self.columns[column].peak if column in self.columns else 0

    def seconds_covered(self, column: str) -> float:
        return self.columns[column].covered if column in self.columns else 0

    def add(self, time: float, row: Row, window: Window, answered_before: float | None) -> None:
        """Adds a sample. `answered_before` is the time of the process's previous sample."""
        before, self._last_row = self._last_row, row
        if repeats_stale_gauges(before or row, row):  # The first gauges may be of any age.
            row = {name: value for name, value in row.items() if name not in SCHEDULER_GAUGES}
        for name, value in row.items():
            if name not in self.columns:
                self.columns[name] = Column()
                # An engine leaves a metric out until it has something to count.
                if answered_before is not None and name not in (before or ()):
                    self.columns[name].add(answered_before, 0, window)
            self.columns[name].add(time, value, window)
        if window.start <= time <= window.end:
            self.samples += 1
        if gauges := {name: row[name] for name in SCHEDULER_GAUGES if name in row}:
            self._weigh_gauges(time, gauges, window)

    def _weigh_gauges(self, time: float, gauges: Row, window: Window) -> None:
        """Gives each of two neighbouring samples half of the time between them.

        Samples are frequent at first and rare later, so a plain mean would describe the start.
        """
        before, self._last_gauges = self._last_gauges, (time, gauges)
        if not before:
            return
        half = (min(time, window.end) - max(before[0], window.start)) / 2
        for moment, sample in (before, (time, gauges)):
            if half <= 0 or not window.start <= moment <= window.end:
                continue
            weighted = {name: value * half for name, value in sample.items()} | {"seconds": half}
            if sample.get("waiting") or sample.get("unadmitted"):
                self.while_queued.update(weighted)
            if sample.get("accept_length"):  # It is 0 while nothing is decoded.
                self.while_decoding.update(weighted)


def summarise_sources(series: SeriesFolder, table: Table, window: Window) -> list[SourceSummary]:
    units: dict[tuple[str, ...], SourceSummary] = {}
    answers: dict[str, list[float]] = defaultdict(list)  # the last two times, by process
    for row in series.read(table):
        names, time = {name: row.pop(name) for name in NAMES[table]}, row.pop("time")
        unit = units.setdefault(tuple(names.values()), SourceSummary(names))
        times = answers[names["process"]] if table == "servers" else []
        times[:] = times if time in times else [*times[-1:], time]
        unit.add(time, row, window, answered_before=times[0] if len(times) > 1 else None)
    return list(units.values())


def sum_measured(figures: Iterable[float | None]) -> float | None:
    """It is None if none of them was measured."""
    measured = [figure for figure in figures if figure is not None]
    return sum(measured) if measured else None
