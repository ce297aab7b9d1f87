"""A point's figures, by InferenceX's definitions."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from orchestrator.bench.arrivals import arrival_figures
from orchestrator.bench.load.gaps import GapHistogram
from orchestrator.bench.load.generator import Measurement
from orchestrator.bench.load.messages import Outcome, Request
from orchestrator.results.schema.point import METHOD_VERSION, Lengths, LoadGeneratorStats, Point
from orchestrator.spec.schema.slo import Goodput
from orchestrator.spec.schema.sweep import Sweep

MAX_CLUMPED_FRACTION = 0.25

_PERCENTILES = {"median": 50, "p90": 90, "p99": 99, "p99_9": 99.9}
_SPOILT_BY_CLUMPS = ["ttft", "tpot", "itl"]


def compute_figures(
    measurement: Measurement, sweep: Sweep, tokenizer: str, *, simulated: bool = False
) -> Point:
    """A point that has not been judged, and knows nothing yet of the servers behind the URL."""
    batch, outcomes = measurement.batch, measurement.outcomes
    served = [(r, o) for r, o in zip(batch.requests, outcomes, strict=True) if not o.failure]
    good, sent = [o for _, o in served], [o for o in outcomes if o.sent]
    start = _start(outcomes)
    duration = max((outcome.ended for outcome in sent), default=start) - start
    started_at = start + measurement.reports[0].to_unix if sent else time.time()
    total_input = sum(request.input_tokens for request, _ in served)
    total_output = sum(outcome.output_tokens for outcome in good)

    # The simulator's steps are so short that a busy machine runs them together.
    starts = Counter(outcome.start for outcome in good if not simulated)
    clumped = starts["clumped"]
    is_buffered = clumped > MAX_CLUMPED_FRACTION * len(good)
    timed = [outcome for outcome in good if simulated or outcome.start != "clumped"]
    tpots = [] if is_buffered else list(filter(None, map(tpot, timed)))
    rate = (
        sweep.request_rate
        if isinstance(sweep.request_rate, float | int)
        else _rate_of(batch.requests)
    )
    arrivals = _arrivals(batch.requests, served) if rate else {}
    within_limits = None
    if slos := sweep.goodput or (sweep.slo and sweep.slo.for_each_request):
        is_unjudged = bool((slos.tpot and not tpots) or (slos.ttft and is_buffered))
        if not arrivals.get("sustained", True):
            within_limits = 0
        elif not is_unjudged:
            within_limits = sum(_meets(outcome, slos, bool(clumped)) for outcome in good)

    def per_second(total: int | None) -> float | None:
        return total / duration if duration and total is not None else None

    return Point(
        simulated=simulated,
        verdict="unverified",
        reasons=[],
        notes=[],
        isl=sweep.isl,
        osl=sweep.osl,
        range_ratio=sweep.range_ratio,
        repeat=1,
        gpus={},
        date=time.strftime("%Y%m%d-%H%M%S"),
        method=METHOD_VERSION,
        backend="openai-chat" if batch.target.is_chat else "openai",
        model_id=batch.target.model,
        tokenizer_id=tokenizer,
        num_prompts=len(outcomes),
        request_rate=rate or "inf",
        max_concurrency=batch.concurrency,
        peak_concurrency=_most_at_once([(o.sent, o.ended) for o in sent]),
        peak_streaming=_most_at_once([(o.first, o.last) for o in sent if o.first]),
        duration=duration,
        benchmark_start_time_unix=started_at,
        benchmark_end_time_unix=started_at + duration,
        completed=len(good),
        failed=len(outcomes) - len(good),
        resent=sum(outcome.was_resent for outcome in outcomes),
        blank=sum(outcome.is_blank for outcome in good),
        clumped=clumped,
        held=starts["held"],
        bundled=sum(outcome.first_tokens > 1 and outcome.start == "even" for outcome in good),
        failures=dict(Counter(o.failure for o in outcomes if o.failure).most_common()),
        total_input_tokens=total_input,
        total_output_tokens=total_output,
        request_throughput=per_second(len(good)),
        request_goodput=per_second(within_limits),
        goodput_limits_ms=slos.model_dump(exclude_none=True) if slos else {},
        output_throughput=per_second(total_output),
        total_token_throughput=per_second(total_input + total_output),
        unmeasured=_SPOILT_BY_CLUMPS if is_buffered else [],
        **_statistics("ttft", [outcome.first - outcome.sent for outcome in good]),
        **_statistics("tpot", tpots),
        **_gap_statistics(GapHistogram() if is_buffered else measurement.gaps),
        **_statistics("e2el", [outcome.last - outcome.sent for outcome in good]),
        **arrivals,
        **_lengths(batch.requests, outcomes),
        client=_client(measurement),
    )


def _rate_of(requests: Sequence[Request]) -> float | None:
    """The mean rate of requests that bring their own times."""
    last = max((request.due for request in requests), default=0)
    return round((len(requests) - 1) / last, 6) if last else None


def _arrivals(
    requests: Sequence[Request], served: Sequence[tuple[Request, Outcome]]
) -> dict[str, Any]:
    """A rate is that of new conversations."""
    due = [request.due for request in requests if request.pause is None]
    begun = [outcome for request, outcome in served if request.pause is None]
    rates = arrival_figures(due, [outcome.first for outcome in begun])
    return rates | _statistics("wait", [outcome.waited for outcome in begun])


def _lengths(requests: Sequence[Request], outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """What was asked for, beside what the server says that it read, wrote and had in its cache."""
    counted = [(r, o) for r, o in zip(requests, outcomes, strict=True) if o.input_tokens]
    # SGLang says nothing of a request that had no hit.
    tells_hits = any(outcome.cached_tokens is not None for _, outcome in counted)
    return {
        "requested": Lengths(
            _mean([request.input_tokens for request in requests]),
            _mean([request.output_tokens for request in requests if request.output_tokens]),
        ),
        "achieved": Lengths(
            _mean([outcome.input_tokens for _, outcome in counted]),
            _mean([o.output_tokens for o in outcomes if o.input_tokens or o.output_tokens]),
        ),
        "mean_extra_input": _mean([o.input_tokens - r.input_tokens for r, o in counted]),
        "mean_cached_input": _mean([o.cached_tokens or 0 for _, o in counted if tells_hits]),
        "cache_hit_asked": _share([(r.reusable_tokens, r.input_tokens) for r in requests]),
        "input_lens": [request.input_tokens for request in requests],
        "output_lens": [0 if outcome.failure else outcome.output_tokens for outcome in outcomes],
    }


def request_records(measurement: Measurement) -> list[dict[str, Any]]:
    """Times are in seconds, and `sent` counts from the first request."""
    start = _start(measurement.outcomes)

    def since(earlier: float, later: float) -> float | None:
        return round(later - earlier, 6) if later else None

    return [
        {
            "sent": since(start, outcome.sent),
            "ttft": since(outcome.sent, outcome.first),
            "e2el": since(outcome.sent, outcome.last),
            "requested_input": request.input_tokens,
            "requested_output": request.output_tokens,
            "input": outcome.input_tokens,
            "output": outcome.output_tokens,
            "first_tokens": outcome.first_tokens,
            "cached": outcome.cached_tokens,
            "waited": round(outcome.waited, 6),
            "resent": outcome.was_resent,
            "failure": outcome.failure,
        }
        for request, outcome in zip(measurement.batch.requests, measurement.outcomes, strict=True)
    ]


def tpot(outcome: Outcome) -> float:
    """Return the seconds for each token that came after the first text, or 0 if none did."""
    later_tokens = outcome.output_tokens - outcome.first_tokens
    return (outcome.last - outcome.first) / later_tokens if later_tokens > 0 else 0.0


def _start(outcomes: Sequence[Outcome]) -> float:
    return min((outcome.sent for outcome in outcomes if outcome.sent), default=0.0)


def _meets(outcome: Outcome, slos: Goodput, minds_clumps: bool) -> bool:
    """A request's wait behind the concurrency cap counts against it."""
    if minds_clumps and outcome.start == "clumped" and (slos.ttft or slos.tpot):
        return False
    arrived = outcome.sent - outcome.waited
    times = (outcome.first - arrived, tpot(outcome), outcome.last - arrived)
    limits = (slos.ttft, slos.tpot, slos.e2el)
    return all(not ms or seconds * 1000 <= ms for seconds, ms in zip(times, limits, strict=True))


