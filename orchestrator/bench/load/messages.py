"""What passes between the controller and a load process, and how it is framed."""

import itertools
import struct
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from msgspec import Struct

from orchestrator.bench.load.clumps import StreamStart
from orchestrator.spec.target import Target

GREETING = b"orch-load\n"  # login scripts may print before it
_LENGTH = struct.Struct(">I")


class Request(Struct, array_like=True, gc=False):
    """Its prompt is the `earlier` stretches of `Batch.corpus`, and then its own."""

    start: int
    end: int
    input_tokens: int
    output_tokens: int
    due: float = 0.0  # seconds into the batch
    earlier: tuple[tuple[int, int], ...] = ()
    reusable_tokens: int = 0  # So many begin a prompt that was sent before it.
    # A later turn of a conversation is sent so many seconds after the request before it has ended.
    pause: float | None = None


class Batch(Struct, tag=True):
    target: Target
    corpus: bytes  # already escaped for JSON
    before: str
    after: str
    requests: list[Request]
    concurrency: int
    has_messages: bool = False  # The corpus holds whole chat messages, and not only their text.

    @property
    def conversations(self) -> list[range]:
        """The indexes of the requests that one stream sends in turn."""
        starts = [n for n, request in enumerate(self.requests) if request.pause is None]
        return list(itertools.starmap(range, itertools.pairwise([*starts, len(self.requests)])))


class Go(Struct, tag=True):
    pass


class Abort(Struct, tag=True):
    pass


class FirstChunks(Struct, array_like=True, frozen=True, gc=False):
    """How an answer's stream began, from which `first_tokens.py` counts the first tokens."""

    later_chunks: int = 0  # after the first that had text
    together: int = 0  # So many of those arrived together with the first.
    text: str = ""  # of the first. It is empty if the counts leave no room for several tokens.
    repeats: int = 0  # That text is the second chunk's so many times, as "!!!!" is "!" four times.
    blank_tokens: int = 0  # the chunks with no text before it, except one that names the role
    counted: int = 0  # the tokens so far, if the server counts them in each chunk unasked


class Outcome(Struct, array_like=True, gc=False):
    """Times are on the monotonic clock, which all processes on a machine share."""

    sent: float = 0.0
    first: float = 0.0
    last: float = 0.0
    ended: float = 0.0
    input_tokens: int = 0  # as the server counted them
    output_tokens: int = 0
    failure: str = ""  # the cause; empty for a success
    is_blank: bool = False  # no chunk had text
    start: StreamStart = "even"
    cached_tokens: int | None = None  # None if the server did not say
    waited: float = 0.0  # for a free stream, after it was due
    was_resent: bool = False
    opening: FirstChunks = FirstChunks()
    first_tokens: int = 1  # So many had arrived by `first`. The controller sets it.


NOT_SENT = Outcome(failure="not sent")
# The causes of failure of a request that the server would not have ended by itself.
HANG_CAUSES = frozenset({"stall", "no text", "endless"})


class Hello(Struct, tag=True):
    cores: int  # that the load process may run on


class Connected(Struct, tag=True):
    pass


class ProgressUpdate(Struct, tag=True):
    finished: int
    seconds: float  # since the load began
    gaps: bytes  # float32 seconds between chunks, of the requests that succeeded since the last


class Report(Struct, tag=True):
    outcomes: list[Outcome]  # one for each request, in order
    examples: dict[str, str]  # the first message for each cause of failure
    simulated: bool
    to_unix: float  # adding this to a monotonic time gives the Unix time
    cpu_seconds: float
    seconds: float
    mean_lag: float  # how late its event loop ran
    max_lag: float


def encode_message(message: Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    # srun passes nothing on until a line ends.
    return _LENGTH.pack(len(body) + 1) + body + b"\n"


def read_messages(receive: Callable[[], bytes], kinds: Any, buffer: bytearray) -> Iterator[Any]:
    """Messages until `receive` returns nothing. What was no message is left in `buffer`."""
    while True:
        end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0] if len(buffer) >= _LENGTH.size else -1
        if 0 <= end <= len(buffer):
            message = msgspec.msgpack.decode(buffer[_LENGTH.size : end - 1], type=kinds)
            del buffer[:end]
            yield message
        elif data := receive():
            buffer += data
        else:
            return
