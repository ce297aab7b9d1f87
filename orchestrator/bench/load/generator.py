"""The controller's side of the load generator: it spreads a batch over load processes."""

import math
import queue
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol, Self

import msgspec

from orchestrator.bench.load.gaps import GapHistogram
from orchestrator.bench.load.messages import (
    GREETING,
    NOT_SENT,
    Abort,
    Batch,
    Connected,
    Go,
    Hello,
    Outcome,
    ProgressUpdate,
    Report,
    encode_message,
    read_messages,
)
from orchestrator.progress.tasks import TaskGroup
from orchestrator.spec.diagnostics import RunError

MODULE = "orchestrator.bench.load.process"
STREAMS_TO_A_PROCESS = 2048
COMFORTABLE_CPU = 0.5  # of a core, for each process
SILENCE_SECONDS = 3600

_Reply = Hello | Connected | ProgressUpdate | Report
# It gets the count of finished requests and the seconds that they took. False aborts the load.
ShouldContinue = Callable[[int, float], bool]


class LoadLostError(RunError):
    """A load process ended, or its connection did."""


class Pipe(Protocol):
    """The input and the output of a process that runs MODULE, here or on a node."""

    def send(self, data: bytes, timeout: float) -> None: ...

    def receive(self, timeout: float) -> bytes: ...

    def close(self) -> None: ...


@dataclass
class Measurement:
    batch: Batch
    outcomes: list[Outcome]
    gaps: GapHistogram = field(default_factory=GapHistogram)
    reports: list[Report] = field(default_factory=list)  # one for each process

    @classmethod
    def unsent(cls, batch: Batch) -> Self:
        return cls(batch, [NOT_SENT] * len(batch.requests))

    @property
    def examples(self) -> dict[str, str]:
        return {cause: text for report in self.reports for cause, text in report.examples.items()}

    @property
    def cores_used(self) -> list[float]:
        return [report.cpu_seconds / report.seconds for report in self.reports]


def choose_process_count(concurrency: int, warmup: Measurement | None, cores: int) -> int:
    """The count is guessed from the streams, and raised if the warm-up needed more CPU."""
    by_cpu = sum(warmup.cores_used) / COMFORTABLE_CPU if warmup else 0
    return max(min(math.ceil(max(concurrency / STREAMS_TO_A_PROCESS, by_cpu)), cores), 1)


class LoadGenerator:
    def __init__(self, open_pipe: Callable[[], Pipe]) -> None:
        self._open_pipe = open_pipe
        self._pipes: list[Pipe] = []
        self._cores = 0
        self._tasks = TaskGroup()
        self._replies: queue.SimpleQueue[tuple[int, _Reply | str]] = queue.SimpleQueue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for pipe in self._pipes:
            pipe.close()

    @property
    def cores(self) -> int:
        """How many the machine that makes the load has."""
        self._start_processes(1)
        return self._cores

    def run(self, batch: Batch, processes: int, carry_on: ShouldContinue) -> Measurement:
        measurement = Measurement.unsent(batch)
        shares = self._hand_out(batch, min(processes, batch.concurrency, len(batch.conversations)))
        for _ in shares:
            self._next_reply()  # all connect before any sends
        self._tell_all(Go(), len(shares))
        finished, aborted = [0] * len(shares), False
        seconds = dict.fromkeys(range(len(shares)), 0.0)  # by each running process's own clock
        while len(measurement.reports) < len(shares):
            number, reply = self._next_reply()
            if isinstance(reply, Report):
                measurement.reports.append(reply)
                del seconds[number]
                for index, outcome in zip(shares[number], reply.outcomes, strict=True):
                    measurement.outcomes[index] = outcome
            elif isinstance(reply, ProgressUpdate):
                measurement.gaps.add(reply.gaps)
                finished[number], seconds[number] = reply.finished, reply.seconds
                if not aborted and not carry_on(sum(finished), min(seconds.values())):
                    aborted = True
                    self._tell_all(Abort(), len(shares))
        return measurement

    def _start_processes(self, count: int) -> None:
        new = range(len(self._pipes), count)
        for number in new:
            self._pipes.append(self._open_pipe())
            self._tasks.start(self._listen, number)
        for _ in new:
            if isinstance(hello := self._next_reply()[1], Hello):
                self._cores = hello.cores

    def _hand_out(self, batch: Batch, count: int) -> list[list[int]]:
        """Each process gets some of the streams, and their share of the requests, by index."""
        self._start_processes(count)
        shares: list[list[int]] = [[] for _ in range(count)]
        for number, turns in enumerate(batch.conversations):
            shares[number % batch.concurrency % count] += turns
        for number, share in enumerate(shares):
            requests = [batch.requests[index] for index in share]
            streams = len(range(number, batch.concurrency, count))
            target = batch.target.for_streams(number, count)
            own = msgspec.structs.replace(
                batch, target=target, requests=requests, concurrency=streams
            )
            self._tell(number, own)
        return shares

    def _tell_all(self, message: Go | Abort, count: int) -> None:
        for number in range(count):
            self._tell(number, message)

    def _tell(self, number: int, message: Batch | Go | Abort) -> None:
        try:
            self._pipes[number].send(encode_message(message), SILENCE_SECONDS)
        except OSError:
            while True:
                self._next_reply()  # raises, with what the process said as it ended

    def _next_reply(self) -> tuple[int, _Reply]:
        number, reply = self._replies.get()
        if isinstance(reply, str):
            raise LoadLostError.of(
                "load-generator",
                f"a load process ended: {reply or 'it said nothing'}",
                "Check the free memory there. A node needs orch too: see orch_python in the docs.",
            )
        return number, reply

    def _listen(self, number: int) -> None:
        pipe, buffer = self._pipes[number], bytearray()
        try:
            while GREETING not in buffer and (data := pipe.receive(SILENCE_SECONDS)):
                buffer += data
            buffer = buffer.partition(GREETING)[2] if GREETING in buffer else buffer
            for reply in read_messages(lambda: pipe.receive(SILENCE_SECONDS), _Reply, buffer):
                self._replies.put((number, reply))
        except (OSError, msgspec.DecodeError) as error:
            buffer += f" ({error})".encode()
        finally:
            self._replies.put((number, buffer[-500:].decode(errors="replace").strip()))
