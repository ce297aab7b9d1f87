"""The server that a benchmark or a check of answers sends its requests to."""

import msgspec
from msgspec import Struct


class Target(Struct, frozen=True):
    """An OpenAI-style server, with the settings that a client needs to send it requests."""

    url: str
    model: str
    api_key: str | None = None
    is_chat: bool = False  # Requests go to the chat endpoint instead of the completions endpoint.
    stall_timeout: float = 300  # The seconds between two chunks after which a request fails.
    keeps_alive: bool = True  # A connection is reused for the next request.
    others: tuple[str, ...] = ()  # The URLs of further front ends to the same workers.
    chat_fields: dict[str, int] = {}  # Fields that a chat request needs for max_tokens to apply.

    @property
    def urls(self) -> tuple[str, ...]:
        return (self.url, *self.others)

    def for_streams(self, first: int, step: int) -> "Target":
        """Return a copy whose URLs are ordered for request streams first, first + step, and so on.

        A stream is one simulated user, and streams take the front ends' URLs in turn. A client
        process that runs only some of the streams uses this order, so that all processes together
        still spread their traffic evenly.
        """
        count = len(self.urls)
        url, *others = (self.urls[(first + index * step) % count] for index in range(count))
        return msgspec.structs.replace(self, url=url, others=tuple(others))
