"""What every simulated engine does as a process: it forks, meets its ranks, loads and listens."""

import argparse
import asyncio
import contextlib
import logging
import os
import signal
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple

import uvloop
from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from orchestrator.node.simulator.faults import Behaviour

Link = tuple[asyncio.StreamReader, asyncio.StreamWriter]

log = logging.getLogger("simulator")


class Ranks(NamedTuple):
    nodes: int = 1
    is_leader: bool = True
    host: str = ""  # the leader's
    port: int = 0


def parse(argv: Sequence[str], defaults: Mapping[str, str | int | None]) -> argparse.Namespace:
    """Only these flags. One whose default is a number takes a number."""
    parser = argparse.ArgumentParser(allow_abbrev=False, add_help=False)
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int if type(default) is int else str, default=default)
    return parser.parse_known_args(argv)[0]


def run(
    serve: Callable[[], Awaitable[None]], behaviour: Behaviour, ranks: Ranks, level: str
) -> None:
    logging.basicConfig(format="[%(asctime)s simulated] %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    log.setLevel(level.upper())
    log.warning("This is orch's simulator, as pid %d. No model is loaded.", os.getpid())
    if "ignore-sigterm" in behaviour.faults:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _start_child()

    async def main() -> None:
        peers = await _rendezvous(ranks) if ranks.nodes > 1 else []
        await asyncio.gather(serve(), *(_die_with_peer(reader) for reader, _ in peers))
        await asyncio.Event().wait()

    uvloop.run(main())


async def load_weights(behaviour: Behaviour, out_of_memory: str) -> None:
    await behaviour.spend(0.5, "load")
    while "spin-on-load" in behaviour.faults:
        pass
    if "hang-on-load" in behaviour.faults:
        await asyncio.Event().wait()
    if "crash-on-load" in behaviour.faults:
        log.error("%s", out_of_memory)
        os._exit(1)


async def warm_up(behaviour: Behaviour) -> None:
    await behaviour.spend(0.3, "warm-up")
    if "hang-on-warm-up" in behaviour.faults:
        await asyncio.Event().wait()


async def listen(
    application: web.Application, host: str, port: int, *, or_exit: bool = True
) -> None:
    runner = web.AppRunner(
        application, access_log=None, handler_cancellation=True, logger=_quiet_logger()
    )
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, backlog=4096).start()
    except OSError as error:
        log.error("Server error: %s", error)
        if or_exit:
            os._exit(1)


def die(message: str) -> None:
    """After a child fails, an engine kills its own process tree."""
    log.error("%s", message)
    os.kill(os.getpid(), signal.SIGKILL)


def _start_child() -> None:
    """Like a tokenizer worker at its worst: outside the process group, and outliving its parent."""
    if os.fork() == 0:
        os.setsid()
        while True:
            time.sleep(3600)


async def _rendezvous(ranks: Ranks) -> list[Link]:
    """No rank loads until all have met at the leader's address."""
    if ranks.is_leader:
        arrivals: asyncio.Queue[Link] = asyncio.Queue()
        await asyncio.start_server(lambda *link: arrivals.put_nowait(link), ranks.host, ranks.port)
        links = [await arrivals.get() for _ in range(ranks.nodes - 1)]
        for _, writer in links:
            writer.write(b"\n")
        return links
    while True:
        with contextlib.suppress(OSError):
            reader, writer = await asyncio.open_connection(ranks.host, ranks.port)
            await reader.readline()
            return [(reader, writer)]
        await asyncio.sleep(0.1)


async def _die_with_peer(reader: asyncio.StreamReader) -> None:
    with contextlib.suppress(OSError):
        await reader.read()
    die("RuntimeError: Connection closed by peer")


def _quiet_logger() -> logging.Logger:
    """The router tries gRPC on every worker, for which aiohttp would log a traceback."""
    logger = logging.getLogger("http")
    logger.addFilter(
        lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
    )
    return logger
