"""A point's figures, by InferenceX's definitions and under its raw result keys."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from orchestrator.bench.generator import Measurement
from orchestrator.bench.messages import Outcome
from orchestrator.config.sweep import Goodput, Sweep

_PERCENTILES = {"median": 50, "p90": 90, "p99": 99, "p99.9": 99.9}


def compute_figures(measurement: Measurement, sweep: Sweep, tokenizer: str) -> dict[str, Any]:
    batch, outcomes, gaps = measurement.batch, measurement.outcomes, measurement.gaps
    good = [outcome for outcome in outcomes if not outcome.failure]
    asked = [r for r, outcome in zip(batch.requests, outcomes, strict=True) if not outcome.failure]
    sent = [outcome for outcome in outcomes if outcome.sent]
    start = _start(outcomes)
    duration = max((outcome.ended for outcome in sent), default=start) - start
    started_at = start + measurement.reports[0].to_unix if sent else time.time()
    total_input = sum(request.input_tokens for request in asked)
    total_output = sum(outcome.output_tokens for outcome in good)

    def per_second(total: int) -> float:
        return total / duration if duration else 0.0

    slos = sweep.goodput
    return {
        "date": time.strftime("%Y%m%d-%H%M%S"),
        "backend": "openai-chat" if batch.target.is_chat else "openai",
        "model_id": batch.target.model,
        "tokenizer_id": tokenizer,
        "best_of": 1,
        "num_prompts": len(outcomes),
        "request_rate": sweep.request_rate or "inf",
        "burstiness": 1.0,
        "max_concurrency": batch.concurrency,
        "peak_concurrency": _peak_concurrency(sent),
        "duration": duration,
        "benchmark_start_time_unix": started_at,
        "benchmark_end_time_unix": started_at + duration,
        "completed": len(good),
        "failed": len(outcomes) - len(good),
        "blank": sum(outcome.is_blank for outcome in good),
        "failures": dict(Counter(o.failure for o in outcomes if o.failure).most_common()),
        "total_input_tokens": total_input,
        "total_output_tokens": total_output,
        "request_throughput": per_second(len(good)),
        # The colon is InferenceX's.
        "request_goodput:": per_second(sum(_meets(o, slos) for o in good)) if slos else None,
        "output_throughput": per_second(total_output),
        "total_token_throughput": per_second(total_input + total_output),
        **_statistics("ttft", [outcome.first - outcome.sent for outcome in good]),
        **_statistics("tpot", [tpot(outcome) for outcome in good if outcome.output_tokens > 1]),
        **_in_ms("itl", gaps.mean, gaps.std, gaps.percentiles(list(_PERCENTILES.values()))),
        **_statistics("e2el", [outcome.last - outcome.sent for outcome in good]),
        "requested": {
            "mean_input": _mean([request.input_tokens for request in batch.requests]),
            "mean_output": _mean([request.output_tokens for request in batch.requests]),
        },
        "achieved": {
            "mean_input": _mean(
                [outcome.input_tokens for outcome in outcomes if outcome.input_tokens]
            ),
            "mean_output": _mean(
                [o.output_tokens for o in outcomes if o.input_tokens or o.output_tokens]
            ),
        },
        "client": _client(measurement),
        "input_lens": [request.input_tokens for request in batch.requests],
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
            "failure": outcome.failure,
        }
        for request, outcome in zip(measurement.batch.requests, measurement.outcomes, strict=True)
    ]


def tpot(outcome: Outcome) -> float:
    return (outcome.last - outcome.first) / max(outcome.output_tokens - 1, 1)


def _start(outcomes: Sequence[Outcome]) -> float:
    return min((outcome.sent for outcome in outcomes if outcome.sent), default=0.0)


def _meets(outcome: Outcome, slos: Goodput) -> bool:
    times = (outcome.first - outcome.sent, tpot(outcome), outcome.last - outcome.sent)
    limits = (slos.ttft, slos.tpot, slos.e2el)
    return all(not ms or seconds * 1000 <= ms for seconds, ms in zip(times, limits, strict=True))


def _client(measurement: Measurement) -> dict[str, float]:
    """How well the load generator kept up. Each figure is that of its worst process."""
    reports = measurement.reports
    return {
        "processes": len(reports),
        "cpu_seconds": sum(report.cpu_seconds for report in reports),
        "busiest_core": max(measurement.cores_used, default=0.0),
        "mean_lag_ms": max((report.mean_lag * 1000 for report in reports), default=0.0),
        "max_lag_ms": max((report.max_lag * 1000 for report in reports), default=0.0),
    }


def _mean(values: Sequence[float]) -> float:
    return sum(values) / max(len(values), 1)


def _statistics(metric: str, seconds: list[float]) -> dict[str, float]:
    values = np.array(seconds or [0.0])
    percentiles = np.percentile(values, list(_PERCENTILES.values()))
    return _in_ms(metric, float(values.mean()), float(values.std()), percentiles)


def _in_ms(metric: str, mean: float, std: float, percentiles: Any) -> dict[str, float]:
    found = {"mean": mean, "std": std, **dict(zip(_PERCENTILES, percentiles, strict=True))}
    return {f"{name}_{metric}_ms": float(value) * 1000 for name, value in found.items()}


def _peak_concurrency(sent: list[Outcome]) -> int:
    starts, ends = np.sort([o.sent for o in sent]), np.sort([o.ended for o in sent])
    in_flight = np.arange(1, len(sent) + 1) - np.searchsorted(ends, starts, side="right")
    return int(in_flight.max(initial=0))
