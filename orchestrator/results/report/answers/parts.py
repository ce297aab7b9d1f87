"""The parts of an answer, as the report's template draws them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

Tone = Literal["good", "plain", "doubtful", "bad"]


class Tile(NamedTuple):
    """A figure in large type in an HTML report's summary, with a caption and any verdict."""

    value: str
    caption: str
    verdict: str = ""


class Item(NamedTuple):
    """A labelled paragraph of an HTML report's summary, with any log excerpt and command."""

    label: str
    lines: Sequence[str]
    log: str = ""
    command: str = ""


@dataclass(frozen=True)
class Answer:
    """The summary that opens an HTML report: a headline, key figures, reasons and any table."""

    tone: Tone
    headline: str
    tiles: Sequence[Tile] = ()
    items: Sequence[Item] = ()
    table: Sequence[Mapping[str, str]] = ()  # Each row maps the column headers to its cells.
    scope: str = ""  # This says which runs the answer is about, if a page has several answers.
