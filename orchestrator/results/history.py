"""Past runs: a line for each, and the one that a name or a tag stands for."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Self

from orchestrator.results.ranking import Standing
from orchestrator.results.runs import Results, Run
from orchestrator.results.verdict import worst_verdict
from orchestrator.spec.diagnostics import InputError, suggest


@dataclass(frozen=True)
class PastRun:
    """Its figures are those of its best point within its SLO. They are None if it has none."""

    name: str
    date: datetime
    out: Path
    tags: list[str]
    layout: str | None
    workload: str
    concurrency: int | None
    tput_per_gpu: float | None
    total_token_throughput: float | None
    verdict: str  # that of its worst point, or "failed" or "unfinished"
    simulated: bool

    @classmethod
    def of(cls, run: Run, within: Results) -> Self:
        sweep, groups = run.record.sweep, run.plan.groups if run.plan else ()
        standing = Standing.of(run.name, run, sweep.slo) if run.points else None
        best = standing.level if standing and standing.meets_slo else None
        verdict = worst_verdict(point.verdict for point in run.points)
        unless_passed = "failed" if run.has_failed else "unfinished"
        return cls(
            name=f"{within.name}/{run.name}" if within.is_suite else run.name,
            date=date_of(run),
            out=run.folder,
            tags=list(sweep.tags),
            layout=", ".join(f"{g.role} {g.workers} x {g.label}" for g in groups) or None,
            workload=sweep.description,
            concurrency=best.concurrency if best else None,
            tput_per_gpu=best.mean(lambda point: point.figure("tput_per_gpu")) if best else None,
            total_token_throughput=best.mean(lambda x: x.total_token_throughput) if best else None,
            verdict=verdict if run.passed or verdict == "invalid" else unless_passed,
            simulated=run.simulated,
        )


def date_of(run: Run) -> datetime:
    written = os.path.getmtime(run.folder / "run.json")
    return (run.began or datetime.fromtimestamp(written).astimezone()).replace(microsecond=0)


def started_at(results: Results) -> float:
    """Return when the first of the results was measured, in Unix time."""
    return min((run.began or date_of(run)).timestamp() for run in results.runs)


def find_by_name_or_tag(word: str, past: Iterable[Results]) -> list[Results]:
    """Return the results with this name, or else with this tag, from the oldest to the newest."""
    dated = sorted(past, key=started_at)
    named = [results for results in dated if results.name == word]
    tagged = [results for results in dated if word in results.tags]
    if named or tagged:
        return named or tagged
    known = {known_word for results in dated for known_word in (results.name, *results.tags)}
    remedy = suggest(word, sorted(known)) or "`orch runs` lists them."
    message = f'"{word}" is no folder, no file, and no name or tag of a run'
    raise InputError.of("not-a-run", message, remedy)


def measurements_among(past: Iterable[Results]) -> list[Results]:
    """Leave out the profiles and the searches, which share their topology's name."""
    return [results for results in past if results.is_measurement]


def newest_results(past: Sequence[Results], *, for_accuracy: bool) -> Results:
    """Return the newest results that a name stands for.

    A rehearsal never hides a real run. An `orch eval`, which has a folder of its own, never hides
    a sweep, unless accuracy is all that is wanted.
    """

    def is_wanted(results: Results) -> bool:
        if for_accuracy:
            return results.has_accuracy
        return not all(run.is_only_an_evaluation for run in results.runs)

    return max(reversed(past), key=lambda results: (not results.simulated, is_wanted(results)))
