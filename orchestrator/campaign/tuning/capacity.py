"""What one worker of a shape can do, from all the points in which such a worker served."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from orchestrator.campaign.tuning.space import Shape, Trial
from orchestrator.results import Point

STANDING_QUEUE = 3  # A median TTFT of so many times the lowest shows one.
USABLE_CACHE = 0.95
_APART = 1.3  # Batches that are nearer than this would turn noise into a slope.
_OUT_OF_ROOM = ("kv-full", "request-limit", "queue")


class Served(NamedTuple):
    """A point, as one worker of a role saw it. Times are in seconds."""

    point: Point
    workers: int

    @property
    def rate(self) -> float:
        return (self.point.request_throughput or 0) / self.workers

    @property
    def ttft(self) -> float:
        return (self.point.mean_ttft_ms or 0) / 1000

    @property
    def generating(self) -> float:
        return max((self.point.mean_e2el_ms or 0) / 1000 - self.ttft, 1e-6)

    @property
    def batch(self) -> float:
        """The mean number of requests in decode, by Little's law."""
        return self.rate * self.generating

    @property
    def is_out_of_room(self) -> bool:
        found = self.point.bottleneck
        return bool(found and found.stage == "decode" and found.cause in _OUT_OF_ROOM)


def served_by(shape: Shape, trials: Sequence[Trial]) -> list[Served]:
    return [
        Served(point, workers)
        for trial in trials
        for own, workers in trial.candidate.roles
        if own.identity == shape.identity
        for point in trial.points
        if point.verdict != "invalid" and point.request_throughput and point.mean_ttft_ms
    ]


@dataclass(frozen=True)
class PrefillCapacity:
    seconds: float  # of a worker, for one request
    alone: float  # the TTFT with no queue

    @classmethod
    def of(cls, shape: Shape, served: Sequence[Served]) -> Self:
        solos = (each.point.solo.ttft_ms / 1000 for each in served if each.point.solo)
        alone = min(*solos, *(each.ttft for each in served), math.inf)
        if saturated := [each for each in served if _waits_for_prefill(each, alone)]:
            rate = max(each.rate for each in (*saturated, *served))
            return cls(0.98 / rate, alone)
        bounds = [bound for each in served for bound in _bounds(each, shape)]
        return cls(min(alone / shape.ranks, *bounds), alone)


def _waits_for_prefill(served: Served, alone: float) -> bool:
    """Where the servers' own figures share the blame out, prefill may have much more to give."""
    point, found = served.point, served.point.bottleneck
    is_queued = (point.median_ttft_ms or 0) / 1000 > STANDING_QUEUE * alone
    is_unexplained = not found or (found.stage == "unknown" and found.cause != "balanced")
    return is_queued and (is_unexplained or bool(found and found.stage in ("prefill", "transfer")))


def _bounds(served: Served, shape: Shape) -> Iterator[float]:
    """A request takes no more of a worker than any of these, though it was never saturated."""
    point = served.point
    yield 0.9 / served.rate
    if timed := point.ttft_stages_ms.get("prefill"):
        yield timed / 1000 / shape.ranks
    if slowest := point.p99_9_ttft_ms:  # A point begins with all its streams at once.
        yield slowest / 1000 * served.workers / point.max_concurrency


@dataclass(frozen=True)
class DecodeCapacity:
    batches: Sequence[float]
    seconds: Sequence[float]  # that an answer takes, at each of those
    room: float  # the largest batch that a worker admits

    @classmethod
    def of(cls, shape: Shape, served: Sequence[Served]) -> Self:
        clusters: list[list[tuple[float, float]]] = []
        # A mean batch of less than one is still a batch of one, whenever there is any.
        for pair in sorted(((max(x.batch, 1), x.generating) for x in served), reverse=True):
            if not clusters or pair[0] * _APART < clusters[-1][0][0]:
                clusters.append([])
            clusters[-1].append(pair)
        curve = [np.mean(near, axis=0) for near in clusters]
        if curve[-1][0] > _APART and (alone := _generating_alone(served)):
            curve.append((1, min(alone, curve[-1][1])))
        batches, seconds = ([float(pair[n]) for pair in reversed(curve)] for n in (0, 1))
        return cls(batches, seconds, _room(shape, served))

    def generating(self, batch: float) -> float:
        """Beyond what was measured, it goes on with the slope of the upper half."""
        top, slowest = self.batches[-1], self.seconds[-1]
        if batch <= top or len(self.batches) < 2:
            return float(np.interp(batch, self.batches, self.seconds))
        lower = max(top / 2, self.batches[0])
        slope = (slowest - self.generating(lower)) / (top - lower)
        return slowest + max(slope, 0) * (batch - top)


def _generating_alone(served: Sequence[Served]) -> float | None:
    found = (
        each.generating * solo.tpot_ms / each.point.mean_tpot_ms
        for each in served
        if (solo := each.point.solo) and solo.tpot_ms and each.point.mean_tpot_ms
    )
    return min(found, default=None)


def _room(shape: Shape, served: Sequence[Served]) -> float:
    fullest = max(served, key=lambda each: each.batch)
    if any(each.is_out_of_room for each in served):
        return fullest.batch
    by_cache = (
        load.running / each.workers * USABLE_CACHE / load.kv_usage
        for each in served
        if (load := each.point.roles.get("decode")) and load.running and load.kv_usage
    )
    return max(min(max(by_cache, default=math.inf), shape.request_limit), fullest.batch)
