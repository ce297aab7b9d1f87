"""A log's lines, apart from the colours and prefixes that loggers and launchers add."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

LONGEST_LINE = 600  # a longer one loses its middle, since the reason often comes at its end

_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")
_PREFIXES = (
    r" *\((?:\w+|\w+ (?:pid|rank)=[\w =.,]+)\) ?",  # vLLM's and Ray's processes
    r"(?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL) [\d-]+ [\d:.]+ (?:\[?[\w./]+:\d+\] ?)?",
    r"\[(?:atom )?\d[\d :.,-]{7,}[\w ]{0,60}\] ?",  # SGLang's and ATOM's time and ranks
    r"\[(?:rank|default)\d+\]:? ?|\[\d+,\d+\]<std\w+>:| *\d{1,4}: ",  # torchrun, mpirun, srun
    r"\d{4}-\d\d-\d\dT[\d:.]+Z +(?P<traced>DEBUG|INFO|WARN|ERROR) ",  # Dynamo
    r"[\w.-]+ +\| |\d{4}-\d\d-\d\dT[\d:.]+Z ",  # `orch logs`, Compose, Kubernetes and CI
)
_PREFIX = re.compile(f"(?:{'|'.join(_PREFIXES)}){{0,6}}")
# orch itself causes these, and they would hide where a server stopped.
_SCRAPE = re.compile(r'"GET (/prometheus)?/metrics HTTP')
_NUMBER = re.compile(r"(?:0x)?[0-9a-f]*\d[0-9a-f]*")


class Line(NamedTuple):
    prefix: str
    message: str
    is_minor: bool  # whether its logger gave it a level below ERROR

    @property
    def text(self) -> str:
        return self.prefix + self.message

    @property
    def gist(self) -> str:
        """Lines that differ only in their times, ranks and other numbers have the same gist."""
        return _NUMBER.sub("0", self.message.strip())


def plain_lines(text: str) -> list[str]:
    return [line.rstrip() for line in _ESCAPES.sub("", text).splitlines()]


def read_lines(text: str) -> list[Line]:
    return [_split(_shortened(line)) for line in plain_lines(text) if not _SCRAPE.search(line)]


def _shortened(line: str) -> str:
    half = LONGEST_LINE // 2
    return f"{line[:half]} ... {line[-half:]}" if len(line) > LONGEST_LINE else line


def _split(line: str) -> Line:
    prefix = _PREFIX.match(line + " ")  # A prefix with nothing after it has lost its last space.
    assert prefix  # it may be empty
    is_minor = (prefix["level"] or prefix["traced"]) in ("DEBUG", "INFO", "WARN", "WARNING")
    return Line(prefix[0], line[prefix.end() :], is_minor)


def collapsed(lines: Iterable[Line]) -> list[str]:
    """Gives the first line of each gist, with a count if there were more."""
    first: dict[str, Line] = {}
    counts = Counter(first.setdefault(line.gist, line) for line in lines if line.message.strip())
    return [line.text + (f"  [{n} like this]" if n > 1 else "") for line, n in counts.items()]


def quote_lines(lines: Iterable[str]) -> str:
    return "\n".join(f"| {line}" for line in lines)