def _client(measurement: Measurement) -> LoadGeneratorStats:
    reports = measurement.reports
    return LoadGeneratorStats(
        processes=len(reports),
        cpu_seconds=sum(report.cpu_seconds for report in reports),
        busiest_core=max(measurement.cores_used, default=0.0),
        mean_lag_ms=max((report.mean_lag * 1000 for report in reports), default=0.0),
        max_lag_ms=max((report.max_lag * 1000 for report in reports), default=0.0),
    )


def _share(parts_and_wholes: Sequence[tuple[int, int]]) -> float | None:
    """It is None if there is no part at all."""
    part = sum(part for part, _ in parts_and_wholes)
    return round(part / sum(whole for _, whole in parts_and_wholes), 4) if part else None


def _mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None


def _statistics(metric: str, seconds: Sequence[float]) -> dict[str, Any]:
    if not seconds:
        return _in_ms(metric, [])
    percentiles = np.percentile(seconds, list(_PERCENTILES.values()))
    return _in_ms(metric, [np.mean(seconds), np.std(seconds), *percentiles])


def _gap_statistics(gaps: GapHistogram) -> dict[str, Any]:
    if not gaps.mean:
        return _in_ms("itl", [])
    return _in_ms("itl", [gaps.mean, gaps.std, *gaps.percentiles(list(_PERCENTILES.values()))])


def _in_ms(metric: str, seconds: Sequence[Any]) -> dict[str, Any]:
    """`seconds` is the mean, the deviation and the percentiles, or empty if nothing was timed."""
    keys = [f"{name}_{metric}_ms" for name in ("mean", "std", *_PERCENTILES)]
    found = {key: float(value) * 1000 for key, value in zip(keys, seconds, strict=False)}
    return {key: found.get(key) for key in keys}


def _most_at_once(spans: Sequence[tuple[float, float]]) -> int:
    if not spans:
        return 0
    starts, ends = np.sort(spans, axis=0).T
    # A span with no length still counts for its own moment.
    return max(
        int((np.arange(1, len(spans) + 1) - np.searchsorted(ends, starts, "right")).max()), 1
    )
