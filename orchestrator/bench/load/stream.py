"""Parses the server-sent events of one streamed completion, and times its tokens."""

import operator
from array import array
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from orchestrator.bench.load import token_pattern
from orchestrator.bench.load.clumps import StreamStart, classify_start, count_chunks_with_first
from orchestrator.bench.load.messages import FirstChunks, Outcome

MAX_EVENT_BYTES = 1 << 24
# A request may be queued, so its first text may take this many times the stall timeout.
QUEUE_ALLOWANCE = 6
BLANK_SECONDS = 30  # An answer may begin with chunks that have no text for this long.
_NORMAL_BLANKS = 8  # A few chunks with no text are normal, such as one that only names the role.
_EXTRA_TOKENS = 16  # A step of speculative decoding may end this far past max_tokens.
_ABORTED_FINISH_REASONS = ("abort", "aborted", "error")
# The pattern for token events is rebuilt after this many parsed tokens, since their shape may
# change. It is rebuilt ever more seldom, for the sake of a server whose events are never alike.
_REBUILD_PATTERN_AT = frozenset({2, 16, 128, 1024, 8192})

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
    message: Any = None  # SGLang and vLLM may also send an error as the whole event.


_decode_event = msgspec.json.Decoder(_Event).decode


def length_failure(tokens: int, wanted: int) -> tuple[str, str] | None:
    """Return a cause of failure and its detail if an answer has the wrong length, or else None."""
    if tokens < wanted:
        return "too few tokens", f"{tokens} of {wanted} arrived"
    if tokens > _max_tolerated_tokens(wanted):
        return "too many tokens", f"{tokens} were counted, and {wanted} asked for"
    return None


def _max_tolerated_tokens(wanted: int) -> float:
    return wanted * 1.1 + _EXTRA_TOKENS


