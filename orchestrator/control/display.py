"""How the controller tells the user what is going on. The command line implements it."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from orchestrator.diagnostics import Diagnostic
from orchestrator.plan import Process


@dataclass(frozen=True)
class Phase:
    process: Process
    name: str
    seconds: float | None


ShowPhases = Callable[[Sequence[Phase]], None]
# Gets what is being sent, how many requests have finished, and of how many.
ShowProgress = Callable[[str, int, int], None]


class Display(Protocol):
    def say(self, message: str) -> None: ...

    def report(self, diagnostics: Iterable[Diagnostic]) -> None: ...

    def phases(self) -> AbstractContextManager[ShowPhases]: ...

    def progress(self) -> AbstractContextManager[ShowProgress]: ...

    def uninterrupted(self) -> AbstractContextManager[None]:
        """Holds off Ctrl-C during a teardown, which is bounded and must not be left half done."""
