"""How the runs of one name and workload have changed from night to night."""

from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.results.load_level import LoadLevel, Measure, load_levels_of
from orchestrator.results.report.charts import Figure, colour_of, latency_of, layout_of, throughput
from orchestrator.results.runs import Run, Section

LEAST_RUNS = 3  # Two are compared instead.


class Trend(NamedTuple):
    name: str
    section: Section
    charts: list[Figure]


def trends_in(runs: Sequence[Run]) -> list[Trend]:
    series: dict[tuple[str, Section], list[Run]] = {}
    for run in sorted((run for run in runs if run.began), key=lambda run: run.began or 0):
        series.setdefault((run.name, run.section), []).append(run)
    return [Trend(*key, _charts(own)) for key, own in series.items() if len(own) >= LEAST_RUNS]


def _charts(runs: Sequence[Run]) -> list[Figure]:
    section = runs[0].section
    measures = {
        "Total tokens/s" + " per GPU" * section.has_gpus: throughput,
        "Median TTFT, ms": latency_of("ttft"),
        "Median TPOT, ms": latency_of("tpot"),
    }
    lines: dict[str, list[tuple[Run, LoadLevel]]] = {}
    for run in runs:
        for load in load_levels_of(run.points):
            lines.setdefault(load.label, []).append((run, load))
    return [
        {
            "data": [_line(n, *pair, measure) for n, pair in enumerate(lines.items())],
            "layout": layout_of("", title, section.simulated, height=300)
            | {"showlegend": measure is throughput},
        }
        for title, measure in measures.items()
    ]


def _line(
    number: int, label: str, nights: Sequence[tuple[Run, LoadLevel]], measure: Measure
) -> Figure:
    """An invalid point leaves a gap."""
    return {
        "name": f"concurrency {label}",
        "x": [f"{run.began:%Y-%m-%d %H:%M:%S}" for run, _ in nights],
        "y": [load.mean(measure) if load.is_valid else None for _, load in nights],
        "mode": "lines+markers",
        "line": {"color": colour_of(number), "width": 1.5},
    }
