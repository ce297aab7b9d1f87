"""Shows the results of a sweep, an accuracy test or a suite, and rankings of them.

A point is the result of one measurement, at one load level (a concurrency or a request rate).
"""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.text import Text

from orchestrator.cli.terminal.output import (
    format_rate,
    out,
    print_simulation_warning,
    print_wrapped,
    with_label,
)
from orchestrator.cli.terminal.tables import print_table
from orchestrator.results import Accuracy, Point
from orchestrator.results.ranking import Ranking, Standing
from orchestrator.results.runs import Results, Run
from orchestrator.results.search import LoadSearch
from orchestrator.spec.schema.slo import Slo
from orchestrator.spec.schema.sweep import Sweep

_STYLES = {"valid": "green", "unverified": "yellow", "invalid": "bold red", "note": "bold"}
# These reasons for finding no bottleneck are not printed, because the user already knows them.
_OBVIOUS_CAUSES = ("invalid-point", "not-observed")


def results_document(results: Results, rankings: Sequence[Ranking]) -> dict[str, Any]:
    """Return the data that --json prints for the results of one run or of a suite."""
    document: dict[str, Any] = {
        "name": results.name,
        "out": str(results.folder.absolute()),
        "simulated": results.simulated,
        "rankings": [ranking.as_json() for ranking in rankings],
    }
    if not results.is_suite:
        document |= _run_document(results.runs[0]) if results.runs else {"eval": None}
        return document | {"points": [point.as_json() for point in results.points]}
    runs = [
        {"name": run.name, "out": str(run.folder.absolute())} | _run_document(run)
        for run in results.runs
    ]
    points = [{"entry": run.name} | point.as_json() for run in results.runs for point in run.points]
    return document | {"runs": runs, "failures": results.failures, "points": points}


def _run_document(run: Run) -> dict[str, Any]:
    return {"eval": run.accuracy, "found": run.found}


def print_results(results: Results, rankings: Sequence[Ranking], report: Path | None) -> None:
    """Print each run's measurements, then any failures and rankings, then where the files are."""
    for run in results.runs:
        if run.points:
            _print_points(run.name, run.record.sweep, run.points)
        if run.accuracy:
            _print_accuracy(run.accuracy)
        if run.search and run.record.sweep.find:
            _print_search(run.search, run.record.sweep.find, run.points)
    if results.is_suite:
        print_failures(results)
    for ranking in rankings:
        if ranking.slo or len(ranking.standings) > 1:
            print_ranking(ranking)
    if results.variants:
        names = " with ".join(variant.name for variant in results.variants)
        out.print(f"\nTo compare {names}: orch compare {shlex.quote(str(results.folder))}")
    out.print(f"Results are in {results.folder}")
    if report:
        out.print(f"The report is {report}")


def print_failures(results: Results) -> None:
    """Print the name of each topology that failed in a suite or a search, with the reason."""
    for name, reason in results.failures.items():
        out.print("\n", with_label(f"{name} failed", "bold red", reason), sep="")


def _print_points(name: str, sweep: Sweep, points: Sequence[Point]) -> None:
    """Print a table of one run's measurements, followed by notes about them."""
    print_wrapped(f"\n{name}: {sweep.description}", "bold")
    if any(point.simulated for point in points):
        print_simulation_warning()
    # Only a replay has definitions. Its tokens/s for a user is a p90, where a sweep's is a median.
    definitions = points[0].definitions
    interactivity = "tok/s\n/user p90" if definitions else "tok/s\n/user"
    headers = (
        "conc", "done", "output\ntok/s", "total\ntok/s", "total\n/GPU", interactivity,
        "TTFT\np50 ms", "TPOT\np50 ms", "verdict",
    )  # fmt: skip
    print_table(headers, map(_point_row, points), right=range(len(headers) - 1))
    for metric, definition in definitions.items():
        print_wrapped(f"{metric}: {definition}", "dim")
    for point in points:
        _print_achieved_workload(point, sweep)
    _print_reasons(points)
    _print_bottlenecks(points)


def _point_row(point: Point) -> tuple[object, ...]:
    return (
        point.slot.load_level,
        f"{point.completed}/{point.num_prompts}",
        format_rate(point.output_throughput),
        format_rate(point.total_token_throughput),
        format_rate(point.throughput if point.gpus else None),
        format_rate(point.interactivity),
        _format_ms(point.figure("median_ttft_ms"), digits=1),
        _format_ms(point.figure("median_tpot_ms"), digits=2),
        Text(point.verdict, _STYLES[point.verdict]),
    )


