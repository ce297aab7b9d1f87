"""Errors and warnings for the user: where the problem is, what it is, and what to do next."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

Level = Literal["error", "warning", "note"]

EXIT_INVALID = 3  # The command ran, but a result is invalid or a regression gate failed.

_MAX_NAMES_LISTED = 24


@dataclass(frozen=True)
class Origin:
    """The place where a value was written: a line of a file, or a command-line option."""

    file: str  # The file's name, or an option such as --set.
    line: int | None = None
    key: str = ""  # The value's dotted key, such as decode.workers.

    @property
    def place(self) -> str:
        """The file and line as "file:line", without the key."""
        return f"{self.file}:{self.line}" if self.line else self.file

    def __str__(self) -> str:
        return f"{self.place}: {self.key}" if self.key else self.place


@dataclass(frozen=True)
class Diagnostic:
    """An error, a warning or a note for the user."""

    level: Level
    code: str  # A stable name for the kind of problem, such as unknown-key.
    message: str
    remedy: str = ""  # What the user should do next.
    origin: Origin | None = None
    source: str = ""  # The public evidence for the rule that raised this, if a rule did.

    def __str__(self) -> str:
        head = f"{self.origin}: {self.message}" if self.origin else self.message
        return "\n  ".join([head, *self.remedy.splitlines()])


class OrchError(Exception):
    """An expected failure, which is shown to the user as diagnostics and never as a traceback."""

    exit_code: ClassVar[int]

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__("\n".join(map(str, diagnostics)))
        self.diagnostics = diagnostics

    @classmethod
    def of(cls, code: str, message: str, remedy: str = "", origin: Origin | None = None) -> Self:
        """Build an exception that holds a single error diagnostic."""
        return cls(Diagnostic("error", code, message, remedy, origin))


class RunError(OrchError):
    """A failure at run time, such as a server that crashed or a host that cannot be reached."""

    exit_code = 1


class InputError(OrchError):
    """A mistake in the user's files or options, found before anything was started."""

    exit_code = 2


def suggest(word: str, known: Iterable[str]) -> str:
    """Return advice for a user who wrote an unknown word.

    The advice names the most similar known word. If none is similar, it lists the known words,
    and if there are too many to list, it is empty.
    """
    names = list(dict.fromkeys(known))
    if match := nearest(word, names):
        return f'Did you mean "{match}"?'
    return f"Use one of: {', '.join(names)}." if 0 < len(names) <= _MAX_NAMES_LISTED else ""


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the known word that is spelt most like `word`, ignoring case.

    Return None if no word reaches the similarity `cutoff`, which runs from 0 to 1.
    """
    by_lowercase = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower()[:200], by_lowercase, n=1, cutoff=cutoff)
    return by_lowercase[matches[0]] if matches else None
