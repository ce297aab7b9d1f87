"""The server that a benchmark or a canary sends its requests to."""

import msgspec
from msgspec import Struct


class Target(Struct, frozen=True):
    url: str
    model: str
    api_key: str | None = None
    is_chat: bool = False
    stall_timeout: float = 300
    keeps_alive: bool = True
    others: tuple[str, ...] = ()  # These are the URLs of more front ends to the same workers.
    chat_fields: dict[str, int] = {}  # A chat request needs these for its max_tokens to count.

    @property
    def urls(self) -> tuple[str, ...]:
        return (self.url, *self.others)

    def for_streams(self, first: int, step: int) -> "Target":
        """Returns the target of a process whose streams are first, first + step, and so on."""
        url, *others = (
            self.urls[(first + n * step) % len(self.urls)] for n in range(len(self.urls))
        )
        return msgspec.structs.replace(self, url=url, others=tuple(others))
