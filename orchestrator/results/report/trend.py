"""How the runs of one name and workload changed over time, as nightly runs do."""

import itertools
import os
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.results.comparison.matching import setting_differences
from orchestrator.results.comparison.summary import change_text, metric_name
from orchestrator.results.history import date_of
from orchestrator.results.load_level import LoadLevel, Measure
from orchestrator.results.report.answers import Answer, Item, Tile, Tone
from orchestrator.results.report.charts import (
    INVALID_COLOUR,
    ShownRun,
    figure,
    level_tooltip,
    throughput,
)
from orchestrator.results.report.svg import (
    SHAPES,
    Axis,
    Chart,
    Guide,
    Mark,
    Series,
    number_text,
    y_extent,
)
from orchestrator.results.report.wording import count_of, level_text, throughput_unit
from orchestrator.results.runs import Section
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.plan.difference import Difference

MIN_RUNS = 3  # Two runs are compared as A and B instead.
MIN_DRIFT = 0.05  # A smaller change in throughput is not called a drift, as the gate lets it pass.
# A change is a drift only if it is this many times the usual step from one run to the next.
MIN_DRIFT_IN_STEPS = 3
_MOST_LISTED = 3
_LONGEST_TICK = 16
# The lines stand for load levels, so they are grey. Colours stand for runs elsewhere on the page.
_GREYS = ("#0f172a", "#64748b", "#a8b3c4")


@dataclass(frozen=True)
class Night:
    """One run in a trend, with the settings that changed since the run before it."""

    name: str  # The run's folder, without the part of the path that all the runs share.
    shown: ShownRun
    changes: Sequence[Difference]

    @property
    def date(self) -> str:
        return f"{date_of(self.shown.run):%Y-%m-%d %H:%M}"

    @property
    def failure(self) -> str:
        """Why this run failed or did not finish, or "" if it passed."""
        run = self.shown.run
        if run.passed:
            return ""
        reasons = [
            reason for level in self.shown.levels if not level.is_valid for reason in level.reasons
        ]
        reasons += [error.message for error in RunFolder(run.folder).read_diagnosis()]
        if run.accuracy and not run.accuracy.passed:
            reasons.append("it failed its accuracy gate")
        return reasons[0] if reasons else "it did not finish"

    def level(self, label: str) -> LoadLevel | None:
        """Return this run's load level with that label, or None if it has no usable one."""
        usable = (level for level in self.shown.levels if level.is_valid and level.throughput)
        return next((level for level in usable if level.label == label), None)


class Trend(NamedTuple):
    """The answer, the charts and the table of runs for one series of runs."""

    name: str
    answer: Answer
    charts: list[Chart]
    table: list[dict[str, str]]


def trends_in(runs: Sequence[ShownRun]) -> list[Trend]:
    """Return a trend for each name and workload that has at least three of orch's own runs."""
    groups: dict[tuple[str, Section], list[ShownRun]] = {}
    for shown in runs:
        if not shown.run.tool:
            # A run that measured nothing has no digest of its dataset, but belongs to the trend.
            section = shown.run.section._replace(digest="")
            groups.setdefault((shown.run.name, section), []).append(shown)
    trends = []
    for (name, section), members in groups.items():
        if len(members) >= MIN_RUNS:
            nights = _nights(members)
            measured = _telling_history(nights)
            answer = _answer(name, section, nights, measured)
            trends.append(Trend(name, answer, _charts(section, nights), _table(nights, measured)))
    return trends


def _nights(runs: Sequence[ShownRun]) -> list[Night]:
    dated = sorted(runs, key=lambda shown: shown.run.began or date_of(shown.run))
    root = os.path.commonpath([shown.run.folder.absolute() for shown in dated])
    nights: list[Night] = []
    for shown in dated:
        changes = setting_differences(nights[-1].shown.run, shown.run) if nights else []
        nights.append(Night(os.path.relpath(shown.run.folder, root), shown, changes))
    return nights


def _level_labels(nights: Sequence[Night]) -> list[str]:
    points = [point for night in nights for point in night.shown.run.points]
    return list(dict.fromkeys(slot.load_level for slot in sorted(point.slot for point in points)))


_History = list[tuple[Night, LoadLevel]]  # One load level, in each run that measured it.


def _telling_history(nights: Sequence[Night]) -> _History:
    """Return the history of the load level that the answer is about, or [] if none has two runs.

    That is the level that most runs measured and, of those, the one whose throughput moved most.
    """
    histories = [
        [(night, level) for night in nights if (level := night.level(label))]
        for label in _level_labels(nights)
    ]
    comparable = [history for history in histories if len(history) > 1]
    return max(comparable, key=lambda history: (len(history), abs(_drift(history))), default=[])


def _drift(history: _History) -> float:
    """Return the relative change in throughput from the first run of a history to its last."""
    return history[-1][1].throughput / history[0][1].throughput - 1


