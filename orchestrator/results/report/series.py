"""Runs as curves: a mean and a spread at each concurrency, and the Pareto front of them all."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.results import Point
from orchestrator.results.load import Load, Measure, loads_of


@dataclass(frozen=True)
class PlottedPoint:
    """The repeats of one point that are not invalid."""

    series: str
    load: Load

    def has(self, *measures: Measure) -> bool:
        return all(map(self.load.values, measures))

    def mean(self, measure: Measure) -> float:
        return statistics.fmean(self.load.values(measure))

    def deviation(self, measure: Measure) -> float:
        return statistics.stdev(values) if len(values := self.load.values(measure)) > 1 else 0


@dataclass(frozen=True)
class Series:
    name: str
    number: int  # of its run, which gives its colour
    spots: list[PlottedPoint]
    invalid: list[Point]


def series_of(name: str, number: int, points: Sequence[Point]) -> Series:
    sound = loads_of(point for point in points if point.verdict != "invalid")
    invalid = [point for point in points if point.verdict == "invalid"]
    return Series(name, number, [PlottedPoint(name, load) for load in sound], invalid)


def latency_of(name: str, statistic: str = "median") -> Measure:
    return lambda point: point.figure(f"{statistic}_{name}_ms")


def interactivity(point: Point) -> float | None:
    return point.interactivity


def throughput(point: Point) -> float | None:
    return point.throughput
