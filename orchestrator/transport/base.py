"""What the controller needs from a way of reaching hosts."""

from collections.abc import Sequence
from typing import Protocol

from orchestrator.diagnostics import RunError


class UnreachableError(RunError):
    """The host could not be asked, which says nothing about what runs on it."""


class Channel(Protocol):
    """A running command's input, and its output and errors together."""

    def send(self, data: bytes, timeout: float) -> None: ...

    def receive(self, timeout: float) -> bytes:
        """Empty once the command has ended. Raises OSError on a timeout or a broken link."""

    def close(self) -> None: ...


class Transport(Protocol):
    def open(self, host: str, argv: Sequence[str]) -> Channel:
        """Raises UnreachableError."""
