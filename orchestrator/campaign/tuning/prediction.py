"""Predicts a layout's best throughput within the SLO, from the capacities of its workers.

The model is a closed loop of request streams. Prefill is a queue with a fixed service time, and an
answer takes longer as decode's batch grows. So simple a model can only rank layouts: its figures
are scaled to the nearest measured layout, and a prediction never wins the search.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.campaign.tuning.capacity import (
    DecodeCapacity,
    PrefillCapacity,
    WorkerSample,
    samples_of,
)
from orchestrator.campaign.tuning.concurrency import ConcurrencySearch
from orchestrator.campaign.tuning.space import Layout, LayoutResult, LayoutShape, SearchSpace
from orchestrator.results.load_level import LoadLevel
from orchestrator.spec.schema.slo import SloLimit
from orchestrator.spec.schema.values import MAX_CONCURRENCY

# The mean share of a point's streams that are busy. Its last requests finish with few others.
BUSY_STREAMS = 0.9
# The model extrapolates to at most this many times the largest batch that was measured.
MAX_BATCH_GROWTH = 8
_QUANTILES = {"median": 0.5, "p90": 0.9, "p99": 0.99, "p99.9": 0.999}


class Prediction(NamedTuple):
    layout: Layout
    throughput: float  # tokens a second per GPU
    concurrency: int  # at which the layout should reach that throughput


class _SteadyState(NamedTuple):
    """The request rate and waits that are predicted for a constant batch in each decode worker."""

    rate: float  # requests a second
    streams: float  # the number of busy streams that this rate takes
    wait_seconds: float  # the mean wait for prefill
    burst_seconds: float  # what prefill needs for the initial burst, when all streams begin at once
    decode_seconds: float


@dataclass(frozen=True)
class _ClosedLoop:
    """A queueing model of some prefill and decode workers under a fixed client concurrency."""

    space: SearchSpace
    layout: Layout
    prefill: PrefillCapacity
    decode: DecodeCapacity

    def state_at(self, batch: float) -> _SteadyState:
        """Return the layout's rate and waits when each decode worker runs this many requests."""
        prefills, decodes = self.layout.counts
        service = self.prefill.service_seconds
        decode_seconds = self.decode.seconds_at(batch)
        rate = decodes * batch / decode_seconds
        utilization = rate * service / prefills
        wait = service * utilization / (2 * (1 - utilization)) if utilization < 1 else math.inf
        cycle = self.prefill.idle_ttft_seconds + wait + decode_seconds + self.space.think_seconds
        streams = rate * cycle
        return _SteadyState(rate, streams, wait, streams * service / prefills, decode_seconds)

    def latency(self, state: _SteadyState, limit: SloLimit) -> float:
        """Return the modelled latency that an SLO limit is about.

        A TTFT is in seconds. The other latencies are right only up to a constant factor.
        """
        if limit.latency == "tpot":
            return state.decode_seconds
        idle_ttft, requests = self.prefill.idle_ttft_seconds, self.space.requests_per_stream
        mean_ttft = idle_ttft + state.wait_seconds + state.burst_seconds / (2 * requests)
        if limit.latency == "e2el":
            return mean_ttft + state.decode_seconds
        if limit.statistic == "mean":
            return mean_ttft
        tail = 1 - _QUANTILES[limit.statistic]
        wait_in_burst = (1 - tail * requests) * state.burst_seconds
        steady_wait = min(-math.log(tail) * state.wait_seconds, state.burst_seconds)
        return idle_ttft + max(wait_in_burst, steady_wait)

    def calibrate(self, best: LoadLevel) -> dict[SloLimit, float]:
        """Convert each SLO limit into a bound on the latency that this queueing model predicts.

        `best` has points that were measured within the SLO, which give the model its scale.
        """
        state = self.state_at(WorkerSample(best.repeats[0], self.layout.counts[-1]).batch)
        bounds = {}
        for limit in self.space.slo.limits if self.space.slo else ():
            modelled = self.latency(state, limit)
            if limit.latency == "ttft":
                bounds[limit] = max(limit.ms / 1000, modelled)
            else:
                bounds[limit] = modelled * limit.ms / (best.latency(limit) or limit.ms)
        return bounds

    def busiest_state(self, bounds: dict[SloLimit, float]) -> _SteadyState:
        """Return the predicted state with the highest request rate whose latencies are in `bounds`.

        Its `streams`, the requests in flight, are taken just short of that rate, since the last per
        cent needs a long queue.
        """
        max_streams = min(self.layout.shape.max_concurrency, MAX_CONCURRENCY) * BUSY_STREAMS
        low, high = 0.0, min(self.decode.max_batch, self.decode.batches[-1] * MAX_BATCH_GROWTH)
        for _ in range(20):
            batch = (low + high) / 2
            state = self.state_at(batch)
            is_fast_enough = all(self.latency(state, limit) <= bounds[limit] for limit in bounds)
            if state.streams <= max_streams and is_fast_enough:
                low = batch
            else:
                high = batch
        return self.state_at(low)._replace(streams=self.state_at(0.97 * low).streams / 0.97)


