"""The first screen of a report: the answer to the question that its reader came with.

There is an answer for one run, for a run that failed, for an A/B comparison and for a ranking.
`trend.py` has the answer for a series of runs.
"""

import shlex
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from orchestrator.results.comparison import summary
from orchestrator.results.comparison.compare import ComparisonOutcome
from orchestrator.results.comparison.rows import percent_text
from orchestrator.results.comparison.summary import metric_name
from orchestrator.results.load_level import LoadLevel, load_levels_of
from orchestrator.results.ranking import Ranking, Standing
from orchestrator.results.report.charts import figure
from orchestrator.results.report.svg import number_text
from orchestrator.results.report.wording import (
    capitalize,
    command_text,
    count_of,
    join_words,
    layout_text,
    level_text,
    throughput_unit,
)
from orchestrator.results.runs import Run
from orchestrator.results.search import missing_slots
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.diagnostics import Diagnostic
from orchestrator.spec.schema.slo import Slo

Tone = Literal["good", "plain", "doubtful", "bad"]

_MOST_SETTINGS = 12
_HELD_BY = "What holds it back"
_LOG_PREFIX = "| "  # In a diagnosis, this marks a line that is quoted from a server's log.
_TONES: dict[str, Tone] = {
    "better": "good",
    "worse": "bad",
    "same": "plain",
    "mixed": "doubtful",
    "inconclusive": "doubtful",
}


class Tile(NamedTuple):
    """One figure in large type, with a caption under it and perhaps a verdict."""

    value: str
    caption: str
    verdict: str = ""


class Item(NamedTuple):
    """One labelled part of an answer: sentences, then any quoted log, then any command to copy."""

    label: str
    lines: Sequence[str]
    log: str = ""
    command: str = ""


@dataclass(frozen=True)
class Answer:
    """A headline with its key figures and its reasons, and perhaps a table under them."""

    tone: Tone
    headline: str
    tiles: Sequence[Tile] = ()
    items: Sequence[Item] = ()
    table: Sequence[Mapping[str, str]] = ()  # Each row maps the column headers to its cells.
    scope: str = ""  # This says which runs the answer is about, if a page has several answers.


def run_answer(run: Run, slo: Slo | None) -> Answer:
    """Say how one run went: its best figure and what limited it, or why it failed."""
    is_unfinished = not (run.passed or run.tool)
    if run.has_failed or (is_unfinished and not run.points):
        return _failure_answer(run)
    if is_unfinished and RunFolder(run.folder).read_diagnosis():
        return _failure_answer(run)
    if not run.points:
        return Answer("plain", _accuracy_sentence(run) or "This run measured nothing.")
    standing = Standing.of(run.name, run, slo or run.record.sweep.slo)
    level = standing.level
    if standing.meets_slo:
        within = " within the SLO" if standing.slo else ""
        headline = f"The best throughput{within} is {_throughput_at(standing)}."
        tone: Tone = "plain" if level.verdict == "valid" else "doubtful"
    else:
        headline = f"No point meets the SLO. Even {standing.held_by}."
        tone = "bad"
    items = [*_slo_item(standing), _trust_item(standing), _limit_item(standing)]
    if is_unfinished:
        tone = "doubtful" if standing.meets_slo else tone
        items.insert(0, Item("It did not finish", missing_sentences(run)))
        items += _resume_item(run)
    return Answer(tone, headline, _tiles(standing), items)


def _throughput_at(standing: Standing) -> str:
    level = standing.level
    unit = throughput_unit(standing.run.section)
    return f"{number_text(level.throughput)} {unit}, at {level_text(level)}"


