"""Finds the errors in a log, and tells the real ones from those that only wrap or follow them."""

import enum
import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from orchestrator.adapters.failures.log import Line
from orchestrator.adapters.failures.signatures import known_messages

MAX_CONTINUATION_LINES = 3
CRASH_LINES = 30  # The most lines between a crash and the line that says that the process is dying.
_FRAME_LINES = 4  # A traceback's frame has its place, its source, and the carets under that.

_EXCEPTION = re.compile(r" {0,4}[\w.]*(Error|Exception)(:|$)")
_ANY_CLASS = re.compile(r"[\w.]*[A-Z]\w+(: |$)")  # This is an exception only below a frame.
_FRAME = re.compile(r' +File "')
_QUOTED_SOURCE = re.compile(r"\s+(raise |assert |f?[\"'])")
_CHAINED = re.compile(r" *(During handling of the above|The above exception was the direct)")
_NEW_TOPIC = re.compile(r"\s*($|Traceback |File \"|Process |Possible solutions|\[|[IWEF]\d{4})")


class Weight(enum.IntEnum):
    """How much a line of a log says about why its process failed."""

    NONE = 0  # The line is no error.
    WRAPPER = 1  # The line says only that the process is dying.
    VAGUE = 2  # The line is an error whose reason is elsewhere, such as a timeout.
    REAL = 3


class Error(NamedTuple):
    """A line of a log that reports an error."""

    at: int  # The line's index in the log.
    weight: Weight
    is_exception: bool


def find_errors(lines: Sequence[Line]) -> list[Error]:
    errors = []
    for index, line in enumerate(lines):
        if line.is_minor:
            continue
        is_exception = _is_exception(lines, index)
        weight = _weight(line.message, is_exception)
        if weight != Weight.NONE:
            errors.append(Error(index, weight, is_exception))
    return errors


def _is_exception(lines: Sequence[Line], index: int) -> bool:
    message = lines[index].message
    if _EXCEPTION.match(message):
        return True
    return bool(_ANY_CLASS.match(message) and _frame_above(lines, index))


@functools.lru_cache(maxsize=4096)
def _weight(message: str, is_exception: bool) -> Weight:
    known = known_messages()
    # Most of a long log is signs of progress, which are much quicker to recognize than errors.
    if not is_exception and (known.alive.search(message) or not _any_error().search(message)):
        return Weight.NONE
    if known.harmless.search(message) or _QUOTED_SOURCE.match(message):
        return Weight.NONE
    if known.wrappers.search(message):
        return Weight.WRAPPER
    return Weight.VAGUE if known.vague.search(message) else Weight.REAL


@functools.cache
def _any_error() -> re.Pattern[str]:
    """Return one pattern that matches every known error message."""
    known = known_messages()
    signatures = [signature.pattern for signature in known.signatures if signature.kind != "hang"]
    patterns = [known.errors.pattern, known.vague.pattern, known.wrappers.pattern, *signatures]
    # Several signatures use the same group names, which one pattern may not repeat.
    return re.compile(re.sub(r"\(\?P<\w+>", "(", "|".join(patterns)))


def has_real_error(errors: Iterable[Error]) -> bool:
    return any(error.weight == Weight.REAL for error in errors)


def start_of_failure(lines: Sequence[Line], errors: Sequence[Error]) -> int:
    """Return the index of the first line that may belong to the process's final failure.

    That is usually the line after the last sign of progress. The process survived earlier errors.
    """
    dying = next((error.at for error in errors if error.weight == Weight.WRAPPER), len(lines))
    alive = known_messages().alive
    progress = (index for index in reversed(range(dying)) if alive.search(lines[index].message))
    start = next(progress, -1) + 1
    if dying == len(lines) or has_real_error(error for error in errors if error.at >= start):
        return start
    # The process is dying with no real error since its last progress. Other ranks go on logging
    # for a moment after one has crashed, so the crash may be just before that.
    return next((error.at for error in errors if dying - CRASH_LINES <= error.at < start), start)


def through_first_chain(lines: Sequence[Line], errors: Sequence[Error]) -> list[Error]:
    """Return a log's errors up to the end of its first Python exception and those chained to it.

    Later errors are taken to be effects of that exception.
    """
    for count, (error, following) in enumerate(itertools.pairwise(errors), 1):
        between = lines[error.at : following.at]
        if error.is_exception and not any(_CHAINED.match(line.message) for line in between):
            return list(errors[:count])
    return list(errors)


def error_lines(lines: Sequence[Line], error: Error, *, with_frame: bool = False) -> list[Line]:
    """Return an error's line together with the lines that continue its message.

    With `with_frame`, an exception also gets the file and the source line that raised it, since an
    exception such as a bare assertion says nothing else.
    """
    first = lines[error.at]

    def is_continuation(line: Line) -> bool:
        if line.prefix not in ("", first.prefix):
            return False
        if _NEW_TOPIC.match(line.message) or _EXCEPTION.match(line.message):
            return False
        if line.message.startswith(" "):
            return True
        return error.is_exception and _weight(line.message, is_exception=False) == Weight.NONE

    frame = _frame_above(lines, error.at)[:2] if with_frame and error.is_exception else []
    following = lines[error.at + 1 : error.at + 1 + MAX_CONTINUATION_LINES]
    return [*frame, first, *itertools.takewhile(is_continuation, following)]


def _frame_above(lines: Sequence[Line], index: int) -> list[Line]:
    """Return the lines of the traceback frame that ends just above this line, if there is one."""
    for start in reversed(range(max(index - _FRAME_LINES, 0), index)):
        if _FRAME.match(lines[start].message):
            return list(lines[start:index])
        if not lines[start].message.startswith(" "):
            break
    return []
