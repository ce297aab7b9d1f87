"""The answer for a run that failed: what happened, why, what to try, and what never ran."""

import shlex
import textwrap
from collections.abc import Mapping, Sequence

from orchestrator.results.load_level import LoadLevel, load_levels_of
from orchestrator.results.report.answers.parts import Answer, Item, Tone
from orchestrator.results.report.wording import (
    accuracy_sentence,
    join_words,
    level_text,
)
from orchestrator.results.runs import Run
from orchestrator.results.search import missing_slots
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.diagnostics import Diagnostic

_LOG_PREFIX = "| "  # In a diagnosis, this marks a line that is quoted from a server's log.


def has_broken_down(run: Run) -> bool:
    """Return whether a run's report should open with its failure, and not with its best figure.

    It should if a result failed, or if an unfinished run of orch's has no points or a stored error.
    """
    if run.has_failed:
        return True
    if run.passed or run.tool:
        return False
    return not run.points or bool(RunFolder(run.folder).read_diagnosis())


def why_failed(run: Run) -> str:
    """Say in one phrase why a run that did not pass failed."""
    reasons = [
        reason for point in run.points if point.verdict == "invalid" for reason in point.reasons
    ]
    reasons += [error.message for error in RunFolder(run.folder).read_diagnosis()]
    if run.accuracy and not run.accuracy.passed:
        reasons.append("it failed its accuracy gate")
    return reasons[0] if reasons else "it did not finish"


def failure_answer(run: Run, name: str = "This run") -> Answer:
    """Say how a run failed or stopped early, why, what to try, and what it never measured."""
    folder = RunFolder(run.folder)
    errors = folder.read_diagnosis()
    items = [item for error in errors[:2] for item in _diagnosis_items(error)]
    levels = load_levels_of(run.points)
    invalid = [level for level in levels if not level.is_valid]
    if invalid and not errors:
        reasons = [f"At {level_text(level)}: {'; '.join(level.reasons)}." for level in invalid]
        items.append(Item("What happened", reasons[:3]))
    if not run.is_only_an_evaluation:
        items.append(Item("What was measured", [_usable_sentence(levels), *missing_sentences(run)]))
    if logs := folder.latest_logs:
        items.append(Item("Logs", [f"The servers' logs are in {logs}."]))
    items += resume_item(run)
    tone: Tone = "bad" if errors or run.has_failed else "doubtful"
    return Answer(tone, f"{name} {_what_failed(run, invalid, errors)}", items=items)


def _what_failed(run: Run, invalid: Sequence[LoadLevel], errors: Sequence[Diagnostic]) -> str:
    """Say how a run failed, as a sentence with no subject, such as "did not finish"."""
    if invalid:
        return f"failed at {level_text(invalid[0])}."
    if run.accuracy and not run.accuracy.passed:
        return f"failed its accuracy gate. {accuracy_sentence(run)}"
    if run.search and not run.found:
        return f"found no concurrency with {run.record.sweep.find}."
    if errors and not run.points:
        return "failed while its servers were starting."
    return "failed before it had finished." if errors else "did not finish."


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
        return "No point finished."
    return f"Concurrency {join_words(usable)} finished, with the figures that are shown below."


def missing_sentences(run: Run) -> list[str]:
    """Return a sentence on the concurrencies or repeats that a run never tried, or [] if none."""
    missing = missing_slots(run.record.sweep, run.points)
    tried = {point.slot.load_level for point in run.points}
    never_ran = dict.fromkeys(slot.load_level for slot in missing if slot.load_level not in tried)
    if never_ran:
        return [f"Concurrency {join_words(never_ran)} never ran."]
    if set(missing) - {point.slot for point in run.points}:
        return ["Some repeats never ran."]
    return []


def resume_item(run: Run) -> list[Item]:
    """Return the command that finishes a run, if `orch run` made it from a single topology."""
    if not RunFolder(run.folder).request.exists():
        return []
    command = shlex.join(["orch", "run", "--resume", "--out", str(run.folder)])
    sentence = (
        "To change a setting, run the topology again with --set. "
        "With the same settings, this measures only what is missing:"
    )
    return [Item("To try again", [sentence], command=command)]


def failed_entries_answer(failures: Mapping[str, str]) -> Answer:
    """Say how many entries of a suite failed, and why the first few of them did."""
    items = []
    for name, why in list(failures.items())[:3]:
        message, _, remedy = why.partition("\n")
        error = Diagnostic("error", "launch", f"{name}: {message}", textwrap.dedent(remedy))
        items += _diagnosis_items(error)
    return Answer("bad", f"{len(failures)} of the suite's entries failed.", items=items)
