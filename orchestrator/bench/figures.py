"""A point's figures, by InferenceX's definitions and under its raw result keys."""

import time
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from orchestrator.bench.messages import Batch, Outcome, Report

_PERCENTILES = {"median": 50, "p90": 90, "p99": 99, "p99.9": 99.9}


def compute_figures(batch: Batch, report: Report, tokenizer: str) -> dict[str, Any]:
    outcomes = report.outcomes
    good = [outcome for outcome in outcomes if not outcome.failure]
    sent = [outcome for outcome in outcomes if outcome.sent]
    start = min((outcome.sent for outcome in sent), default=time.perf_counter())
    end = max((outcome.ended for outcome in sent), default=start)
    duration, to_unix = end - start, time.time() - time.perf_counter()
    pairs = zip(batch.requests, outcomes, strict=True)
    total_input = sum(request.input_tokens for request, outcome in pairs if not outcome.failure)
    total_output = sum(outcome.output_tokens for outcome in good)

    def per_second(total: int) -> float:
        return total / duration if duration else 0.0

    tpots = [(o.last - o.first) / (o.output_tokens - 1) for o in good if o.output_tokens > 1]
    return {
        "date": time.strftime("%Y%m%d-%H%M%S"),
        "backend": "openai",
        "model_id": batch.target.model,
        "tokenizer_id": tokenizer,
        "best_of": 1,
        "num_prompts": len(outcomes),
        "request_rate": "inf",
        "burstiness": 1.0,
        "max_concurrency": batch.concurrency,
        "peak_concurrency": _peak_concurrency(sent),
        "duration": duration,
        "benchmark_start_time_unix": start + to_unix,
        "benchmark_end_time_unix": end + to_unix,
        "completed": len(good),
        "failed": len(outcomes) - len(good),
        "failures": dict(Counter(o.failure for o in outcomes if o.failure).most_common()),
        "total_input_tokens": total_input,
        "total_output_tokens": total_output,
        "request_throughput": per_second(len(good)),
        "request_goodput:": None,  # the colon is InferenceX's
        "output_throughput": per_second(total_output),
        "total_token_throughput": per_second(total_input + total_output),
        **_statistics("ttft", [outcome.first - outcome.sent for outcome in good]),
        **_statistics("tpot", tpots),
        **_statistics("itl", np.frombuffer(report.gaps, np.float32)),
        **_statistics("e2el", [outcome.last - outcome.sent for outcome in good]),
        "input_lens": [request.input_tokens for request in batch.requests],
        "output_lens": [0 if outcome.failure else outcome.output_tokens for outcome in outcomes],
    }


def _statistics(metric: str, seconds: ArrayLike) -> dict[str, float]:
    values = np.asarray(seconds) if np.size(seconds) else np.zeros(1)
    found = {"mean": values.mean(dtype=np.float64), "std": values.std(dtype=np.float64)}
    found.update(zip(_PERCENTILES, np.percentile(values, list(_PERCENTILES.values())), strict=True))
    return {f"{name}_{metric}_ms": float(value) * 1000 for name, value in found.items()}


def _peak_concurrency(sent: list[Outcome]) -> int:
    starts, ends = np.sort([o.sent for o in sent]), np.sort([o.ended for o in sent])
    in_flight = np.arange(1, len(sent) + 1) - np.searchsorted(ends, starts, side="right")
    return int(in_flight.max(initial=0))
