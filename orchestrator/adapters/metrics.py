"""Reads a page of Prometheus metrics into columns that have the same names under every engine.

Each engine and front end lists its metrics as `Signal`s. docs/reference/run-folder.md says what
each column means.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

# The labels that give a series' DP rank, in SGLang and in vLLM.
_DP_RANK_LABELS = ("dp_rank", "engine")
# Series that differ only in these labels repeat one figure, so they must not be added up.
_DUPLICATE_LABELS = ("tp_rank", "pp_rank", "moe_ep_rank")

# The columns that an engine's scheduler updates all at once.
SCHEDULER_GAUGES = (
    "running", "waiting", "unadmitted", "awaiting_kv", "sending", "kv_usage", "accept_length",
)  # fmt: skip


class Signal(NamedTuple):
    """A Prometheus metric of an engine or a front end, with the column that orch stores it in."""

    column: str
    metric: str
    labels: Mapping[str, str] = {}  # The labels that a series must have. "" means absent.
    scale: float = 1  # The factor that converts the metric's unit to the column's.


def timer(column: str, histogram: str, *, scale: float = 1, **labels: str) -> tuple[Signal, Signal]:
    """Describe how to read a Prometheus latency histogram's `_sum` and `_count` into two columns.

    The columns of orch's metric samples are called COLUMN_seconds and COLUMN_count. `scale`
    converts the sum to seconds, and `labels` selects the series.
    """
    return (
        Signal(f"{column}_seconds", f"{histogram}_sum", labels, scale),
        Signal(f"{column}_count", f"{histogram}_count", labels),
    )


def repeats_stale_gauges(before: Mapping[str, object], row: Mapping[str, object]) -> bool:
    """Return True if a rank's scheduler did not update its gauges between two samples.

    Only SGLang's gauges can be stale. SGLang updates them after each prefill batch, which changes
    `prompt_tokens`, and whenever it logs a decode step, which changes `logged_throughput`.
    """
    if "logged_throughput" not in row:
        return False
    columns = ("logged_throughput", "prompt_tokens", *SCHEDULER_GAUGES)
    return all(row.get(column) == before.get(column) for column in columns)


class _Series(NamedTuple):
    labels: Mapping[str, str]
    value: float


class MetricsReader:
    """A parser that picks chosen metrics out of Prometheus pages, and names them as orch does.

    Each of `signals` maps a metric to a column of orch's samples. If several fill the same column,
    the first one that the page has is used.
    """

    def __init__(self, signals: Iterable[Signal]) -> None:
        self.signals = list(signals)
        names = dict.fromkeys(re.escape(signal.metric) for signal in self.signals)
        # A page is mostly histogram buckets. This pattern finds the few lines that are worth
        # sending from the node and parsing.
        self.pattern = rf"\n((?:{'|'.join(names)})[{{ ].*)"

    def read(self, page: str) -> dict[str, dict[str, float]]:
        """Parse a Prometheus page into {DP rank: {orch's name for a metric: value}}.

        The rank "" has the figures of a whole process.
        """
        series_by_metric = self._parse(page)
        columns_by_rank: dict[str, dict[str, float]] = defaultdict(dict)
        for signal in self.signals:
            if any(signal.column in columns for columns in columns_by_rank.values()):
                continue
            for rank, value in _values_by_rank(signal, series_by_metric[signal.metric]).items():
                columns_by_rank[rank][signal.column] = value
        return dict(columns_by_rank)

    def _parse(self, page: str) -> dict[str, list[_Series]]:
        # Every engine imports this module, and planning should not wait for this library.
        from prometheus_client.parser import text_string_to_metric_families

        series_by_metric: dict[str, list[_Series]] = defaultdict(list)
        wanted_lines = "\n".join(re.findall(self.pattern, f"\n{page}"))
        for family in text_string_to_metric_families(wanted_lines):
            for sample in family.samples:
                if 0 <= sample.value < math.inf:
                    series_by_metric[sample.name].append(_Series(sample.labels, sample.value))
        return series_by_metric


def _values_by_rank(signal: Signal, series: Iterable[_Series]) -> dict[str, float]:
    """Add up a Prometheus metric's series by DP rank, counting once what several GPUs repeat."""
    totals: dict[tuple[str, object], float] = defaultdict(float)
    for labels, value in series:
        if all(labels.get(name, "") == wanted for name, wanted in signal.labels.items()):
            reporter = tuple(map(labels.get, _DUPLICATE_LABELS))
            totals[_dp_rank(labels), reporter] += value * signal.scale
    values: dict[str, float] = {}
    for (rank, _), total in totals.items():
        values[rank] = max(total, values.get(rank, total))
    return values


def _dp_rank(labels: Mapping[str, str]) -> str:
    for name in _DP_RANK_LABELS:
        if re.fullmatch(r"[0-9]{1,4}", labels.get(name, "")):
            return labels[name]
    return ""
