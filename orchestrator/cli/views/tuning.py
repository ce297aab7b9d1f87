"""Shows the outcome of `orch tune`, the search for the best layout of workers."""

from __future__ import annotations

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.cli.terminal.output import format_rate, out, print_wrapped
from orchestrator.cli.terminal.tables import print_table
from orchestrator.cli.views.entry_names import EntryNames
from orchestrator.cli.views.results import print_failures, print_ranking
from orchestrator.results.report.wording import count_of, layout_text
from orchestrator.spec.schema.slo import Slo

if TYPE_CHECKING:
    from orchestrator.campaign.tuning.outcome import Tuning


def tuning_document(tuning: Tuning) -> dict[str, Any]:
    """Return the data that `orch tune --json` prints."""
    results = tuning.results
    best = tuning.best
    front = [
        {
            "name": name,
            "concurrency": level.concurrency,
            "tput_per_gpu": level.throughput,
            "interactivity": level.interactivity,
        }
        for name, level in tuning.front
    ]
    return {
        "name": results.name,
        "out": str(results.folder.absolute()),
        "simulated": results.simulated,
        "best": asdict(best) | {"topology": str(best.topology)} if best else None,
        "conclusion": tuning.ranking.conclusion if tuning.ranking else None,
        "trials": tuning.trials,
        "failures": results.failures,
        "missing": tuning.missing,
        "benchmark_only": tuning.benchmark_only,
        "front": front,
        "loads": tuning.loads,
        "account": tuning.record.account,
        "report": str(results.report.absolute()) if results.report else None,
    }


def print_tuning(tuning: Tuning) -> None:
    """Print the layouts' Pareto front and ranking, how the search went, and the next command."""
    results = tuning.results
    names = EntryNames.of(results)
    if tuning.ranking and tuning.front:
        _print_pareto_front(tuning, tuning.ranking.slo, names)
    print_failures(results, names)
    if tuning.ranking:
        print_ranking(tuning.ranking, names)
    names.print_legend()
    if tuning.ranking and tuning.ranking.winner:
        winner = tuning.ranking.winner
        print_wrapped(f"{names[winner.name]} is {layout_text(winner.run)}.")
    loads = f"The search needed {count_of(tuning.loads, 'model load')}."
    print_wrapped("\n".join(["", *map(names.shorten_in, tuning.record.account), loads]))
    out.print(f"Results are in {results.folder}")
    if results.report:
        out.print(f"The report is {results.report}")
    if tuning.best:
        out.print(_next_command(tuning, results.folder / tuning.best.topology.name), style="bold")


def _print_pareto_front(tuning: Tuning, slo: Slo | None, names: EntryNames) -> None:
    """Print the measurements that no other beats in both throughput and tokens/s per user."""
    label = " (simulated)" if tuning.results.simulated else ""
    print_wrapped(f"\nPareto front{label}: no other point beats these on both figures", "bold")
    rows = [
        (
            names[name],
            level.label,
            format_rate(level.throughput),
            format_rate(level.interactivity),
            "yes" if level.meets(slo) else "no",
        )
        for name, level in tuning.front
    ]
    headers = ("entry", "conc", "tok/s\nper GPU", "tok/s\nper user", "meets\nSLO")
    print_table(headers, rows, right=range(1, 4))


def _next_command(tuning: Tuning, best_topology: Path) -> str:
    """Return a sentence that says how to deploy the best layout, or how to finish the search."""
    path = shlex.quote(str(best_topology))
    if tuning.missing:
        resume = f"orch tune --resume --out {shlex.quote(str(tuning.results.folder))}"
        return f"{path} is only the best so far. To finish the search: {resume}"
    command = f"orch up {path} --sim" if tuning.results.simulated else f"orch up {path}"
    if tuning.benchmark_only:
        return (
            f"The best layout's answers are meaningless, so start it only to benchmark: {command}"
        )
    return f"To deploy the best: {command}"
