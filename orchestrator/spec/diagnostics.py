"""How every part of orch says where something is wrong, what, and what to do next."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

Level = Literal["error", "warning", "note"]

EXIT_INVALID = 3  # it ran, but a result is invalid or a gate failed


@dataclass(frozen=True)
class Origin:
    """Where a value was written: a file, or a command-line option."""

    file: str
    line: int | None = None
    key: str = ""

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file

    def __str__(self) -> str:
        return f"{self.place}: {self.key}" if self.key else self.place


@dataclass(frozen=True)
class Diagnostic:
    level: Level
    code: str
    message: str
    remedy: str = ""
    origin: Origin | None = None
    source: str = ""  # the public evidence for a rule

    def __str__(self) -> str:
        head = f"{self.origin}: {self.message}" if self.origin else self.message
        return "\n  ".join([head, *self.remedy.splitlines()])


class OrchError(Exception):
    """A failure that the user is told about in words, never with a traceback."""

    exit_code: ClassVar[int]

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__("\n".join(map(str, diagnostics)))
        self.diagnostics = diagnostics

    @classmethod
    def of(cls, code: str, message: str, remedy: str = "", origin: Origin | None = None) -> Self:
        return cls(Diagnostic("error", code, message, remedy, origin))


class RunError(OrchError):
    """Something failed at run time: a launch, a host, a check on a node."""

    exit_code = 1


class InputError(OrchError):
    """The input is wrong, and nothing was started."""

    exit_code = 2


def suggest(word: str, known: Iterable[str]) -> str:
    """A remedy for an unknown word: the nearest known one, else all of them if they are few."""
    names = list(dict.fromkeys(known))
    if near := nearest(word, names):
        return f'Did you mean "{near}"?'
    return f"Use one of: {', '.join(names)}." if 0 < len(names) <= 24 else ""


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_spelling = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word.lower()[:200], by_spelling, n=1, cutoff=cutoff)
    return by_spelling[near[0]] if near else None