class _Anchor(NamedTuple):
    """A measured layout (worker settings and counts) that calibrates the predictions for others."""

    layout: Layout
    bounds: dict[SloLimit, float]
    tokens_per_request: float  # its measured tokens a second, over its modelled requests a second


class Predictor:
    """Predicts the throughput of any layout whose kinds of worker have all been measured."""

    def __init__(self, space: SearchSpace, results: Sequence[LayoutResult]) -> None:
        self._space = space
        self._results = results
        self._anchors = list(filter(None, map(self._anchor_at, results)))

    def knows_workers_of(self, shape: LayoutShape) -> bool:
        """Return whether each role's worker settings in `shape` have ever been measured."""
        return all(samples_of(worker, self._results) for worker in shape.workers)

    def may_meet_slo(self, shape: LayoutShape) -> bool:
        """Return whether prefill has ever met the SLO's TTFT limits, and decode its TPOT limits.

        `shape` has the worker settings of both roles. The two may have met their limits in
        different deployments, with other partners.
        """
        responsible = {"ttft": shape.workers[0], "tpot": shape.workers[-1]}
        for limit in self._space.slo.limits if self._space.slo else ():
            if limit.latency in responsible:
                samples = samples_of(responsible[limit.latency], self._results)
                latencies = (LoadLevel([sample.point]).latency(limit) for sample in samples)
                if min(filter(None, latencies), default=math.inf) > limit.ms:
                    return False
        return True

    def predict(self, shape: LayoutShape) -> list[Prediction]:
        """Predict the throughput of the worker settings in `shape` at each allowed worker count.

        Return [] if too little has been measured for that.
        """
        capacities = self._capacities(shape)
        if not (self._anchors and capacities):
            return []
        predictions = []
        for layout in self._space.layouts(shape):
            loop = _ClosedLoop(self._space, layout, *capacities)
            estimates = (_predict_from(anchor, loop) for anchor in self._anchors_near(layout))
            predictions.append(max(estimates, key=lambda prediction: prediction.throughput))
        return predictions

    def _anchors_near(self, layout: Layout) -> list[_Anchor]:
        """Return the one or two measured layouts from which to predict this one.

        The first is the most similar. The second has the same worker settings as the first, and a
        ratio of prefill to decode workers on the other side of this layout's.
        """
        nearest, *others = sorted(
            self._anchors, key=lambda anchor: _distance(anchor.layout, layout)
        )
        side = nearest.layout.log_ratio - layout.log_ratio
        for other in others:
            is_opposite = (other.layout.log_ratio - layout.log_ratio) * side < 0
            if is_opposite and other.layout.shape == nearest.layout.shape:
                return [nearest, other]
        return [nearest]

    def _capacities(self, shape: LayoutShape) -> tuple[PrefillCapacity, DecodeCapacity] | None:
        """Estimate the speed of one prefill and one decode worker with the settings in `shape`.

        Return None for an aggregated server, or if either worker has never been measured.
        """
        if len(shape.workers) < 2 or not self.knows_workers_of(shape):
            return None
        prefill, decode = shape.workers
        return (
            PrefillCapacity.estimate(prefill, samples_of(prefill, self._results)),
            DecodeCapacity.estimate(decode, samples_of(decode, self._results)),
        )

    def _anchor_at(self, result: LayoutResult) -> _Anchor | None:
        """Calibrate the queueing model on one layout's measurements, in order to predict others.

        Return None if the layout never met the SLO or cannot be modelled, as an aggregated server.
        """
        best = result.best(self._space.slo)
        capacities = self._capacities(result.layout.shape)
        if not (best and capacities):
            return None
        loop = _ClosedLoop(self._space, result.layout, *capacities)
        bounds = loop.calibrate(best)
        modelled_rate = loop.busiest_state(bounds).rate
        tokens = ConcurrencySearch(self._space, result).peak_throughput * result.layout.gpus
        return _Anchor(result.layout, bounds, tokens / modelled_rate) if modelled_rate else None


def _predict_from(anchor: _Anchor, loop: _ClosedLoop) -> Prediction:
    state = loop.busiest_state(anchor.bounds)
    throughput = state.rate * anchor.tokens_per_request / loop.layout.gpus
    return Prediction(loop.layout, throughput, max(round(state.streams / BUSY_STREAMS), 1))


def _distance(one: Layout, other: Layout) -> tuple[bool, bool, float]:
    """Return a sort key for how unlike two layouts are.

    It compares the decode workers' settings, then the prefill workers', and then the ratio of
    prefill workers to decode workers.
    """
    pairs = zip(one.shape.workers, other.shape.workers, strict=True)
    prefill_differs, decode_differs = (a.identity != b.identity for a, b in pairs)
    return decode_differs, prefill_differs, abs(one.log_ratio - other.log_ratio)
