"""Predicts a layout's best throughput within the SLO, from the capacities of its shapes.

The streams form a closed loop. Prefill is a queue with a fixed service time, and an answer takes
longer as decode's batch grows. So simple a model can only rank layouts: its figures are scaled to
the nearest trial, and none of them can win.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.campaign.tuning.capacity import DecodeCapacity, PrefillCapacity, Served, served_by
from orchestrator.campaign.tuning.climb import Climb
from orchestrator.campaign.tuning.space import Candidate, Family, Space, Trial
from orchestrator.results.load_level import LoadLevel
from orchestrator.spec.schema.slo import SloLimit
from orchestrator.spec.schema.values import MAX_CONCURRENCY

BUSY_STREAMS = 0.9  # over a point, whose last requests finish with few others
MOST_BATCH_GROWTH = 8  # times the largest that was measured
_QUANTILES = {"median": 0.5, "p90": 0.9, "p99": 0.99, "p99.9": 0.999}


class Prediction(NamedTuple):
    candidate: Candidate
    throughput: float  # tokens a second for each GPU
    concurrency: int


class _State(NamedTuple):
    """A layout with a steady batch in each decode worker. Times are in seconds."""

    rate: float
    streams: float
    wait: float  # the mean, for prefill
    rush: float  # what prefill needs for all the streams, which begin at once
    generating: float


@dataclass(frozen=True)
class _Loop:
    space: Space
    candidate: Candidate
    prefill: PrefillCapacity
    decode: DecodeCapacity

    def at(self, batch: float) -> _State:
        (prefills, decodes), service = self.candidate.workers, self.prefill.seconds
        rate = decodes * batch / (generating := self.decode.generating(batch))
        busy = rate * service / prefills
        wait = service * busy / (2 * (1 - busy)) if busy < 1 else math.inf
        streams = rate * (self.prefill.alone + wait + generating + self.space.pause)
        return _State(rate, streams, wait, streams * service / prefills, generating)

    def latency(self, state: _State, limit: SloLimit) -> float:
        """TTFT is in seconds. The others are right only up to a factor."""
        if limit.latency == "tpot":
            return state.generating
        rounds = self.space.per_stream
        mean = self.prefill.alone + state.wait + state.rush / (2 * rounds)
        if limit.latency == "e2el":
            return mean + state.generating
        if not (quantile := _QUANTILES.get(limit.statistic)):
            return mean
        in_the_rush = (1 - (1 - quantile) * rounds) * state.rush
        steady = min(-math.log(1 - quantile) * state.wait, state.rush)
        return self.prefill.alone + max(in_the_rush, steady)

    def bounds(self, best: LoadLevel) -> dict[SloLimit, float]:
        """Turns each limit into one on `latency`, by a point of this layout that meets them."""
        state = self.at(Served(best.repeats[0], self.candidate.workers[-1]).batch)
        found = {}
        for limit in self.space.slo.limits if self.space.slo else ():
            modelled, measured = self.latency(state, limit), best.latency(limit) or limit.ms
            is_absolute = limit.latency == "ttft"
            scaled = modelled * limit.ms / measured
            found[limit] = max(limit.ms / 1000, modelled) if is_absolute else scaled
        return found

    def highest(self, bounds: dict[SloLimit, float]) -> _State:
        """Its streams are those just short of that, since the last per cent takes a long queue."""
        most_streams = min(self.candidate.family.ceiling, MAX_CONCURRENCY) * BUSY_STREAMS
        low, high = 0.0, min(self.decode.room, self.decode.batches[-1] * MOST_BATCH_GROWTH)
        for _ in range(20):
            state = self.at(middle := (low + high) / 2)
            is_within = state.streams <= most_streams and all(
                self.latency(state, limit) <= bound for limit, bound in bounds.items()
            )
            low, high = (middle, high) if is_within else (low, middle)
        return self.at(low)._replace(streams=self.at(0.97 * low).streams / 0.97)


class _Anchor(NamedTuple):
    """A trial, as the model sees it."""

    candidate: Candidate
    bounds: dict[SloLimit, float]
    scale: float  # tokens a second that it has, for each request a second that the model gives it


class Predictor:
    def __init__(self, space: Space, trials: Sequence[Trial]) -> None:
        self._space, self._trials = space, trials
        self._anchors = list(filter(None, map(self._anchor, trials)))

    def knows(self, family: Family) -> bool:
        return all(served_by(shape, self._trials) for shape in family.shapes)

    def may_meet_slo(self, family: Family) -> bool:
        """Whether the shape that each limit depends on has kept within it, with any partner."""
        owners = {"ttft": family.shapes[0], "tpot": family.shapes[-1]}
        return all(
            any(
                (LoadLevel([each.point]).latency(limit) or math.inf) <= limit.ms
                for each in served_by(owners[limit.latency], self._trials)
            )
            for limit in (self._space.slo.limits if self._space.slo else ())
            if limit.latency in owners
        )

    def predictions(self, family: Family) -> list[Prediction]:
        """There are none until each of its shapes has been measured, in any family."""
        if not (self._anchors and (capacities := self._capacities(family))):
            return []
        found = []
        for candidate in self._space.candidates(family):
            loop = _Loop(self._space, candidate, *capacities)
            scaled = ((loop.highest(x.bounds), x.scale) for x in self._neighbours(candidate))
            state, scale = max(scaled, key=lambda pair: pair[0].rate * pair[1])
            streams = max(round(state.streams / BUSY_STREAMS), 1)
            found.append(Prediction(candidate, state.rate * scale / candidate.gpus, streams))
        return found

    def _neighbours(self, candidate: Candidate) -> list[_Anchor]:
        """Gives the nearest trial, and any like it that is nearest on the other side."""
        nearest, *rest = sorted(self._anchors, key=lambda x: _distance(x.candidate, candidate))
        own, side = nearest.candidate, nearest.candidate.ratio - candidate.ratio
        alike = (x for x in rest if x.candidate.family == own.family)
        return [
            nearest,
            *[x for x in alike if (x.candidate.ratio - candidate.ratio) * side < 0][:1],
        ]

    def _capacities(self, family: Family) -> tuple[PrefillCapacity, DecodeCapacity] | None:
        if len(family.shapes) < 2 or not self.knows(family):
            return None
        prefill, decode = family.shapes
        return (
            PrefillCapacity.of(prefill, served_by(prefill, self._trials)),
            DecodeCapacity.of(decode, served_by(decode, self._trials)),
        )

    def _anchor(self, trial: Trial) -> _Anchor | None:
        candidate, best = trial.candidate, trial.best(self._space.slo)
        if not (best and (capacities := self._capacities(candidate.family))):
            return None
        loop = _Loop(self._space, candidate, *capacities)
        rate = loop.highest(bounds := loop.bounds(best)).rate
        reach = Climb(self._space, trial).reach * candidate.gpus
        return _Anchor(candidate, bounds, reach / rate) if rate else None


def _distance(one: Candidate, other: Candidate) -> tuple[bool, bool, float]:
    """Decode's shape matters most, and then prefill's."""
    pairs = zip(one.family.shapes, other.family.shapes, strict=True)
    prefill, decode = (a.identity != b.identity for a, b in pairs)
    return decode, prefill, abs(one.ratio - other.ratio)
