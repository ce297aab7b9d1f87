"""Shows several lanes of a suite on one terminal."""

import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

from orchestrator.control.display import Display, Phase, ShowPhases, ShowProgress
from orchestrator.diagnostics import Diagnostic

TELL_SECONDS = 30


class LaneDisplay:
    """Lines with the lane's number. It is called often, so it is also where Ctrl-C arrives."""

    def __init__(self, lane: int, shared: Display, cancelled: threading.Event) -> None:
        self._prefix, self._shared, self._cancelled = f"lane {lane}: ", shared, cancelled

    def say(self, message: str) -> None:
        self._check()
        self._shared.say(self._prefix + message)

    def report(self, diagnostics: Iterable[Diagnostic]) -> None:
        self._shared.report(
            [replace(d, message=f"{d.message} ({self._prefix[:-2]})") for d in diagnostics]
        )

    @contextmanager
    def phases(self) -> Iterator[ShowPhases]:
        told: dict[str, str] = {}

        def show(phases: Sequence[Phase]) -> None:
            self._check()
            for phase in phases:
                if phase.name not in ("waiting", told.get(phase.process.name)):
                    told[phase.process.name] = phase.name
                    self.say(f"{phase.process.name} on {phase.process.host}: {phase.name}")

        yield show

    @contextmanager
    def progress(self) -> Iterator[ShowProgress]:
        told_at = time.monotonic()

        def show(label: str, finished: int, total: int) -> None:
            nonlocal told_at
            self._check()
            if time.monotonic() - told_at > TELL_SECONDS:
                told_at = time.monotonic()
                self.say(f"{label}: {finished} of {total}")

        yield show

    def uninterrupted(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _check(self) -> None:
        if self._cancelled.is_set():
            raise KeyboardInterrupt
