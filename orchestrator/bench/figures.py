"""Computes a point's throughput and latencies from its requests, by InferenceX's definitions."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from orchestrator.bench.load.gaps import GapHistogram
from orchestrator.bench.load.generator import Measurement
from orchestrator.bench.load.messages import Outcome, Request
from orchestrator.bench.tokenization.vocabulary import Vocabulary
from orchestrator.results.schema.point import METHOD_VERSION, Lengths, LoadGeneratorStats, Point
from orchestrator.spec.schema.slo import Goodput
from orchestrator.spec.schema.sweep import Sweep

# An answer is "clumped" if its first chunks arrived all at once. If more than this share of the
# answers is clumped, something buffers the stream, and these latencies cannot be measured.
MAX_CLUMPED_FRACTION = 0.25
_SPOILT_BY_BUFFERING = ["ttft", "tpot", "itl"]

_PERCENTILES = {"median": 50, "p90": 90, "p99": 99, "p99_9": 99.9}

_Exchange = tuple[Request, Outcome]


def compute_figures(
    measurement: Measurement, sweep: Sweep, tokenizer: str, *, simulated: bool = False
) -> Point:
    """Return a point with the measurement's figures, but no verdict and no deployment details."""
    batch, outcomes = measurement.batch, measurement.outcomes
    exchanges = list(zip(batch.requests, outcomes, strict=True))
    served = [(request, outcome) for request, outcome in exchanges if not outcome.failure]
    succeeded = [outcome for _, outcome in served]
    sent = [outcome for outcome in outcomes if outcome.sent]
    failures = Counter(outcome.failure for outcome in outcomes if outcome.failure)
    start = _first_send_time(outcomes)
    duration = max((outcome.ended for outcome in sent), default=start) - start
    started_at = start + measurement.reports[0].to_unix if sent else time.time()
    total_input = sum(request.input_tokens for request, _ in served)
    total_output = sum(outcome.output_tokens for outcome in succeeded)

    # The simulator's steps are so short that a busy machine runs them together, as if in a clump.
    starts = Counter(outcome.start for outcome in succeeded if not simulated)
    is_buffered = starts["clumped"] > MAX_CLUMPED_FRACTION * len(succeeded)
    timed = [outcome for outcome in succeeded if simulated or outcome.start != "clumped"]
    tpots = [] if is_buffered else [seconds for seconds in map(tpot, timed) if seconds]
    rate = _request_rate(sweep, batch.requests)
    arrivals = _arrival_statistics(batch.requests, served) if rate else {}

    limits = sweep.goodput or (sweep.slo.for_each_request if sweep.slo else None)
    if not limits:
        within_limits = None
    elif not arrivals.get("sustained", True):
        within_limits = 0
    elif (limits.tpot and not tpots) or (limits.ttft and is_buffered):
        within_limits = None  # A latency that has a limit could not be measured.
    else:
        within_limits = sum(_meets_limits(outcome, limits, simulated) for outcome in succeeded)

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
        peak_concurrency=_most_at_once([(outcome.sent, outcome.ended) for outcome in sent]),
        peak_streaming=_most_at_once(
            [(outcome.first, outcome.last) for outcome in sent if outcome.first]
        ),
        duration=duration,
        benchmark_start_time_unix=started_at,
        benchmark_end_time_unix=started_at + duration,
        completed=len(succeeded),
        failed=len(outcomes) - len(succeeded),
        resent=sum(outcome.was_resent for outcome in outcomes),
        blank=sum(outcome.is_blank for outcome in succeeded),
        clumped=starts["clumped"],
        held=starts["held"],
        bundled=sum(outcome.first_tokens > 1 and outcome.start == "even" for outcome in succeeded),
        failures=dict(failures.most_common()),
        total_input_tokens=total_input,
        total_output_tokens=total_output,
        request_throughput=per_second(len(succeeded)),
        request_goodput=per_second(within_limits),
        goodput_limits_ms=limits.model_dump(exclude_none=True) if limits else {},
        output_throughput=per_second(total_output),
        total_token_throughput=per_second(total_input + total_output),
        unmeasured=_SPOILT_BY_BUFFERING if is_buffered else [],
        **_statistics("ttft", [outcome.first - outcome.sent for outcome in succeeded]),
        **_statistics("tpot", tpots),
        **_itl_statistics(GapHistogram() if is_buffered else measurement.gaps),
        **_statistics("e2el", [outcome.last - outcome.sent for outcome in succeeded]),
        **arrivals,
        **_length_statistics(exchanges),
        client=_load_generator_stats(measurement),
    )


def request_records(measurement: Measurement) -> list[dict[str, Any]]:
    """Return each request's times and lengths, as they are stored beside the point.

    Times are in seconds, and `sent` counts from the moment that the first request was sent.
    """
    start = _first_send_time(measurement.outcomes)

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