def _tiles(standing: Standing) -> list[Tile]:
    """Return the key figures of a run's best level, with the latencies that its SLO names."""
    level = standing.level
    tiles = [
        Tile(
            number_text(level.throughput or None), f"total {throughput_unit(standing.run.section)}"
        ),
        Tile(number_text(level.interactivity), "tokens/s per user"),
    ]
    limits = standing.slo.limits if standing.slo else []
    for limit in limits:
        caption = f"{limit.statistic} {limit.latency.upper()}, ms"
        tiles.append(Tile(number_text(level.latency(limit)), caption))
    for latency in ("ttft", "tpot"):
        if all(limit.latency != latency for limit in limits):
            key = f"median_{latency}_ms"
            tiles.append(Tile(number_text(level.mean(figure(key))), f"{metric_name(key)}, ms"))
    return tiles


def _slo_item(standing: Standing) -> list[Item]:
    return [Item("The SLO", [f"{standing.slo}."])] if standing.slo else []


def _trust_item(standing: Standing) -> Item:
    """Say whether a run's best figure can be quoted, and how it was checked."""
    level, run = standing.level, standing.run
    if run.simulated:
        sentences = ["No. The engines were simulated, so the figures predict no performance."]
    elif level.verdict == "valid":
        sentences = ["Yes."]
    else:
        sentences = ["Only with care."]
    if level.verdict == "valid":
        sentences.append("The point passed every check of its requests and answers.")
    else:
        sentences.append(f"The point is {level.verdict}: {'; '.join(level.reasons)}.")
    sentences += [_repeats_sentence(level), _accuracy_sentence(run)]
    return Item("Can I trust it?", [" ".join(filter(None, sentences))])


def _repeats_sentence(level: LoadLevel) -> str:
    values = level.values(lambda point: point.throughput)
    if len(values) < 2:
        return "It was measured once, so its noise is not known."
    spread = max(values) / min(values) - 1
    return f"Its {len(values)} repeats differ by {spread:.1%} in throughput."


def _accuracy_sentence(run: Run) -> str:
    accuracy = run.accuracy
    if not accuracy:
        return ""
    sentence = f"The accuracy on {accuracy.task} is {accuracy.score:.4f}"
    if accuracy.threshold is None:
        return f"{sentence}."
    outcome = "passes" if accuracy.passed else "fails"
    return f"{sentence}, which {outcome} the threshold of {accuracy.threshold:g}."


def _limit_item(standing: Standing) -> Item:
    """Say what kept a run from more throughput, and what to try next."""
    lines = []
    is_highest = standing.level == load_levels_of(standing.run.points)[-1]
    if standing.meets_slo and not is_highest:
        lines.append(f"More load does not help: {standing.held_by}.")
    bottleneck = standing.level.bottleneck
    if not bottleneck:
        lines.append("The servers' own metrics were not recorded.")
    elif bottleneck.stage != "none" or is_highest:
        lines.append(f"{capitalize(bottleneck.headline)}. {bottleneck.evidence}")
        lines.append(bottleneck.advice)
    return Item("What limited it?", list(filter(None, lines)) or [f"{standing.held_by}."])


def _failure_answer(run: Run) -> Answer:
    """Say how a run failed or stopped early, why, what to try, and what it never measured."""
    folder = RunFolder(run.folder)
    errors = folder.read_diagnosis()
    items = [item for error in errors[:2] for item in _diagnosis_items(error)]
    levels = load_levels_of(run.points)
    invalid = [level for level in levels if not level.is_valid]
    if invalid and not errors:
        reasons = [f"At {level_text(level)}: {'; '.join(level.reasons)}." for level in invalid]
        items.append(Item("What happened", reasons[:3]))
    items.append(Item("What was measured", [_usable_sentence(levels), *missing_sentences(run)]))
    if logs := folder.latest_logs:
        items.append(Item("Logs", [f"The servers' logs are in {logs}."]))
    items += _resume_item(run)
    tone: Tone = "bad" if errors or run.has_failed else "doubtful"
    return Answer(tone, _failure_headline(run, invalid, errors), items=items)


