"""How an operation sends events, and learns that it has been cancelled."""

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

REPEAT_SECONDS = 1  # an unchanged step is sent again this often, to show that it goes on

Show = Callable[[Progress | Starting], None]


@dataclass(frozen=True)
class Reporter:
    on_event: Callable[[Event], None] | None = None
    cancel: CancelToken = field(default_factory=CancelToken)
    lane: int | None = None

    def emit(self, event: Event) -> None:
        if self.on_event:
            self.on_event(replace(event, lane=self.lane))

    def say(self, text: str) -> None:
        self.emit(Message(text))

    def report(self, diagnostics: Iterable[Diagnostic]) -> None:
        for diagnostic in diagnostics:
            self.emit(Diagnosed(diagnostic))

    @contextmanager
    def steps(self) -> Iterator[Show]:
        """Gives a function to call often with the step in hand. It raises once cancelled."""
        last: Event | None = None
        sent_at = 0.0

        def show(step: Progress | Starting) -> None:
            nonlocal last, sent_at
            self.cancel.raise_if_cancelled()
            if step != last or time.monotonic() - sent_at > REPEAT_SECONDS:
                last, sent_at = step, time.monotonic()
                self.emit(step)

        try:
            yield show
        finally:
            if last:
                self.emit(StepEnded())

    @contextmanager
    def uninterrupted(self) -> Iterator[Self]:
        """Holds off Ctrl-C and the cancel token, since a teardown must not be left half done."""

        def notify(*_: object) -> None:
            # The signal may have come in the middle of a print, which cannot be entered twice.
            notice = "Still taking it down, which takes a few seconds."
            threading.Thread(target=self.say, args=[notice]).start()

        is_main = threading.current_thread() is threading.main_thread()
        interrupt = signal.default_int_handler
        held = [n for n in signal.valid_signals() if is_main and signal.getsignal(n) is interrupt]
        for number in held:
            signal.signal(number, notify)
        try:
            yield replace(self, cancel=CancelToken())
        finally:
            for number in held:
                signal.signal(number, interrupt)
