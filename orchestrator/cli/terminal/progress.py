"""Shows an operation's events on stderr: live on a terminal, and as plain lines anywhere else."""

import time
from dataclasses import replace
from typing import TYPE_CHECKING

from orchestrator.cli.terminal.output import elapsed, err, print_diagnostics, say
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
    from orchestrator.cli.terminal.board import Board
    from orchestrator.results import Point

_REPEAT_SECONDS = 30  # The log mentions a step that is still running this often.


class ProgressDisplay:
    """Shows an operation's events on stderr. Pass an instance to the API as `on_event`."""

    def __init__(self) -> None:
        self._steps = _make_step_view()

    def __call__(self, event: Event) -> None:
        prefix = f"lane {event.lane}: " if event.lane else ""
        match event:
            case Message(text):
                say(prefix + text)
            case Diagnosed(diagnostic):
                suffix = f" (lane {event.lane})" if event.lane else ""
                print_diagnostics([replace(diagnostic, message=diagnostic.message + suffix)])
            case PointMeasured(point):
                say(prefix + _summarize_point(point))
            case Progress() | Starting():
                self._steps.show(prefix, event)
            case StepEnded():
                self._steps.end(prefix)


def _make_step_view() -> "Board | _StepLog":
    """Return a live display if stderr is an interactive terminal, and a plain log otherwise."""
    if not err.is_interactive:
        return _StepLog()
    from orchestrator.cli.terminal.board import Board

    return Board()


def _summarize_point(point: "Point") -> str:
    label = f"{point.verdict}, simulated" if point.simulated else point.verdict
    rate = point.output_throughput
    figure = "not measured" if rate is None else f"{rate:.1f} output tok/s"
    return f"concurrency {point.slot.load_level}: {figure} ({label})"


class _StepLog:
    """Prints progress as plain lines, for a file, a pipe or a terminal that cannot redraw.

    Operations that run side by side are told apart by their `prefix`, such as "lane 2: ".
    """

    def __init__(self) -> None:
        self._latest: dict[str, Progress | Starting] = {}
        self._printed_at: dict[str, float] = {}

    def show(self, prefix: str, step: Progress | Starting) -> None:
        """Print a line for each new step or start-up phase, and repeat a long step now and then."""
        previous = self._latest.get(prefix)
        self._latest[prefix] = step
        if isinstance(step, Starting):
            known = set(previous.phases) if isinstance(previous, Starting) else set()
            for phase in step.phases:
                if phase not in known and phase.name != "waiting":
                    self._print(prefix, f"{phase.process} on {phase.host}: {phase.name}")
            return
        is_same_step = isinstance(previous, Progress) and previous.step == step.step
        if not is_same_step or time.monotonic() - self._printed_at[prefix] > _REPEAT_SECONDS:
            count = f": {step.done} of {step.total}" if step.total else ""
            self._print(prefix, step.step + count)

    def end(self, prefix: str) -> None:
        self._latest.pop(prefix, None)

    def _print(self, prefix: str, text: str) -> None:
        self._printed_at[prefix] = time.monotonic()
        say(f"{elapsed():>7}  {prefix}{text}")
