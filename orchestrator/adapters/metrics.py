"""Turns a page of Prometheus metrics into figures that have the same names under every engine.

docs/observing.md says what each column means.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

_RANK_LABELS = ("dp_rank", "engine")
_COPY_LABELS = ("tp_rank", "pp_rank", "moe_ep_rank")  # Each of these ranks reports the same.

# A scheduler sets these all at once.
SCHEDULER_GAUGES = (
    "running", "waiting", "unadmitted", "awaiting_kv", "sending", "kv_usage", "accept_length",
)  # fmt: skip


class Signal(NamedTuple):
    column: str
    metric: str
    labels: Mapping[str, str] = {}  # A label that is absent counts as empty.
    scale: float = 1


def timer(column: str, histogram: str, *, scale: float = 1, **labels: str) -> tuple[Signal, Signal]:
    return (
        Signal(f"{column}_seconds", f"{histogram}_sum", labels, scale),
        Signal(f"{column}_count", f"{histogram}_count", labels),
    )


def repeats_stale_gauges(before: Mapping[str, object], row: Mapping[str, object]) -> bool:
    """Tells whether a rank's scheduler has not set its gauges between two samples.

    Only SGLang's can be stale. It sets them with `logged_throughput`, and after each prefill.
    """
    columns = ("logged_throughput", "prompt_tokens", *SCHEDULER_GAUGES)
    return "logged_throughput" in row and all(row.get(c) == before.get(c) for c in columns)


class MetricsReader:
    """Where several signals give one column, the first that a page has is used."""

    def __init__(self, signals: Iterable[Signal]) -> None:
        self.signals = list(signals)
        names = dict.fromkeys(re.escape(signal.metric) for signal in self.signals)
        # A page is mostly buckets. This finds the few lines that are worth sending and parsing.
        self.pattern = rf"\n((?:{'|'.join(names)})[{{ ].*)"

    def read(self, page: str) -> dict[str, dict[str, float]]:
        """Gives the columns by DP rank, which is "" for what belongs to the whole process."""
        samples: dict[str, list[Sample]] = defaultdict(list)
        lines = "\n".join(re.findall(self.pattern, f"\n{page}"))
        for family in text_string_to_metric_families(lines):
            for sample in family.samples:
                samples[sample.name] += [sample] * (0 <= sample.value < math.inf)
        ranks: dict[str, dict[str, float]] = defaultdict(dict)
        for column, metric, wanted, scale in self.signals:
            if any(column in columns for columns in ranks.values()):
                continue
            sums: dict[tuple[str, object], float] = defaultdict(float)
            for _, labels, value, *_ in samples[metric]:
                if all(labels.get(name, "") == text for name, text in wanted.items()):
                    sums[_rank_in(labels), tuple(map(labels.get, _COPY_LABELS))] += value * scale
            for (rank, _), value in sums.items():
                ranks[rank][column] = max(value, ranks[rank].get(column, value))
        return dict(ranks)


def _rank_in(labels: Mapping[str, str]) -> str:
    found = (labels.get(name, "") for name in _RANK_LABELS)
    return next((rank for rank in found if re.fullmatch(r"[0-9]{1,4}", rank)), "")
