"""Gathers what the report shows, and fills its template."""

import json
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from plotly.offline import get_plotlyjs

from orchestrator.results import Point, RunRecord
from orchestrator.results.comparison import text
from orchestrator.results.comparison.compare import compare
from orchestrator.results.comparison.criteria import Criteria
from orchestrator.results.comparison.methods import DELAYED_ACK_WARNING, has_delayed_ack
from orchestrator.results.comparison.rows import figure_text
from orchestrator.results.other_tools import TOOLS, align_workloads, read_any_results
from orchestrator.results.ranking import rank
from orchestrator.results.report import charts
from orchestrator.results.report.charts import (
    Series,
    series_of,
)
from orchestrator.results.report.server_charts import observed_in
from orchestrator.results.report.trend import trends_in
from orchestrator.results.runs import Run, Section, distinct_runs, labels_of, sides_to_compare
from orchestrator.results.schema.point import REPLAY_DEFINITIONS
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.assets import render_template
from orchestrator.spec.diagnostics import InputError
from orchestrator.spec.plan.commands import process_text
from orchestrator.spec.schema.slo import Slo
from orchestrator.spec.schema.sweep import Sweep, Tag

_OF_THE_POINT = ("isl", "osl", "num_prompts")


def render_report(folders: Sequence[Path], criteria: Criteria, slo: Slo | None = None) -> str:
    each = align_workloads([read_any_results(folder) for folder in folders])
    runs = distinct_runs(run for found in each for run in found.runs)
    suites = [found for found in each if found.is_suite]
    names = labels_of(runs)
    by_section: dict[Section, list[Series]] = {}
    colours = []
    for name, run in zip(names, runs, strict=True):
        curves = by_section.setdefault(run.section, [])
        colours.append(charts.colour_of(len(curves)))
        curves += [series_of(name, len(curves), run.points)] if run.points else []
    tunings = list(filter(None, (RunFolder(found.folder).read_tuning() for found in each)))
    rankings = rank(named := list(zip(names, runs, strict=True)), slo)
    winners = {each.winner.name for each in rankings if each.winner and (each.slo or suites)}
    trends = trends_in(runs)
    by_interest = named[::-1] if trends else named  # The last night comes first.
    sections = []
    for section, curves in sorted(by_section.items()):
        own = [ranking for ranking in rankings if ranking.section == section]
        only = own[0] if len(own) == 1 else None  # A chart can show one SLO.
        drawn = only.slo if only else None
        if curves:
            front = charts.frontier(section, curves, only)
            sections.append((section, drawn, front, charts.latencies(section, curves, drawn)))
    return render_template(
        "report.html.j2",
        title=suites[0].name if len(suites) == len(folders) == 1 else _title(runs, names),
        simulated=[section.simulated for section in by_section],
        verdicts=Counter(point.verdict for run in runs for point in run.points),
        failures={name: why for suite in suites for name, why in suite.failures.items()},
        rankings=[each for each in rankings if each.slo or (suites and each.standings[1:])],
        tunings=tunings,
        trends=trends,
        tools=TOOLS,
        sections=sections,
        observed=[
            (name, found)
            for name, run in sorted(by_interest, key=lambda pair: pair[0] not in winners)
            if (found := observed_in(run)).points
        ],
        runs=list(zip(names, colours, runs, strict=True)),
        comparison=_comparison(folders, criteria),
        definitions=REPLAY_DEFINITIONS,
        delayed_ack=DELAYED_ACK_WARNING,
        has_delayed_ack=lambda run: any(has_delayed_ack(run.record, p) for p in run.points),
        plotly=get_plotlyjs(),
        figure=figure_text,
        process_text=process_text,
        sweep_command=sweep_command,
        rerun_command=rerun_command,
    )


def _title(runs: Sequence[Run], labels: Sequence[str]) -> str:
    names = list(dict.fromkeys(labels if len(runs) == 2 else (run.name for run in runs)))
    return " and ".join(names[:2]) + (f", and {len(names) - 2} more" if names[2:] else "")


def _comparison(folders: Sequence[Path], criteria: Criteria) -> dict[str, Any] | None:
    """Two folders are often only two curves, so it is no fault if they cannot be compared."""
    if not (sides := sides_to_compare(folders)):
        return None
    try:
        outcome = compare(read_any_results(sides[0]), read_any_results(sides[1]), criteria)
    except InputError as error:
        return {"refusal": error.diagnostics[0].message}
    return {
        "refusal": None,
        "outcome": outcome,
        "chart": outcome.comparisons and charts.changes(outcome),
        "grids": text.tables_of(outcome),
        "remarks": text.closing_notes(outcome),
    }


def rerun_command(run: Run) -> str:
    words = ["orch", "run", str(run.folder), "--cluster", str(run.folder / "cluster.yaml")]
    return shlex.join(words + ["--sim"] * run.record.simulated)


def sweep_command(record: RunRecord, point: Point) -> str:
    """The command that measures this point again, on the run's servers."""
    words = [
        "orch",
        "sweep",
        *([] if record.plan else ["--url", record.url, "--model", record.model]),
    ]
    words += ["--conc", str(point.max_concurrency)]
    usual = Sweep().model_dump(mode="json")
    for key, value in record.sweep.values_tagged(Tag.WORKLOAD | Tag.METHOD | Tag.CLIENT).items():
        if key == "request_rate" and point.slot.rate:
            words += ["--request-rate", f"{point.slot.rate:g}"]
        elif key in _OF_THE_POINT and getattr(point, key):
            words += [f"--{key.replace('_', '-')}", str(getattr(point, key))]
        elif value != usual[key]:
            words += ["--set", f"sweep.{key}={json.dumps(value, ensure_ascii=False)}"]
    return shlex.join(words)
