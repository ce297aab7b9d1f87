"""Sums up all the rows of a comparison as one verdict, and as one line for each metric."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from orchestrator.results.comparison.criteria import STEADY_METRICS, Criteria
from orchestrator.results.comparison.rows import ChangeVerdict, Comparison

OverallVerdict = Literal["better", "worse", "mixed", "same", "inconclusive"]

_NAMES_AND_UNITS = {
    "total_token_throughput": ("total throughput", "tokens/s"),
    "output_throughput": ("output throughput", "tokens/s"),
    "request_throughput": ("request throughput", "requests/s"),
    "tput_per_gpu": ("throughput per GPU", "tokens/s"),
    "p90_interactivity": ("p90 interactivity", "tokens/s per user"),
    "accuracy": ("accuracy", ""),
}


def metric_name(key: str) -> str:
    """Return a metric's JSON key in words, such as "p90 ITL" for `p90_itl_ms`."""
    if key in _NAMES_AND_UNITS:
        return _NAMES_AND_UNITS[key][0]
    if key.endswith("_ms"):
        statistic, latency, _ = key.split("_")
        return f"{statistic} {latency.upper()}"
    words = key.removesuffix("_w").removesuffix("_j").replace("_", " ")
    return words.replace("avg", "mean").replace("gpu", "GPU")


def metric_unit(key: str) -> str:
    """Return the unit of the metric with this JSON key, or "" if its name needs none."""
    if key in _NAMES_AND_UNITS:
        return _NAMES_AND_UNITS[key][1]
    return {"ms": "ms", "w": "W", "j": "J"}.get(key.rpartition("_")[2], "")


def change_text(change: float) -> str:
    """Format a relative change as a signed percentage, or as a factor once it has tripled."""
    if change >= 2:
        return f"{1 + change:,.1f}x"
    return f"{change:+.1%}"


def interval_text(row: Comparison) -> str:
    """Format the confidence interval of a row's change, or return "" if it has none."""
    if row.low is None or row.high is None:
        return ""
    if row.high > 10 * max(row.change, 1):
        return "too wide to tell"
    return f"{change_text(row.low)} to {change_text(row.high)}"


@dataclass(frozen=True)
class MetricSummary:
    """The rows of a comparison for one metric, across all the points that were compared."""

    metric: str
    rows: Sequence[Comparison]

    def rows_with(self, verdict: ChangeVerdict) -> list[Comparison]:
        return [row for row in self.rows if row.verdict == verdict]

    def shows(self, verdict: ChangeVerdict) -> bool:
        """Return whether enough points are "better" or "worse" to say so of the whole metric.

        One point is enough for a metric with little noise, such as throughput. TTFT and tail
        latencies are so noisy that one of many points differs by chance. So they need more than
        half of the points, or one change large enough to fail `orch compare --gate`.
        """
        rows = self.rows_with(verdict)
        limits = Criteria().gate_limits_of(self.metric)
        if self.metric in STEADY_METRICS or not limits:
            return bool(rows)
        factors = (max(row.a, row.b) / min(row.a, row.b) for row in rows)
        return 2 * len(rows) > len(self.rows) or any(f >= 1 + limits.proven for f in factors)

    @property
    def verdict(self) -> OverallVerdict:
        if self.shows("better") or self.shows("worse"):
            return _direction(is_better=self.shows("better"), is_worse=self.shows("worse"))
        return "same" if all(row.verdict == "same" for row in self.rows) else "inconclusive"

    @property
    def change(self) -> str:
        """The change of B against A as text, with its range if the points differ."""
        changes = [row.change for row in self.rows]
        ends = (change_text(min(changes)), change_text(max(changes)))
        return " to ".join(dict.fromkeys(ends))


def summarize_by_metric(rows: Sequence[Comparison]) -> list[MetricSummary]:
    """Group a comparison's rows by metric, in the order that the metrics first appear."""
    metrics = dict.fromkeys(row.metric for row in rows)
    return [MetricSummary(key, [row for row in rows if row.metric == key]) for key in metrics]


def overall_verdict(rows: Sequence[Comparison]) -> OverallVerdict:
    """Return one verdict on B against baseline A, from the verdicts on each metric at each point.

    B is "the same" if no metric is better or worse, and every metric with little noise, such as
    throughput, is judged the same.
    """
    summaries = summarize_by_metric(rows)
    is_better = any(summary.shows("better") for summary in summaries)
    is_worse = any(summary.shows("worse") for summary in summaries)
    if is_better or is_worse:
        return _direction(is_better=is_better, is_worse=is_worse)
    deciding = [summary for summary in summaries if summary.metric in STEADY_METRICS] or summaries
    is_same = bool(deciding) and all(summary.verdict == "same" for summary in deciding)
    return "same" if is_same else "inconclusive"


def headline(rows: Sequence[Comparison], a: str = "A", b: str = "B") -> str:
    """Return a comparison's overall verdict as a sentence, with the first metric that shows it."""
    verdict = overall_verdict(rows)
    if verdict == "same":
        return f"{b} performs the same as {a}."
    if verdict == "inconclusive":
        return f"{b} cannot be told apart from {a} by these measurements."
    if verdict == "mixed":
        better, worse = _first_change(rows, "better"), _first_change(rows, "worse")
        return f"{b} is better than {a} in {better}, but worse in {worse}."
    return f"{b} is {verdict} than {a}, in {_first_change(rows, verdict)}."


def _first_change(rows: Sequence[Comparison], verdict: ChangeVerdict) -> str:
    """Name the first metric that is better, or that is worse, with the size of its change."""
    metric = next(summary for summary in summarize_by_metric(rows) if summary.shows(verdict))
    showing = metric.rows_with(verdict)
    size = MetricSummary(metric.metric, showing).change
    if len(showing) < len(metric.rows):
        size += f", at {len(showing)} of {len(metric.rows)} points"
    return f"{metric_name(metric.metric)} ({size})"


def isolated_differences(rows: Sequence[Comparison]) -> list[str]:
    """Return a sentence for each metric that changed at too few points to rule out noise."""
    sentences = []
    for summary in summarize_by_metric(rows):
        for verdict in ("worse", "better"):
            count = len(summary.rows_with(verdict))
            if count and not summary.shows(verdict):
                sentences.append(
                    f"The {metric_name(summary.metric)} is {verdict} at {count} of "
                    f"{len(summary.rows)} points, which noise alone can cause."
                )
    return sentences


def _direction(*, is_better: bool, is_worse: bool) -> OverallVerdict:
    if is_better and is_worse:
        return "mixed"
    return "better" if is_better else "worse"
