"""The summary of a sweep, a run or a suite."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.text import Text

from orchestrator import api
from orchestrator.cli.output import labelled, out, rate_text, wrapped
from orchestrator.cli.ranking_view import print_ranking
from orchestrator.cli.tables import print_table
from orchestrator.spec.diagnostics import EXIT_INVALID, RunError

if TYPE_CHECKING:
    from orchestrator.results import Accuracy, Point
    from orchestrator.results.runs import Results, Run
    from orchestrator.results.search import LoadSearch
    from orchestrator.spec.schema.slo import Slo
    from orchestrator.spec.schema.sweep import Sweep

_STYLES = {"valid": "green", "unverified": "yellow", "invalid": "bold red", "note": "bold"}
_UNSAID = ("invalid-point", "not-observed")  # These causes of no bottleneck are no news.
_HEADERS = (
    "conc", "done", "output\ntok/s", "total\ntok/s", "total\n/GPU", "tok/s\n/user",
    "TTFT\np50 ms", "TPOT\np50 ms", "verdict",
)  # fmt: skip


def exit_code(results: Results) -> int:
    if results.is_suite and results.failures:
        return RunError.exit_code
    return EXIT_INVALID if any(run.has_failed for run in results.runs) else 0


def results_document(results: Results) -> dict[str, Any]:
    def own(run: Run) -> dict[str, Any]:
        return {"eval": run.accuracy, "found": run.found}

    head = {
        "name": results.name,
        "out": str(results.folder.absolute()),
        "simulated": results.simulated,
        "rankings": [ranking.as_json() for ranking in api.rank(results)],
    }
    if not results.is_suite:
        alone = own(results.runs[0]) if results.runs else {"eval": None}
        return head | alone | {"points": [point.as_json() for point in results.points]}
    return head | {
        "runs": [{"name": r.name, "out": str(r.folder.absolute())} | own(r) for r in results.runs],
        "failures": results.failures,
        "points": [{"entry": r.name} | point.as_json() for r in results.runs for point in r.points],
    }


def print_results(results: Results, report: Path | None) -> None:
    for run in results.runs:
        if run.points:
            print_points(run.name, run.record.sweep, run.points)
        if run.accuracy:
            print_accuracy(run.accuracy)
        if run.search and run.record.sweep.find:
            _print_search(run.search, run.record.sweep.find, run.points)
    for entry, why in results.failures.items() if results.is_suite else ():
        out.print("\n", labelled(f"{entry} failed", "bold red", why), sep="")
    for ranking in api.rank(results):
        if ranking.slo or len(ranking.standings) > 1:
            print_ranking(ranking)
    if results.variants:
        sides = " with ".join(side.name for side in results.variants)
        out.print(f"\nTo compare {sides}: orch compare {shlex.quote(str(results.folder))}")
    out.print(f"Results are in {results.folder}")
    if report:
        out.print(f"The report is {report}")


def _print_search(found: LoadSearch, limits: Slo, points: Sequence[Point]) -> None:
    said = str(limits)
    if not (found.highest_met or found.is_finished):
        out.print(f"The search for {said} was cut short, with nothing found.", style="bold red")
        return
    if not found.highest_met:
        verdict = f"No concurrency down to {found.lowest_missed} has {said}."
        if not any(point.sustained for point in points):
            verdict += " The rate was not sustained, so requests waited before they were sent."
        out.print(wrapped(verdict), style="bold red")
        return
    bound = f"{found.lowest_missed} does not" if found.lowest_missed else "a higher one may too"
    cut = "" if found.is_finished else " The search was cut short."
    out.print(wrapped(f"Concurrency {found.highest_met} has {said}; {bound}.{cut}"), style="bold")


def print_points(name: str, sweep: Sweep, points: Sequence[Point]) -> None:
    out.print(wrapped(f"\n{name}: {sweep.description}"), style="bold")
    if any(point.simulated for point in points):
        out.print(
            wrapped("These figures are simulated, and predict no performance."), style="yellow"
        )
    definitions = points[0].definitions
    headers = [header + " p90" * (bool(definitions) and "/user" in header) for header in _HEADERS]
    print_table(headers, map(_row, points), right=range(len(_HEADERS) - 1))
    for name, definition in definitions.items():
        out.print(wrapped(f"{name}: {definition}"), style="dim")
    for point in points:
        _print_workload(point, sweep)
    sharing: dict[tuple[str, str], list[str]] = {}
    for point in points:
        said: list[tuple[str, str]] = [(point.verdict, reason) for reason in point.reasons]
        for pair in (*said, *(("note", note) for note in point.notes)):
            sharing.setdefault(pair, []).append(point.slot.load_level)
    for (verdict, reason), where in sharing.items():
        label = f"{verdict} at {', '.join(dict.fromkeys(where))}"
        out.print(labelled(label, _STYLES[verdict], reason))
    _print_bottlenecks(points)


def _print_workload(point: Point, sweep: Sweep) -> None:
    if point.offered_rate:
        rates = "{} offered, {} achieved".format(
            *map(rate_text, (point.offered_rate, point.achieved_rate))
        )
        unit = "conversations" if sweep.turns > 1 else "requests"
        asked = f"{point.request_rate:g} {unit}/s asked for"
        out.print(wrapped(f"rate at {point.max_concurrency}: {asked}, {rates}"))
    if point.dataset and point.achieved.mean_input and point.achieved.mean_output:
        means = f"{point.achieved.mean_input:,.0f} in, {point.achieved.mean_output:,.0f} out"
        out.print(f"mean lengths at {point.slot.load_level}: {means}")
    if hit := point.cache_hit_asked:
        got = "not reported" if (x := point.cache_hit_achieved) is None else f"{x:.1%} achieved"
        out.print(wrapped(f"cache hits at {point.slot.load_level}: {hit:.1%} asked for, {got}"))
    if (goodput := point.request_goodput) is not None:
        rates = f"{goodput:.2f} of {point.request_throughput:.2f} requests/s"
        out.print(f"goodput at {point.slot.load_level}: {rates}")


def _print_bottlenecks(points: Sequence[Point]) -> None:
    """Of several repeats, the last that has each verdict speaks for them."""
    sharing: dict[tuple[str, str], list[str]] = {}
    for point in {
        (p.slot.load_level, p.bottleneck and p.bottleneck.stage): p for p in points
    }.values():
        if (found := point.bottleneck) and found.cause not in _UNSAID:
            lines = (f"{found.headline}. {found.evidence}", *(f"{x.text}." for x in point.findings))
            text = "\n  ".join(
                line[0].upper() + line[1:] if n else line for n, line in enumerate(lines)
            )
            sharing.setdefault((text, found.advice), []).append(point.slot.load_level)
    for (text, advice), where in sharing.items():
        label = f"at {', '.join(where)}"
        out.print(labelled(label, "bold cyan", f"{text}\n  {advice}".rstrip()))


def print_accuracy(result: Accuracy) -> None:
    label = " (simulated)" if result.simulated else ""
    error = "" if result.stderr is None else f" ± {result.stderr:.4f}"
    score = f"{result.task}{label}: {result.score:.4f}{error} {result.metric}"
    sample = f"{result.samples} samples at concurrency {result.concurrency}"
    gate = ("no threshold", "yellow")
    if (threshold := result.threshold) is not None:
        gate = (
            (f"passes {threshold}", "green")
            if result.passed
            else (f"is {'below' if result.higher_is_better else 'above'} {threshold}", "bold red")
        )
    out.print(Text.assemble(f"\n{score}, {sample}: ", gate))
    if result.concurrency < (peak := result.peak_concurrency):
        out.print(
            f"So few samples cannot show a fault that needs the peak of {peak}.", style="yellow"
        )
    differences = [d for d in result.differences if d.name != "mode"]
    if names := dict.fromkeys(difference.name for difference in differences):
        out.print(f"Accuracy and throughput have different settings of: {', '.join(names)}")


def _row(point: Point) -> tuple[object, ...]:
    return (
        point.slot.load_level,
        f"{point.completed}/{point.num_prompts}",
        rate_text(point.output_throughput),
        rate_text(point.total_token_throughput),
        rate_text(point.throughput if point.gpus else None),
        rate_text(point.interactivity),
        _ms(point.figure("median_ttft_ms"), digits=1),
        _ms(point.figure("median_tpot_ms"), digits=2),
        Text(point.verdict, _STYLES[point.verdict]),
    )


def _ms(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:.{digits}f}"
