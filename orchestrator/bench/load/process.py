"""A process that makes load. Nothing else runs in it, so nothing else delays a timestamp."""

import asyncio
import contextlib
import gc
import os
import resource
import select
import sys
import time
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
TICKS_TO_A_PROGRESS = 10
TICKS_TO_A_HANG_CHECK = 50  # which visits every stream

# The load must go on while the controller reads nothing, as after Ctrl-Z.
_outbox = ThreadPoolExecutor(max_workers=1)


def serve() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    os.write(1, GREETING + encode_message(Hello(len(os.sched_getaffinity(0)))))
    # These are kept by the target's URLs, and then by stream.
    connections: dict[tuple[str, ...], dict[int, Connection]] = defaultdict(dict)
    inbox = bytearray()
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        for message in read_messages(lambda: os.read(0, 1 << 18), Batch | Go | Abort, inbox):
            if isinstance(message, Batch):
                client = Client(message, connections[message.target.urls])
                runner.run(client.connect())
                _send(Connected())
            elif isinstance(message, Go):
                _send(runner.run(_run(client, inbox)))


async def _run(client: Client, inbox: bytearray) -> Report:
    gc.freeze()  # a full collection would stop the loop for milliseconds
    start, cpu_at_start = time.perf_counter(), time.process_time()
    running = asyncio.create_task(client.run())
    ticks, total_lag, max_lag = 0, 0.0, 0.0
    await asyncio.sleep(0)
    await asyncio.sleep(0)  # the first requests are now written
    while not running.done():
        if ticks % TICKS_TO_A_PROGRESS == 0:
            _send_progress(client, start)
            is_unwanted = inbox or select.select([0], [], [], 0)[0]  # an Abort, or no controller
            if is_unwanted or client.is_hopeless:
                running.cancel()
            elif ticks % TICKS_TO_A_HANG_CHECK == 0:
                client.abort_failed()
        # A chunk waits to be stamped about as long as a timer waits to fire.
        due = _uptime() + TICK_SECONDS
        await asyncio.sleep(TICK_SECONDS)
        lag = max(_uptime() - due, 0.0)
        ticks, total_lag, max_lag = ticks + 1, total_lag + lag, max(max_lag, lag)
    with contextlib.suppress(asyncio.CancelledError):
        await running
    _send_progress(client, start)
    return Report(
        client.outcomes,
        client.examples,
        client.simulated,
        to_unix=time.time() - time.perf_counter(),
        cpu_seconds=time.process_time() - cpu_at_start,
        seconds=time.perf_counter() - start,
        mean_lag=total_lag / max(ticks, 1),
        max_lag=max_lag,
    )


def _uptime() -> float:
    """Unlike the monotonic clock, it goes on while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def _send_progress(client: Client, start: float) -> None:
    _send(ProgressUpdate(client.finished, time.perf_counter() - start, client.gaps.tobytes()))
    del client.gaps[:]


def _send(message: Struct) -> None:
    _outbox.submit(_write, encode_message(message))


def _write(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):  # the controller has gone
        serve()
