"""Estimates what one worker can do, from all the points in which that kind of worker served."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from orchestrator.campaign.tuning.space import LayoutResult, WorkerShape
from orchestrator.results import Point

# A median TTFT of this many times the single-request TTFT shows a standing queue.
STANDING_QUEUE = 3
# The share of the KV cache that a decode worker can fill in practice.
USABLE_CACHE = 0.95
# Batch sizes within this factor are averaged, since they would turn noise into a slope.
_SIMILAR_BATCHES = 1.3
# These bottlenecks of decode mean that a worker admits no larger batch.
_FULL_BATCH_CAUSES = ("kv-full", "request-limit", "queue")


class WorkerSample(NamedTuple):
    """A measured point, with the number of workers of one role that shared its traffic."""

    point: Point
    workers: int  # how many workers of that role shared the traffic

    @property
    def rate(self) -> float:
        """The requests a second that one worker served."""
        return (self.point.request_throughput or 0) / self.workers

    @property
    def ttft_seconds(self) -> float:
        return (self.point.mean_ttft_ms or 0) / 1000

    @property
    def decode_seconds(self) -> float:
        """The mean time from a request's first token to its last."""
        return max((self.point.mean_e2el_ms or 0) / 1000 - self.ttft_seconds, 1e-6)

    @property
    def batch(self) -> float:
        """The mean number of requests in one decode worker, by Little's law."""
        return self.rate * self.decode_seconds

    @property
    def is_batch_full(self) -> bool:
        """Whether decode could admit no more requests, for lack of KV cache or by its limit."""
        bottleneck = self.point.bottleneck
        if not bottleneck:
            return False
        return bottleneck.stage == "decode" and bottleneck.cause in _FULL_BATCH_CAUSES


def samples_of(worker: WorkerShape, results: Sequence[LayoutResult]) -> list[WorkerSample]:
    """Return the usable points of every layout that had this kind of worker."""
    samples: list[WorkerSample] = []
    for result in results:
        for other, count in result.layout.roles:
            if other.identity == worker.identity:
                samples += [WorkerSample(point, count) for point in result.points]
    return [sample for sample in samples if _is_usable(sample.point)]


def _is_usable(point: Point) -> bool:
    return point.verdict != "invalid" and bool(point.request_throughput and point.mean_ttft_ms)


@dataclass(frozen=True)
class PrefillCapacity:
    """How fast one prefill worker is."""

    service_seconds: float  # how long one request occupies the worker
    idle_ttft_seconds: float  # the TTFT when there is no queue

    @classmethod
    def estimate(cls, worker: WorkerShape, samples: Sequence[WorkerSample]) -> Self:
        """Estimate a prefill worker's seconds per request and idle TTFT from its measured points.

        If requests ever queued for it, its highest rate gives the seconds. Otherwise the tightest
        upper bound on them is used.
        """
        baselines = [sample.point.solo.ttft_ms / 1000 for sample in samples if sample.point.solo]
        idle_ttft = min([*baselines, *(sample.ttft_seconds for sample in samples)])
        if any(_waits_for_prefill(sample.point, idle_ttft) for sample in samples):
            return cls(0.98 / max(sample.rate for sample in samples), idle_ttft)
        bounds = [bound for sample in samples for bound in _service_time_bounds(sample, worker)]
        return cls(min(idle_ttft / worker.ranks, *bounds), idle_ttft)


def _waits_for_prefill(point: Point, idle_ttft_seconds: float) -> bool:
    """Return whether a point had a standing queue for which prefill is to blame.

    If the servers' own metrics share the blame between the stages, prefill may have much more to
    give, so that queue does not count.
    """
    if (point.median_ttft_ms or 0) / 1000 <= STANDING_QUEUE * idle_ttft_seconds:
        return False
    if not point.bottleneck:
        return True
    if point.bottleneck.stage == "unknown":
        return point.bottleneck.cause != "balanced"
    return point.bottleneck.stage in ("prefill", "transfer")


def _service_time_bounds(sample: WorkerSample, worker: WorkerShape) -> Iterator[float]:
    """Yield upper bounds on the seconds for which one request occupies an unsaturated worker."""
    point = sample.point
    yield 0.9 / sample.rate
    if timed_ms := point.ttft_stages_ms.get("prefill"):
        yield timed_ms / 1000 / worker.ranks
    if slowest_ms := point.p99_9_ttft_ms:
        # A point begins with all its streams at once, and the slowest request waits for them all.
        yield slowest_ms / 1000 * sample.workers / point.max_concurrency


@dataclass(frozen=True)
class DecodeCapacity:
    """How one decode worker slows down as its batch grows, and how large the batch can be."""

    batches: Sequence[float]  # the batch sizes that were measured, in rising order
    seconds: Sequence[float]  # how long an answer takes at each of those batch sizes
    max_batch: float

    @classmethod
    def estimate(cls, worker: WorkerShape, samples: Sequence[WorkerSample]) -> Self:
        """Fit a curve of answer time against batch size to the worker's samples."""
        # A mean batch of less than one is still a batch of one, whenever there is any request.
        measured = [(max(sample.batch, 1), sample.decode_seconds) for sample in samples]
        clusters: list[list[tuple[float, float]]] = []
        for batch, seconds in sorted(measured, reverse=True):
            if not clusters or batch * _SIMILAR_BATCHES < clusters[-1][0][0]:
                clusters.append([])
            clusters[-1].append((batch, seconds))
        curve = [np.mean(cluster, axis=0) for cluster in reversed(clusters)]
        batches = [float(batch) for batch, _ in curve]
        times = [float(seconds) for _, seconds in curve]

        single_request = _single_request_seconds(samples)
        if single_request and batches[0] > _SIMILAR_BATCHES:
            batches.insert(0, 1)
            times.insert(0, min(single_request, times[0]))
        return cls(batches, times, _max_batch(worker, samples))

    def seconds_at(self, batch: float) -> float:
        """Return how long an answer takes at this batch size.

        Beyond the largest measured batch, the time rises with the slope of the curve's upper half.
        """
        largest, slowest = self.batches[-1], self.seconds[-1]
        if batch <= largest or len(self.batches) < 2:
            return float(np.interp(batch, self.batches, self.seconds))
        halfway = max(largest / 2, self.batches[0])
        slope = (slowest - self.seconds_at(halfway)) / (largest - halfway)
        return slowest + max(slope, 0) * (batch - largest)


def _single_request_seconds(samples: Sequence[WorkerSample]) -> float | None:
    """Return how long an answer takes on an idle worker, or None if no baseline shows that."""
    estimates = []
    for sample in samples:
        baseline, loaded_tpot_ms = sample.point.solo, sample.point.mean_tpot_ms
        if baseline and baseline.tpot_ms and loaded_tpot_ms:
            estimates.append(sample.decode_seconds * baseline.tpot_ms / loaded_tpot_ms)
    return min(estimates, default=None)


def _max_batch(worker: WorkerShape, samples: Sequence[WorkerSample]) -> float:
    """Return the largest batch that a decode worker admits, by its KV cache and request limit."""
    largest_seen = max(sample.batch for sample in samples)
    if any(sample.is_batch_full for sample in samples):
        return largest_seen
    by_cache = []
    for sample in samples:
        decode = sample.point.roles.get("decode")
        if decode and decode.running and decode.kv_usage:
            by_cache.append(decode.running / sample.workers * USABLE_CACHE / decode.kv_usage)
    allowed = min(max(by_cache, default=math.inf), worker.request_limit)
    return max(allowed, largest_seen)
