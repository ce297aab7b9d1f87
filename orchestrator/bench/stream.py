"""Reads one streamed completion, and times its chunks. `feed` is the hot path of a sweep."""

from array import array
from typing import Any

import msgspec
from msgspec import Struct

from orchestrator.bench.messages import Outcome

MAX_EVENT_BYTES = 1 << 24
_OVERSHOOT = 16  # a speculative step may end past the limit
_BROKEN_OFF = ("abort", "error")


class _Delta(Struct, gc=False):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Event(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    message: Any = None  # SGLang and vLLM also send errors as the whole event


_decode = msgspec.json.Decoder(_Event).decode


class Stream:
    __slots__ = (
        "after_cr", "data", "detail", "done", "failure", "first", "first_empty", "gaps", "last",
        "line", "sent", "usage", "wanted",
    )  # fmt: skip

    def __init__(self, wanted: int, sent: float) -> None:
        self.wanted, self.sent = wanted, sent
        self.first = self.first_empty = self.last = 0.0
        self.gaps = array("f")
        self.usage: _Usage | None = None
        self.failure = self.detail = ""
        self.done = self.after_cr = False
        self.line = bytearray()  # the part of a line that has arrived
        self.data = bytearray()  # the data lines of an event that has not ended

    def feed(self, piece: bytes, now: float) -> None:
        # Nearly always, a piece is exactly one event.
        if piece[-3:] == b"}\n\n" and piece[:5] == b"data:" and not (self.line or self.data):
            try:
                event = _decode(piece[5:])
            except ValueError:
                pass
            else:
                self.after_cr = False
                return self._on_event(event, now)
        return self._feed_lines(piece, now)

    def fail(self, cause: str, detail: str) -> None:
        if not self.failure:
            self.failure, self.detail = cause, detail[:300]

    def finish(self, now: float, *, is_whole: bool) -> Outcome:
        """`is_whole` says that the HTTP response had a proper end."""
        if self.line or self.data:
            self._feed_lines(b"\n\n" if is_whole else b"", now)
        usage = self.usage or _Usage()
        tokens = usage.completion_tokens
        if not (self.done or is_whole):
            self.fail("cut stream", "the connection closed in mid-stream")
        elif tokens is None and not self.done:
            self.fail("cut stream", "the response ended with neither usage nor [DONE]")
        elif tokens is None:
            self.fail("missing usage", "the stream ended with no token count")
        elif tokens < self.wanted or not self.last:
            self.fail("too few tokens", f"{tokens if self.last else 0} of {self.wanted} arrived")
        elif tokens > self.wanted * 1.1 + _OVERSHOOT:
            self.fail("too many tokens", f"{tokens} were counted, and {self.wanted} asked for")
        # Special tokens have no text, and under ignore_eos a whole reply may be made of them.
        first = self.first or self.first_empty
        prompt_tokens = usage.prompt_tokens or 0
        counts = (prompt_tokens, tokens or 0)
        return Outcome(self.sent, first, self.last, now, *counts, self.failure, not self.first)

    def _feed_lines(self, piece: bytes, now: float) -> None:
        if not piece:
            return
        skip_lf, self.after_cr = self.after_cr, piece[-1:] == b"\r"
        for part in (piece.removeprefix(b"\n") if skip_lf else piece).splitlines(keepends=True):
            self.line += part.rstrip(b"\r\n")
            if part[-1:] in b"\r\n":
                self._on_line(bytes(self.line), now)
                self.line.clear()
        if len(self.line) + len(self.data) > MAX_EVENT_BYTES:
            self.fail("bad event", f"an event is longer than {MAX_EVENT_BYTES >> 20} MiB")
            self.line, self.data = bytearray(), bytearray()

    def _on_line(self, line: bytes, now: float) -> None:
        if line.startswith(b"data:"):
            self.data += line[5:] + b"\n"
        elif line.replace(b" ", b"") == b"event:error":
            self.fail("error event", "the server sent an event named error")
        elif not line:
            data, self.data = self.data.strip(), bytearray()
            if data == b"[DONE]":
                self.done = True
            elif data:
                try:
                    self._on_event(_decode(data), now)
                except ValueError:
                    self.fail("bad event", data[:300].decode(errors="replace"))

    def _on_event(self, event: _Event, now: float) -> None:
        if choices := event.choices:
            choice = choices[0]
            delta = choice.delta
            has_text = choice.text or (
                delta and (delta.content or delta.reasoning_content or delta.reasoning)
            )
            if not self.first:
                self.first = now if has_text else 0.0
                self.first_empty = self.first_empty or now
            elif has_text or not choice.finish_reason:  # a bare finish carries no token
                self.gaps.append(now - self.last)
            self.last = now
            if choice.finish_reason in _BROKEN_OFF:
                self.fail("aborted", f"the finish reason is {choice.finish_reason}")
        if event.usage:
            self.usage = event.usage
        if error := event.error or event.message:
            self.fail(
                "error event", str(error.get("message", error) if type(error) is dict else error)
            )