def _failure_headline(run: Run, invalid: Sequence[LoadLevel], errors: Sequence[Diagnostic]) -> str:
    if invalid:
        return f"This run failed at {level_text(invalid[0])}."
    if run.accuracy and not run.accuracy.passed:
        return f"This run failed its accuracy gate. {_accuracy_sentence(run)}"
    if run.search and not run.found:
        return f"This run found no concurrency with {run.record.sweep.find}."
    if errors and not run.points:
        return "This run failed while its servers were starting."
    return "This run failed before it had finished." if errors else "This run did not finish."


def _diagnosis_items(error: Diagnostic) -> list[Item]:
    """Split a stored diagnosis into what happened, with the log's own lines, and what to try."""
    lines = error.remedy.splitlines()
    log = [line.removeprefix(_LOG_PREFIX) for line in lines if line.startswith(_LOG_PREFIX)]
    sentences = [line for line in lines if not line.startswith(_LOG_PREFIX)]
    causes = [line for line in sentences if line.startswith("Likely cause")]
    advice = [line for line in sentences if line not in causes]
    items = [Item("What happened", [f"{error.message}.", *causes], log="\n".join(log))]
    if advice:
        items.append(Item("What to try", advice))
    return items


def _usable_sentence(levels: Sequence[LoadLevel]) -> str:
    usable = [level.label for level in levels if level.is_valid]
    if not usable:
        return "No point gave usable figures."
    return f"The figures for concurrency {join_words(usable)} can be used, and are shown below."


def missing_sentences(run: Run) -> list[str]:
    """Name the load levels that a run never reached, or else say that it lacks repeats."""
    missing = missing_slots(run.record.sweep, run.points)
    tried = {point.slot.load_level for point in run.points}
    never_ran = dict.fromkeys(slot.load_level for slot in missing if slot.load_level not in tried)
    if never_ran:
        return [f"Concurrency {join_words(never_ran)} never ran."]
    if set(missing) - {point.slot for point in run.points}:
        return ["Some repeats never ran."]
    return []


def _resume_item(run: Run) -> list[Item]:
    """Return the command that finishes a run, if `orch run` made it from a single topology."""
    if not RunFolder(run.folder).request.exists():
        return []
    command = shlex.join(["orch", "run", "--resume", "--out", str(run.folder)])
    sentence = "With the same settings, this measures only what is missing:"
    return [Item("To try again", [sentence], command=command)]


def comparison_answer(outcome: ComparisonOutcome, a: str, b: str) -> Answer:
    """Give one verdict on B against A, the size of each change, and the settings that differ."""
    rows = outcome.comparisons
    verdict = summary.overall_verdict(rows)
    headline = summary.headline(rows, a, b)
    tone = _TONES[verdict]
    items = []
    if problems := [*outcome.refused, *outcome.shortfalls]:
        headline += " Not everything could be compared."
        tone = "bad" if verdict == "worse" else "doubtful"
        items.append(Item("Not compared", [f"{problem}." for problem in problems[:3]]))
    items.append(Item("How sure is it?", list(_certainty_sentences(outcome))))
    items.append(Item("What differs", [_settings_sentence(outcome)]))
    tiles = [
        Tile(metric.change, metric_name(metric.metric), metric.verdict)
        for metric in summary.summarize_by_metric(rows)
    ]
    table = [
        {
            "Setting": f"{setting.role} {setting.name}",
            f"In {a}": setting.a or "not set",
            f"In {b}": setting.b or "not set",
        }
        for setting in outcome.differences[:_MOST_SETTINGS]
    ]
    return Answer(tone, headline, tiles, items, table)


def _settings_sentence(outcome: ComparisonOutcome) -> str:
    count = len(outcome.differences)
    if count > _MOST_SETTINGS:
        return f"{count} settings, of which these are the first. The comparison below has them all."
    if count:
        return f"{count_of(count, 'setting')}:"
    if outcome.is_same_topology:
        return "No setting differs."
    return "That is not known, because orch did not start the servers."


