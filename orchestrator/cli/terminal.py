"""Live displays on a terminal, and one line for each change anywhere else."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich import progress
from rich.live import Live
from rich.text import Text

from orchestrator.cli.output import clock, err, print_diagnostics, say, table
from orchestrator.cli.signals import uninterrupted
from orchestrator.control.display import Phase, ShowPhases, ShowProgress

LOG_SECONDS = 30

STYLES = {"ready": "green", "healthy": "green", "exited": "red", "unreachable": "red"}


@contextmanager
def phase_table() -> Iterator[ShowPhases]:
    told: dict[str, str] = {}

    def tell_changes(phases: Sequence[Phase]) -> None:
        for phase in phases:
            process = phase.process
            if phase.name not in ("waiting", told.get(process.name)):
                told[process.name] = phase.name
                elapsed = clock(phase.seconds or 0)
                say(f"{elapsed:>7}  {process.name} on {process.host}: {phase.name}")

    def redraw(phases: Sequence[Phase]) -> None:
        rows = [
            (p.process.name, p.process.host, Text(p.name, STYLES.get(p.name, "")), clock(p.seconds))
            for p in phases
        ]
        live.update(table(("process", "host", "phase", "elapsed"), rows, right=[3]))

    if err.is_terminal:
        with Live(console=err, refresh_per_second=4, redirect_stdout=False) as live:
            yield redraw
    else:
        yield tell_changes


@contextmanager
def request_bar() -> Iterator[ShowProgress]:
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=err,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
        disable=not err.is_terminal,
    )
    task, current, told_at = bar.add_task("", visible=False), "", 0.0

    def show(label: str, finished: int, total: int) -> None:
        nonlocal current, told_at
        if label != current:
            current, told_at = label, 0.0
            bar.reset(task, total=total, description=label, visible=True)
        bar.update(task, completed=finished)
        if total and not err.is_terminal and time.monotonic() - told_at > LOG_SECONDS:
            told_at = time.monotonic()
            say(f"{label}: {finished} of {total}")

    with bar:
        yield show


class Terminal:
    """The controller's Display."""

    say = staticmethod(say)
    report = staticmethod(print_diagnostics)
    phases = staticmethod(phase_table)
    progress = staticmethod(request_bar)
    uninterrupted = staticmethod(uninterrupted)
