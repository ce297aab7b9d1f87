"""An event-by-event deployment, which shares no arithmetic with the tuner's own model."""

import heapq
import itertools
import math
import random
from collections import deque
from dataclasses import dataclass

import numpy as np

from orchestrator.campaign.tuning.strategy import TuneStrategy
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


def _served(speeds, layout, slot):
    """Gives each request's latencies, the time for them all, and how many waited for room."""
    chance, streams = random.Random(repr((layout.counts, slot))), slot.concurrency
    prefills, decodes = layout.counts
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


def simulate(speeds, layout, slot):
    (done, now, held), figures = _served(speeds, layout, slot), {}
    for name, seconds in zip(("ttft", "tpot", "e2el"), np.array(done).T * 1000, strict=True):
        figures[f"mean_{name}_ms"] = float(seconds.mean())
        figures |= {
            f"{k}_{name}_ms": float(np.percentile(seconds, q)) for k, q in STATISTICS.items()
        }
    rate = len(done) / now
    stage, cause = (
        ("prefill" if rate * speeds.prefill > 0.8 * layout.counts[0] else "decode"),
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
        gpus={shape.role: shape.gpus * count for shape, count in layout.roles},
        bottleneck={"stage": stage, "cause": cause, "evidence": ""},
    )


def tuned(space, speeds_of):
    """Run a whole search on one lane, as the runner would, and return each layout's results."""
    strategy = TuneStrategy(space, topology_of=lambda layout, concurrency: layout)
    while trials := strategy.next_round():
        trial = trials[0]
        layout = trial.topology
        strategy.begin(trial)
        while slot := strategy.next_slot(trial):
            strategy.record_point(trial, simulate(speeds_of(layout.shape), layout, slot))
    return strategy.results