def _format_ms(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def _print_achieved_workload(point: Point, sweep: Sweep) -> None:
    """Print a measurement's request rate, mean lengths, cache hits and goodput, if it has them."""
    level = point.slot.load_level
    if point.offered_rate:
        unit = "conversations" if sweep.turns > 1 else "requests"
        print_wrapped(
            f"rate at {point.max_concurrency}: {point.request_rate:g} {unit}/s asked for, "
            f"{format_rate(point.offered_rate)} offered, "
            f"{format_rate(point.achieved_rate)} achieved"
        )
    if point.dataset and point.achieved.mean_input and point.achieved.mean_output:
        means = f"{point.achieved.mean_input:,.0f} in, {point.achieved.mean_output:,.0f} out"
        out.print(f"mean lengths at {level}: {means}")
    if point.cache_hit_asked:
        hit_rate = point.cache_hit_achieved
        achieved = "not reported" if hit_rate is None else f"{hit_rate:.1%} achieved"
        print_wrapped(f"cache hits at {level}: {point.cache_hit_asked:.1%} asked for, {achieved}")
    if point.request_goodput is not None:
        rates = f"{point.request_goodput:.2f} of {point.request_throughput:.2f} requests/s"
        out.print(f"goodput at {level}: {rates}")


def _print_reasons(points: Sequence[Point]) -> None:
    """Print each reason for a verdict, and each note, once with all the load levels that had it."""
    levels_by_message: dict[tuple[str, str], list[str]] = {}
    for point in points:
        messages: list[tuple[str, str]] = [(point.verdict, reason) for reason in point.reasons]
        messages += [("note", note) for note in point.notes]
        for message in messages:
            levels_by_message.setdefault(message, []).append(point.slot.load_level)
    for (kind, text), levels in levels_by_message.items():
        out.print(with_label(f"{kind} at {', '.join(dict.fromkeys(levels))}", _STYLES[kind], text))


def _print_bottlenecks(points: Sequence[Point]) -> None:
    """Print each bottleneck once, with its advice and all the load levels that had it.

    If several repeats of a load level blame the same stage, only the last repeat is shown.
    """
    last_repeats = {
        (point.slot.load_level, point.bottleneck.stage if point.bottleneck else None): point
        for point in points
    }
    levels_by_text: dict[str, list[str]] = {}
    for point in last_repeats.values():
        bottleneck = point.bottleneck
        if not bottleneck or bottleneck.cause in _OBVIOUS_CAUSES:
            continue
        lines = [f"{bottleneck.headline}. {bottleneck.evidence}"]
        lines += [f"{finding.text[:1].upper()}{finding.text[1:]}." for finding in point.findings]
        lines.append(bottleneck.advice)
        levels_by_text.setdefault("\n  ".join(lines).rstrip(), []).append(point.slot.load_level)
    for text, levels in levels_by_text.items():
        out.print(with_label(f"at {', '.join(levels)}", "bold cyan", text))


def _print_search(search: LoadSearch, slo: Slo, points: Sequence[Point]) -> None:
    """Print the outcome of --find: the highest concurrency that met the SLO, if any did."""
    if search.highest_met:
        missed = search.lowest_missed
        bound = f"{missed} does not" if missed else "a higher one may too"
        caveat = "" if search.is_finished else " The search was cut short."
        print_wrapped(f"Concurrency {search.highest_met} has {slo}; {bound}.{caveat}", "bold")
    elif search.is_finished:
        message = f"No concurrency down to {search.lowest_missed} has {slo}."
        if not any(point.sustained for point in points):
            message += " The rate was not sustained, so requests waited before they were sent."
        print_wrapped(message, "bold red")
    else:
        out.print(f"The search for {slo} was cut short, with nothing found.", style="bold red")


def _print_accuracy(accuracy: Accuracy) -> None:
    """Print an lm-eval score, whether it passes its threshold, and any reasons to doubt it."""
    task = f"{accuracy.task} (simulated)" if accuracy.simulated else accuracy.task
    error = "" if accuracy.stderr is None else f" ± {accuracy.stderr:.4f}"
    score = f"{task}: {accuracy.score:.4f}{error} {accuracy.metric}"
    samples = f"{accuracy.samples} samples at concurrency {accuracy.concurrency}"
    out.print(Text.assemble(f"\n{score}, {samples}: ", _threshold_verdict(accuracy)))
    peak = accuracy.peak_concurrency
    if accuracy.concurrency < peak:
        warning = f"So few samples cannot show a fault that needs the peak of {peak}."
        out.print(warning, style="yellow")
    names = [difference.name for difference in accuracy.differences if difference.name != "mode"]
    if names:
        settings = ", ".join(dict.fromkeys(names))
        out.print(f"Accuracy and throughput have different settings of: {settings}")


def _threshold_verdict(accuracy: Accuracy) -> Text:
    if accuracy.threshold is None:
        return Text("no threshold", "yellow")
    if accuracy.passed:
        return Text(f"passes {accuracy.threshold}", "green")
    side = "below" if accuracy.higher_is_better else "above"
    return Text(f"is {side} {accuracy.threshold}", "bold red")


def print_ranking(ranking: Ranking) -> None:
    """Print a table of topologies from best to worst, and a sentence that names the winner."""
    label = "Ranking (simulated)" if ranking.section.simulated else "Ranking"
    print_wrapped(f"\n{label}: {ranking.title}", "bold")
    total = "total\n/GPU" if ranking.section.has_gpus else "total\ntok/s"
    headers = ("entry", "GPUs", "conc", total, "tok/s\n/user", "bottleneck", "what holds it")
    print_table(headers, map(_standing_row, ranking.standings), right=range(1, 5))
    print_wrapped(ranking.conclusion, "bold" if ranking.winner else "bold red")


def _standing_row(standing: Standing) -> tuple[object, ...]:
    """Return one topology's row in a ranking. One that misses the SLO shows no throughput."""
    level = standing.level
    return (
        Text(standing.name, "" if standing.meets_slo else "dim"),
        standing.gpus or "-",
        level.label,
        format_rate(level.throughput if standing.meets_slo else None),
        format_rate(level.interactivity if standing.meets_slo else None),
        standing.bottleneck,
        standing.held_by,
    )
