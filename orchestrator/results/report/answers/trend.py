"""How the runs of one name and workload changed over time, as nightly runs do."""

import itertools
import math
import os
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from orchestrator.results.comparison.matching import setting_differences
from orchestrator.results.comparison.summary import change_text, metric_name
from orchestrator.results.history import date_of
from orchestrator.results.load_level import LoadLevel, Measure
from orchestrator.results.report.answers.failure import why_failed
from orchestrator.results.report.answers.parts import Answer, Item, Tile, Tone
from orchestrator.results.report.charts import (
    ShownRun,
    figure,
    level_tooltip,
    throughput,
)
from orchestrator.results.report.svg import (
    SHAPES,
    Axis,
    Band,
    Chart,
    Guide,
    Mark,
    Series,
    number_text,
    y_extent,
)
from orchestrator.results.report.wording import count_of, level_text, throughput_unit
from orchestrator.results.runs import Run, Section
from orchestrator.spec.plan.difference import Difference
from orchestrator.spec.schema.sweep import Tag

MIN_RUNS = 3  # Two runs are compared as A and B instead.
MIN_DRIFT = 0.05  # A smaller change in throughput is not called a drift, as the gate lets it pass.
# A change is a drift only if it is this many times the usual step from one run to the next.
MIN_DRIFT_IN_STEPS = 3
CERTAIN_DRIFT = 0.25  # A larger change is a drift, however much the runs vary.
_MOST_LISTED = 3
_LONGEST_TICK = 16
# The lines stand for load levels, so they are grey. Colours stand for runs elsewhere on the page.
_GREYS = ("#0f172a", "#475569", "#7c8ba1", "#a8b3c4", "#cbd5e1")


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
        return "" if self.shown.run.passed else why_failed(self.shown.run)

    def level(self, label: str) -> LoadLevel | None:
        """Return this run's load level with that label, or None if it has no usable one."""
        usable = (level for level in self.shown.levels if level.is_valid and level.throughput)
        return next((level for level in usable if level.label == label), None)


class Trend(NamedTuple):
    """A report's section on how runs of one name changed over time: summary, charts and table."""

    name: str
    answer: Answer
    charts: list[Chart]
    table: list[dict[str, str]]


def trends_in(runs: Sequence[ShownRun]) -> list[Trend]:
    """Return a trend for each name and workload that has at least three of orch's own runs."""
    measurements = [shown for shown in runs if not (shown.run.tool or shown.run.is_profile)]
    groups: dict[tuple[str, Section], list[ShownRun]] = {}
    for shown in measurements:
        # A run that measured nothing has no digest of its dataset, but belongs to the trend.
        section = shown.run.section._replace(digest="")
        groups.setdefault((shown.run.name, section), []).append(shown)
    trends = []
    for (name, section), members in groups.items():
        if len(members) < MIN_RUNS:
            continue
        nights = _nights(members)
        history = _history_that_moved_most(nights)
        answer = _answer(name, section, nights, history)
        left_out = [
            f"{count_of(len(others), 'other run')} of this name measured {other.title}"
            + (", in a simulation." if other.simulated else ".")
            for (other_name, other), others in groups.items()
            if other_name == name and len(others) < MIN_RUNS
        ]
        if left_out:
            answer = replace(answer, items=[*answer.items, Item("Not in this trend", left_out)])
        trends.append(Trend(name, answer, _charts(section, nights), _table(nights, history)))
    return trends


def _nights(runs: Sequence[ShownRun]) -> list[Night]:
    dated = sorted(runs, key=lambda shown: shown.run.began or date_of(shown.run))
    root = os.path.commonpath([shown.run.folder.absolute() for shown in dated])
    nights: list[Night] = []
    for shown in dated:
        changes = _changes_since([night.shown.run for night in nights], shown.run)
        nights.append(Night(os.path.relpath(shown.run.folder, root), shown, changes))
    return nights


def _changes_since(earlier: Sequence[Run], run: Run) -> list[Difference]:
    """List how a run's settings, workload and dataset differ from the last `earlier` run's."""
    if not earlier:
        return []
    changes = setting_differences(earlier[-1], run)
    before = earlier[-1].record.sweep.values_tagged(Tag.WORKLOAD)
    for key, value in run.record.sweep.values_tagged(Tag.WORKLOAD).items():
        if before.get(key) != value:
            changes.append(Difference("sweep", key, str(before.get(key)), str(value)))
    digests = [other.section.digest for other in (*earlier, run) if other.section.digest]
    if run.section.digest and len(set(digests[-2:])) > 1:
        changes.append(Difference("sweep", "content of the dataset", *digests[-2:]))
    return changes


