"""What the controller needs from a way of reaching hosts."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

from orchestrator.spec.diagnostics import RunError


class UnreachableError(RunError):
    """The host could not be asked, which says nothing about what runs on it."""


class Channel(Protocol):
    """A running command's input, and its output and errors together."""

    def send(self, data: bytes, timeout: float) -> None: ...

    def receive(self, timeout: float) -> bytes:
        """Empty once the command has ended. Raises OSError on a timeout or a broken link."""

    def close(self) -> None: ...


class Transport(ABC):
    # Whether all that a command started dies with it, so that a server needs `hold`.
    kills_leftovers = False

    @abstractmethod
    def open(self, host: str, argv: Sequence[str]) -> Channel:
        """Raises UnreachableError."""

    def hold(self, host: str, argv: Sequence[str], stdin: bytes) -> None:
        """Start a command that stays in the foreground there, and outlives the controller."""
        raise NotImplementedError

    def network_name(self, host: str) -> str:
        return host

    @property
    def is_elsewhere(self) -> bool:
        """Whether the hosts belong to another site, which cannot be asked from here."""
        return False

    def has_ended(self) -> bool:
        """Whether the hosts are known to have been taken away, with all that ran on them."""
        return False
