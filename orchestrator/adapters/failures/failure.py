"""What one log says about a failure."""

from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.adapters.failures.causes import Cause, Launched, cause_of, text_near
from orchestrator.adapters.failures.errors import (
    Error,
    Weight,
    errors_in,
    leading,
    start_of_the_end,
    whole,
    with_frame,
)
from orchestrator.adapters.failures.log import Line, collapsed, quote_lines, read_lines
from orchestrator.adapters.failures.signatures import Signature, known_messages
from orchestrator.spec.plan import Plan, Process

MOST_ERRORS = 4
MOST_WARNINGS = 4
LAST_LINES = 10
_SEARCHED_LINES = 2000  # at the end of a log, for its last distinct lines or a hang


@dataclass(frozen=True)
class Failure:
    engine: str | None
    errors: list[str]  # the log's own lines, with the first real error first. It may have none
    cause: Cause | None
    warnings: list[str]  # lines of the network libraries, from anywhere in the log
    last_lines: list[str]  # given only if no error tells much
    is_dying: bool  # whether the process said that it was
    was_survived: bool  # whether the process went on working after the errors
    is_of_another_engine: bool  # than that of the plan, which was then not used

    @property
    def is_casualty(self) -> bool:
        return bool(self.cause and self.cause.kind == "casualty")

    def __str__(self) -> str:
        parts = [quote_lines(self.errors)]
        if self.errors and self.was_survived:
            parts.append("The process went on working after that.")
        if self.last_lines:
            parts += ["Its last lines:" * bool(self.errors), quote_lines(self.last_lines)]
        if self.cause:
            parts += [self.cause.text and f"Likely cause: {self.cause.text}.", self.cause.remedy]
        if self.warnings:
            parts += ["Warnings that may matter:", quote_lines(self.warnings)]
        if self.is_of_another_engine:
            parts.append(f"The topology was not used, since the log is from {self.engine}.")
        return "\n".join(filter(None, parts))


def read_failure(
    log: str, plan: Plan | None = None, process: Process | None = None, *, has_died: bool = False
) -> Failure:
    """Without a `process`, the log may be that of any in the plan.

    If it `has_died`, errors that it survived are left out, and so is any sign of a hang.
    """
    lines, launched = read_lines(log), _launched(log, plan, process)
    found = errors_in(lines)
    start = start_of_the_end(lines, found)
    final = [error for error in found if error.at >= start]
    hang = None if has_died or _any_real(final) else _hang(lines[start:], launched)
    errors = _distinct(lines, final if final or hang or has_died else found)
    heaviest = max((error.weight for error in errors), default=Weight.NONE)
    telling = [error for error in errors if error.weight == heaviest]
    was_survived = bool(errors) and not final
    cause = hang or _first_cause(lines, leading(lines, telling), launched)
    is_unexplained = not cause or not cause.text or cause.kind == "casualty"
    if final and (is_unexplained or _any_real(final)):
        cause = _child_death(lines, start, final, launched) or cause
    if was_survived and cause and cause.kind != "transfer":  # Any other would have ended it.
        cause = None

    shown = _shown(lines, errors, found, has_cause=bool(cause))
    is_told = bool(final) and (heaviest == Weight.REAL or bool(cause and not hang))
    gists = {line.gist for line in shown}
    last = [] if is_told else _last_lines(lines, gists)
    warnings = _warnings(lines, gists | {line.gist for line in last})
    return Failure(
        launched.engine,
        collapsed(shown),
        cause,
        collapsed(warnings)[:MOST_WARNINGS],
        collapsed(last[::-1])[::-1],  # Of repeated lines, this shows the latest.
        is_dying=any(error.weight == Weight.WRAPPER for error in final),
        was_survived=was_survived,
        is_of_another_engine=bool(plan) and not launched.is_planned,
    )


def _launched(log: str, plan: Plan | None, process: Process | None) -> Launched:
    counts = {engine: len(mark.findall(log)) for engine, mark in known_messages().marks.items()}
    if plan and (process or counts[plan.engine] or not any(counts.values())):
        processes = [process] if process else plan.processes
        words = (w for p in processes for w in (*(f"{k}={v}" for k, v in p.env.items()), *p.argv))
        return Launched(plan.engine, " ".join(words), is_planned=True)
    likeliest = max(counts, key=counts.__getitem__)
    return Launched(likeliest if counts[likeliest] else None, log, is_planned=False)