def _first_send_time(outcomes: Sequence[Outcome]) -> float:
    return min((outcome.sent for outcome in outcomes if outcome.sent), default=0.0)


def _meets_limits(outcome: Outcome, limits: Goodput, simulated: bool) -> bool:
    """Return whether a request met every latency limit, and so counts as goodput.

    TTFT and end-to-end latency include its wait behind the concurrency cap. A real answer whose
    first chunks came in one burst misses any limit on TTFT or TPOT.
    """
    if outcome.start == "clumped" and not simulated and (limits.ttft or limits.tpot):
        return False
    arrived = outcome.sent - outcome.waited
    checks = (
        (outcome.first - arrived, limits.ttft),
        (tpot(outcome), limits.tpot),
        (outcome.last - arrived, limits.e2el),
    )
    return all(seconds * 1000 <= limit_ms for seconds, limit_ms in checks if limit_ms)


def _length_statistics(exchanges: Sequence[_Exchange]) -> dict[str, Any]:
    """Return the point's fields for the tokens that were asked for, read, written and cached."""
    requests = [request for request, _ in exchanges]
    outcomes = [outcome for _, outcome in exchanges]
    # These are the requests whose input tokens the server counted.
    counted = [(request, outcome) for request, outcome in exchanges if outcome.input_tokens]
    answered = [outcome for outcome in outcomes if outcome.input_tokens or outcome.output_tokens]
    # SGLang reports no cached tokens for a request that had no hit, so one report is enough.
    reports_hits = any(outcome.cached_tokens is not None for _, outcome in counted)
    cached = [outcome.cached_tokens or 0 for _, outcome in counted] if reports_hits else []
    reusable = sum(request.reusable_tokens for request in requests)
    input_lens = [request.input_tokens for request in requests]
    return {
        "requested": Lengths(
            _mean(input_lens),
            _mean([request.output_tokens for request in requests if request.output_tokens]),
        ),
        "achieved": Lengths(
            _mean([outcome.input_tokens for _, outcome in counted]),
            _mean([outcome.output_tokens for outcome in answered]),
        ),
        "mean_extra_input": _mean(
            [outcome.input_tokens - request.input_tokens for request, outcome in counted]
        ),
        "mean_cached_input": _mean(cached),
        "cache_hit_asked": round(reusable / sum(input_lens), 4) if reusable else None,
        "input_lens": input_lens,
        "output_lens": [0 if outcome.failure else outcome.output_tokens for outcome in outcomes],
    }


def _load_generator_stats(measurement: Measurement) -> LoadGeneratorStats:
    reports = measurement.reports
    return LoadGeneratorStats(
        processes=len(reports),
        cpu_seconds=sum(report.cpu_seconds for report in reports),
        busiest_core=max(measurement.cores_used, default=0.0),
        mean_lag_ms=max((report.mean_lag * 1000 for report in reports), default=0.0),
        max_lag_ms=max((report.max_lag * 1000 for report in reports), default=0.0),
    )


def _mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None


def _statistics(metric: str, seconds: Sequence[float]) -> dict[str, Any]:
    """Return the point's fields for one latency: its mean, deviation and percentiles, in ms."""
    if not seconds:
        return _latency_fields(metric, None)
    percentiles = np.percentile(seconds, list(_PERCENTILES.values()))
    return _latency_fields(metric, [np.mean(seconds), np.std(seconds), *percentiles])


def _itl_statistics(gaps: GapHistogram) -> dict[str, Any]:
    if not gaps.mean:
        return _latency_fields("itl", None)
    percentiles = gaps.percentiles(list(_PERCENTILES.values()))
    return _latency_fields("itl", [gaps.mean, gaps.std, *percentiles])


def _latency_fields(metric: str, seconds: Sequence[Any] | None) -> dict[str, Any]:
    """Name a latency's mean, deviation and percentiles as the point's fields, and convert to ms."""
    keys = [f"{name}_{metric}_ms" for name in ("mean", "std", *_PERCENTILES)]
    if seconds is None:
        return dict.fromkeys(keys)
    return {key: float(value) * 1000 for key, value in zip(keys, seconds, strict=True)}


def _most_at_once(spans: Sequence[tuple[float, float]]) -> int:
    """Return the largest number of (start, end) spans that overlap at any moment."""
    if not spans:
        return 0
    starts, ends = np.sort(spans, axis=0).T
    started = np.arange(1, len(spans) + 1)
    ended = np.searchsorted(ends, starts, "right")
    # A span with no length still counts for its own moment.
    return max(int((started - ended).max()), 1)


# ---- Requests that arrive at a set rate

