"""Reduces the samples of each rank, GPU or NIC to a few figures for one period of time.

The samples are read one at a time, so a point that ran for a day needs no more memory than a
short one.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.adapters.metrics import SCHEDULER_GAUGES, repeats_stale_gauges
from orchestrator.results.store.series import NAMES, Row, SeriesFolder, Table

MIN_SAMPLES = 3  # The mean of a gauge is not trusted if it has fewer samples.


class Window(NamedTuple):
    """A period of time. Both ends are Unix times, by the clock of the machine that runs orch."""

    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start

    def includes(self, time: float) -> bool:
        return self.start <= time <= self.end


@dataclass
class MetricSummary:
    """Running totals of one metric's samples within a window.

    Read `mean` and `peak` if the metric is a gauge, and `rise` if it is a counter.
    """

    integral: float = 0  # The area under the line that joins the samples, within the window.
    covered_seconds: float = 0  # How much of the window lies between two samples.
    longest_gap: float = 0  # The most seconds between two neighbouring samples.
    rise: float = 0
    peak: float = 0
    samples: int = 0  # The number of samples inside the window.
    _previous: tuple[float, float] | None = None  # The time and the value of the last sample.

    @property
    def mean(self) -> float:
        return self.integral / self.covered_seconds if self.covered_seconds else 0

    def add(self, time: float, value: float, window: Window) -> None:
        """Add a sample to the totals. Samples must be added in the order of their times."""
        previous = self._previous
        self._previous = (time, value)
        if window.includes(time):
            self.peak = max(self.peak, value)
            self.samples += 1
        if not previous:
            return
        previous_time, previous_value = previous
        start = max(previous_time, window.start)
        end = min(time, window.end)
        if start >= end:
            return
        gap = time - previous_time
        change = value - previous_value
        value_at_middle = previous_value + change * ((start + end) / 2 - previous_time) / gap
        self.integral += value_at_middle * (end - start)
        self.covered_seconds += end - start
        self.longest_gap = max(self.longest_gap, gap)
        # A counter that has fallen was reset, so it has counted from zero since then.
        self.rise += change if change >= 0 else value


@dataclass
class SourceSummary:
    """The summaries of all metrics of one source: a DP rank, a whole process, a GPU or a NIC."""

    names: dict[str, str]  # The columns that identify the source, such as "process" and "rank".
    metrics: dict[str, MetricSummary] = field(default_factory=dict)
    samples: int = 0  # The number of samples inside the window.
    # Each scheduler gauge's integral over the time in which requests were waiting. The key
    # "seconds" holds the length of that time.
    while_queued: Counter[str] = field(default_factory=Counter)
    # The same integrals, over the time in which the scheduler reported an acceptance length.
    while_decoding: Counter[str] = field(default_factory=Counter)
    _previous_row: Row | None = None
    _previous_gauges: tuple[float, Row] | None = None

    def mean(self, metric: str) -> float | None:
        """Return the metric's mean over time, or None if its samples do not cover the window."""
        return self.metrics[metric].mean if self.covered_seconds(metric) else None

    def trusted_mean(self, metric: str) -> float | None:
        """Return the metric's mean over time, or None if the window has too few samples of it.

        A queue is empty when a point starts and when it ends, so only samples between those two
        moments can show the queue.
        """
        if metric not in self.metrics or self.metrics[metric].samples < MIN_SAMPLES:
            return None
        return self.mean(metric)

    def rise(self, metric: str) -> float | None:
        """Return how much a counter grew during the window, or None if it was not sampled."""
        return self.metrics[metric].rise if self.covered_seconds(metric) else None

    def peak(self, metric: str) -> float:
        """Return the metric's highest sample in the window, or 0 if it has none."""
        return self.metrics[metric].peak if metric in self.metrics else 0

    def covered_seconds(self, metric: str) -> float:
        """Return how many seconds of the window lie between two samples of the metric."""
        return self.metrics[metric].covered_seconds if metric in self.metrics else 0

    def reports_any(self, *metrics: str) -> bool:
        return any(metric in self.metrics for metric in metrics)

    def add(self, time: float, row: Row, window: Window, previous_scrape: float | None) -> None:
        """Add one row of samples, which maps each metric to its value at `time`.

        `previous_scrape` is when the source's process last gave its metrics before `time`.
        """
        previous_row = self._previous_row
        self._previous_row = row
        # The gauges of the first row may be of any age, so that row is compared with itself.
        if repeats_stale_gauges(previous_row or row, row):
            row = {name: value for name, value in row.items() if name not in SCHEDULER_GAUGES}
        for name, value in row.items():
            if name not in self.metrics:
                self.metrics[name] = MetricSummary()
                # An engine leaves a metric out until it has something to count, so a metric
                # that has just appeared was 0 at the previous scrape.
                if previous_scrape is not None and name not in (previous_row or ()):
                    self.metrics[name].add(previous_scrape, 0, window)
            self.metrics[name].add(time, value, window)
        if window.includes(time):
            self.samples += 1
        gauges = {name: row[name] for name in SCHEDULER_GAUGES if name in row}
        if gauges:
            self._integrate_gauges(time, gauges, window)

    def _integrate_gauges(self, time: float, gauges: Row, window: Window) -> None:
        """Add a time-weighted sample of gauges to the totals `while_queued` and `while_decoding`.

        Those cover the time when requests waited, and the time when speculative decoding ran. This
        sample and the previous one each stand for half of the time between them. Samples are
        frequent at first and rare later, so an unweighted mean would mostly describe the start.
        """
        previous = self._previous_gauges
        self._previous_gauges = (time, gauges)
        if not previous:
            return
        previous_time, _ = previous
        half = (min(time, window.end) - max(previous_time, window.start)) / 2
        if half <= 0:
            return
        for sample_time, sample in (previous, (time, gauges)):
            if not window.includes(sample_time):
                continue
            weighted = {name: value * half for name, value in sample.items()} | {"seconds": half}
            if sample.get("waiting") or sample.get("unadmitted"):
                self.while_queued.update(weighted)
            if sample.get("accept_length"):  # This gauge is 0 while nothing is decoded.
                self.while_decoding.update(weighted)


def summarise_sources(series: SeriesFolder, table: Table, window: Window) -> list[SourceSummary]:
    """Read one table of a point's samples, and return a summary of each rank, GPU or NIC in it."""
    sources: dict[tuple[str, ...], SourceSummary] = {}
    scrapes: dict[str, list[float]] = defaultdict(list)  # The last two times, for each process.
    for row in series.read(table):
        names = {name: row.pop(name) for name in NAMES[table]}
        time = row.pop("time")
        previous_scrape = None
        if table == "servers":
            # One scrape of a process gives a row for each of its ranks, all with the same time.
            times = scrapes[names["process"]]
            if time not in times:
                times[:] = [*times[-1:], time]
            if len(times) > 1:
                previous_scrape = times[0]
        source = sources.setdefault(tuple(names.values()), SourceSummary(names))
        source.add(time, row, window, previous_scrape)
    return list(sources.values())


def sum_measured(figures: Iterable[float | None]) -> float | None:
    """Add up the figures that are not None. Return None if no figure was measured."""
    measured = [figure for figure in figures if figure is not None]
    return sum(measured) if measured else None
