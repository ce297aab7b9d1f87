"""Draws an operation's events: on a live board for a terminal, and as lines for anything else."""

import time
from dataclasses import replace
from typing import TYPE_CHECKING

from orchestrator.cli.live import Board
from orchestrator.cli.output import elapsed, err, print_diagnostics, say
from orchestrator.progress.events import (
    Diagnosed,
    Event,
    Message,
    PointMeasured,
    Progress,
    Starting,
    StepEnded,
)

if TYPE_CHECKING:
    from orchestrator.results import Point

LOG_SECONDS = 30


class Log:
    """Progress for a file, a pipe, or a terminal that cannot move its cursor."""

    def __init__(self) -> None:
        self._latest: dict[str, Progress | Starting] = {}
        self._told_at: dict[str, float] = {}

    def show(self, prefix: str, step: Progress | Starting) -> None:
        before, self._latest[prefix] = self._latest.get(prefix), step
        if isinstance(step, Starting):
            known = set(before.phases) if isinstance(before, Starting) else set()
            for phase in step.phases:
                if phase not in known and phase.name != "waiting":
                    self._tell(prefix, f"{phase.process} on {phase.host}: {phase.name}")
        elif (
            not (isinstance(before, Progress) and before.step == step.step)
            or time.monotonic() - self._told_at[prefix] > LOG_SECONDS
        ):
            self._tell(prefix, step.step + (f": {step.done} of {step.total}" if step.total else ""))

    def end(self, prefix: str) -> None:
        self._latest.pop(prefix, None)

    def _tell(self, prefix: str, text: str) -> None:
        self._told_at[prefix] = time.monotonic()
        say(f"{elapsed():>7}  {prefix}{text}")


class Terminal:
    """Pass one as an operation's `on_event`."""

    def __init__(self) -> None:
        self._view = Board() if err.is_interactive else Log()

    def __call__(self, event: Event) -> None:
        prefix = f"lane {event.lane}: " if event.lane else ""
        match event:
            case Message(text):
                say(prefix + text)
            case Diagnosed(found):
                lane = f" (lane {event.lane})" if event.lane else ""
                print_diagnostics([replace(found, message=found.message + lane)])
            case PointMeasured(point):
                say(prefix + _one_line(point))
            case Progress() | Starting():
                self._view.show(prefix, event)
            case StepEnded():
                self._view.end(prefix)


def _one_line(point: "Point") -> str:
    label = point.verdict + (", simulated" if point.simulated else "")
    rate = point.output_throughput
    figure = "not measured" if rate is None else f"{rate:.1f} output tok/s"
    return f"concurrency {point.slot.load_level}: {figure} ({label})"
