"""Finds the errors in a log, and tells the real ones from those that only wrap or follow them."""

import enum
import functools
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.adapters.failures.log import Line
from orchestrator.adapters.failures.signatures import known_messages

MOST_CONTINUING_LINES = 3
CRASH_LINES = 30  # that may come between a crash and the line that says the process is dying
_FRAME_LINES = 4  # a frame's place, its source, and the carets under that

_EXCEPTION = re.compile(r" {0,4}[\w.]*(Error|Exception)(:|$)")
_ANY_CLASS = re.compile(r"[\w.]*[A-Z]\w+(: |$)")  # which is an exception only below a frame
_FRAME = re.compile(r' +File "')
_CHAINED = re.compile(r" *(During handling of the above|The above exception was the direct)")
_NEW_TOPIC = re.compile(r"\s*($|Traceback |File \"|Process |Possible solutions|\[|[IWEF]\d{4})")


class Weight(enum.IntEnum):
    """How much a line says of why a process failed."""

    NONE = 0
    WRAPPER = 1
    VAGUE = 2
    REAL = 3


class Error(NamedTuple):
    at: int  # its index among the log's lines
    weight: Weight
    is_exception: bool


def errors_in(lines: Sequence[Line]) -> list[Error]:
    found = []
    for at, line in enumerate(lines):
        is_exception = bool(
            _EXCEPTION.match(line.message) or (_ANY_CLASS.match(line.message) and _frame(lines, at))
        )
        if not line.is_minor and (weight := _weight(line.message, is_exception)):
            found.append(Error(at, weight, is_exception))
    return found


@functools.lru_cache(maxsize=4096)
def _weight(message: str, is_exception: bool) -> Weight:
    known = known_messages()
    # Most of a long log is signs of life, which are much quicker to recognise than errors.
    if not is_exception and (known.alive.search(message) or not _might_matter().search(message)):
        return Weight.NONE
    if known.harmless.search(message):
        return Weight.NONE
    if re.match(r"\s+(raise |assert |f?[\"'])", message):  # a traceback is quoting the source
        return Weight.NONE
    if known.wrappers.search(message):
        return Weight.WRAPPER
    return Weight.VAGUE if known.vague.search(message) else Weight.REAL


@functools.cache
def _might_matter() -> re.Pattern[str]:
    known = known_messages()
    signatures = [signature.pattern for signature in known.signatures if signature.kind != "hang"]
    patterns = [known.errors.pattern, known.vague.pattern, known.wrappers.pattern, *signatures]
    return re.compile(re.sub(r"\(\?P<\w+>", "(", "|".join(patterns)))


def start_of_the_end(lines: Sequence[Line], errors: Sequence[Error]) -> int:
    """Gives the index after the last sign of life. The process survived the errors before it."""
    dying = next((error.at for error in errors if error.weight == Weight.WRAPPER), len(lines))
    alive = (
        at for at in reversed(range(dying)) if known_messages().alive.search(lines[at].message)
    )
    start = next(alive, -1) + 1
    # Other ranks go on logging for a moment after one has crashed.
    is_unexplained = dying < len(lines) and all(
        error.weight < Weight.REAL for error in errors if error.at >= start
    )
    recent = (error.at for error in errors if dying - CRASH_LINES <= error.at < start)
    return next(recent, start) if is_unexplained else start


def leading(lines: Sequence[Line], errors: Sequence[Error]) -> list[Error]:
    """Gives the errors up to the end of the first chain of exceptions. Later ones are effects."""
    for count, (error, following) in enumerate(itertools.pairwise(errors), 1):
        between = lines[error.at : following.at]
        if error.is_exception and not any(_CHAINED.match(line.message) for line in between):
            return list(errors[:count])
    return list(errors)


def whole(lines: Sequence[Line], error: Error) -> list[Line]:
    """Gives the error with the lines that continue it."""
    first = lines[error.at]

    def continues(line: Line) -> bool:
        is_same_speaker = line.prefix in ("", first.prefix) and not _NEW_TOPIC.match(line.message)
        is_indented = line.message.startswith(" ")
        is_another = _EXCEPTION.match(line.message) or (
            not is_indented and _weight(line.message, is_exception=False)
        )
        return is_same_speaker and (error.is_exception or is_indented) and not is_another

    following = lines[error.at + 1 : error.at + 1 + MOST_CONTINUING_LINES]
    return [first, *itertools.takewhile(continues, following)]


def with_frame(lines: Sequence[Line], error: Error) -> list[Line]:
    """Adds where an exception was raised, since one such as a bare assertion says nothing else."""
    frame = _frame(lines, error.at)[:2] if error.is_exception else []
    return [*frame, *whole(lines, error)]


def _frame(lines: Sequence[Line], at: int) -> list[Line]:
    for start in reversed(range(max(at - _FRAME_LINES, 0), at)):
        if _FRAME.match(lines[start].message):
            return list(lines[start:at])
        if not lines[start].message.startswith(" "):
            break
    return []
