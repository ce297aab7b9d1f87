"""The object through which an operation sends events and learns that it was cancelled."""

import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Self

from orchestrator.progress.events import Diagnosed, Event, Message, Progress, Starting, StepEnded
from orchestrator.progress.tasks import CancelToken
from orchestrator.spec.diagnostics import Diagnostic

REPEAT_SECONDS = 1  # An unchanged step is sent again this often, to show that work continues.

Show = Callable[[Progress | Starting], None]


@dataclass(frozen=True)
class Reporter:
    """Sends an operation's events to the caller, and holds the caller's cancel token."""

    on_event: Callable[[Event], None] | None = None
    cancel: CancelToken = field(default_factory=CancelToken)
    lane: int | None = None  # Every event is labelled with this. See `Event.lane`.

    def emit(self, event: Event) -> None:
        if self.on_event:
            self.on_event(replace(event, lane=self.lane))

    def say(self, text: str) -> None:
        self.emit(Message(text))

    def report(self, diagnostics: Iterable[Diagnostic]) -> None:
        for diagnostic in diagnostics:
            self.emit(Diagnosed(diagnostic))

    @contextmanager
    def steps(self, *, are_minor: bool = False) -> Iterator[Show]:
        """Yield a function that reports the current step, and send StepEnded on leaving.

        The function is cheap to call often, because it sends an unchanged step only once a
        second. It raises Cancelled if the operation has been cancelled. `are_minor` sets
        `Progress.is_minor` on every step.
        """
        last_step: Event | None = None
        sent_at = 0.0

        def show(step: Progress | Starting) -> None:
            nonlocal last_step, sent_at
            self.cancel.raise_if_cancelled()
            if are_minor and isinstance(step, Progress):
                step = replace(step, is_minor=True)
            if step != last_step or time.monotonic() - sent_at > REPEAT_SECONDS:
                last_step = step
                sent_at = time.monotonic()
                self.emit(step)

        try:
            yield show
        finally:
            if last_step:
                self.emit(StepEnded())

    @contextmanager
    def uninterrupted(self) -> Iterator[Self]:
        """Ignore Ctrl-C inside the block, and yield a reporter that cannot be cancelled.

        A teardown runs under this, because it must not be left half done.
        """

        def notify(*_: object) -> None:
            # The signal may have interrupted a print, which is not reentrant, so a thread prints.
            notice = "orch is still stopping the servers. Please wait a few seconds."
            threading.Thread(target=self.say, args=[notice]).start()

        ignored = _interrupting_signals()
        for number in ignored:
            signal.signal(number, notify)
        try:
            yield replace(self, cancel=CancelToken())
        finally:
            for number in ignored:
                signal.signal(number, signal.default_int_handler)


def _interrupting_signals() -> list[int]:
    """Return the signals that would raise KeyboardInterrupt in the calling thread."""
    if threading.current_thread() is not threading.main_thread():
        return []
    return [
        number
        for number in signal.valid_signals()
        if signal.getsignal(number) is signal.default_int_handler
    ]
