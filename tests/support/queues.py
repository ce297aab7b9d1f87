"""An event-by-event deployment, which shares no arithmetic with the tuner's own model."""

import heapq
import itertools
import math
import random
from collections import deque
from dataclasses import dataclass

import numpy as np

from orchestrator.campaign.tuning.choice import Chooser
from orchestrator.campaign.tuning.climb import Climb
from orchestrator.campaign.tuning.space import Trial, best_throughput
from tests.support.runs import point_with

STATISTICS = {"median": 50, "p90": 90, "p99": 99, "p99.9": 99.9}
OUTPUT_TOKENS, REQUEST_TOKENS = 100, 1000


@dataclass(frozen=True)
class Speeds:
    """In seconds. A step takes `step`, and `slope` more for each request in its batch."""

    prefill: float
    step: float
    slope: float
    room: float = math.inf


def _served(speeds, candidate, slot):
    """Gives each request's latencies, the time for them all, and how many waited for room."""
    chance, streams = random.Random(repr((candidate.workers, slot))), slot.concurrency
    prefills, decodes = candidate.workers
    free_at, running, waiting = [0.0] * prefills, [0] * decodes, [deque() for _ in range(decodes)]
    turn, events, done = itertools.count(), [], []

    def send(now):
        if (number := next(turn)) < 10 * streams:
            worker = number % prefills
            free_at[worker] = max(free_at[worker], now) + speeds.prefill * chance.uniform(0.9, 1.1)
            heapq.heappush(events, (free_at[worker] + 0.005, number, now, None))

    def admit(now, number, sent):
        running[number % decodes] += 1
        batch = running[number % decodes]
        seconds = (speeds.step + speeds.slope * batch) * OUTPUT_TOKENS * chance.uniform(0.9, 1.1)
        heapq.heappush(events, (now + seconds, number, sent, now))

    for _ in range(streams):
        send(0)
    held = 0
    while events:
        now, number, sent, first = heapq.heappop(events)
        worker = number % decodes
        if first is not None:
            done.append((first - sent, (now - first) / OUTPUT_TOKENS, now - sent))
            running[worker] -= 1
            send(now)
            if waiting[worker]:
                admit(now, *waiting[worker].popleft())
        elif running[worker] < speeds.room:
            admit(now, number, sent)
        else:
            held += 1
            waiting[worker].append((number, sent))

    return done, now, held


def simulate(speeds, candidate, slot):
    (done, now, held), figures = _served(speeds, candidate, slot), {}
    for name, seconds in zip(("ttft", "tpot", "e2el"), np.array(done).T * 1000, strict=True):
        figures[f"mean_{name}_ms"] = float(seconds.mean())
        figures |= {
            f"{k}_{name}_ms": float(np.percentile(seconds, q)) for k, q in STATISTICS.items()
        }
    rate = len(done) / now
    stage, cause = (
        ("prefill" if rate * speeds.prefill > 0.8 * candidate.workers[0] else "decode"),
        "compute",
    )
    if held > len(done) / 2:
        stage, cause = "decode", "kv-full"
    return point_with(
        **figures,
        max_concurrency=slot.concurrency,
        repeat=slot.repeat,
        request_throughput=rate,
        total_token_throughput=rate * REQUEST_TOKENS,
        gpus={shape.role: shape.gpus * count for shape, count in candidate.roles},
        bottleneck={"stage": stage, "cause": cause, "evidence": ""},
    )


def tuned(space, speeds_of):
    """Runs a whole search, and gives its trials."""
    trials = {}
    while proposals := Chooser(space, list(trials.values())).proposals():
        candidate, start, *_ = proposals[0]
        trial = trials.pop(candidate, Trial(candidate))
        rival = best_throughput(list(trials.values()), space.slo)
        while slot := Climb(space, trial).next_slot(start, rival):
            point = simulate(speeds_of(candidate.family), candidate, slot)
            trial = Trial(candidate, [*trial.points, point])
        trials[candidate] = trial
    return list(trials.values())