def _any_real(errors: Sequence[Error]) -> bool:
    return any(error.weight == Weight.REAL for error in errors)


def _distinct(lines: Sequence[Line], errors: Sequence[Error]) -> list[Error]:
    first: dict[str, Error] = {}
    return [e for e in errors if first.setdefault(lines[e.at].gist, e) is e]


def _first_cause(
    lines: Sequence[Line], errors: Sequence[Error], launched: Launched
) -> Cause | None:
    def cause(error: Error) -> Cause | None:
        is_bare = ": " not in lines[error.at].message  # so its source line says what failed
        said = "\n".join(line.message for line in (with_frame if is_bare else whole)(lines, error))

        def fits(signature: Signature) -> bool:
            if signature.kind in ("hang", "child"):
                return False
            return error == errors[0] or not signature.may_be_effect

        return cause_of(said, text_near(lines, error.at), launched, fits)

    causes = map(cause, errors[:MOST_ERRORS])
    return min(filter(None, causes), key=lambda found: not found.text, default=None)


def _child_death(
    lines: Sequence[Line], start: int, errors: Sequence[Error], launched: Launched
) -> Cause | None:
    """Finds the engine's first report, from `start` on, that one of its child processes died.

    A report that follows a real error is its effect. But vague errors may come first, since the
    other ranks notice a lost peer sooner. vLLM logs the death of its engine core as a warning.
    """
    first_real = next((error.at for error in errors if error.weight == Weight.REAL), len(lines))

    def is_report(signature: Signature) -> bool:
        return signature.kind == "child"

    def is_sure_report(signature: Signature) -> bool:
        return is_report(signature) and not signature.may_be_effect

    for at in range(start, min(first_real, start + _SEARCHED_LINES)):
        fits = is_report if at <= errors[0].at else is_sure_report
        if cause := cause_of(lines[at].message, "", launched, fits):
            return cause
    return None


def _hang(lines: Sequence[Line], launched: Launched) -> Cause | None:
    """Only the last few distinct lines count, since the process got past all the others."""
    end = lines[-_SEARCHED_LINES:]
    said = text_near(end, len(end))
    return cause_of(said, said, launched, lambda signature: signature.kind == "hang")


def _shown(
    lines: Sequence[Line], errors: Sequence[Error], every: Sequence[Error], *, has_cause: bool
) -> list[Line]:
    """Gives the weightiest errors' lines, and then their repeats, for `collapsed` to count."""
    ordered = sorted(errors, key=lambda error: -error.weight)
    chosen = ([e for e in ordered if e.weight > Weight.WRAPPER] or ordered)[:MOST_ERRORS]
    spread = {
        error.at: (with_frame if error == chosen[0] and not has_cause else whole)(lines, error)
        for error in chosen
    }
    shown = list(dict.fromkeys(line for found in spread.values() for line in found))
    gists = {lines[at].gist for at in spread}
    return shown + [lines[e.at] for e in every if e.at not in spread and lines[e.at].gist in gists]


def _last_lines(lines: Sequence[Line], shown: set[str]) -> list[Line]:
    """Returns the end of the log, without the lines whose gists are already `shown`.

    Repeats count as one line, so that a flood does not hide where the process stopped. But the
    search ends just before the last sign of life, or a busy log would give its start-up lines.
    """
    end = lines[-_SEARCHED_LINES:]
    alive = [at for at, line in enumerate(end) if known_messages().alive.search(line.message)]
    start = max(alive[-1] + 1 - LAST_LINES, 0) if alive else 0
    recent = [line for line in end[start:] if line.gist and line.gist not in shown]
    gists = list(dict.fromkeys(line.gist for line in reversed(recent)))[:LAST_LINES]
    return [line for line in recent if line.gist in gists]


def _warnings(lines: Sequence[Line], shown: set[str]) -> list[Line]:
    known = known_messages()
    warned = (line for line in lines if known.warnings.search(line.message))
    return [x for x in warned if x.gist not in shown and not known.harmless.search(x.message)]