def _level_labels(nights: Sequence[Night]) -> list[str]:
    points = [point for night in nights for point in night.shown.run.points]
    return list(dict.fromkeys(slot.load_level for slot in sorted(point.slot for point in points)))


_History = list[tuple[Night, LoadLevel]]  # One load level, in each run that measured it.


def _history_that_moved_most(nights: Sequence[Night]) -> _History:
    """Return the (run, results) pairs of the concurrency or rate whose throughput changed most.

    `nights` are successive runs of one benchmark. Return [] if no load was measured in two of them.
    """
    histories = [
        [(night, level) for night in nights if (level := night.level(label))]
        for label in _level_labels(nights)
    ]

    def movement(history: _History) -> float:
        return max(abs(change) for change in (_drift(history), *_steps(history)))

    # Of equals, the highest concurrency wins.
    comparable = [history for history in reversed(histories) if len(history) > 1]
    return max(comparable, key=movement, default=[])


def _drift(history: _History) -> float:
    """Return the relative change in throughput at one load, from the first run to the last."""
    return history[-1][1].throughput / history[0][1].throughput - 1


def _steps(history: _History) -> list[float]:
    """Return the relative change in throughput at one load, from each of these runs to the next."""
    return [_drift(list(pair)) for pair in itertools.pairwise(history)]


def _answer(name: str, section: Section, nights: Sequence[Night], history: _History) -> Answer:
    items = list(_event_items(nights))
    scope = f"{name}: {section.title}"
    if not history:
        headline = f"No two of these {len(nights)} runs measured the same point."
        return Answer("doubtful", headline, items=items, scope=scope)
    steps = _steps(history)
    usual_step = statistics.median_low(map(abs, steps))
    # Of two steps that undo each other, the later one is the news.
    index = max(
        reversed(range(len(steps))), key=lambda index: round(abs(math.log1p(steps[index])), 2)
    )
    before, after = history[index][0], history[index + 1][0]
    tone, headline = _verdict(_drift(history), steps[index], usual_step)
    headline = f"{headline}, at {level_text(history[0][1])}."
    if nights[-1].failure:
        tone, headline = "bad", f"{headline} The latest run failed."
    when = (
        f"The largest step is {steps[index]:+.1%}, from {before.name} to {after.name} "
        f"({after.date}). The usual step between these {len(nights)} runs is {usual_step:.1%}."
    )
    tiles = list(_tiles(section, history))
    return Answer(tone, headline, tiles, [Item("When", [when]), *items], scope=scope)


def _verdict(drift: float, largest_step: float, usual_step: float) -> tuple[Tone, str]:
    """Return a tone and a headline that say whether throughput drifted over successive runs.

    The arguments are relative changes: from the first run to the last, and the largest and the
    usual change from one run to the next.
    """
    noise = min(max(MIN_DRIFT, MIN_DRIFT_IN_STEPS * usual_step), CERTAIN_DRIFT)
    if abs(drift) > noise:
        tone: Tone = "good" if drift > 0 else "bad"
        moved = "rose" if drift > 0 else "fell"
        return tone, f"Throughput {moved} by {abs(drift):.1%} from the first run to the last"
    if abs(largest_step) > noise:
        return (
            "doubtful",
            f"Throughput ended near where it began, but jumped by {largest_step:+.1%}",
        )
    if abs(drift) >= MIN_DRIFT:
        return "doubtful", f"Throughput changed by {drift:+.1%}, which may be noise"
    return "plain", f"Throughput did not drift: it changed by {drift:+.1%}"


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
    """Return a report's table of successive runs, newest first, with how each one went.

    `history` has the runs' results at the one concurrency or rate whose throughput is shown.
    """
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
    failures = [
        Band(index - 0.5, index + 0.5, "failed", f"{night.name}: {night.failure}", is_failure=True)
        for index, night in enumerate(nights)
        if night.failure
    ]
    labels = _level_labels(nights)
    charts: list[Chart] = []
    for title, measure in measures.items():
        lines = [_line(nights, label, rank, measure) for rank, label in enumerate(reversed(labels))]
        y_axis = Axis.linear(title, y_extent(lines))
        is_first = not charts
        charts.append(
            Chart(x_axis, y_axis, lines, section.simulated, 180, guides, failures, is_first)
        )
    return charts


def _tick_label(night: Night) -> str:
    """Return a run's name if it is short enough for an axis, and otherwise its date."""
    return night.name if len(night.name) <= _LONGEST_TICK else night.date


def _line(nights: Sequence[Night], label: str, rank: int, measure: Measure) -> Series:
    """Return a chart's line of one figure over successive runs, at the concurrency named `label`.

    It breaks at a run that lacks the figure, and wherever a setting changed. `rank` picks its look.
    """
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
