"""Splits a log into lines, and separates each message from the prefixes that loggers add."""

import re
from collections.abc import Iterable
from typing import NamedTuple

LONGEST_LINE = 600  # A longer line loses its middle, since the reason often comes at its end.

_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")
_PREFIXES = (
    # The name of one of vLLM's or Ray's processes.
    r" *\((?:\w+|\w+ (?:pid|rank)=[\w =.,]+)\) ?",
    # The level, time and place from vLLM's logger.
    r"(?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL) [\d-]+ [\d:.]+ (?:\[?[\w./]+:\d+\] ?)?",
    # The time and ranks from SGLang and ATOM.
    r"\[(?:atom )?\d[\d :.,-]{7,}[\w ]{0,60}\] ?",
    # The rank from torchrun, mpirun and srun.
    r"\[(?:rank|default)\d+\]:? ?|\[\d+,\d+\]<std\w+>:| *\d{1,4}: ",
    # The time and level from Dynamo.
    r"\d{4}-\d\d-\d\dT[\d:.]+Z +(?P<dynamo_level>DEBUG|INFO|WARN|ERROR) ",
    # The name or time from `orch logs`, Compose, Kubernetes and CI.
    r"[\w.-]+ +\| |\d{4}-\d\d-\d\dT[\d:.]+Z ",
)
_PREFIX = re.compile(f"(?:{'|'.join(_PREFIXES)}){{0,6}}")
# orch itself causes these lines, and they would hide where a server stopped.
_METRICS_SCRAPE = re.compile(r'"GET (/prometheus)?/metrics HTTP')
_NUMBER = re.compile(r"(?:0x)?[0-9a-f]*\d[0-9a-f]*")


class Line(NamedTuple):
    """One line of a log, split into the logger's prefix (time, rank, level) and the message."""

    prefix: str
    message: str
    is_minor: bool  # True if the logger gave the line a level below ERROR.

    @property
    def text(self) -> str:
        return self.prefix + self.message

    @property
    def gist(self) -> str:
        """The message with every number replaced by 0, so that its repeats compare as equal."""
        return _NUMBER.sub("0", self.message.strip())


def plain_lines(text: str) -> list[str]:
    """Split text into lines, without terminal colours, control characters or trailing spaces."""
    return [line.rstrip() for line in _ESCAPES.sub("", text).splitlines()]


def read_lines(text: str) -> list[Line]:
    """Parse a log into lines, leaving out those that orch's own scraping of metrics caused."""
    lines = (line for line in plain_lines(text) if not _METRICS_SCRAPE.search(line))
    return [_split_prefix(_shorten(line)) for line in lines]


def _shorten(line: str) -> str:
    half = LONGEST_LINE // 2
    return f"{line[:half]} ... {line[-half:]}" if len(line) > LONGEST_LINE else line


def _split_prefix(line: str) -> Line:
    prefix = _PREFIX.match(line + " ")  # A prefix with nothing after it has lost its last space.
    assert prefix  # The pattern also matches the empty string.
    level = prefix["level"] or prefix["dynamo_level"]
    is_minor = level in ("DEBUG", "INFO", "WARN", "WARNING")
    return Line(prefix[0], line[prefix.end() :], is_minor)


def collapse_repeats(lines: Iterable[Line]) -> list[str]:
    """Return the text of each distinct line once, with a count if the line was repeated.

    Lines that differ only in their prefixes and numbers are repeats. Blank lines are left out.
    """
    by_gist: dict[str, list[Line]] = {}
    for line in lines:
        if line.message.strip():
            by_gist.setdefault(line.gist, []).append(line)
    return [
        f"{repeats[0].text}  [{len(repeats)} like this]" if len(repeats) > 1 else repeats[0].text
        for repeats in by_gist.values()
    ]


def quote_lines(lines: Iterable[str]) -> str:
    """Join lines of a log for use in a message, with "| " before each one."""
    return "\n".join(f"| {line}" for line in lines)