def _certainty_sentences(outcome: ComparisonOutcome) -> Iterator[str]:
    rows = outcome.comparisons
    points = count_of(len({row.label for row in rows}), "point")
    repeats = min(min(row.repeats) for row in rows)
    if repeats > 1:
        yield (
            f"It compares {points}, with {repeats} repeats on each side. A change counts if it is "
            f"over {percent_text(outcome.band)} and its {percent_text(outcome.confidence)} "
            "interval excludes zero."
        )
    else:
        yield (
            f"It compares {points}, with one repeat on a side. One repeat shows no noise, so only "
            "a very large change gets a verdict. Measure with --repeat 3 to judge smaller ones."
        )
    yield from summary.isolated_differences(rows)
    if summary.overall_verdict(rows) == "inconclusive" and repeats > 1:
        yield "The table below says how many more repeats would settle each figure."


def failed_suite_answer(failures: Mapping[str, str]) -> Answer:
    """Say that no entry of a suite has a result, and why the first few entries failed."""
    items = []
    for name, why in list(failures.items())[:3]:
        message, _, remedy = why.partition("\n")
        error = Diagnostic("error", "launch", f"{name}: {message}", textwrap.dedent(remedy))
        items += _diagnosis_items(error)
    return Answer("bad", "Every entry failed before it measured anything.", items=items)


def ranking_answer(
    ranking: Ranking, failures: Mapping[str, str], notes: Sequence[str], best_file: Path | None
) -> Answer:
    """Name the best of several runs, its lead, why each other lost, and how to deploy it.

    `failures` says why each entry with no result has none. `notes` and `best_file` come from a
    search: what it did not measure, and the topology that it wrote for its winner.
    """
    table = [_standing_row(standing, ranking) for standing in ranking.standings]
    ranked = {standing.name for standing in ranking.standings}
    for name, why in failures.items():
        if name not in ranked:
            table.append({"Entry": name, "Result": "failed", _HELD_BY: why.splitlines()[0]})
    unmeasured = [Item("Not measured", notes)] if notes else []
    winner = ranking.winner
    if not winner:
        headline = "No entry meets the SLO." if ranking.slo else "No entry has a usable result."
        nearest = ranking.standings[0]
        items = [*_slo_item(nearest), Item("Why", [ranking.conclusion]), *unmeasured]
        return Answer("bad", headline, (), items, table, ranking.title)
    headline = f"The best is {winner.name}, with {_throughput_at(winner)}."
    items = [
        *_layout_item(winner),
        *_slo_item(winner),
        Item("Its lead", [ranking.lead_text]),
        _trust_item(winner),
        *unmeasured,
    ]
    topology = best_file or RunFolder(winner.run.folder).topology
    if topology.exists():
        command = command_text(["orch", "up", str(topology)], winner.run)
        items.append(Item("To deploy it", [], command=command))
    is_certain = winner.level.verdict == "valid" and ranking.is_clear is not False
    tone: Tone = "good" if is_certain else "doubtful"
    return Answer(tone, headline, _tiles(winner), items, table, ranking.title)


def _layout_item(standing: Standing) -> list[Item]:
    if not (standing.run.plan and standing.gpus):
        return []
    return [
        Item("Its layout", [f"{layout_text(standing.run)}, on {count_of(standing.gpus, 'GPU')}."])
    ]


def _standing_row(standing: Standing, ranking: Ranking) -> dict[str, str]:
    level, winner = standing.level, ranking.winner
    if not (winner and standing.meets_slo):
        result = "misses the SLO" if ranking.slo and level.is_valid else "failed"
    elif standing is winner:
        result = "best"
    else:
        result = f"{level.throughput / winner.level.throughput:.0%} of the best"
    why = f"{capitalize(standing.held_by)}."
    bottleneck = level.bottleneck
    if bottleneck and bottleneck.stage not in ("none", "unknown"):
        why += f" {capitalize(bottleneck.headline)}."
    throughput = number_text(level.throughput if standing.meets_slo else None)
    return {
        "Entry": standing.name,
        "Result": result,
        capitalize(throughput_unit(ranking.section)): throughput,
        "Concurrency": level.label,
        "Layout": layout_text(standing.run),
        _HELD_BY: why,
    }