# Rates are taken between these percentiles, which leaves out the start, the end and stragglers.
_RATE_PERCENTILES = (10, 90)
# A server keeps up if it begins answers at this share of the offered rate, or more.
SUSTAINED_FRACTION = 0.9
# In a very short point, falling behind by less than this is only jitter.
MIN_BACKLOG_SECONDS = 0.1


def arrival_figures(due: Sequence[float], answered: Sequence[float]) -> dict[str, Any]:
    """Return the offered and the achieved request rate, and whether the server kept up.

    `due` has each request's time of arrival, and `answered` the time of each first token.
    """
    offered, achieved = _steady_rate(due), _steady_rate(answered)
    is_slower = bool(offered and achieved and achieved < SUSTAINED_FRACTION * offered)
    backlog_seconds = _steady_span(answered) - _steady_span(due)
    return {
        "offered_rate": offered,
        "achieved_rate": achieved,
        "sustained": not (is_slower and backlog_seconds > MIN_BACKLOG_SECONDS),
    }


def _request_rate(sweep: Sweep, requests: Sequence[Request]) -> float | None:
    """Return the rate that was asked for, or else a timed trace's own. A closed loop has None."""
    if isinstance(sweep.request_rate, float | int):
        return sweep.request_rate
    last_due = max((request.due for request in requests), default=0)
    return round((len(requests) - 1) / last_due, 6) if last_due else None


def _arrival_statistics(requests: Sequence[Request], served: Sequence[_Exchange]) -> dict[str, Any]:
    """Return a point's offered and achieved request rates, and its requests' waits to be sent.

    Only the first turn of each conversation counts.
    """
    due = [request.due for request in requests if request.pause is None]
    first_turns = [outcome for request, outcome in served if request.pause is None]
    rates = arrival_figures(due, [outcome.first for outcome in first_turns])
    return rates | _statistics("wait", [outcome.waited for outcome in first_turns])


def _steady_span(times: Sequence[float]) -> float:
    return float(np.ptp(np.percentile(times, _RATE_PERCENTILES))) if times else 0.0


def _steady_rate(times: Sequence[float]) -> float | None:
    share = (_RATE_PERCENTILES[1] - _RATE_PERCENTILES[0]) / 100
    span = _steady_span(times)
    return share * (len(times) - 1) / span if span else None


# ---- TPOT, and the tokens that it must leave out
#
# InferenceX's TPOT assumes that an answer's first chunk has one token. Servers can count each
# chunk's tokens if a request has `continuous_usage_stats`, but SGLang's and vLLM's routers drop
# that option and ATOM ignores it. So orch tokenizes the first chunk's text after the traffic ends.

# While the extra tokens are at most one, or this share of the answer, TPOT stays InferenceX's.
TOLERATED_SHARE = 0.01
# Tokenized text may be off by a tenth. Past this share of the answer, that would spoil TPOT.
MAX_ESTIMATED_SHARE = 1 / 3


def tpot(outcome: Outcome) -> float:
    """Return the mean seconds for each token that came after the first text, or 0 if none did."""
    later_tokens = outcome.output_tokens - outcome.first_tokens
    return (outcome.last - outcome.first) / later_tokens if later_tokens > 0 else 0.0


def tokens_in_first_chunk(outcome: Outcome, vocabulary: Vocabulary) -> int:
    """Return how many tokens the server had sent by the end of its first chunk with text."""
    opening = outcome.opening
    if opening.counted:
        return opening.counted
    if not opening.text:
        return 1
    in_text = max(len(vocabulary.encode(opening.text)), opening.repeats, 1)
    return opening.blank_tokens + in_text


def set_first_tokens(outcome: Outcome, in_first_chunk: int) -> None:
    """Record on a request's outcome how many tokens came with its first text, which TPOT omits.

    A small number is ignored. If it is large and uncertain, the outcome is marked "clumped"
    instead, and has no TPOT.
    """
    opening, tokens = outcome.opening, outcome.output_tokens
    if outcome.start == "clumped" or not opening.later_chunks:
        return
    most_possible = max(tokens - opening.later_chunks, 1)  # Each later chunk has a token at least.
    is_exact = bool(opening.counted) or in_first_chunk >= most_possible
    in_first_chunk = min(in_first_chunk, most_possible)
    in_a_later_chunk = (tokens - in_first_chunk) / opening.later_chunks
    arrived = in_first_chunk + round(opening.together * in_a_later_chunk)
    if arrived - 1 <= max(1, TOLERATED_SHARE * tokens):
        return
    if is_exact or in_first_chunk <= MAX_ESTIMATED_SHARE * tokens:
        outcome.first_tokens = min(arrived, tokens - 1)
    else:
        outcome.start = "clumped"
