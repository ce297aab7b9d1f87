"""The controller's side of the load generator, which spreads a batch over load processes."""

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
STREAMS_PER_PROCESS = 2048
CORES_PER_PROCESS = 0.5  # Enough processes are started that each needs only this much of a core.
SILENCE_SECONDS = 3600

_Reply = Hello | Connected | ProgressUpdate | Report
# This is called with the number of finished requests and the seconds so far. False stops the batch.
ShouldContinue = Callable[[int, float], bool]


class LoadLostError(RunError):
    """A load generator process exited unexpectedly, or the connection to it was lost."""


class Pipe(Protocol):
    """The stdin and stdout of a load process, which may run here or on a node."""

    def send(self, data: bytes, timeout: float) -> None: ...

    def receive(self, timeout: float) -> bytes: ...

    def close(self) -> None: ...


@dataclass
class Measurement:
    """The raw result of sending one batch: an outcome for each request, and the chunks' gaps."""

    batch: Batch
    outcomes: list[Outcome]
    gaps: GapHistogram = field(default_factory=GapHistogram)
    reports: list[Report] = field(default_factory=list)  # There is one for each load process.

    @classmethod
    def unsent(cls, batch: Batch) -> Self:
        """Return a measurement in which none of the batch's requests has been sent."""
        return cls(batch, [NOT_SENT] * len(batch.requests))

    @property
    def examples(self) -> dict[str, str]:
        """An example of the error message for each cause of failed requests."""
        return {cause: text for report in self.reports for cause, text in report.examples.items()}

    @property
    def cores_used(self) -> list[float]:
        """The fraction of a CPU core that each load process used."""
        return [report.cpu_seconds / report.seconds for report in self.reports]


def choose_process_count(concurrency: int, warmup: Measurement | None, cores: int) -> int:
    """Return how many load processes to use, from the concurrency and the warm-up's CPU use."""
    for_streams = concurrency / STREAMS_PER_PROCESS
    for_cpu = sum(warmup.cores_used) / CORES_PER_PROCESS if warmup else 0
    wanted = math.ceil(max(for_streams, for_cpu))
    return max(min(wanted, cores), 1)


class LoadGenerator:
    """Sends batches of requests through load processes, which `open_pipe` starts when needed."""

    def __init__(self, open_pipe: Callable[[], Pipe]) -> None:
        self._open_pipe = open_pipe
        self._pipes: list[Pipe] = []
        self._cores = 0
        self._tasks = TaskGroup()
        # Each item is a process's number and its message. A string is its output as it exited.
        self._replies: queue.SimpleQueue[tuple[int, _Reply | str]] = queue.SimpleQueue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for pipe in self._pipes:
            pipe.close()

    @property
    def cores(self) -> int:
        """The number of CPU cores on the machine where the load processes run."""
        self._start_processes(1)
        return self._cores

    def run(self, batch: Batch, processes: int, should_continue: ShouldContinue) -> Measurement:
        """Send a batch from at most `processes` load processes, and merge their results."""
        count = min(processes, batch.concurrency, len(batch.conversations))
        shares = self._distribute(batch, count)
        for _ in range(count):
            self._next_reply()  # Every process connects before any of them sends a request.
        self._tell_all(Go(), count)
        measurement = Measurement.unsent(batch)
        finished = [0] * count
        seconds_of_running = dict.fromkeys(range(count), 0.0)
        is_aborted = False
        while seconds_of_running:
            number, reply = self._next_reply()
            if isinstance(reply, Report):
                measurement.reports.append(reply)
                del seconds_of_running[number]
                for index, outcome in zip(shares[number], reply.outcomes, strict=True):
                    measurement.outcomes[index] = outcome
            elif isinstance(reply, ProgressUpdate):
                measurement.gaps.add(reply.gaps)
                finished[number] = reply.finished
                seconds_of_running[number] = reply.seconds
                seconds = min(seconds_of_running.values())
                if not is_aborted and not should_continue(sum(finished), seconds):
                    is_aborted = True
                    self._tell_all(Abort(), count)
        return measurement

    def _start_processes(self, count: int) -> None:
        """Start load processes until there are `count`, and wait for each new one's Hello."""
        new_numbers = range(len(self._pipes), count)
        for number in new_numbers:
            self._pipes.append(self._open_pipe())
            self._tasks.start(self._listen, number)
        for _ in new_numbers:
            _, reply = self._next_reply()
            if isinstance(reply, Hello):
                self._cores = reply.cores

    def _distribute(self, batch: Batch, count: int) -> list[list[int]]:
        """Send each of `count` load processes its share of a batch, and return the shares.

        A share is a list of request indexes. The batch's concurrency is divided evenly, and each
        process gets conversations in proportion.
        """
        self._start_processes(count)
        shares: list[list[int]] = [[] for _ in range(count)]
        for position, turns in enumerate(batch.conversations):
            stream = position % batch.concurrency
            shares[stream % count] += turns
        for number, share in enumerate(shares):
            part = msgspec.structs.replace(
                batch,
                target=batch.target.for_streams(number, count),
                requests=[batch.requests[index] for index in share],
                concurrency=len(range(number, batch.concurrency, count)),
            )
            self._tell(number, part)
        return shares

    def _tell_all(self, message: Go | Abort, count: int) -> None:
        for number in range(count):
            self._tell(number, message)

    def _tell(self, number: int, message: Batch | Go | Abort) -> None:
        try:
            self._pipes[number].send(encode_message(message), SILENCE_SECONDS)
        except OSError:
            # The process has exited. Reading on to its last output raises the error that says why.
            while True:
                self._next_reply()

    def _next_reply(self) -> tuple[int, _Reply]:
        """Wait for any process's next message, and return that process's number and the message."""
        number, reply = self._replies.get()
        if isinstance(reply, str):
            raise LoadLostError.of(
                "load-generator",
                f"a load generator process ended: {reply or 'it printed nothing'}",
                "Check the free memory where it ran. On a node it needs orch installed: set "
                "orch_python in the cluster file.",
            )
        return number, reply

    def _listen(self, number: int) -> None:
        """Queue one process's messages until it exits, and then queue the end of its output."""
        pipe = self._pipes[number]
        buffer = bytearray()
        try:
            while GREETING not in buffer and (data := pipe.receive(SILENCE_SECONDS)):
                buffer += data
            if GREETING in buffer:
                _, _, buffer = buffer.partition(GREETING)
            for reply in read_messages(lambda: pipe.receive(SILENCE_SECONDS), _Reply, buffer):
                self._replies.put((number, reply))
        except (OSError, msgspec.DecodeError) as error:
            buffer += f" ({error})".encode()
        finally:
            self._replies.put((number, buffer[-500:].decode(errors="replace").strip()))
