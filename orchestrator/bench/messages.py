"""What passes between the controller and a load process."""

from msgspec import Struct


class Target(Struct, frozen=True):
    url: str
    model: str
    stall_timeout: float


class Request(Struct, array_like=True, gc=False):
    """Its prompt is `Batch.corpus[start:end]`."""

    start: int
    end: int
    input_tokens: int
    output_tokens: int


class Batch(Struct, tag=True):
    target: Target
    corpus: bytes  # needs no escaping in JSON
    before: str
    after: str
    requests: list[Request]
    concurrency: int


class Abort(Struct, tag=True):
    pass


class Outcome(Struct, array_like=True, gc=False):
    """Times are on the monotonic clock, which all processes on a machine share."""

    sent: float = 0.0
    first: float = 0.0
    last: float = 0.0
    ended: float = 0.0
    input_tokens: int = 0  # as the server counted them
    output_tokens: int = 0
    failure: str = ""  # the cause; empty for a success


class Progress(Struct, tag=True):
    finished: int


class Report(Struct, tag=True):
    outcomes: list[Outcome]  # one for each request, in order
    gaps: bytes  # float32 seconds between the chunks of successful requests
    examples: dict[str, str]  # the first message for each cause of failure
    simulated: bool
