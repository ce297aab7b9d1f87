"""The messages between the controller and a load process, and their encoding on the pipe.

A load process starts with `Hello`. For each `Batch` it connects and replies `Connected`. After `Go`
it sends a `ProgressUpdate` several times a second, and a `Report` when it ends or gets `Abort`.
"""

import itertools
import struct
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from msgspec import Struct

from orchestrator.bench.load.clumps import StreamStart
from orchestrator.spec.target import Target

# A load process prints this before its first message, since login scripts may print before it.
GREETING = b"orch-load\n"
_LENGTH = struct.Struct(">I")


class Request(Struct, array_like=True, gc=False):
    """One request to send. Its prompt is given as spans of the batch's shared text, `corpus`.

    The prompt is the `earlier` spans, followed by the span from `start` to `end`.
    """

    start: int
    end: int
    input_tokens: int
    output_tokens: int
    due: float = 0.0  # When to send the request, in seconds from the start of the batch.
    earlier: tuple[tuple[int, int], ...] = ()
    reusable_tokens: int = 0  # How many of the prompt's first tokens an earlier prompt also had.
    # For a later turn of a conversation, the seconds to wait after the previous turn has ended.
    pause: float | None = None


class Batch(Struct, tag=True):
    """A list of requests for a load process to send, with at most `concurrency` in flight."""

    target: Target
    corpus: bytes  # The text that the prompts are cut from, already escaped for JSON.
    before: str  # This text goes before each prompt of the completions endpoint.
    after: str  # This text goes after each such prompt.
    requests: list[Request]
    concurrency: int
    has_messages: bool = False  # True if the corpus holds whole chat messages, not only their text.

    @property
    def conversations(self) -> list[range]:
        """The request indexes of each conversation. A single-turn request is a range of one."""
        starts = [index for index, request in enumerate(self.requests) if request.pause is None]
        bounds = itertools.pairwise([*starts, len(self.requests)])
        return [range(start, end) for start, end in bounds]


class Go(Struct, tag=True):
    """Tells a load process, whose connections are open, to start sending its requests."""


class Abort(Struct, tag=True):
    """Tells a load process to stop sending, and to report the requests that have finished."""


class FirstChunks(Struct, array_like=True, frozen=True, gc=False):
    """Facts about a streamed answer's first chunks, used to count the tokens in the very first."""

    later_chunks: int = 0  # The number of chunks after the first that had text.
    together: int = 0  # How many of those later chunks arrived together with the first.
    text: str = ""  # The first chunk's text. It is left empty if every chunk had one token.
    # How many times the first chunk repeats the second one's text, as "!!!!" is "!" four times.
    repeats: int = 0
    blank_tokens: int = 0  # Chunks with no text before the first, except one that names the role.
    counted: int = 0  # The server's token count in the first chunk, if it sends one in each chunk.


class Outcome(Struct, array_like=True, gc=False):
    """The timing, token counts and any failure of one request.

    Times are seconds on the monotonic clock, which all the processes on one machine share.
    """

    sent: float = 0.0
    first: float = 0.0  # When the first token arrived.
    last: float = 0.0  # When the last token arrived.
    ended: float = 0.0
    input_tokens: int = 0  # Both counts are the server's own.
    output_tokens: int = 0
    failure: str = ""  # The cause of the failure, or "" for a success.
    is_blank: bool = False  # True if no chunk had any text.
    start: StreamStart = "even"
    cached_tokens: int | None = None  # None if the server did not report them.
    waited: float = 0.0  # The seconds that the request waited for a free stream after it was due.
    was_resent: bool = False
    opening: FirstChunks = FirstChunks()
    first_tokens: int = 1  # How many tokens had arrived by `first`. The controller fills this in.


NOT_SENT = Outcome(failure="not sent")
# A request that fails for one of these causes would never have been ended by the server.
HANG_CAUSES = frozenset({"stall", "no text", "endless"})


class Hello(Struct, tag=True):
    """A load process's first message, with the number of CPU cores that it may run on."""

    cores: int


class Connected(Struct, tag=True):
    """Says that a load process has opened its connections, and waits for `Go`."""


class ProgressUpdate(Struct, tag=True):
    """Says how many requests a load process has finished, and in how many seconds."""

    finished: int
    seconds: float
    # The float32 seconds between chunks, of the requests that succeeded since the last update.
    gaps: bytes


class Report(Struct, tag=True):
    """A load process's result for one batch: each request's outcome, and how busy it was."""

    outcomes: list[Outcome]  # There is one for each request, in the batch's order.
    examples: dict[str, str]  # The first error message for each cause of failure.
    simulated: bool
    to_unix: float  # Adding this to a monotonic time gives the Unix time.
    cpu_seconds: float
    seconds: float
    mean_lag: float  # The seconds by which the event loop's timers fired late.
    max_lag: float


def encode_message(message: Struct) -> bytes:
    """Return the bytes to write for a message: its length, its msgpack form and a newline."""
    # The newline is there because srun passes nothing on until a line ends.
    body = msgspec.msgpack.encode(message) + b"\n"
    return _LENGTH.pack(len(body)) + body


def read_messages(receive: Callable[[], bytes], kinds: Any, buffer: bytearray) -> Iterator[Any]:
    """Yield messages of the types `kinds` from the bytes of `receive`, until it returns b"".

    `buffer` holds the bytes that have been received and not yet decoded.
    """
    while True:
        if end := _end_of_first_message(buffer):
            message = msgspec.msgpack.decode(buffer[_LENGTH.size : end - 1], type=kinds)
            del buffer[:end]
            yield message
        elif data := receive():
            buffer += data
        else:
            return


def _end_of_first_message(buffer: bytearray) -> int | None:
    """Return the offset where the buffer's first message ends, or None if it is incomplete."""
    if len(buffer) < _LENGTH.size:
        return None
    end: int = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
    return end if end <= len(buffer) else None
