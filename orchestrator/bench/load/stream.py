"""Reads one streamed completion, and times its chunks."""

import operator
from array import array
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from orchestrator.bench.load import token_pattern
from orchestrator.bench.load.clumps import classify_start, count_chunks_with_first
from orchestrator.bench.load.messages import FirstChunks, Outcome

MAX_EVENT_BYTES = 1 << 24
QUEUE_ALLOWANCE = 6  # times the stall timeout, for the first text
BLANK_SECONDS = 30  # for which an answer may begin with chunks that have no text
_FEW_BLANKS = 8  # such as the chunk that only names the role
_LEARNING_AT = frozenset(2 * 8**power for power in range(5))
_OVERSHOOT = 16  # a speculative step may end past the limit
_BROKEN_OFF = ("abort", "aborted", "error")

_Count = Annotated[int, Meta(ge=0, lt=1 << 32)]


class _Delta(Struct, gc=False):
    role: Any = None
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _PromptDetails(Struct, gc=False):
    cached_tokens: _Count | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Event(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    message: Any = None  # SGLang and vLLM also send errors as the whole event


_decode = msgspec.json.Decoder(_Event).decode


def length_failure(tokens: int, wanted: int) -> tuple[str, str] | None:
    """Return the cause of failure and its detail, if an answer is not as long as was asked for."""
    if tokens < wanted:
        return "too few tokens", f"{tokens} of {wanted} arrived"
    if tokens > _most_tokens(wanted):
        return "too many tokens", f"{tokens} were counted, and {wanted} asked for"
    return None


def _most_tokens(wanted: int) -> float:
    return wanted * 1.1 + _OVERSHOOT


class Stream:
    def __init__(self, wanted: int, sent: float) -> None:
        self.wanted, self.sent = wanted, sent
        self.times = array("d")  # of each token's chunk, from the first that has text
        self.gaps = array("f")  # between those, once it has finished
        # What this matches needs no `feed`. It is enough to add its time to `times`.
        self.is_token: token_pattern.Recogniser = token_pattern.nothing
        self.parsed_tokens = 0
        self.first_blank = self.last_parsed = 0.0
        self.blanks = 0  # chunks before the first with text
        self.blank_tokens = 0  # those of them that did not name the role
        self.first_text = self.second_text = ""
        self.first_count = 0  # the server's count of tokens in the first chunk with text, if any
        self.last_blank_run = range(0)  # the places in `times` of the latest chunks with no text
        self.usage: _Usage | None = None
        self.failure = self.detail = ""
        self.done = self.after_cr = False
        self.line = bytearray()  # the part of a line that has arrived
        self.data = bytearray()  # the data lines of an event that has not ended

    @property
    def first(self) -> float:
        """When the first text came, or 0."""
        return self.times[0] if self.times else 0.0

    @property
    def last(self) -> float:
        return max(self.times[-1], self.last_parsed) if self.times else self.last_parsed

    @property
    def _last_text(self) -> float:
        blanks = self.last_blank_run
        return self.times[blanks.start - 1 if blanks.stop == len(self.times) else -1]

    def feed(self, piece: bytes, now: float) -> None:
        # Nearly always, a piece is exactly one event.
        if piece[-3:] == b"}\n\n" and piece[:5] == b"data:" and not (self.line or self.data):
            try:
                event = _decode(piece[5:])
            except ValueError:
                pass
            else:
                self.after_cr = False
                if self._on_event(event, now):
                    self._learn_from(piece)
                return None
        return self._feed_lines(piece, now)

    def fail(self, cause: str, detail: str) -> None:
        if not self.failure:
            self.failure, self.detail = cause, detail[:300]

    def fail_if_hung(self, now: float, stall_timeout: float) -> None:
        """Fails a stream that has stalled, sends only empty chunks, or runs past max_tokens."""
        chunks, patience = self.blanks + len(self.times), QUEUE_ALLOWANCE * stall_timeout
        blank_seconds = min(BLANK_SECONDS, stall_timeout)
        if chunks > _most_tokens(self.wanted):
            self.fail(
                "endless", f"it was still going after {chunks} chunks, for {self.wanted} tokens"
            )
        elif self.first and now - self.last > stall_timeout:
            self.fail("stall", f"no chunk for {stall_timeout:g} s")
        elif now - (self._last_text if self.times else self.sent) > patience:
            self.fail("stall", f"no text for {patience:g} s")
        elif (
            not self.first and self.blanks > _FEW_BLANKS and now - self.first_blank > blank_seconds
        ):
            self.fail("no text", f"{self.blanks} chunks in {blank_seconds:g} s were all empty")

    def finish(self, now: float, *, is_whole: bool) -> Outcome:
        """`is_whole` says that the HTTP response had a proper end."""
        if self.line or self.data:
            self._feed_lines(b"\n\n" if is_whole else b"", now)
        self.gaps = array("f", map(operator.sub, self.times[1:], self.times))
        usage = self.usage or _Usage()
        tokens = usage.completion_tokens
        if not (self.done or is_whole):
            self.fail("cut stream", "the connection closed in mid-stream")
        elif tokens is None and not self.done:
            self.fail("cut stream", "the response ended with neither usage nor [DONE]")
        elif tokens is None:
            self.fail("missing usage", "the stream ended with no token count")
        elif failure := length_failure(tokens if self.last else 0, self.wanted):
            self.fail(*failure)
        return Outcome(
            self.sent,
            # Special tokens have no text, and under ignore_eos a whole reply may be made of them.
            self.first or self.first_blank,
            self.last,
            now,
            usage.prompt_tokens or 0,
            tokens or 0,
            self.failure,
            is_blank=not self.first,
            start=classify_start(self.first - self.sent, self.gaps, (tokens or 0) - self.blanks)
            if self.first
            else "even",
            cached_tokens=(usage.prompt_tokens_details or _PromptDetails()).cached_tokens,
            opening=FirstChunks() if self.failure else self._opening(tokens or 0),
        )

    def _opening(self, tokens: int) -> FirstChunks:
        later_chunks, together = len(self.gaps), count_chunks_with_first(self.gaps)
        if tokens <= later_chunks + 1:  # Each chunk had one token.
            return FirstChunks(later_chunks, together)
        text, second = self.first_text, self.second_text
        repeats = len(text) // len(second) if second and not text.replace(second, "") else 0
        return FirstChunks(
            later_chunks, together, text, repeats, self.blank_tokens, self.first_count
        )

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

    def _on_event(self, event: _Event, now: float) -> bool:
        """Returns whether it was a token with text, and had no other news."""
        is_plain = False
        if choices := event.choices:
            choice, delta = choices[0], choices[0].delta
            text = choice.text or (
                delta and (delta.content or delta.reasoning_content or delta.reasoning)
            )
            if text:
                if not self.second_text:
                    self._keep_early_text(text, event.usage)
                self.times.append(now)
            elif not (self.times and choice.finish_reason):  # a bare finish carries no token
                self._on_blank(now, names_role=bool(delta and delta.role))
            self.last_parsed, is_plain = now, bool(text) and not choice.finish_reason
            if choice.finish_reason in _BROKEN_OFF:
                self.fail("aborted", f"the finish reason is {choice.finish_reason}")
        if event.usage:
            self.usage = event.usage
        if error := event.error or event.message:
            self.fail(
                "error event", str(error.get("message", error) if type(error) is dict else error)
            )
        return is_plain and event.usage is event.error is event.message is None

    def _keep_early_text(self, text: str, usage: _Usage | None) -> None:
        if self.first_text:
            self.second_text = text
        else:
            self.first_text = text
            self.first_count = (usage.completion_tokens or 0) if usage else 0

    def _on_blank(self, now: float, *, names_role: bool) -> None:
        if not self.times:
            self.first_blank, self.blanks = self.first_blank or now, self.blanks + 1
            if not names_role:
                self.blank_tokens += 1
            return
        run, place = self.last_blank_run, len(self.times)
        self.last_blank_run = range(run.start if run.stop == place else place, place + 1)
        self.times.append(now)

    def _learn_from(self, event: bytes) -> None:
        """Rebuilds the pattern for token events now and then, since their shape may change."""
        self.parsed_tokens += 1
        # Ever more seldom, for the sake of a server whose events are never alike.
        if self.parsed_tokens in _LEARNING_AT:
            self.is_token = token_pattern.recogniser_like(event)
