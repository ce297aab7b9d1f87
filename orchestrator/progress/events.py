"""What an operation tells its caller while it runs."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from orchestrator.spec.diagnostics import Diagnostic

if TYPE_CHECKING:  # the command line imports this module before it knows that it needs points
    from orchestrator.results import Point


@dataclass(frozen=True)
class Event:
    lane: int | None = field(default=None, kw_only=True)  # set if a suite runs several at once


@dataclass(frozen=True)
class Message(Event):
    text: str


@dataclass(frozen=True)
class Diagnosed(Event):
    diagnostic: Diagnostic


@dataclass(frozen=True)
class Progress(Event):
    step: str
    done: int = 0
    total: int = 0  # 0 if it is not known


class Phase(NamedTuple):
    process: str
    role: str
    host: str
    name: str


@dataclass(frozen=True)
class Starting(Event):
    """How far each process of a starting deployment has come."""

    phases: tuple[Phase, ...]


@dataclass(frozen=True)
class StepEnded(Event):
    """The last Progress or Starting event of this lane no longer holds."""


@dataclass(frozen=True)
class PointMeasured(Event):
    point: "Point"
