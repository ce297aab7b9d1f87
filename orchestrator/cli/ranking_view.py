"""A ranking, as a table and a conclusion."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rich.text import Text

from orchestrator.cli.output import out, rate_text, wrapped
from orchestrator.cli.tables import print_table

if TYPE_CHECKING:
    from orchestrator.results.ranking import Ranking, Standing


def print_ranking(ranking: Ranking) -> None:
    label = " (simulated)" * ranking.section.simulated
    out.print(wrapped(f"\nRanking{label}: {ranking.title}"), style="bold")
    total = "total\n/GPU" if ranking.section.has_gpus else "total\ntok/s"
    headers = ("entry", "GPUs", "conc", total, "tok/s\n/user", "bottleneck", "what holds it")
    print_table(headers, map(_row, ranking.standings), right=range(1, 5))
    out.print(wrapped(ranking.conclusion), style="bold" if ranking.winner else "bold red")


def _row(standing: Standing) -> tuple[object, ...]:
    load, counts = standing.level, standing.meets_slo
    return (
        Text(standing.name, "" if counts else "dim"),
        standing.gpus or "-",
        load.label,
        rate_text(load.throughput if counts else None),
        rate_text(load.interactivity if counts else None),
        standing.bottleneck,
        standing.held_by,
    )
