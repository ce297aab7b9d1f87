"""The parts of an answer, as the report's template draws them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

Tone = Literal["good", "plain", "doubtful", "bad"]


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