def _answer(name: str, section: Section, nights: Sequence[Night], history: _History) -> Answer:
    items = list(_event_items(nights))
    scope = f"{name}: {section.title}"
    if not history:
        headline = f"No two of these {len(nights)} runs measured the same point."
        return Answer("doubtful", headline, items=items, scope=scope)
    steps = [_drift(list(pair)) for pair in itertools.pairwise(history)]
    usual_step = statistics.median_low(map(abs, steps))
    drift = _drift(history)
    span = f"over {len(nights)} runs, at {level_text(history[0][1])}"
    tone: Tone
    if abs(drift) < MIN_DRIFT:
        tone, headline = "plain", f"Throughput did not drift: it changed by {drift:+.1%} {span}."
    elif len(steps) > 1 and abs(drift) > MIN_DRIFT_IN_STEPS * usual_step:
        tone = "good" if drift > 0 else "bad"
        headline = f"Throughput {'rose' if drift > 0 else 'fell'} by {abs(drift):.1%} {span}."
    else:
        tone = "doubtful"
        headline = f"Throughput changed by {drift:+.1%} {span}, but that may be noise."
    if nights[-1].failure:
        tone, headline = "bad", f"{headline} The latest run failed."
    largest = max(steps, key=abs)
    (before, _), (after, _) = history[steps.index(largest) : steps.index(largest) + 2]
    when = (
        f"The largest step is {largest:+.1%}, from {before.name} to {after.name} ({after.date}). "
        f"The usual step between runs is {usual_step:.1%}."
    )
    tiles = list(_tiles(section, history))
    return Answer(tone, headline, tiles, [Item("When", [when]), *items], scope=scope)


def _tiles(section: Section, history: _History) -> Iterator[Tile]:
    figures = [("throughput", throughput, throughput_unit(section))]
    figures += [
        (metric_name(key), figure(key), "ms") for key in ("median_ttft_ms", "median_tpot_ms")
    ]
    for name, measure, unit in figures:
        first, last = history[0][1].mean(measure), history[-1][1].mean(measure)
        if first and last:
            caption = f"{name}, from {number_text(first)} to {number_text(last)} {unit}"
            yield Tile(change_text(last / first - 1), caption)


def _event_items(nights: Sequence[Night]) -> Iterator[Item]:
    """List the latest runs in which a setting changed, and the latest that failed."""
    changed = [f"{night.name}: {_changes_text(night)}" for night in nights if night.changes]
    yield Item("Changed settings", _latest(changed) or ["No setting changed."])
    failed = [f"{night.name}: {night.failure}" for night in nights if night.failure]
    yield Item("Failed runs", _latest(failed) or ["Every run passed."])


def _latest(lines: Sequence[str]) -> list[str]:
    earlier = lines[:-_MOST_LISTED]
    note = [f"The table below has {count_of(len(earlier), 'earlier one')}."] if earlier else []
    return [*lines[-_MOST_LISTED:], *note]


def _changes_text(night: Night) -> str:
    texts = [f"{change.role} {change}" for change in night.changes[:_MOST_LISTED]]
    if others := night.changes[_MOST_LISTED:]:
        texts.append(f"and {len(others)} more")
    return "; ".join(texts)


def _table(nights: Sequence[Night], history: _History) -> list[dict[str, str]]:
    """Return a row for each run, newest first, with its throughput at the answer's load level."""
    levels = {night.name: level for night, level in history}
    rows = []
    for night in reversed(nights):
        level = levels.get(night.name)
        row = {
            "Run": night.name,
            "Result": "failed" if night.failure else "passed",
            "Date": night.date,
        }
        if history:
            first = history[0][1]
            row[f"Throughput at {first.label}"] = number_text(level.throughput if level else None)
            change = change_text(level.throughput / first.throughput - 1) if level else "-"
            row["Against the first"] = change
        rows.append(
            row | {"What happened": "; ".join(filter(None, (night.failure, _changes_text(night))))}
        )
    return rows


def _charts(section: Section, nights: Sequence[Night]) -> list[Chart]:
    measures = {
        f"Total {throughput_unit(section)}": throughput,
        "Median TTFT, ms": figure("median_ttft_ms"),
        "Median TPOT, ms": figure("median_tpot_ms"),
    }
    x_axis = Axis.categories("Run", [_tick_label(night) for night in nights])
    guides = [
        Guide("x", index - 0.5, "settings changed")
        for index, night in enumerate(nights)
        if night.changes
    ]
    labels = _level_labels(nights)
    charts: list[Chart] = []
    for title, measure in measures.items():
        lines = [_line(nights, label, rank, measure) for rank, label in enumerate(reversed(labels))]
        y_axis = Axis.linear(title, y_extent(lines))
        series = [*lines, *_failure_crosses(nights, y_axis.high)]
        is_first = not charts
        charts.append(
            Chart(x_axis, y_axis, series, section.simulated, 180, guides, has_legend=is_first)
        )
    return charts


def _tick_label(night: Night) -> str:
    """Return a run's name if it is short enough for an axis, and otherwise its date."""
    return night.name if len(night.name) <= _LONGEST_TICK else night.date


def _line(nights: Sequence[Night], label: str, rank: int, measure: Measure) -> Series:
    """Return one load level's line, which breaks at a failed run and wherever a setting changed."""
    marks: list[Mark | None] = []
    for index, night in enumerate(nights):
        level = night.level(label)
        value = level.mean(measure) if level else None
        if night.changes or not value:
            marks.append(None)
        if level and value:
            marks.append(Mark(index, value, f"{night.date}\n{level_tooltip(night.shown, level)}"))
    return Series(
        f"concurrency {label}", _GREYS[rank % len(_GREYS)], marks, SHAPES[rank % len(SHAPES)]
    )


def _failure_crosses(nights: Sequence[Night], top: float) -> list[Series]:
    """Mark each failed run at the top edge of the chart, where it cannot be read as a zero."""
    marks = [
        Mark(index, top, f"{night.date}\n{night.name} failed: {night.failure}", "failed")
        for index, night in enumerate(nights)
        if night.failure
    ]
    return [Series("Failed run", INVALID_COLOUR, marks, "cross", dash=None)] if marks else []