class Stream:
    """The answer to one streaming request, which asked for `wanted` tokens at the time `sent`.

    The caller passes each piece of the response's body to `feed`, and then calls `finish`.
    """

    def __init__(self, wanted: int, sent: float) -> None:
        self.wanted = wanted
        self.sent = sent
        self.times = array("d")  # When each token's chunk arrived, from the first that had text.
        self.gaps = array("f")  # The seconds between those times. `finish` fills this in.
        # A chunk that this matches needs no `feed`: the caller only adds its time to `times`.
        self.is_token: token_pattern.Matcher = token_pattern.match_nothing
        self.failure = ""
        self.detail = ""
        self.done = False  # True once [DONE] has arrived.
        self._usage: _Usage | None = None
        self._parsed_tokens = 0
        self._last_parsed_time = 0.0

        # A blank is a chunk with no text. The first three fields are about the leading blanks.
        self._first_blank_time = 0.0
        self._leading_blanks = 0
        self._leading_blank_tokens = 0  # This leaves out a blank that names the role.
        self._latest_blanks = range(0)  # The indexes in `times` of the latest run of blanks.

        self._first_text = ""
        self._second_text = ""
        self._first_count = 0  # The server's token count in the first chunk with text, if any.

        self._line = bytearray()  # The part of a line that has arrived.
        self._data = bytearray()  # The data lines of an event that has not ended yet.
        self._is_after_cr = False

    @property
    def first(self) -> float:
        """The time at which the first text arrived, or 0 if none has."""
        return self.times[0] if self.times else 0.0

    @property
    def last(self) -> float:
        """The time at which the latest chunk of the answer arrived, or 0 if none has."""
        if not self.times:
            return self._last_parsed_time
        return max(self.times[-1], self._last_parsed_time)

    def feed(self, piece: bytes, now: float) -> None:
        """Parse the next piece of the response's body, which arrived at the time `now`."""
        # Nearly always a piece is exactly one event, which needs no splitting into lines.
        if piece[-3:] == b"}\n\n" and piece[:5] == b"data:" and not (self._line or self._data):
            try:
                event = _decode_event(piece[5:])
            except ValueError:
                pass
            else:
                self._is_after_cr = False
                if self._on_event(event, now):
                    self._learn_token_pattern(piece)
                return
        self._feed_lines(piece, now)

    def fail(self, cause: str, detail: str) -> None:
        """Mark the request as failed. Only its first failure is kept."""
        if not self.failure:
            self.failure = cause
            self.detail = detail[:300]

    def fail_if_hung(self, now: float, stall_timeout: float) -> None:
        """Fail the request if it has stalled, sends only empty chunks, or runs past max_tokens."""
        chunks = self._leading_blanks + len(self.times)
        text_timeout = QUEUE_ALLOWANCE * stall_timeout
        blank_timeout = min(BLANK_SECONDS, stall_timeout)
        has_only_blanks = not self.first and self._leading_blanks > _NORMAL_BLANKS
        if chunks > _max_tolerated_tokens(self.wanted):
            detail = f"it was still going after {chunks} chunks, for {self.wanted} tokens"
            self.fail("endless", detail)
        elif self.first and now - self.last > stall_timeout:
            self.fail("stall", f"no chunk for {stall_timeout:g} s")
        elif now - self._last_text_time() > text_timeout:
            self.fail("stall", f"no text for {text_timeout:g} s")
        elif has_only_blanks and now - self._first_blank_time > blank_timeout:
            self.fail("no text", f"{chunks} chunks in {blank_timeout:g} s were all empty")

    def finish(self, now: float, *, is_whole: bool) -> Outcome:
        """Return the request's outcome. `is_whole` means that the HTTP response ended properly."""
        if is_whole and (self._line or self._data):
            self._feed_lines(b"\n\n", now)
        self.gaps = array("f", map(operator.sub, self.times[1:], self.times))
        usage = self._usage or _Usage()
        self._check_ending(usage.completion_tokens, is_whole=is_whole)
        tokens = usage.completion_tokens or 0
        start: StreamStart = "even"
        if self.first:
            start = classify_start(self.first - self.sent, self.gaps, tokens - self._leading_blanks)
        return Outcome(
            sent=self.sent,
            # Special tokens have no text, and under ignore_eos a whole reply may be made of them.
            first=self.first or self._first_blank_time,
            last=self.last,
            ended=now,
            input_tokens=usage.prompt_tokens or 0,
            output_tokens=tokens,
            failure=self.failure,
            is_blank=not self.first,
            start=start,
            cached_tokens=(usage.prompt_tokens_details or _PromptDetails()).cached_tokens,
            opening=FirstChunks() if self.failure else self._first_chunks(tokens),
        )

    def _check_ending(self, tokens: int | None, *, is_whole: bool) -> None:
        """Fail the request if its answer was cut off, had no token count, or had a wrong length."""
        if not (self.done or is_whole):
            self.fail("cut stream", "the connection closed in mid-stream")
        elif tokens is None and not self.done:
            self.fail("cut stream", "the response ended with neither usage nor [DONE]")
        elif tokens is None:
            self.fail("missing usage", "the stream ended with no token count")
        elif failure := length_failure(tokens if self.last else 0, self.wanted):
            self.fail(*failure)

    def _last_text_time(self) -> float:
        """Return when text last arrived, or when the request was sent if no text has arrived."""
        if not self.times:
            return self.sent
        if self._latest_blanks.stop == len(self.times):
            return self.times[self._latest_blanks.start - 1]
        return self.times[-1]

    def _first_chunks(self, tokens: int) -> FirstChunks:
        later_chunks = len(self.gaps)
        together = count_chunks_with_first(self.gaps)
        if tokens <= later_chunks + 1:  # Each chunk had one token.
            return FirstChunks(later_chunks, together)
        first, second = self._first_text, self._second_text
        only_repeats_second = second and not first.replace(second, "")
        repeats = len(first) // len(second) if only_repeats_second else 0
        return FirstChunks(
            later_chunks, together, first, repeats, self._leading_blank_tokens, self._first_count
        )

    def _feed_lines(self, piece: bytes, now: float) -> None:
        """Parse a piece of the body that may begin or end anywhere, even between CR and LF."""
        if not piece:
            return
        ends_with_cr = piece.endswith(b"\r")
        if self._is_after_cr:
            piece = piece.removeprefix(b"\n")
        self._is_after_cr = ends_with_cr
        for part in piece.splitlines(keepends=True):
            self._line += part.rstrip(b"\r\n")
            if part.endswith((b"\r", b"\n")):
                self._on_line(bytes(self._line), now)
                self._line.clear()
        if len(self._line) + len(self._data) > MAX_EVENT_BYTES:
            self.fail("bad event", f"an event is longer than {MAX_EVENT_BYTES >> 20} MiB")
            self._line.clear()
            self._data.clear()

    def _on_line(self, line: bytes, now: float) -> None:
        if line.startswith(b"data:"):
            self._data += line[5:] + b"\n"
        elif line.replace(b" ", b"") == b"event:error":
            self.fail("error event", "the server sent an event named error")
        elif not line:
            data = self._data.strip()
            self._data = bytearray()
            if data == b"[DONE]":
                self.done = True
            elif data:
                try:
                    self._on_event(_decode_event(data), now)
                except ValueError:
                    self.fail("bad event", data[:300].decode(errors="replace"))

    def _on_event(self, event: _Event, now: float) -> bool:
        """Record one server-sent event of an answer, and return whether it is an ordinary token.

        An ordinary token has text, and no usage, error or finish reason.
        """
        is_plain_token = False
        if event.choices:
            is_plain_token = self._on_choice(event.choices[0], event.usage, now)
        if event.usage:
            self._usage = event.usage
        if error := event.error or event.message:
            message = error.get("message", error) if isinstance(error, dict) else error
            self.fail("error event", str(message))
        return (
            is_plain_token and event.usage is None and event.error is None and event.message is None
        )

    def _on_choice(self, choice: _Choice, usage: _Usage | None, now: float) -> bool:
        """Record the token in a streamed event's `choices[0]`.

        Return True if it has text and does not end the answer.
        """
        text = choice.text
        delta = choice.delta
        if delta and not text:
            text = delta.content or delta.reasoning_content or delta.reasoning
        if text:
            if not self._second_text:
                self._keep_early_text(text, usage)
            self.times.append(now)
        elif not (self.times and choice.finish_reason):  # A bare finish reason is not a token.
            self._on_blank(now, names_role=bool(delta and delta.role))
        self._last_parsed_time = now
        if choice.finish_reason in _ABORTED_FINISH_REASONS:
            self.fail("aborted", f"the finish reason is {choice.finish_reason}")
        return bool(text) and not choice.finish_reason

    def _keep_early_text(self, text: str, usage: _Usage | None) -> None:
        if self._first_text:
            self._second_text = text
            return
        self._first_text = text
        if usage:
            self._first_count = usage.completion_tokens or 0

    def _on_blank(self, now: float, *, names_role: bool) -> None:
        """Record a chunk with no text. Once text has arrived, such a chunk is timed as a token."""
        if not self.times:
            self._first_blank_time = self._first_blank_time or now
            self._leading_blanks += 1
            if not names_role:
                self._leading_blank_tokens += 1
            return
        index = len(self.times)
        continues_run = self._latest_blanks.stop == index
        self._latest_blanks = range(
            self._latest_blanks.start if continues_run else index, index + 1
        )
        self.times.append(now)

    def _learn_token_pattern(self, event: bytes) -> None:
        self._parsed_tokens += 1
        if self._parsed_tokens in _REBUILD_PATTERN_AT:
            self.is_token = token_pattern.matcher_for(event)
