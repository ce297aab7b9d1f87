"""The main program of a load process, which takes batches on stdin and reports on stdout.

The requests are sent from a process of their own so that no other work can delay a timestamp.
"""

import asyncio
import contextlib
import gc
import os
import resource
import select
import statistics
import sys
import time
from array import array
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import uvloop
from msgspec import Struct

from orchestrator.bench.load.client import Client
from orchestrator.bench.load.connection import Connection
from orchestrator.bench.load.messages import (
    GREETING,
    Abort,
    Batch,
    Connected,
    Go,
    Hello,
    ProgressUpdate,
    Report,
    encode_message,
    read_messages,
)

TICK_SECONDS = 0.02
TICKS_PER_UPDATE = 10
TICKS_PER_HANG_CHECK = 50  # The check is rare, because it visits every stream.
READ_BYTES = 1 << 18

# A thread writes to stdout, because the requests must go on while the controller reads nothing,
# as after Ctrl-Z.
_writer = ThreadPoolExecutor(max_workers=1)


def serve() -> None:
    """Act as a load generator: read batches of requests from stdin, and send each when told.

    The timings go to stdout. Return when stdin is closed.
    """
    _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    os.write(1, GREETING + encode_message(Hello(cores=len(os.sched_getaffinity(0)))))
    connections_by_urls: dict[tuple[str, ...], dict[int, Connection]] = defaultdict(dict)
    unread = bytearray()
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        for message in read_messages(lambda: os.read(0, READ_BYTES), Batch | Go | Abort, unread):
            if isinstance(message, Batch):
                client = Client(message, connections_by_urls[message.target.urls])
                runner.run(client.connect())
                _send(Connected())
            elif isinstance(message, Go):
                _send(runner.run(_run_batch(client, unread)))


async def _run_batch(client: Client, unread: bytearray) -> Report:
    """Send the client's requests, while reporting progress and measuring the event loop's lag."""
    gc.freeze()  # A full collection would stop the event loop for milliseconds.
    start = time.perf_counter()
    cpu_at_start = time.process_time()
    sending = asyncio.create_task(client.run())
    # After two turns of the loop the first requests are written, so their burst is not lag.
    await asyncio.sleep(0)
    await asyncio.sleep(0)
    lags = array("d")
    while not sending.done():
        tick = len(lags)
        if tick % TICKS_PER_UPDATE == 0:
            _send_progress(client, start)
            if _is_told_to_stop(unread) or client.should_give_up:
                sending.cancel()
            elif tick % TICKS_PER_HANG_CHECK == 0:
                client.abort_failed()
        lags.append(await _sleep_one_tick())
    with contextlib.suppress(asyncio.CancelledError):
        await sending
    _send_progress(client, start)
    return Report(
        client.outcomes,
        client.examples,
        client.simulated,
        to_unix=time.time() - time.perf_counter(),
        cpu_seconds=time.process_time() - cpu_at_start,
        seconds=time.perf_counter() - start,
        mean_lag=statistics.fmean(lags) if lags else 0.0,
        max_lag=max(lags, default=0.0),
    )


def _is_told_to_stop(unread: bytearray) -> bool:
    """Return whether this load process's stdin has input, which during a batch means "stop".

    The input is an Abort message, or the end of the file. `unread` is input that is read but not
    decoded.
    """
    readable, _, _ = select.select([0], [], [], 0)
    return bool(unread or readable)


async def _sleep_one_tick() -> float:
    """Sleep briefly, and return the seconds by which the event loop woke this task late.

    A chunk that arrives waits about as long as that for its timestamp.
    """
    # Unlike the monotonic clock, CLOCK_BOOTTIME goes on while the machine is suspended.
    due = time.clock_gettime(time.CLOCK_BOOTTIME) + TICK_SECONDS
    await asyncio.sleep(TICK_SECONDS)
    return max(time.clock_gettime(time.CLOCK_BOOTTIME) - due, 0.0)


def _send_progress(client: Client, start: float) -> None:
    _send(ProgressUpdate(client.finished, time.perf_counter() - start, client.gaps.tobytes()))
    del client.gaps[:]


def _send(message: Struct) -> None:
    _writer.submit(_write, encode_message(message))


def _write(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):  # The controller has exited.
        serve()
