"""The process that makes the load. Nothing else runs in it, so nothing else delays a timestamp."""

import asyncio
import contextlib
import gc
import sys
from multiprocessing.connection import Connection as Pipe

import msgspec
import uvloop

from orchestrator.bench.client import Client
from orchestrator.bench.connection import Connection
from orchestrator.bench.messages import Abort, Batch, Progress, Report

PROGRESS_SECONDS = 0.2


def serve(pipe: Pipe) -> None:
    connections: dict[int, Connection] = {}
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        while True:
            message = msgspec.msgpack.decode(pipe.recv_bytes(), type=Batch | Abort)
            if isinstance(message, Batch):
                report = runner.run(_run(Client(message, connections), pipe))
                pipe.send_bytes(msgspec.msgpack.encode(report))


async def _run(client: Client, pipe: Pipe) -> Report:
    gc.freeze()  # a full collection would stop the loop for milliseconds
    running = asyncio.create_task(client.run())
    while not (await asyncio.wait([running], timeout=PROGRESS_SECONDS))[0]:
        client.fail_stalled()
        pipe.send_bytes(msgspec.msgpack.encode(Progress(client.finished)))
        if pipe.poll():
            client.abort()
    return running.result()


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):  # the controller has gone
        serve(Pipe(int(sys.argv[1])))
